"""Expands a study file, at one scale, into its variants: each a name and overrides. `planner` then resolves them."""

import itertools
import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from windtunnel.config.outcome import Status
from windtunnel.config.resolved import format_value
from windtunnel.study.claims.claim import Claim
from windtunnel.study.claims.reading import read_claims
from windtunnel.study.planning.selection import Cells
from windtunnel.study.planning.study_file import Scale, StudyFile, find_study, read_overrides, read_study
from windtunnel.system.errors import BadInput, suggest
from windtunnel.system.project import Project

MOST_VARIANTS = 1000


@dataclass(frozen=True)
class Entry:
    """A variant as the study file gives it."""

    name: str
    overrides: dict[str, Any]
    cell: dict[str, str]  # in a grid: its level of each factor


@dataclass(frozen=True)
class Study:
    """A study at one scale, with the variants that apply to this machine."""

    name: str
    question: str
    reference: str
    ladder: bool
    entries: tuple[Entry, ...]
    source: str | None = None
    notes: tuple[str, ...] = ()
    scale: str | None = None  # None for a study that has only one
    scaled: dict[str, Any] = field(default_factory=dict)  # what the scale overrides, but for its exceptions
    has_exceptions: bool = False
    run: dict[str, Any] = field(default_factory=dict)  # what the scale sets for the whole run
    thinned: int = 0  # variants that the scale leaves out
    within: tuple[str, ...] = ()
    about_gpus: bool = False
    tolerates: tuple[Status, ...] = ()
    claims: tuple[Claim, ...] = ()


def load_study(name: str, values: dict[str, Any], gpus: int, project: Project) -> Study:
    """`values` are the dotted parameters, which choose the scale and which `${key}` refers to."""
    path = find_study(name, project)
    return define(path.stem, read_study(path, project), values, gpus, path.name)


def define(name: str, spec: StudyFile, values: dict[str, Any], gpus: int, where: str) -> Study:
    """Expand a study file that has been read. `where` names the file in error messages."""
    scale: Scale = spec.scales.get(values["scale"], Scale())
    every = _entries(spec, spec.base | scale.base, values, where)
    cells = Cells({entry.name: entry.cell for entry in every})
    every = _with_exceptions(every, scale, cells, values, f"{where}, scale {values['scale']}, exceptions")
    cells.require_factors(spec.within, f"{where}, within")
    whole = _only(_for_machine(every, spec, gpus, where), spec.only, cells, f"{where}, only")
    entries = _only(whole, scale.only, cells, f"{where}, scale {values['scale']}, only")
    if not entries:
        raise BadInput(f"{where} leaves no variant to train here. Widen `only` or `several_gpus_only`.")
    return Study(
        name=name,
        question=_on_one_line(spec.question),
        reference=_reference(spec.reference, entries, cells, where),
        ladder=spec.ladder,
        entries=tuple(entries),
        source=spec.source and _on_one_line(spec.source),
        notes=tuple(map(_on_one_line, spec.notes)),
        scale=values["scale"] if spec.scales else None,
        scaled=scale.base,
        has_exceptions=bool(scale.exceptions),
        run=scale.run,
        thinned=len(whole) - len(entries),
        within=tuple(spec.within),
        about_gpus=spec.about_gpus,
        tolerates=tuple(spec.tolerates),
        claims=read_claims(spec.claims, cells, where),
    )


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


def _entries(spec: StudyFile, base: dict[str, Any], values: dict[str, Any], where: str) -> list[Entry]:
    named, beside = _named(spec.variants, spec.ladder, where), _named(spec.beside_grid, spec.ladder, where)
    grid = _grid(spec, where)
    if not named and not grid:
        raise BadInput(f"{where} has no variants. Add `variants` or a `grid`.")
    if max(len(named), 1) * math.prod(map(len, grid.values())) + len(beside) > MOST_VARIANTS:
        raise BadInput(f"{where} has more than {MOST_VARIANTS} variants. Split it into several studies.")
    entries = [
        Entry(entry.name, {k: _substitute(v, values, where) for k, v in (base | entry.overrides).items()}, entry.cell)
        for entry in (*_cross(named, grid), *beside)
    ]
    if len({entry.name for entry in entries}) < len(entries):
        raise BadInput(f"{where} gives two variants the same name. Remove the repeated name or grid value.")
    return entries


