"""The stages after planning. DVC's scripts and `windtunnel run` both call these.

Each imports what it needs when it runs: a stage should not pay for MLflow or matplotlib unless it uses them.
"""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from windtunnel.config.errors import WindtunnelError
from windtunnel.config.project import Project
from windtunnel.config.resolved import DataSource
from windtunnel.data.catalog import prepare
from windtunnel.data.stored import DatasetInfo
from windtunnel.study.plan import Plan
from windtunnel.study.record import Profile, Trial
from windtunnel.study.store import Store
from windtunnel.training.job import TRACE

log = logging.getLogger(__name__)
Wanted = list[tuple[DataSource, str | None]]  # with the digest of the copy at its path


def wanted_data(plan: Plan) -> Wanted:
    sources = {variant.config.data.source for variant in plan.variants}
    return [(source, plan.copies.get(source.path or "")) for source in sorted(sources, key=str)]


def download(wanted: Wanted, project: Project) -> list[DatasetInfo]:
    infos = [prepare(source, project).info for source, _ in wanted]
    for info in infos:
        log.info("Data %s: %s training and %s test images.", info.name, f"{info.train:,}", f"{info.test:,}")
    return infos


def train(plan: Plan, project: Project, fresh: bool = False) -> list[Trial]:
    from windtunnel.cli.progress import ProgressView
    from windtunnel.study.schedule import run_rounds
    from windtunnel.study.sitting import Sitting, sole_use
    from windtunnel.tracking.tracker import Tracker

    with (
        sole_use(project),
        Tracker(project, plan.params) as tracker,
        ProgressView(plan, Store(project)) as view,
    ):
        return run_rounds(Sitting(plan, project, (view, tracker), fresh))


def profile(plan: Plan, project: Project, out: Path, fresh: bool = False) -> list[Profile]:
    """Also copies each profile's trace to out/traces."""
    from windtunnel.study.sitting import Sitting, sole_use

    with sole_use(project):
        sitting = Sitting(plan, project, fresh=fresh)
        profiles = [sitting.profile(variant) for variant in plan.variants if plan.params.measure.profile]
    (out / "traces").mkdir(parents=True, exist_ok=True)
    for stale in (out / "traces").glob(f"*.{TRACE}"):
        stale.unlink()
    for record in profiles:
        if record.error:
            log.warning("%s could not be profiled. %s", record.variant, record.error)
    return [_with_trace(record, sitting.store, out) for record in profiles]


def _with_trace(record: Profile, store: Store, out: Path) -> Profile:
    stored = store.profiles.folder(record.id) / TRACE
    if not stored.exists():
        return record
    readable = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in record.variant[:60])
    name = f"traces/{readable}-{record.id[:8]}.{TRACE}"
    shutil.copyfile(stored, out / name)
    return record.model_copy(update={"trace": name})


def aggregate(plan: Plan, trials: Sequence[Trial], profiles: Sequence[Profile], out: Path) -> None:
    from windtunnel.study.results import write_results

    write_results(out, plan, trials, profiles)


def plot(project: Project, out: Path) -> None:
    from windtunnel.report.write import write_report
    from windtunnel.study.results import read_results
    from windtunnel.tracking.tracker import Tracker

    results = read_results(out)
    write_report(results, out)
    with Tracker(project, results.plan.params) as tracker:
        tracker.log_study(results.plan, results.trials, out)


def show(out: Path) -> None:
    from windtunnel.report.terminal import answer, print_verdicts
    from windtunnel.study.results import read_results

    results = read_results(out)
    print(f"\n{results.plan.question}\n{answer(results)}\n")
    print_verdicts(results.summary)
    print(f"\nReport: {out / 'report.html'}")


def report(plan: Plan, trials: Sequence[Trial], project: Project, out: Path, fresh: bool = False) -> None:
    """All that follows the training."""
    aggregate(plan, trials, profile(plan, project, out, fresh), out)
    plot(project, out)
    show(out)


def require_success(trials: Sequence[Trial]) -> None:
    if bad := [trial for trial in trials if trial.status != "ok"]:
        raise WindtunnelError(
            f"{len(bad)} of {len(trials)} trials did not finish. The first, {bad[0].variant} with seed "
            f"{bad[0].seed}: {bad[0].error}"
        )
