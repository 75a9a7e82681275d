"""`windtunnel run` runs a study through all the stages in one process, without DVC."""

import logging
from collections.abc import Sequence
from pathlib import Path

from windtunnel.cli.judge import exit_on_verdicts, read_fail_on
from windtunnel.cli.options import FailOn, Fresh, Out, Overrides
from windtunnel.config.load import load_params, parse_overrides
from windtunnel.config.params import Params
from windtunnel.measure.probe import probe
from windtunnel.pipeline import stages
from windtunnel.pipeline.announce import announce
from windtunnel.pipeline.out_folder import check_for_results
from windtunnel.pipeline.workloads import make_plan
from windtunnel.study.planning.plan import Plan
from windtunnel.study.planning.planner import applying_to_file
from windtunnel.system.errors import BadInput
from windtunnel.system.project import Project

log = logging.getLogger(__name__)


def run(overrides: Overrides = None, out: Out = Path("results"), fresh: Fresh = False, fail_on: FailOn = None) -> None:
    """Run the study and write its report, without DVC or git."""
    failing = read_fail_on(fail_on)
    check_for_results(out)
    project = Project.here()
    typed = overrides or []
    params = load_params(project, typed)
    # The default of three rounds could leave even a large regression unresolved, and so let it pass.
    if failing and params.repeats == Params().repeats and "repeats" not in parse_overrides(typed):
        params, typed = params.model_copy(update={"repeats": "auto"}), [*typed, "repeats=auto"]
    run_study(params, project, out, fresh, typed, failing)


def run_study(
    params: Params, project: Project, out: Path, fresh: bool, typed: Sequence[str] = (), failing: Sequence[str] = ()
) -> None:
    plan = applying_to_file(make_plan(params, probe(), project, typed=typed), project)
    run_plan(plan, project, out, fresh, failing)


def run_plan(plan: Plan, project: Project, out: Path, fresh: bool, failing: Sequence[str] = ()) -> None:
    """`failing` are the verdicts of --fail-on. A trial that diverged gives a verdict, and one that failed an error."""
    if failing and all(len(group.variants) == 1 for group in plan.groups()):
        raise BadInput("--fail-on needs two variants to compare, and there is only one. Add another, or leave it out.")
    if "lost" in failing and plan.metric is None:
        log.warning("There is no metric, so --fail-on lost can't fail. Name a metric to minimize or maximize.")
    plan = plan.model_copy(update={"fail_on": tuple(failing)})
    announce(plan)
    stages.download(stages.downloads_of(plan), project)
    trials = stages.train(plan, project, fresh)
    stages.report(plan, trials, project, out, fresh)
    if failing:
        from windtunnel.study.results.folder import read_results
        from windtunnel.study.verdicts.winner import rivals

        stages.require_success(trials, (*plan.tolerates, "diverged"))
        exit_on_verdicts(failing, [one for group in read_results(out).groups() for one in rivals(group.summary)])
    stages.require_success(trials, plan.tolerates)
