"""Finds the model's weights in a checkpoint, which may also hold an EMA copy, a teacher, or a loss's buffers.

A part of a checkpoint is named by the keys that lead to its dict, followed by the prefix of its tensors' names, as in
`state_dict.model` for Lightning's `{"state_dict": {"model.conv1.weight": ...}}`. A tensor is only left out if it can't
belong to the network, or if the user named the part in model.weights_key.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch

from windtunnel.system.errors import BadInput
from windtunnel.workloads.classifier.models.checkpoint_file import Weights
from windtunnel.workloads.classifier.models.state_dict import WeightsMismatch, join_names

Fit = Callable[[Weights], Weights]  # gives the tensors that the model takes, or raises Misfit
_USUAL = re.compile(r"((state_dict|model_state_dict|model_state|model|net|module)(\.|$))*")
_AVERAGED = re.compile(r"(^|[._])(ema|swa|avg|averaged?)([._]|$)", re.IGNORECASE)
_NOT_A_LAYER = re.compile(
    r"(^|_)(criterion|criteria|loss(es)?|metrics?|acc|accuracy|f1|auroc|(class|pos)_weights?)(_|$)"
    r"|^(n_averaged|initted|num_updates|step)$",  # the counters of the libraries that average weights
    re.IGNORECASE,
)


class Part(NamedTuple):
    name: str
    weights: Weights
    others: tuple[str, ...] = ()  # the other parts that fit the model, and hold other values

    def notices(self, file: str) -> tuple[str, ...]:
        """Says which part is loaded, unless there was no choice and it lies where a model's weights usually do."""
        notice = f"The model starts from {self.name or 'the weights without a prefix'} in {file}"
        if self.others:
            remedy = f"To start from that, set model.weights_key={self.others[0]}."
            return (f"{notice}, which also holds {join_names(self.others)}. {remedy}",)
        return () if _USUAL.fullmatch(self.name) else (f"{notice}.",)


def choose_part(state_dicts: dict[str, Weights], own_names: set[str], fit: Fit, key: str | None) -> Part:
    """`own_names` are those of the model's state dict. The trained weights go before their moving average."""
    if not any("_orig_mod." in name for name in own_names):  # torch.compile's prefix
        state_dicts = {
            location: {name.replace("_orig_mod.", ""): tensor for name, tensor in weights.items()}
            for location, weights in state_dicts.items()
        }
    if key is not None:
        state_dicts = _named(state_dicts, key)
    parts: list[Part] = []
    mismatches: dict[str, str] = {}  # not the errors, whose tracebacks would keep the tensors alive in a cycle
    for location, weights in state_dicts.items():
        try:
            parts += _fitting_parts(location, weights, own_names, fit)
        except WeightsMismatch as mismatch:
            mismatches[location] = str(mismatch)
    # If the checkpoint's main weights are another model's, a part that happens to fit must not take their place.
    # Tensors at its top level may be mere scores.
    main = [location for location in state_dicts if location and _USUAL.fullmatch(location)]
    if not parts or (main and mismatches.keys() >= set(main)):
        location = max(main or mismatches, key=lambda location: len(state_dicts[location]))
        raise WeightsMismatch(f"{mismatches[location]}{_naming_hint([part.name for part in parts])}")
    best, *rest = sorted(parts, key=_rank)
    others = [part for part in rest if not _equal(part.weights, best.weights)]
    if rivals := [part.name for part in others if _rank(part) == _rank(best)]:
        raise BadInput(
            f"its weights file holds several sets of weights that fit it: {join_names([best.name, *rivals])}. "
            "Name one of them in model.weights_key"
        )
    return best._replace(others=tuple(part.name for part in others))


def _named(state_dicts: dict[str, Weights], key: str) -> dict[str, Weights]:
    """The dicts at or below the key, or else the tensors whose full names start with it."""
    start = f"{key}.".replace("_orig_mod.", "")
    if below := {location: weights for location, weights in state_dicts.items() if f"{location}.".startswith(start)}:
        return below
    tensors = {
        _joined(location, name): tensor for location in state_dicts for name, tensor in state_dicts[location].items()
    }
    if prefixed := _under(tensors, start):
        return {key: prefixed}
    known = dict.fromkeys(
        _joined(location, name.partition(".")[0]) for location in state_dicts for name in state_dicts[location]
    )
    names = [*(location for location in state_dicts if location), *known]
    raise BadInput(f"model.weights_key is {key}, and its weights file has no such part. It has {join_names(names, 8)}")


def _fitting_parts(location: str, weights: Weights, own_names: set[str], fit: Fit) -> list[Part]:
    """The copies of the model in one dict. Raises WeightsMismatch if there is none, or a layer is left over."""
    own_children = {name.partition(".")[0] for name in own_names}
    fitting: dict[str, Weights] = {}
    mismatches = []
    for prefix in _prefixes(weights, own_names):
        # Without the copies that lie inside this one, as `ema.conv1.weight` does beside `conv1.weight`.
        inner = tuple(other for other in fitting if other.startswith(prefix))
        layers = {
            name: tensor
            for name, tensor in _under(weights, prefix).items()
            if name.partition(".")[0] in own_children or not (_is_no_layer(name) or (prefix + name).startswith(inner))
        }
        try:
            fitting[prefix] = fit(layers)
        except WeightsMismatch as mismatch:
            mismatches.append((len(layers.keys() & own_names), -len(prefix), str(mismatch)))
    if not fitting:
        raise WeightsMismatch(max(mismatches, key=lambda each: each[:2])[2])
    parts = [Part(_joined(location, prefix), taken) for prefix, taken in fitting.items()]
    if left := [name for name in weights if not name.startswith(tuple(fitting)) and not _is_no_layer(name)]:
        raise WeightsMismatch(f"the model has no {join_names(left)}{_naming_hint([part.name for part in parts])}")
    return parts


def _prefixes(weights: Weights, own_names: set[str]) -> list[str]:
    """The longest first: those before most of the model's names, and the wrappers' that all names have."""
    matches = Counter(
        name[: dot.end()] for name in weights for dot in re.finditer(r"\.", name) if name[dot.end() :] in own_names
    )
    common = ""
    layers = [name for name in weights if not _is_no_layer(name)]
    while step := next((s for s in ("module.", "model.", "net.") if _all_start(layers, common + s)), None):
        common += step
    likely = {prefix for prefix, count in matches.items() if 2 * count >= len(own_names) - 4}  # the head may differ
    return sorted(likely | {common, ""}, key=lambda prefix: (-len(prefix), prefix))


def _all_start(names: list[str], prefix: str) -> bool:
    return bool(names) and all(name.startswith(prefix) for name in names)


def _under(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def _is_no_layer(name: str) -> bool:
    """Whether the tensor belongs to a loss, a metric or a counter, judged by its first name after any wrapper's."""
    *outer, last = name.split(".")
    words = (word for word in outer if word not in ("module", "model") and not _AVERAGED.search(word))
    return bool(_NOT_A_LAYER.search(next(words, last)))


def _rank(part: Part) -> int:
    if _USUAL.fullmatch(part.name):
        return 0
    return 2 if _AVERAGED.search(part.name) else 1


def _equal(one: Weights, other: Weights) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def _joined(location: str, prefix: str) -> str:
    return f"{location}.{prefix}".strip(".")


def _naming_hint(names: list[str]) -> str:
    named = [name for name in names if name]
    return f" (model.weights_key={named[0]} would load that part alone)" if named else ""
