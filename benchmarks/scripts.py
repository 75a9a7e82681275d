r"""What `windtunnel tune` gains on unchanged scripts, beside torch.compile on all of them.

    python benchmarks/scripts.py commands.json [--only NAME...] [--compile-repeats 3] [--out DIR]

The file is a list of scripts, which are measured where they lie. `folder` is relative to the file. `minimize` or
`maximize`, `tolerance` and `repeats` are optional, and are passed to `tune`:

    [{"name": "gpt", "folder": "gpt", "command": "python train.py --steps 2000", "minimize": "val loss (\\S+)"}]

Each ratio is over the script as written, in the round with the same seed. A script for which `tune` says to run it as
written counts as exactly 1. `compile` is train.compile=true, with an empty cache. Its runs follow those of `tune`, and
are not interleaved with the reference's.

Every result is appended to results.jsonl in --out as soon as it is known. The table has the latest of each, also from
earlier runs, so a long list can be measured in parts. `--only` without a name prints just the table.
"""

import argparse
import json
import math
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from scipy import stats

from windtunnel.cli.console import plain_errors
from windtunnel.cli.options import script_params
from windtunnel.cli.tuning.script import FIRST_TIMEOUT, REFERENCE
from windtunnel.config.fields import Frozen
from windtunnel.measure.probe import probe
from windtunnel.pipeline import stages
from windtunnel.pipeline.workloads import make_plan
from windtunnel.study.planning.variants import Entry, Study
from windtunnel.study.results.folder import read_results
from windtunnel.study.store.records import Trial
from windtunnel.study.verdicts.intervals import Differences
from windtunnel.system.errors import BadInput
from windtunnel.system.project import Project
from windtunnel.workloads.script.verdicts import switch_outcomes, training_of

TARGETS = {"steps_per_second": 2.5, "total_time": 1.7}  # for the geometric means of `tune`
UNCHANGED = [1.0, 1.0]  # the ratios of a script to itself, which have no spread


class Script(Frozen):
    name: str
    folder: Path
    command: str
    minimize: str | None = None
    maximize: str | None = None
    tolerance: str | None = None
    repeats: int | None = None


class Result(Frozen):
    """A contender's speed-up over the script as written, in each round. It has none if it failed."""

    script: str
    contender: str
    hardware: str
    steps_per_second: list[float] = []
    total_time: list[float] = []
    seconds_as_written: list[float] = []
    remark: str = ""


def ratios(own: Sequence[Trial], reference: Sequence[Trial]) -> dict[str, list[float]]:
    by_seed = {trial.seed: trial for trial in reference if trial.status == "ok"}
    pairs = [(trial, by_seed[trial.seed]) for trial in own if trial.status == "ok" and trial.seed in by_seed]
    rates = [[training and training.steps_per_second for training in map(training_of, pair)] for pair in pairs]
    return {
        "steps_per_second": [ours / theirs for ours, theirs in rates if ours and theirs],
        "total_time": [theirs.seconds.total / ours.seconds.total for ours, theirs in pairs],
        "seconds_as_written": [theirs.seconds.total for _, theirs in pairs],
    }


def tune(script: Script, out: Path) -> dict[str, Any]:
    given = script.model_dump(exclude={"name", "folder", "command"}, exclude_none=True)
    words = [f"--{option}={value}" for option, value in (given | {"out": out}).items()]
    command = [sys.executable, "-P", "-m", "windtunnel", "tune", *words, "--", *shlex.split(script.command)]
    if status := subprocess.run(command, cwd=script.folder, check=False).returncode:
        return {"remark": f"failed with status {status}"}
    return outcome_of_tune(out)


def outcome_of_tune(out: Path) -> dict[str, Any]:
    record, unchanged = json.loads((out / "tune.json").read_text()), dict.fromkeys(TARGETS, UNCHANGED)
    if not (out / "summary.json").exists():
        return unchanged | {"remark": "run it as written: no probe was faster"}
    results = read_results(out)
    trials: dict[str, list[Trial]] = {}
    for trial in results.trials:
        trials.setdefault(trial.variant, []).append(trial)
    reference = trials.pop(REFERENCE)
    if record["chosen"] is None:
        tried = {name: ratios(own, reference)["total_time"] for name, own in sorted(trials.items())}
        gains = ", ".join(f"{name} {geometric_mean([rounds])}" for name, rounds in tried.items() if rounds)
        return ratios(reference, reference) | unchanged | {"remark": f"run it as written; not confirmed: {gains}"}
    switches = " ".join(f"{key.removeprefix('train.')}={value}" for key, value in record["overrides"].items())
    verdict = results.summary.variant(record["chosen"]).metric_verdict
    return ratios(trials[record["chosen"]], reference) | {
        "remark": f"{switches}; {f'metric {verdict}' if verdict else 'no metric'}"
    }


