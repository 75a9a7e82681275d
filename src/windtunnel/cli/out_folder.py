"""Looks after --out: it must be writable, and no file of the user's may be overwritten or removed."""

import json
import os
from pathlib import Path

from windtunnel.cli.pipeline import remove_traces
from windtunnel.config.errors import BadInput
from windtunnel.models.saved import read_note
from windtunnel.training.job import WEIGHTS

_RESULTS = (
    *("plan.json", "summary.json", "metrics.json", "profiles.json", "claims.json"),
    *("trials.csv", "curves.csv", "report.md", "report.html"),
)


def check_for_results(out: Path) -> None:
    """A folder with our plan, which is written first, holds our results."""
    _check(out, [] if _is_ours(out / "plan.json") else [out / name for name in _RESULTS])


def clear_results(out: Path) -> None:
    """Their trials stay in the store."""
    from windtunnel.report.write import remove_figures
    from windtunnel.study.results import our_trials

    if not _is_ours(out / "plan.json"):
        return
    for path, _ in our_trials(out / "trials"):
        path.unlink()
    remove_figures(out)
    remove_traces(out)
    for name in reversed(_RESULTS):
        (out / name).unlink(missing_ok=True)


def check_for_trial(out: Path) -> None:
    trial, weights = out / "trial.json", out / WEIGHTS
    _check(out, [] if _is_ours(trial) else [trial, *([] if read_note(weights) else [weights])])


def _check(out: Path, not_ours: list[Path]) -> None:
    existing = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise BadInput(f"--out is {out}, but {existing} is not a folder that you can write to. Choose another.")
    if taken := [str(path) for path in not_ours if os.path.lexists(path)]:
        raise BadInput(
            f"This would overwrite {', '.join(taken)}, which Windtunnel does not know as its own. "
            "Give --out another folder, or move what is there."
        )


def _is_ours(path: Path) -> bool:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and {"format", "machine"} <= content.keys()
