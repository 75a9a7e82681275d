"""Runs a script's call again, without the script noticing, to compare a switch's outputs and gradients with eager ones.

The script's loss is computed outside the model and later, so the backward pass starts from fixed random gradients of
the outputs. Like `torch.autograd.grad`, it leaves `.grad` and DistributedDataParallel alone.
"""

from __future__ import annotations

import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from windtunnel.speedups.comparison import Tolerances, relative_error, relative_errors
from windtunnel.speedups.model_state.state import ModelState, random_state, set_random_state
from windtunnel.workloads.script.injected.switches.nested import map_tensors, shared_with_copies, tensors_in
from windtunnel.workloads.script.injected.switches.side_effects.silence import silence
from windtunnel.workloads.script.injected.switches.switch import Call, Forward

SAME_KERNELS = Tolerances(forward=0.001, backward=0.1)
OTHER_KERNELS = Tolerances(forward=0.03, backward=0.35)
_HALF_ROUNDING = 2**-8  # of bf16, the coarsest format that a switch uses
_SHARE_FOR_COPIES = 1 / 16  # of the GPU's free memory. A comparison holds up to five such sets of copies at once
_RARE_COLLECTIONS = 100_000, 10, 1000  # thresholds of the garbage collector
_GRADIENT_NORM = 128.0  # of each output's gradient: its elements neither vanish nor overflow in fp16


class PassResult(NamedTuple):
    """What one forward and backward pass computed."""

    outputs: list[Tensor]
    gradients: dict[str, Tensor]  # by layer, and by input
    buffers: dict[str, Tensor]


@contextmanager
def undisturbed(call: Call, seed: int = 0) -> Iterator[Call]:
    """Yield a copy of the call, to be run as often as needed. Afterwards the script's state is as it was.

    That covers parameters, buffers, `.grad`, the Python state of the model and its arguments, and the random
    generators, which start from `seed`. What the model prints or logs is discarded. `rehearsal.lasting_effect` must
    have found no other effect of the call.
    """
    with _collecting_garbage_seldom(), _restoring(call, seed), silence(), ExitStack() as stack:
        stack.enter_context(register_optimizer_step_pre_hook(_refuse_optimizer_step))
        torch.clear_autocast_cache()  # under the script's own autocast, no pass may get the weights that another cast
        stack.callback(torch.clear_autocast_cache)
        yield Call(call.module, *map_tensors(_detached_copy, _fresh_containers((call.args, call.kwargs))))


