"""Finds study files, and reads one together with those that it extends. `variants` then expands it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from windtunnel.config.load import CONFIG_KEYS, is_placeholder, known_keys, read_mapping
from windtunnel.config.presets import PRESETS
from windtunnel.config.resolved import PLACEHOLDERS
from windtunnel.system.environment import PACKAGE
from windtunnel.system.errors import BadInput, suggest
from windtunnel.system.project import Project

Reader = Callable[[Path], dict[Any, Any]]
SCALES = ("brief", "full")
MOST_EXTENDED = 10
_RUN_KEYS = ("repeats", "measure.profile", "measure.warm_up", "tracking.log_model")
# A wheel has the studies inside the package; a checkout has them beside src/.
_PACKAGED = PACKAGE / "studies" if (PACKAGE / "studies").is_dir() else PACKAGE.parents[1] / "studies"


class _Section(BaseModel):
    """A mapping in a study file. Each field's description completes the message "KEY takes ..."."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    @classmethod
    def parse(cls, given: dict[Any, Any], what: str, where: str) -> Self:
        """A key that is left empty counts as absent."""
        fields = cls.model_fields
        filled = {key: value for key, value in given.items() if value is not None or key not in fields}
        try:
            return cls.model_validate(filled)
        except ValidationError as error:
            key = str(next(iter(error.errors()[0]["loc"]), ""))
        if key in fields:
            raise BadInput(f"{where}: {key} takes {fields[key].description}.")
        raise BadInput(f"{where}: {what} has no key {key}; it has {', '.join(fields)}.{suggest(key, fields)}")

    def over(self, below: Self) -> Self:
        """Put this section's keys over those of the one that it extends. Mappings are merged key by key."""
        update = {}
        for key in self.model_fields_set:
            value = getattr(self, key)
            update[key] = getattr(below, key) | value if isinstance(value, dict) and key != "reference" else value
        return below.model_copy(update=update)


_BASE = "overrides, as in {model.name: resnet18}"
_ONLY = "a list of variants' names or levels, as in [{train.batch_size: 64}]"


class Scale(_Section):
    """What `scale=brief` or `scale=full` changes in a study."""

    base: dict[Any, Any] = Field(default={}, description=_BASE)
    only: list[Any] | None = Field(default=None, description=_ONLY)
    # `read_study` turns each into a selector and its overrides.
    exceptions: list[Any] = Field(
        default=[], description="a list of selectors with overrides, as in [{of: plain, data.fraction: 0.5}]"
    )
    run: dict[Any, Any] = Field(
        default={}, description="keys that hold for the whole run, as in {measure.profile: false}"
    )


class StudyFile(_Section):
    """The keys of a study file, which docs/study-files.md explains."""

    question: str = Field(default="Which variant is fastest, and does it train as well?", description="a sentence")
    source: str | None = Field(default=None, description="the author and title")
    notes: list[str] = Field(
        default=[], description="a list of sentences. Put quotes around one that has a colon in it"
    )
    extends: str | None = Field(default=None, description="another study's name or path")
    base: dict[Any, Any] = Field(default={}, description=_BASE)
    reference: Any = None
    variants: dict[Any, Any] = Field(
        default={}, description="names with their overrides, as in {plain: {train.amp: off}}"
    )
    grid: dict[Any, Any] = Field(default={}, description="keys with their values, as in {train.batch_size: [64, 256]}")
    beside_grid: dict[Any, Any] = Field(
        default={}, description="names with their overrides, as in {tuned: {train.amp: auto}}"
    )
    only: list[Any] | None = Field(default=None, description=_ONLY)
    within: list[Any] = Field(default=[], description="a list of the grid's keys, as in [model.name]")
    ladder: bool = Field(default=False, description="true or false")
    several_gpus_only: list[Any] = Field(default=[], description="a list of variants' names")
    about_gpus: bool = Field(default=False, description="true or false")
    tolerates: list[Literal["out_of_memory", "diverged"]] = Field(
        default=[], description="a list of out_of_memory and diverged"
    )
    # `read_study` turns each value into a `Scale`.
    scales: dict[Any, Any] = Field(
        default={}, description="brief or full with what each changes, as in {brief: {base: {train.epochs: 1}}}"
    )
    claims: list[Any] = Field(default=[], description="a list of claims")


def study_files(project: Project) -> dict[str, Path]:
    """List the studies by name. A project's own hides a packaged one. A file starting with _ is only for extending."""
    found = {path.stem: path for folder in (_PACKAGED, project.find("studies")) for path in folder.glob("[!_.]*.y*ml")}
    return dict(sorted(found.items()))


