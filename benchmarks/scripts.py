r"""What `windtunnel tune` gains on unchanged scripts, beside torch.compile on all of them.

    python benchmarks/scripts.py commands.json [--only NAME...] [--contenders tune compile] [--out DIR]

The file is a list of scripts, which are measured where they lie. `folder` is relative to the file. `minimize` or
`maximize`, `tolerance` and `repeats` are optional, and are passed to `tune`:

    [{"name": "gpt", "folder": "gpt", "command": "python train.py --steps 2000", "minimize": "val loss (\\S+)"}]

Each ratio of `tune` is over the script as written, in the round with the same seed. A script for which `tune` says to
run it as written counts as exactly 1. `compile` is one run with train.compile=true and an empty cache. A host's speed
changes within minutes, so its ratio is over the last run as written: that of `tune`'s last round, or else a new one.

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
from datetime import UTC, datetime
from itertools import product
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
CONTENDERS = ("tune", "compile")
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


def ratios_by_seed(own: Sequence[Trial], reference: Sequence[Trial]) -> dict[str, list[float]]:
    return ratios([(ours, theirs) for ours in own for theirs in reference if ours.seed == theirs.seed])


def ratios(pairs: Sequence[tuple[Trial, Trial]]) -> dict[str, list[float]]:
    """The second of each pair is the script as written."""
    pairs = [pair for pair in pairs if all(trial.status == "ok" for trial in pair)]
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
        tried = {name: ratios_by_seed(own, reference)["total_time"] for name, own in sorted(trials.items())}
        gains = ", ".join(f"{name} {geometric_mean([rounds])}" for name, rounds in tried.items() if rounds)
        remark = f"run it as written; not confirmed: {gains}"
        return ratios_by_seed(reference, reference) | unchanged | {"remark": remark}
    switches = " ".join(f"{key.removeprefix('train.')}={value}" for key, value in record["overrides"].items())
    verdict = results.summary.variant(record["chosen"]).metric_verdict
    return ratios_by_seed(trials[record["chosen"]], reference) | {
        "remark": f"{switches}; {f'metric {verdict}' if verdict else 'no metric'}"
    }


def last_as_written(trials: Sequence[Trial], since: datetime) -> Trial | None:
    started = {datetime.fromisoformat(one.origin.started): one for one in trials if one.variant == REFERENCE}
    return started[max(started)] if started and max(started) >= since else None


def blanket_compile(script: Script, out: Path, since: datetime) -> dict[str, Any]:
    """`out` may hold the results of `tune`. Its trials from before `since` are too old to compare with."""
    project, command = Project(script.folder, script.folder), shlex.join(shlex.split(script.command))
    metric = script.minimize, script.maximize, script.tolerance
    params = script_params(command, ["measure.warm_up=false"], *metric, "1", str(FIRST_TIMEOUT))

    def run(name: str, overrides: dict[str, Any]) -> Trial:
        study = Study("blanket-compile", "How fast is it?", name, False, (Entry(name, overrides, {}),))
        return stages.train(make_plan(params, probe(), project, study), project, fresh=True)[0]

    earlier = read_results(out).trials if (out / "summary.json").exists() else ()
    reference = last_as_written(earlier, since) or run(REFERENCE, {})
    own = run("compile", {"train.compile": True})
    reasons = [outcome.reason for outcome in switch_outcomes(own) if not outcome.acted]
    remark = own.status if own.status != "ok" else next(iter(reasons), "")
    return ratios([(own, reference)]) | {"remark": remark[:100]}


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
    for contender in CONTENDERS:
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
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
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
    began = datetime.now(UTC)
    measure: dict[str, Callable[[Script], dict[str, Any]]] = {
        "tune": lambda script: tune(script, out / script.name),
        "compile": lambda script: blanket_compile(script, out / script.name, began),
    }
    for script, contender in product(scripts, CONTENDERS):
        if contender in options.contenders and (options.only is None or script.name in options.only):
            print(f"\n{script.name}: {contender}", flush=True)
            result = Result(script=script.name, contender=contender, hardware=hardware, **measure[contender](script))
            with log.open("a") as file:
                file.write(f"{result.model_dump_json()}\n")
    print(*table([Result.model_validate_json(line) for line in log.read_text().splitlines()], names), sep="\n")


if __name__ == "__main__":
    with plain_errors():
        main()
