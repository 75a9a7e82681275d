"""`windtunnel tune`: search with short probes, then confirm the finalists with whole runs."""

import math
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from windtunnel.cli import options
from windtunnel.cli.judge import exit_on_verdicts, read_fail_on
from windtunnel.config.load import load_params, parse_overrides
from windtunnel.measure.probe import probe
from windtunnel.pipeline.out_folder import check_out
from windtunnel.study.results.own_files import STUDY_FILES, TUNE_FILES
from windtunnel.system.command_line import conceal_command
from windtunnel.system.errors import BadInput
from windtunnel.system.project import Project
from windtunnel.system.redaction import hide

EXAMPLE = "windtunnel tune -- python train.py"


def tune(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- COMMAND...]", help="Such as: -- python train.py", show_default=False),
    ] = None,
    minimize: options.Minimize = None,
    maximize: options.Maximize = None,
    tolerance: options.Tolerance = None,
    repeats: options.Repeats = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Name the script as written in the results.")
    ] = None,
    inputs: options.Inputs = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="SECONDS", help="Give up on a script that takes longer. Default: 600.")
    ] = None,
    fail_on: options.FailOn = None,
    overrides: options.Overrides = None,
    out: options.Out = Path("results/tune"),
    start: Annotated[
        str | None,
        typer.Option(metavar="VARIANT", help="For the classifier: start from this variant of the study."),
    ] = None,
    minutes: Annotated[float, typer.Option(help="The probes' time budget. Whole runs are timed apart.")] = 8.0,
    max_memory: Annotated[
        float | None, typer.Option(metavar="GIB", help="For the classifier: the most GPU memory of a process.")
    ] = None,
    finalists: Annotated[int, typer.Option(min=1, help="The most configs to confirm with whole runs.")] = 3,
    fresh: options.Fresh = False,
) -> None:
    """Find the speed-ups that pay for your script or the classifier, and confirm them on whole runs.

    With a command, params.yaml is not read. Without one, it tunes what params.yaml describes.
    """
    failing, project = read_fail_on(fail_on), Project.here()
    for option, value in (("--minutes", minutes), ("--max-memory", max_memory)):
        if value is not None and not 0 < value < math.inf:
            raise BadInput(f"{option} is {value}; it takes a number above 0.")
    check_out(out, (*STUDY_FILES, *TUNE_FILES))
    if command:
        given = (minimize, maximize, tolerance, repeats, timeout, inputs or ())
        params = options.script_params(_command_text(command), overrides or (), *given, study="tune")
    else:
        for_a_command = {"--minimize": minimize, "--maximize": maximize, "--tolerance": tolerance}
        for_a_command |= {"--timeout": timeout, "--name": name, "--input": inputs[0] if inputs else None}
        _refuse(for_a_command, f"needs a command. Put it after --, as in: {EXAMPLE}")
        params = load_params(project, [*(overrides or ()), *([] if repeats is None else [f"repeats={repeats}"])])

    if params.script.command is None:
        from windtunnel.cli.tuning.classifier import tune_classifier

        tune_classifier(params, probe(), project, out, minutes, finalists, fresh, start, max_memory)
    else:
        from windtunnel.cli.tuning.script import FINALIST, tune_script

        _refuse({"--start": start, "--max-memory": max_memory}, "serves only the built-in classifier. Leave it out.")
        if name is not None and (not name.strip() or not name.isprintable() or name.startswith(FINALIST)):
            raise BadInput(f"--name is {name!r}. Give a printable name that does not start with {FINALIST}.")
        chooses_rounds = bool(command) and repeats is None and "repeats" not in parse_overrides(overrides or ())
        tune_script(params, probe(), project, out, minutes, finalists, fresh, name and hide(name), chooses_rounds)
    if failing:
        _exit_on_finalists(failing, out)


def _command_text(words: list[str]) -> str:
    if len(words) == 1 and " " in words[0] and not os.path.exists(words[0]):  # noqa: PTH110
        raise BadInput(f"Write the command without quotes around it, as in: {EXAMPLE}")
    return conceal_command(shlex.join(words))


def _refuse(given: Mapping[str, object], reason: str) -> None:
    for option, value in given.items():
        if value is not None:
            raise BadInput(f"{option} {reason}")


def _exit_on_finalists(failing: list[str], out: Path) -> None:
    from windtunnel.study.results.folder import read_results
    from windtunnel.study.verdicts.winner import rivals

    if (out / "summary.json").exists():  # without a finalist there is no verdict
        exit_on_verdicts(failing, rivals(read_results(out).summary))