@contextmanager
def _collecting_garbage_seldom() -> Iterator[None]:
    """A snapshot's many short-lived objects would set off full collections, each of which takes longer than a pass."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*_RARE_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def _restoring(call: Call, seed: int) -> Iterator[None]:
    state = ModelState(call.module, arguments=shared_with_copies((call.args, call.kwargs)))
    device = next(call.module.parameters()).device
    private = (tensor for place, tensor in state.found.tensors.items() if place not in state.shared_tensors)
    tensors = [tensor for tensor in private if tensor.device == device]  # `state` has the others
    values = _copies(tensors)
    gradients = [(weight, weight.grad) for weight in call.module.parameters()]
    gpus = sorted({tensor.device.index for tensor in state.found.tensors.values() if tensor.is_cuda})
    generators = random_state()
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        for weight, _ in gradients:
            weight.grad = None
        try:
            yield
        finally:
            state.restore()
            _put_back(tensors, values)
            for weight, gradient in gradients:
                weight.grad = gradient
            set_random_state(generators)


@contextmanager
def without_tuning() -> Iterator[None]:
    """Spend no time on autotuning or on the script's own `torch.compile`, for passes that run only in a check.

    cuDNN keeps its first choice for each shape. It files deterministic choices apart, so these do not bind later ones.
    """
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        cudnn.benchmark, cudnn.deterministic = False, True
        try:
            yield
        finally:
            cudnn.benchmark, cudnn.deterministic = before


def differentiate(
    outputs: Iterable[Tensor | GradientEdge],
    sources: Iterable[Tensor | GradientEdge],
    starts: Iterable[Tensor],
    retain_graph: bool = False,
    create_graph: bool = False,
) -> tuple[Tensor | None, ...]:
    """Do as `torch.autograd.grad` with `allow_unused`, which would import SymPy to compare the shapes of `starts`.

    Neither the observer nor a switch sees this pass, as they patch the function under another name.
    """
    return torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(starts), retain_graph, create_graph, tuple(sources), True, accumulate_grad=False
    )


class WatchingOperators(TorchFunctionMode):
    """Shows `see` the name, the arguments and the result of each call of a torch function."""

    def __init__(self, see: Callable[[str, tuple[Any, ...], Any], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self._see(getattr(function, "__name__", ""), args, result)
        return result


class Checker:
    """Compares ways to run one call."""

    def __init__(self, call: Call, without_dropout: bool = False) -> None:
        self.call, self._without_dropout = call, without_dropout

    def difference(self, forward: Forward, reference: Forward, allowed: Tolerances = OTHER_KERNELS) -> str | None:
        """Say how `forward` differs from `reference`, or return None if it does so by no more than rounding.

        Some models magnify rounding, and some draw random numbers that differ between kernels. So the looser
        tolerances grow by what `reference` itself changes under another seed and slightly rounded weights.
        """
        expected, actual = self.run(reference), self.run(forward)
        difference = _first_difference(actual, expected, allowed)
        if difference is None or allowed is SAME_KERNELS:
            return difference
        noise = _largest_errors(self.run(reference, perturbed=True), expected)
        widened = Tolerances(allowed.forward + 2 * noise.forward, allowed.backward + 2 * noise.backward)
        return _first_difference(actual, expected, widened)

    def run(self, forward: Forward, perturbed: bool = False) -> PassResult:
        with undisturbed(self.call, seed=int(perturbed)) as (module, args, kwargs):
            detach_kept_tensors(module)
            if self._without_dropout:
                _turn_off_dropout(module)
            if perturbed:
                _add_rounding_errors(module)
            sources = _gradient_sources(module, (args, kwargs))
            # An input that needs gradients is no leaf in the script either, and the model may change it in place.
            args, kwargs = map_tensors(lambda one: one.clone() if one.requires_grad else one, (args, kwargs))
            outputs = tensors_in(forward(*args, **kwargs))
            values = _copies(outputs)
            buffers = _joined({name: [one] for name, one in module.named_buffers() if one.is_floating_point()})
            return PassResult(values, _gradients(outputs, sources), buffers)


def _fresh_containers(value: Any) -> Any:
    """Copy lists and dicts even if they hold no tensor, as the model may add to them."""
    if type(value) in (tuple, list):
        return type(value)(map(_fresh_containers, value))
    if type(value) is dict:
        return {key: _fresh_containers(item) for key, item in value.items()}
    return value


def _detached_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _has_room_for(tensors: list[Tensor]) -> bool:
    """Whether copies may stay on the GPU. Moving them to the host takes far longer than the pass that they check."""
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    size = sum(tensor.numel() * max(tensor.element_size(), 4) for tensor in tensors if tensor.is_cuda)
    return all(size <= _SHARE_FOR_COPIES * torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    stay = _has_room_for(tensors)
    return [tensor.detach().to(tensor.device if stay else "cpu", copy=True) for tensor in tensors]


@torch.inference_mode()  # in which any tensor may be written to
def _put_back(tensors: list[Tensor], copies: list[Tensor]) -> None:
    """Write through `.data`, so that a backward pass that the script has yet to run sees no change of version.

    Versions can't tell what has changed, as BatchNorm and a graph's replay leave them alone. On a GPU, writing is
    quicker than comparing. On the host, a tensor may lie in read-only memory.
    """
    for tensor, values in zip(tensors, copies, strict=True):
        if 0 not in tensor.stride() and (tensor.is_cuda or not torch.equal(tensor, values)):
            tensor.data.copy_(values)


def _refuse_optimizer_step(*_: Any) -> None:
    raise RuntimeError("the model's forward pass steps an optimiser")


def detach_kept_tensors(model: nn.Module) -> None:
    """A hidden state that the model keeps leads into the script's own graph, which a check must not free."""
    for layer in model.modules():
        for name, value in vars(layer).items():
            if isinstance(value, (Tensor, tuple, list)):
                vars(layer)[name] = map_tensors(lambda one: one if one.is_leaf else one.detach(), value)


