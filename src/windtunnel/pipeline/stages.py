"""The stages after planning. DVC's scripts and `windtunnel run` both call these.

Each imports what it needs when it runs: a stage should not pay for MLflow or matplotlib unless it uses them.
Results are written to a draft folder that holds nothing else, and then copied to the folder that the user reads.
"""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import JsonValue

from windtunnel.config.outcome import Status
from windtunnel.config.resolved import Frozen
from windtunnel.launch.job import TRACE
from windtunnel.launch.reservation import Reservation
from windtunnel.pipeline.out_folder import publish
from windtunnel.pipeline.workloads import load_workload
from windtunnel.study.planning.plan import Plan
from windtunnel.study.results.own_files import mark_as_ours
from windtunnel.study.store.records import COMPLETED, Profile, Trial
from windtunnel.study.store.store import Store
from windtunnel.study.workload import Workload
from windtunnel.system.errors import WindtunnelError
from windtunnel.system.project import Project

log = logging.getLogger(__name__)


class Downloads(Frozen):
    """All that a plan needs from outside. DVC downloads again when this changes."""

    workload: str
    needed: JsonValue


def downloads_of(plan: Plan) -> Downloads:
    return Downloads(workload=plan.workload, needed=load_workload(plan.workload).downloads(plan))


def download(downloads: Downloads, project: Project) -> JsonValue:
    return load_workload(downloads.workload).download(downloads.needed, project)


def train(plan: Plan, project: Project, fresh: bool = False) -> list[Trial]:
    """Get the plan's trials from the store or by running them, with progress on the console and in MLflow."""
    from windtunnel.study.running.project_lock import lock_project

    with lock_project(project) as reservation:
        return train_reserved(plan, load_workload(plan.workload), project, reservation, fresh)


def train_reserved(
    plan: Plan,
    workload: Workload,
    project: Project,
    reservation: Reservation,
    fresh: bool = False,
    sitting: str | None = None,
) -> list[Trial]:
    """The same for a command that has locked the project. Plans with one `sitting` share trials without re-timing."""
    from windtunnel.pipeline.announce import announce_work
    from windtunnel.pipeline.progress import ProgressView
    from windtunnel.pipeline.tracking import open_tracker
    from windtunnel.study.running.estimate import remaining_work
    from windtunnel.study.running.schedule import run_rounds
    from windtunnel.study.running.trial_runner import TrialRunner

    plan = workload.choose(plan, project, reservation)
    with open_tracker(project, plan.params) as tracker:
        view = ProgressView(plan, Store(project))
        runner = TrialRunner(plan, workload, project, reservation, (view, tracker), fresh, sitting=sitting)
        remaining = remaining_work(runner)
        announce_work(plan, remaining)
        with view:
            return run_rounds(runner, remaining.failed_before)


def profile(plan: Plan, trials: Sequence[Trial], project: Project, draft: Path, fresh: bool = False) -> list[Profile]:
    """Profile the variants that completed a trial, and copy each profile's trace to draft/traces."""
    from windtunnel.study.running.project_lock import lock_project
    from windtunnel.study.running.trial_runner import TrialRunner

    trained = {trial.variant for trial in trials if trial.status in COMPLETED and plan.params.measure.profile}
    workload = load_workload(plan.workload)
    plan = workload.as_trained(plan, trials)
    with lock_project(project) as reservation:
        runner = TrialRunner(plan, workload, project, reservation, fresh=fresh)
        found = [runner.profile(variant) for variant in plan.variants if variant.name in trained]
    profiles = [record for record in found if record is not None]
    (draft / "traces").mkdir(parents=True, exist_ok=True)
    for record in profiles:
        if record.error:
            log.warning("%s could not be profiled. %s", record.variant, record.error)
    return [_with_trace(record, runner.store, draft) for record in profiles]


def _with_trace(record: Profile, store: Store, draft: Path) -> Profile:
    stored = store.profiles.folder(record.id) / TRACE
    if not stored.exists():
        return record
    readable = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in record.variant[:60])
    name = f"traces/{readable}-{record.id[:8]}.{TRACE}"
    shutil.copyfile(stored, draft / name)
    return record.model_copy(update={"trace": name})


def aggregate(plan: Plan, trials: Sequence[Trial], profiles: Sequence[Profile], draft: Path) -> None:
    from windtunnel.study.results.folder import write_results

    workload = load_workload(plan.workload)
    write_results(draft, workload.as_trained(plan, trials), trials, profiles, workload)


def plot(project: Project, draft: Path, out: Path) -> None:
    """Complete the draft with the report, copy it to `out`, and log it to MLflow."""
    from windtunnel.pipeline.report import write_report
    from windtunnel.pipeline.tracking import open_tracker
    from windtunnel.study.results.folder import read_results

    results = read_results(draft)
    write_report(results, draft)
    mark_as_ours(draft)
    publish(project, draft, out)
    with open_tracker(project, results.plan.params) as tracker:
        tracker.log_study(results.plan, results.trials, draft)


def show(out: Path) -> None:
    from windtunnel.report.terminal import answer, print_results
    from windtunnel.study.results.folder import read_results

    results = read_results(out)
    print(f"\n{results.plan.question}\n{answer(results)}\n")
    print_results(results)
    print(f"\nReport: {out / 'report.html'}")


def report(plan: Plan, trials: Sequence[Trial], project: Project, out: Path, fresh: bool = False) -> None:
    """Run all the stages after `train`, and print the verdicts."""
    with TemporaryDirectory(prefix="windtunnel-") as folder:
        draft = Path(folder)
        aggregate(plan, trials, profile(plan, trials, project, draft, fresh), draft)
        plot(project, draft, out)
    show(out)


def unexpected(trials: Sequence[Trial], tolerated: Sequence[Status] = ()) -> list[Trial]:
    return [trial for trial in trials if trial.status not in ("ok", *tolerated)]


def require_success(trials: Sequence[Trial], tolerated: Sequence[Status] = ()) -> None:
    if bad := unexpected(trials, tolerated):
        raise WindtunnelError(
            f"{len(bad)} of {len(trials)} trials did not finish. The first, {bad[0].variant} with seed "
            f"{bad[0].seed}: {bad[0].error}"
        )
