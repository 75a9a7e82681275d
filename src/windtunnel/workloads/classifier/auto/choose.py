"""Replaces `auto` in a plan with the measured switches: found by a search, or read from finished trials."""

import logging
from collections.abc import Callable, Sequence

from windtunnel.config.resolved import Config
from windtunnel.study.planning.plan import Plan, Variant
from windtunnel.study.planning.planner import with_chosen
from windtunnel.study.running.trial_runner import TrialRunner
from windtunnel.study.store.records import Trial
from windtunnel.workloads.classifier.auto.attempts import Attempts, with_switches
from windtunnel.workloads.classifier.auto.search import AUTOTUNING, COMPILE, KERNELS, Combination, Run, search
from windtunnel.workloads.classifier.auto.wording import describe
from windtunnel.workloads.classifier.data.stored import Dataset
from windtunnel.workloads.classifier.models.resolve import SMALL_IMAGES

log = logging.getLogger(__name__)


def choose(trials: TrialRunner, dataset_of: Callable[[Variant], Dataset], warmed_up: set[Config]) -> Plan:
    """Return the runner's plan with the choices made, and add each config that this launched to `warmed_up`."""
    plan, variants = trials.plan, []
    for variant in plan.variants:
        if variant.measured:
            attempts = Attempts(variant, dataset_of(variant), trials)
            if choice := search(_run_of(variant, plan, attempts.dataset), attempts):
                log.info("%s: %s", variant.name, describe(choice))
                variant = with_switches(variant, frozenset(choice.on)).model_copy(update={"choice": choice})
            warmed_up.update(attempts.warmed_up)
        variants.append(variant)
    return with_chosen(plan, variants)


def as_trained(plan: Plan, trials: Sequence[Trial]) -> Plan:
    """All trials of a variant that one command gives have the same switches."""
    by_name, variants = {trial.variant: trial for trial in trials}, []
    for variant in plan.variants:
        if variant.measured and (trial := by_name.get(variant.name)):
            variant = with_switches(variant, _on(trial)).model_copy(update={"choice": trial.origin.choice})
        variants.append(variant)
    return with_chosen(plan, variants)


def _on(configured: Variant | Trial) -> Combination:
    return frozenset(key for key in (KERNELS, COMPILE, AUTOTUNING) if configured.settings[key])


def _run_of(variant: Variant, plan: Plan, dataset: Dataset) -> Run:
    first, free = _on(variant), frozenset(variant.measured)
    if plan.ladder and variant is not plan.variants[-1]:  # or a rung would get the credit for another's switch
        free -= {AUTOTUNING}
    # On large images the search can take a minute, so it must first be shown that it could pay.
    if AUTOTUNING in free and (variant.config_as(Config).data.image_size or dataset.info.size) > SMALL_IMAGES:
        first -= {AUTOTUNING}
    return Run(first, free, variant.steps, variant.layers or 0)