def _turn_off_dropout(model: nn.Module) -> None:
    """Zero each rate, including those that layers keep for `F.dropout`, attention or stochastic depth."""
    for layer in model.modules():
        is_dropout = "drop" in type(layer).__name__.lower() or type(layer).__name__ == "StochasticDepth"
        for name, value in vars(layer).items():
            if type(value) is float and ("drop" in name or (is_dropout and name == "p")):
                vars(layer)[name] = 0.0


def _add_rounding_errors(model: nn.Module) -> None:
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data.mul_(1 + _HALF_ROUNDING * torch.randn_like(weight))


def _gradient_sources(model: nn.Module, inputs: Any) -> list[tuple[str, Tensor]]:
    """A layer's weight and bias share a name, as the gradient of one alone may be nothing but rounding errors."""
    sources: list[tuple[str, Tensor]] = [(f"input {n}", one) for n, one in enumerate(tensors_in(inputs), start=1)]
    sources += [(name.rpartition(".")[0] or "the model", weight) for name, weight in model.named_parameters()]
    return [(name, tensor) for name, tensor in sources if tensor.requires_grad]


def _gradients(outputs: list[Tensor], sources: list[tuple[str, Tensor]]) -> dict[str, Tensor]:
    outputs = [output for output in outputs if output.requires_grad]
    if not (outputs and sources):
        return {}
    starts = [_random_gradient(output, seed) for seed, output in enumerate(outputs)]
    found = differentiate(outputs, [tensor for _, tensor in sources], starts)
    by_name = defaultdict(list)
    for (name, tensor), gradient in zip(sources, found, strict=True):
        by_name[name].append(torch.zeros_like(tensor) if gradient is None else gradient)
    return _joined(by_name)


def _random_gradient(output: Tensor, seed: int) -> Tensor:
    generator = torch.Generator(output.device).manual_seed(seed)
    direction = torch.randn(output.shape, generator=generator, device=output.device)
    return (direction * (_GRADIENT_NORM / direction.norm())).to(output.dtype)


def _joined(groups: dict[str, list[Tensor]]) -> dict[str, Tensor]:
    stay = _has_room_for([tensor for group in groups.values() for tensor in group])
    return {name: _flat(group) if stay else _flat(group).cpu() for name, group in groups.items()}


def _flat(tensors: list[Tensor]) -> Tensor:
    dense = (tensor.detach().to_dense() for tensor in tensors)
    real = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor for tensor in dense)
    return torch.cat([tensor.flatten().float() for tensor in real])


def _forward_errors(actual: PassResult, expected: PassResult) -> dict[str, float]:
    errors = relative_errors(actual.buffers, expected.buffers)
    for number, (ours, right) in enumerate(zip(actual.outputs, expected.outputs, strict=True), start=1):
        if right.is_floating_point() or right.is_complex():  # the index of a maximum may change with any rounding
            ours, right = _flat([ours]).to(right.device), _flat([right])
            if not right.sum().isfinite():  # logits that are masked with -inf
                ours, right = ours[right.isfinite()], right[right.isfinite()]
            errors[f"output {number}"] = relative_error(ours, right)
    return errors


def _largest_errors(actual: PassResult, expected: PassResult) -> Tolerances:
    if _kinds(actual) != _kinds(expected):
        return Tolerances(0.0, 0.0)
    errors = _forward_errors(actual, expected), relative_errors(actual.gradients, expected.gradients)
    return Tolerances(*(max((one for one in side.values() if one < torch.inf), default=0.0) for side in errors))


def _kinds(result: PassResult) -> list[str]:
    return [f"{str(output.dtype).removeprefix('torch.')}{list(output.shape)}" for output in result.outputs]


def _first_difference(actual: PassResult, expected: PassResult, allowed: Tolerances) -> str | None:
    if _kinds(actual) != _kinds(expected):
        return f"the outputs are {', '.join(_kinds(actual))} and not {', '.join(_kinds(expected))}"
    for name, error in _forward_errors(actual, expected).items():
        if error > allowed.forward:
            return f"{name} {_is_off_by(error)}"
    for name, error in relative_errors(actual.gradients, expected.gradients).items():
        if error > allowed.backward:
            return f"the gradient of {name} {_is_off_by(error)}"
    return None


def _is_off_by(error: float) -> str:
    return "is not finite" if error == torch.inf else f"is off by {error:.1%}"
