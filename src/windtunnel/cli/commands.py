"""The commands that train."""

import json
import os
import shutil
from pathlib import Path
from typing import Annotated

import typer

from windtunnel.cli import pipeline
from windtunnel.cli.announce import announce
from windtunnel.config.errors import BadInput
from windtunnel.config.files import write_atomically
from windtunnel.config.load import load_params
from windtunnel.config.project import Project
from windtunnel.data.catalog import prepare
from windtunnel.data.choose import resolve_data
from windtunnel.measure.probe import probe
from windtunnel.models.choose import expectations
from windtunnel.study.planner import SINGLE, applying_to_file, make_plan
from windtunnel.study.store import Store
from windtunnel.training.job import WEIGHTS

Overrides = Annotated[
    list[str] | None,
    typer.Option("-S", "--set-param", metavar="KEY=VALUE", help="Override a key of params.yaml. Repeatable."),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Measure again, whatever is stored.")]


def check_writable(out: Path) -> None:
    """Before the training, not after it."""
    existing = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise BadInput(f"--out is {out}, but {existing} is not a folder that you can write to. Choose another.")


def run(overrides: Overrides = None, out: Out = Path("results"), fresh: Fresh = False) -> None:
    """Run the study and write its report, without DVC or git."""
    check_writable(out)
    project = Project.here()
    plan = applying_to_file(make_plan(load_params(project, overrides or ()), probe(), project), project)
    announce(plan)
    pipeline.download(pipeline.wanted_data(plan), project)
    trials = pipeline.train(plan, project, fresh)
    pipeline.report(plan, trials, project, out, fresh)
    pipeline.require_success(trials)


def train(out: Out, overrides: Overrides = None, fresh: Fresh = False) -> None:
    """Train one trial of params.yaml into DIR/trial.json and DIR/model.safetensors."""
    check_writable(out)
    project = Project.here()
    params = load_params(project, overrides or ()).model_copy(update={"repeats": 1})
    plan = make_plan(params, probe(), project, SINGLE)
    announce(plan)
    pipeline.download(pipeline.wanted_data(plan), project)
    # Only the same command again takes its trial from the store; a new folder asks for a new trial.
    (trial,) = pipeline.train(plan, project, fresh or not (out / "trial.json").exists())
    weights = Store(project).trials.folder(trial.id) / WEIGHTS
    if trial.status == "ok" and not weights.exists():  # deleted to free space
        (trial,) = pipeline.train(plan, project, fresh=True)
        weights = Store(project).trials.folder(trial.id) / WEIGHTS
    out.mkdir(parents=True, exist_ok=True)
    if weights.exists():
        shutil.copyfile(weights, out / WEIGHTS)
    elif (out / "trial.json").exists():
        (out / WEIGHTS).unlink(missing_ok=True)  # an earlier trial's, which the store still has
    write_atomically(out / "trial.json", trial.model_dump_json(indent=1))
    pipeline.require_success([trial])
    print(f"Wrote {out / 'trial.json'} and {out / WEIGHTS}")


def data(
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Download or import the data, check it and describe it."""
    project = Project.here()
    params, machine = load_params(project, overrides or ()), probe()
    config = resolve_data(params.data, machine, project, expectations(params.model, bool(machine.gpus), project))
    info = prepare(config.source, project).info
    if as_json:
        print(json.dumps(info.model_dump(), indent=1))
    else:
        print(f"{info.name}: {info.train:,} training and {info.test:,} test images of {info.size} px")
        print(f"classes: {', '.join(info.classes)}\ndigest: {info.digest}")


def show(
    out: Annotated[Path, typer.Argument(metavar="DIR", help="A results folder.")] = Path("results"),
) -> None:
    """Print the verdicts of a finished run."""
    pipeline.show(out)