def _with_exceptions(
    entries: list[Entry], scale: Scale, cells: Cells, values: dict[str, Any], where: str
) -> list[Entry]:
    """Give some variants other values than the scale's `base` does, such as more images for a faster model."""
    changes: dict[str, dict[str, Any]] = {entry.name: {} for entry in entries}
    for selector, overrides in scale.exceptions:
        for name in cells.matching(selector, where):
            changes[name] |= {key: _substitute(value, values, where) for key, value in overrides.items()}
    for entry in entries:
        for key in changes[entry.name].keys() & entry.cell.keys():
            raise BadInput(f"{where}: the grid varies {key}, so the variants' names would be wrong. Remove it here.")
    return [replace(entry, overrides=entry.overrides | changes[entry.name]) for entry in entries]


def _named(variants: dict[Any, Any], ladder: bool, where: str) -> list[Entry]:
    entries: list[Entry] = []
    for key, given in variants.items():
        name = format_value(key).strip()
        if not name or not name.isprintable():
            raise BadInput(f"{where}: a variant is named {name!r}. Give it a name of printable characters.")
        below = entries[-1].overrides if entries and ladder else {}
        entries.append(Entry(name, below | read_overrides(given, f"{where}, variant {name}"), {}))
    return entries


def _grid(spec: StudyFile, where: str) -> dict[str, list[Any]]:
    grid = spec.grid
    if spec.ladder and (grid or spec.within):
        raise BadInput(f"{where} is both a ladder and a grid. Keep one of the two.")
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
        spelled = [format_value(level) for level in levels]
        name = " ".join([entry.name, *(f"{k}={v}" for k, v in zip(labels, spelled, strict=True))]).strip()
        cell = ({"variant": entry.name} if named else {}) | dict(zip(grid, spelled, strict=True))
        entries.append(Entry(name, entry.overrides | dict(zip(grid, levels, strict=True)), cell))
    return entries


def _substitute(value: Any, values: dict[str, Any], where: str) -> Any:
    link = re.fullmatch(r"\$\{(.+)\}", value) if isinstance(value, str) else None
    if link and link[1] not in values:
        raise BadInput(f"{where}: {value} names no parameter.{suggest(link[1], values)}")
    return values[link[1]] if link else value


def _for_machine(entries: list[Entry], spec: StudyFile, gpus: int, where: str) -> list[Entry]:
    names = [entry.cell.get("variant", entry.name) for entry in entries]
    optional = {format_value(name) for name in spec.several_gpus_only}
    for name in optional - set(names):
        raise BadInput(f"{where}: several_gpus_only names {name}, which is no variant.{suggest(name, names)}")
    return [entry for entry, name in zip(entries, names, strict=True) if gpus > 1 or name not in optional]


def _only(entries: list[Entry], choices: list[Any] | None, cells: Cells, where: str) -> list[Entry]:
    if choices is None:
        return entries
    kept = {name for choice in choices for name in cells.matching(choice, where)}
    return [entry for entry in entries if entry.name in kept]


def _reference(given: Any, entries: list[Entry], cells: Cells, where: str) -> str:
    """A choice of several cells stands for the first of them."""
    if given is None:
        return entries[0].name
    chosen = set(cells.matching(given, f"{where}, reference"))
    for entry in entries:
        if entry.name in chosen:
            return entry.name
    raise BadInput(
        f"{where}: the reference, {format_value(given)}, is left out here. Keep it in `only`, or choose another."
    )
