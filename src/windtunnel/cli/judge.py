"""`windtunnel judge`: verdicts for a table of trials, or for one run against another, from their stored results."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from windtunnel.cli.options import FailOn
from windtunnel.system.errors import BadInput
from windtunnel.system.project import Project

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from windtunnel.study.verdicts.options import Options
    from windtunnel.study.verdicts.summary import Comparison

FAILING_VERDICTS = ("slower", "lost", "unresolved")
VERDICT_FAILED = 3  # the exit status


def judge(
    first: Annotated[
        str,
        typer.Argument(
            metavar="A",
            help="A results folder, a DVC experiment, a git revision, or a table with the columns variant, seed, "
            "seconds and a metric.",
        ),
    ],
    second: Annotated[
        str | None, typer.Argument(metavar="[B]", help="A folder, experiment or revision to compare with the first.")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variant that the others are compared with.")
    ] = None,
    minimize: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Judge this column, in which lower is better, such as a loss.")
    ] = None,
    maximize: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Judge this column, in which higher is better. Default: accuracy, if any."),
    ] = None,
    tolerance: Annotated[
        str | None,
        typer.Option(
            metavar="AMOUNT",
            help="How much worse the metric may be and still count as kept: 0.02 in the column's own units, or 2% of "
            "the reference's mean. Default: the run's, else 1%, or one point of accuracy.",
        ),
    ] = None,
    accuracy_loss: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="The tolerance for accuracy in percentage points: 1% or 0.01 is one point."),
    ] = None,
    margin: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="Times this close count as the same. Default: the run's, else 3%."),
    ] = None,
    sequential: Annotated[
        bool | None,
        typer.Option("--sequential/--fixed", help="Whether rounds were added until the result looked clear."),
    ] = None,
    retime: Annotated[
        bool,
        typer.Option(
            "--retime", help="Run the first epochs of both runs' trials again, which a verdict on time needs."
        ),
    ] = False,
    fail_on: FailOn = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, shaped as summary.json.")] = False,
) -> None:
    """Say whether one experiment or run beats another, or give verdicts on a table of trials."""
    from windtunnel.pipeline.experiments.cached import results_of

    options = _options(minimize, maximize, tolerance, accuracy_loss, margin, sequential)
    failing = read_fail_on(fail_on)
    if second is not None:
        if reference is not None:
            raise BadInput("With two runs, the first is the reference: leave out --reference.")
        comparisons = _judge_runs(first, second, options, retime, as_json)
    elif retime:
        raise BadInput("--retime compares the times of two runs. Name a second one, or leave it out.")
    else:
        with results_of(first, Project.here()) as path:
            comparisons = _judge_table(path / "trials.csv" if path.is_dir() else path, reference, options, as_json)
    if "lost" in failing and comparisons and all(one.metric_verdict is None for one in comparisons):
        raise BadInput(
            "--fail-on lost needs a metric, and there are only times. "
            "Leave lost out, or name a table's column with --minimize or --maximize."
        )
    exit_on_verdicts(failing, comparisons)


def _judge_table(table: Path, reference: str | None, options: "Options", as_json: bool) -> list["Comparison"]:
    from windtunnel.study.verdicts.tables.judge import judge_groups, merge_groups
    from windtunnel.study.verdicts.winner import rivals

    groups = judge_groups(table, reference, options)
    if as_json:
        typer.echo(merge_groups(groups).model_dump_json(indent=1))
    else:
        from windtunnel.report.terminal import print_verdicts

        for number, group in enumerate(groups):
            if number:
                typer.echo()
            print_verdicts(group)
    return [variant for group in groups for variant in rivals(group)]


def _judge_runs(first: str, second: str, options: "Options", run_again: bool, as_json: bool) -> list["Comparison"]:
    from windtunnel.pipeline.experiments.cached import read_run
    from windtunnel.pipeline.experiments.retime import retime, with_stored_retimings
    from windtunnel.report.two_runs import comparison_lines
    from windtunnel.study.verdicts.compare_runs import compare_runs

    project = Project.here()
    a, b = (with_stored_retimings(read_run(name, project), project) for name in (first, second))
    comparison = compare_runs(a, b, options)  # which refuses bad input before anything runs
    if run_again:
        retime(a, b, project)
        comparison = compare_runs(with_stored_retimings(a, project), with_stored_retimings(b, project), options)
    typer.echo(comparison.model_dump_json(indent=1) if as_json else "\n".join(comparison_lines(comparison)))
    return list(comparison.variants)


def _options(
    minimize: str | None,
    maximize: str | None,
    tolerance: str | None,
    accuracy_loss: str | None,
    margin: str | None,
    sequential: bool | None,
) -> "Options":
    from windtunnel.study.verdicts.options import MetricColumn, Options, read_tolerance
    from windtunnel.study.verdicts.tables.csv_reader import column_name

    if minimize is not None and maximize is not None:
        raise BadInput("One metric is judged at a time: give --minimize or --maximize, not both.")
    if tolerance is not None and accuracy_loss is not None:
        raise BadInput("--tolerance and --accuracy-loss set the same limit: give one of them.")
    column = None
    if minimize is not None:
        column = MetricColumn(minimize, "minimize")
    elif maximize is not None:
        column = MetricColumn(maximize, "maximize")
    if column is not None and not column_name(column.name):
        raise BadInput(f"--{column.goal} is {column.name!r}: write the heading of a column, such as val_loss.")
    return Options(
        margin=_share(margin, "--margin"),
        sequential=sequential,
        column=column,
        tolerance=None if tolerance is None else read_tolerance(tolerance),
        accuracy_loss=_share(accuracy_loss, "--accuracy-loss"),
    )


def _share(text: str | None, option: str) -> float | None:
    from windtunnel.study.verdicts.options import read_share

    if text is None:
        return None
    share = read_share(text, option)
    if share == 1 and "%" not in text:
        raise BadInput(f"{option} {text} would be 100%, which everything passes. For one point write 1%.")
    return share


def read_fail_on(text: str | None) -> list[str]:
    """Read the value of --fail-on, before any work is done."""
    if text is None:
        return []
    verdicts = text.lower().replace(",", " ").split()
    if not verdicts or not set(verdicts) <= set(FAILING_VERDICTS):
        raise BadInput(f"--fail-on is {text!r}: write one or more of {','.join(FAILING_VERDICTS)}.")
    return verdicts


def exit_on_verdicts(failing: "Sequence[str]", comparisons: "Iterable[Comparison]") -> None:
    """Exit with status 3 if a verdict on time or on the metric is one that --fail-on names."""
    from windtunnel.report.terminal import printable

    failures, doubts = [], []
    for one in comparisons:
        for what, verdict, bad in (("time", one.time_verdict, "slower"), ("metric", one.metric_verdict, "lost")):
            if verdict in failing:
                failures.append(f"{one.name} ({what} {verdict})")
            elif verdict == "unresolved" and bad in failing and not (what == "time" and one.slowdown_ruled_out):
                doubts.append(f"{one.name} ({what} unresolved)")
    if failures:
        typer.echo(printable(f"Failing because of --fail-on: {', '.join(failures)}."), err=True)
        raise typer.Exit(VERDICT_FAILED)
    if doubts:
        remedy = "More rounds may give one. To fail in this case too, add unresolved to --fail-on."
        typer.echo(printable(f"Passing without a verdict: {', '.join(doubts)}. {remedy}"), err=True)