def find_study(name: str, project: Project, key: str = "study", beside: Path | None = None) -> Path:
    places = [beside.parent / given for given in (f"{name}.yaml", name)] if beside else []
    try:
        places += map(project.find, (f"studies/{name}.yaml", f"studies/{name}.yml", f"studies/{name}", name))
        for path in (*places, _PACKAGED / f"{name}.yaml"):
            if path.is_file() and not (beside and path.samefile(beside)):
                return path
    except (OSError, RuntimeError, ValueError):  # too long a name, an unknown ~user, a NUL
        pass
    hint = suggest(name, study_files(project))
    raise BadInput(f"{key} is {name}; it takes a file's path, or a name that `windtunnel studies` lists.{hint}")


def read_study(path: Path, project: Project, read: Reader = read_mapping, depth: int = 0) -> StudyFile:
    """Check the file's keys, and put them over those of the study that it extends."""
    own = StudyFile.parse(read(path), "a study", path.name)
    if "preset" in own.grid:
        raise BadInput(f"{path.name}, grid: a preset can't be a grid's key. Give each preset a variant of its own.")
    checked = {
        "base": read_overrides(own.base, f"{path.name}, base"),
        "grid": read_overrides(own.grid, f"{path.name}, grid"),
        "scales": {name: _read_scale(name, given, path.name) for name, given in own.scales.items()},
    }
    own = own.model_copy(update=checked)
    if own.extends is None:
        return own
    if depth >= MOST_EXTENDED:
        raise BadInput(f"{path.name} extends itself, or a chain of more than {MOST_EXTENDED} studies. Shorten it.")
    below = read_study(find_study(own.extends, project, f"{path.name}: extends", path), project, read, depth + 1)
    scales = {name: scale.over(below.scales.get(name, Scale())) for name, scale in own.scales.items()}
    return own.model_copy(update={"scales": scales, "notes": own.notes + below.notes}).over(below)


def read_overrides(given: Any, where: str) -> dict[str, Any]:
    """Return the overrides by dotted key. `preset` stands for several, and the keys beside it replace those."""
    if not isinstance(given, dict | None):
        raise BadInput(f"{where} takes overrides, as in {{train.amp: off}}.")
    own = dict(given or {})
    preset = _preset(own.pop("preset"), where) if "preset" in own else {}
    overrides = preset | known_keys(own, where)
    if isinstance(overrides.get(PLACEHOLDERS), dict):  # one key each, so that they add up and can be a grid's factors
        overrides |= {f"{PLACEHOLDERS}.{name}": value for name, value in overrides.pop(PLACEHOLDERS).items()}
    for key in overrides:
        if key not in CONFIG_KEYS and not is_placeholder(key):
            raise BadInput(f"{where}: {key} holds for the whole run. Set it in params.yaml or with -S.")
    return overrides


def _preset(name: Any, where: str) -> dict[str, Any]:
    if not isinstance(name, str) or name not in PRESETS:
        raise BadInput(f"{where}: preset takes one of {', '.join(PRESETS)}.{suggest(str(name), PRESETS)}")
    return PRESETS[name]


def _read_scale(name: Any, given: Any, file: str) -> Scale:
    where = f"{file}, scale {name}"
    if name not in SCALES:
        raise BadInput(f"{file}: there is no scale {name}; there are {' and '.join(SCALES)}.")
    if not isinstance(given, dict | None):
        raise BadInput(f"{where} takes base, exceptions, only and run, as in {{base: {{train.epochs: 1}}}}.")
    scale = Scale.parse(given or {}, "a scale", where)
    base, run = read_overrides(scale.base, f"{where}, base"), known_keys(scale.run, f"{where}, run")
    for key in run:
        if key not in _RUN_KEYS:
            raise BadInput(f"{where}: run takes {', '.join(_RUN_KEYS)}, not {key}. Other overrides go in base.")
    exceptions = [_read_exception(exception, f"{where}, exceptions") for exception in scale.exceptions]
    return scale.model_copy(update={"base": base, "exceptions": exceptions, "run": run})


def _read_exception(given: Any, where: str) -> tuple[Any, dict[str, Any]]:
    if not isinstance(given, dict) or given.get("of") is None:
        raise BadInput(f"{where}: each takes `of` and overrides, as in {{of: plain, data.fraction: 0.5}}.")
    return given["of"], read_overrides({key: value for key, value in given.items() if key != "of"}, where)