def blanket_compile(script: Script, repeats: str) -> dict[str, Any]:
    """The reference has a study of its own, so that the trials which `tune` stored serve without re-timing."""
    project, command = Project(script.folder, script.folder), shlex.join(shlex.split(script.command))
    metric = script.minimize, script.maximize, script.tolerance
    params = script_params(command, ["measure.warm_up=false"], *metric, repeats, str(FIRST_TIMEOUT))

    def trials_of(name: str, overrides: dict[str, Any]) -> list[Trial]:
        study = Study("blanket-compile", "How fast is it?", name, False, (Entry(name, overrides, {}),))
        return stages.train(make_plan(params, probe(), project, study), project)

    reference, own = trials_of(REFERENCE, {}), trials_of("compile", {"train.compile": True})
    remarks: list[str] = [trial.status for trial in own if trial.status != "ok"]
    remarks += [outcome.reason for trial in own for outcome in switch_outcomes(trial) if not outcome.acted]
    return ratios(own, reference) | {"remark": remarks[0][:100] if remarks else ""}


def geometric_mean(scripts: Sequence[Sequence[float]]) -> str:
    """Give the mean of these scripts' ratios, with Welch's 95% interval. It says nothing of other scripts."""
    logs = [Differences.of([math.log(ratio) for ratio in rounds]) for rounds in scripts]
    mean = sum(one.mean for one in logs) / len(logs)
    if any(one.count < 2 for one in logs):
        return f"{math.exp(mean):.2f}x (one round)"
    variances = [one.spread**2 / one.count for one in logs]
    if not any(variances):
        return f"{math.exp(mean):.2f}x"
    freedom = sum(variances) ** 2 / sum(own**2 / (one.count - 1) for own, one in zip(variances, logs, strict=True))
    reach = stats.t.ppf(0.975, freedom) * math.sqrt(sum(variances)) / len(logs)
    return f"{math.exp(mean):.2f}x ({math.exp(mean - reach):.2f} to {math.exp(mean + reach):.2f})"


def table(results: Sequence[Result], names: Sequence[str]) -> list[str]:
    latest = {(result.contender, result.script): result for result in results}
    lines = []
    for contender in ("tune", "compile"):
        own = [latest[contender, name] for name in names if (contender, name) in latest]
        timed = [result for result in own if result.steps_per_second]
        hardware = ", ".join(sorted({result.hardware for result in own})) or "nothing yet"
        lines += ["", f"{contender}, on {hardware}", _row("", "steps a second", "total time")]
        for result in own:
            cells = [geometric_mean([getattr(result, key)]) if result in timed else "-" for key in TARGETS]
            lines.append(_row(result.script, *cells, result.remark))
        if timed:
            cells = [geometric_mean([getattr(result, key) for result in timed]) for key in TARGETS]
            lines.append(_row("geometric mean", *cells, f"of {len(timed)} of the {len(names)} scripts"))
        if contender == "tune":
            lines.append(_row("target", *(f"{target}x" for target in TARGETS.values())))
    return lines


def _row(*cells: str) -> str:
    return "".join(f"{cell:24}" for cell in cells).rstrip()


def read_scripts(file: Path) -> list[Script]:
    try:
        scripts = TypeAdapter(list[Script]).validate_json(file.read_bytes())
    except ValidationError as error:
        raise BadInput(f"{file} is not a list of scripts as --help describes it. {error}") from None
    return [script.model_copy(update={"folder": (file.parent / script.folder).resolve()}) for script in scripts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--only", nargs="*", metavar="NAME", help="measure only these scripts")
    parser.add_argument("--compile-repeats", default="3", help="rounds of torch.compile; 0 leaves it out")
    parser.add_argument("--out", type=Path, default=Path("results/scripts"))
    options = parser.parse_args()
    scripts, out = read_scripts(options.file), options.out.resolve()
    names = [script.name for script in scripts]
    if unknown := set(options.only or ()) - set(names):
        raise BadInput(f"{options.file} has no script {min(unknown)}. It has {', '.join(names)}.")
    os.environ["WINDTUNNEL_DEFER_TRACKING"] = "1"
    machine, log = probe(), out / "results.jsonl"
    hardware = f"{machine.gpus[0].name if machine.gpus else machine.cpu} with {machine.cores} cores"
    out.mkdir(parents=True, exist_ok=True)
    log.touch()
    contenders: dict[str, Callable[[Script], dict[str, Any]]] = {"tune": lambda script: tune(script, out / script.name)}
    if options.compile_repeats != "0":
        contenders["compile"] = lambda script: blanket_compile(script, options.compile_repeats)
    for script in scripts:
        for contender, measure in contenders.items():
            if options.only is None or script.name in options.only:
                print(f"\n{script.name}: {contender}", flush=True)
                result = Result(script=script.name, contender=contender, hardware=hardware, **measure(script))
                with log.open("a") as file:
                    file.write(f"{result.model_dump_json()}\n")
    print(*table([Result.model_validate_json(line) for line in log.read_text().splitlines()], names), sep="\n")


if __name__ == "__main__":
    with plain_errors():
        main()
