"""A study file, and the overrides of each of its variants."""

import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from windtunnel.config.environment import PACKAGE
from windtunnel.config.errors import BadInput, suggest
from windtunnel.config.load import CONFIG_KEYS, known_keys, read_mapping
from windtunnel.config.project import Project
from windtunnel.config.resolved import spell

MOST_VARIANTS = 1000
_KINDS: dict[str, tuple[type, str]] = {
    "question": (str, "a sentence"),
    "base": (dict, "overrides, as in {model.name: resnet18}"),
    "reference": (object, "a variant's name"),
    "variants": (dict, "names with their overrides, as in {plain: {train.amp: off}}"),
    "grid": (dict, "keys with their values, as in {train.batch_size: [64, 256]}"),
    "ladder": (bool, "true or false"),
    "several_gpus_only": (list, "a list of variants' names"),
}
# A wheel has the studies inside the package; a checkout has them beside src/.
_PACKAGED = PACKAGE / "studies" if (PACKAGE / "studies").is_dir() else PACKAGE.parents[1] / "studies"


@dataclass(frozen=True)
class Entry:
    name: str
    overrides: dict[str, Any]
    cell: dict[str, str]


@dataclass(frozen=True)
class Study:
    name: str
    question: str
    reference: str
    ladder: bool
    entries: tuple[Entry, ...]


def load_study(name: str, values: dict[str, Any], gpus: int, project: Project) -> Study:
    """`values` are the dotted parameters, which `${key}` refers to."""
    path = _find(name, project)
    spec = _checked(read_mapping(path), path.name)
    named = _named_variants(spec, gpus, path.name)
    grid = _grid(spec, path.name)
    if not named and not grid:
        raise BadInput(f"{path.name} has no variants. Add `variants` or a `grid`.")
    if max(len(named), 1) * math.prod(map(len, grid.values())) > MOST_VARIANTS:
        raise BadInput(f"{path.name} has more than {MOST_VARIANTS} variants. Split it into several studies.")
    base = _overrides(spec.get("base"), f"{path.name}, base")
    entries = tuple(
        Entry(
            entry.name,
            {k: _substitute(v, values, path.name) for k, v in (base | entry.overrides).items()},
            entry.cell,
        )
        for entry in _cross(named, grid)
    )
    if len({entry.name for entry in entries}) < len(entries):
        raise BadInput(f"{path.name} gives two variants the same name. Remove the repeated name or grid value.")
    return Study(
        name=path.stem,
        question=" ".join(spec.get("question", "Which variant is fastest, and at what accuracy?").split()),
        reference=_reference(spec.get("reference"), entries, path.name),
        ladder=spec.get("ladder", False),
        entries=entries,
    )


def _find(name: str, project: Project) -> Path:
    for given in (f"studies/{name}.yaml", f"studies/{name}.yml", f"studies/{name}", name):
        if (path := project.find(given)).is_file():
            return path
    if (path := _PACKAGED / f"{name}.yaml").is_file():
        return path
    names = sorted({path.stem for folder in (project.find("studies"), _PACKAGED) for path in folder.glob("*.y*ml")})
    raise BadInput(f"study is {name}; it takes a file's path or one of {', '.join(names)}.{suggest(name, names)}")


def _checked(spec: dict[Any, Any], where: str) -> dict[str, Any]:
    for key, value in spec.items():
        if key not in _KINDS:
            raise BadInput(f"{where}: a study has no key {key}; it has {', '.join(_KINDS)}.{suggest(str(key), _KINDS)}")
        if value is not None and not isinstance(value, _KINDS[key][0]):
            raise BadInput(f"{where}: {key} takes {_KINDS[key][1]}.")
    if spec.get("ladder") and spec.get("grid"):
        raise BadInput(f"{where} is both a ladder and a grid. Keep one of the two.")
    return {key: value for key, value in spec.items() if value is not None}


def _overrides(given: Any, where: str) -> dict[str, Any]:
    if not isinstance(given, dict | None):
        raise BadInput(f"{where} takes overrides, as in {{train.amp: off}}.")
    overrides = known_keys(given or {}, where)
    for key in overrides:
        if key not in CONFIG_KEYS:
            raise BadInput(f"{where}: {key} holds for the whole run. Set it in params.yaml or with -S.")
    return overrides


def _named_variants(spec: dict[str, Any], gpus: int, where: str) -> list[Entry]:
    entries: list[Entry] = []
    for key, given in spec.get("variants", {}).items():
        name = spell(key).strip()
        if not name or not name.isprintable():
            raise BadInput(f"{where}: a variant is named {name!r}. Give it a name of printable characters.")
        below = entries[-1].overrides if entries and spec.get("ladder") else {}
        entries.append(Entry(name, below | _overrides(given, f"{where}, variant {name}"), {}))
    names = [entry.name for entry in entries]
    optional = [spell(name) for name in spec.get("several_gpus_only", ())]
    for name in set(optional) - set(names):
        raise BadInput(f"{where}: several_gpus_only names {name}, which is no variant.{suggest(name, names)}")
    return [entry for entry in entries if gpus > 1 or entry.name not in optional]


def _grid(spec: dict[str, Any], where: str) -> dict[str, list[Any]]:
    grid = _overrides(spec.get("grid"), f"{where}, grid")
    for key, levels in grid.items():
        if not isinstance(levels, list) or not levels:
            raise BadInput(f"{where}, grid: {key} takes a list of values, as in [64, 256].")
    return grid


def _cross(named: list[Entry], grid: dict[str, list[Any]]) -> list[Entry]:
    if not grid:
        return named
    short = [key.rpartition(".")[2] for key in grid]
    labels = [name if short.count(name) == 1 and name != "name" else key for name, key in zip(short, grid, strict=True)]
    entries = []
    for entry, *levels in itertools.product(named or [Entry("", {}, {})], *grid.values()):
        spelled = [spell(level) for level in levels]
        name = " ".join([entry.name, *(f"{k}={v}" for k, v in zip(labels, spelled, strict=True))]).strip()
        cell = ({"variant": entry.name} if named else {}) | dict(zip(grid, spelled, strict=True))
        entries.append(Entry(name, entry.overrides | dict(zip(grid, levels, strict=True)), cell))
    return entries


def _substitute(value: Any, values: dict[str, Any], where: str) -> Any:
    link = re.fullmatch(r"\$\{(.+)\}", value) if isinstance(value, str) else None
    if link and link[1] not in values:
        raise BadInput(f"{where}: {value} names no parameter.{suggest(link[1], values)}")
    return values[link[1]] if link else value


def _reference(given: Any, entries: tuple[Entry, ...], where: str) -> str:
    """In a grid, a variant's name stands for its first cell."""
    name = entries[0].name if given is None else spell(given).strip()
    for entry in entries:
        if name in (entry.name, entry.cell.get("variant")):
            return entry.name
    names = [entry.name for entry in entries]
    raise BadInput(f"{where}: the reference is {name}; it takes one of {', '.join(names[:20])}.{suggest(name, names)}")
