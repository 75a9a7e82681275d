"""`windtunnel compare` judges any commands, or one command at several git revisions, in interleaved rounds."""

from pathlib import Path
from typing import Annotated

import typer

from windtunnel.cli import options
from windtunnel.cli.judge import read_fail_on
from windtunnel.cli.run import run_plan
from windtunnel.measure.probe import probe
from windtunnel.pipeline.out_folder import check_for_results
from windtunnel.pipeline.workloads import make_plan
from windtunnel.system.project import Project


def compare(
    commands: Annotated[
        list[str],
        typer.Argument(metavar="'COMMAND'...", help="Each in quotes. The first is the reference.", show_default=False),
    ],
    minimize: options.Minimize = None,
    maximize: options.Maximize = None,
    tolerance: options.Tolerance = None,
    repeats: options.Repeats = None,
    names: Annotated[
        list[str] | None,
        typer.Option("--name", metavar="NAME", help="Name a command in the results. Give it once for each, in order."),
    ] = None,
    revisions: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="A B", help="Run one command at these two git revisions. The first is the reference."),
    ] = None,
    inputs: options.Inputs = None,
    timeout: options.Timeout = None,
    fail_on: options.FailOn = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("-S", "--set-param", metavar="KEY=VALUE", help="Set a parameter, such as verdict.margin=0.05."),
    ] = None,
    out: options.Out = Path("results"),
    fresh: options.Fresh = False,
) -> None:
    """Judge which of your commands is faster, and whether it keeps a metric.

    In a command, {seed} is the round's seed and {out} is a new folder for the trial. params.yaml is not read.
    With --fail-on, the default of --repeats is auto.
    """
    from windtunnel.workloads.script.comparison import comparison_study

    failing = read_fail_on(fail_on)
    check_for_results(out)
    project = Project.here()
    study = comparison_study(commands, names or (), revisions or (), project)
    if failing:  # three noisy rounds could leave even a large regression unresolved, and so let it pass
        overrides = ["repeats=auto", *(overrides or ())]
    params = options.script_params(
        None, overrides or (), minimize, maximize, tolerance, repeats, timeout, inputs or (), study.name
    )
    run_plan(make_plan(params, probe(), project, study), project, out, fresh, failing)
