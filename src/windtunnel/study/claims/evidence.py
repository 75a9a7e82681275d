"""Collects the values that a run measured for a claim, or the reason why the run can't test it."""

import math
from collections.abc import Iterator, Sequence

from windtunnel.config.metric import Metric
from windtunnel.study.claims.claim import SCORES, TIMED_IN_PROFILES, TIMED_IN_TRIALS, Claim
from windtunnel.study.planning.plan import Plan, Variant
from windtunnel.study.store.records import Profile, Trial
from windtunnel.study.verdicts.comparability import EpochTotals
from windtunnel.study.verdicts.means import timed, timed_pairs
from windtunnel.study.verdicts.summarise import trials_by_variant

FEWEST_BATCHES = 20  # in a shortened run with fewer, the wait for the first one can decide a ratio of times
_OF_GPUS = ("peak_gpu_bytes", "cuda_seconds", "kernel_calls", "operator_gpu_bytes")
_TIMED = (*TIMED_IN_TRIALS, *TIMED_IN_PROFILES, "ceiling_share")
_AT_ANY_LENGTH = ("peak_gpu_bytes", "ceiling_share")
_ENDINGS = {"out_of_memory": "ran out of memory", "diverged": "diverged", "unsupported": "could not run here"}


class Evidence:
    """A run's trials and profiles, as the values that a claim is about."""

    def __init__(self, plan: Plan, trials: Sequence[Trial], profiles: Sequence[Profile]) -> None:
        self._plan = plan
        self._variants = {variant.name: variant for variant in plan.variants}
        self._not_run = {variant.name: variant.reason for variant in plan.not_run}
        self._trials = trials_by_variant(plan, trials)
        self._profiles = {profile.variant: profile for profile in profiles}  # the last of each variant
        self._every_profile = profiles

    def values(self, claim: Claim, cell: tuple[str, str | None]) -> dict[int, float]:
        """By seed: a score, or another figure's logarithm, less that of the variant that it is set against."""
        own, against = cell
        values = self._figures(claim, own)
        if against is None:
            return values
        others = self._figures(claim, against)
        if not (values and others):
            return {}
        if (
            claim.figure in TIMED_IN_PROFILES
            and len({self._profiles[name].origin.sitting for name in (own, against)}) > 1
        ):
            return {}
        if claim.figure in TIMED_IN_TRIALS:
            pairs = timed_pairs(self._trials[own], self._trials[against])
            values, others = (_logs(claim.figure, [pair[side] for pair in pairs]) for side in (0, 1))
        return {seed: value - others[seed] for seed, value in values.items() if seed in others}

    def step(self, claim: Claim, name: str) -> float:
        """The most that one test image adds to the claim's score."""
        metric = Metric.of_score("macro_f1") if claim.figure == "macro_f1" else claim.metric
        counts = (trial.samples_behind(metric) for trial in self._trials[name])
        return max((1 / count for count in counts if count), default=0.0)

    def diverged(self, claim: Claim) -> bool:
        return any(trial.status == "diverged" for name in claim.variants for trial in self._trials[name])

    def noisy(self, claim: Claim) -> bool:
        records: list[Trial | Profile] = []
        for name in claim.variants if claim.figure in _TIMED else ():
            profiles = [profile for profile in self._every_profile if profile.variant == name]
            records += profiles if claim.from_profiles else self._trials.get(name, [])
        retimings = [retiming for record in records if isinstance(record, Trial) for retiming in record.retimings]
        return any(record.noise for record in records) or any(retiming.noise for retiming in retimings)

    def obstacle(self, claim: Claim) -> str | None:
        """Why this run can't test the claim, if it can't."""
        return next(self._obstacles(claim), None)

    def _obstacles(self, claim: Claim) -> Iterator[str]:
        plan, names = self._plan, claim.variants
        if not plan.machine.gpus and (claim.figure in _OF_GPUS or (plan.about_gpus and claim.figure not in SCORES)):
            yield "It is about GPUs, and this run was on a CPU."
        for name in names:
            if name in self._not_run:
                yield f"{name} was not run: it {self._not_run[name]}."
        yield from self._unlike_the_source(claim, [self._variants[name] for name in names if name in self._variants])
        if absent := [name for name in names if name not in self._variants]:
            who = f"The {plan.scale} scale" if plan.scale == "brief" else "This study"
            yield f"{who} leaves out {len(absent)} of the {len(names)} variants that it needs."
        for name in names:
            if not self._figures(claim, name):
                yield f"{name} {self._why_unknown(claim, name)}."
        if not all(self.values(claim, cell) for cell in claim.cells):
            in_one_command = ", and timed by one command" if claim.figure in _TIMED else ""
            yield f"No round was finished by both variants of a pair{in_one_command}."

    def _unlike_the_source(self, claim: Claim, variants: list[Variant]) -> Iterator[str]:
        """A ratio of steady figures carries over from a short run on any images. Little else does."""
        absolute = claim.figure in SCORES or not (claim.compares or claim.figure in _AT_ANY_LENGTH)
        loaders = {variant.settings.get("train.num_workers") for variant in variants}
        if absolute and any(variant.timing_only for variant in variants):
            yield "The run is timing only."
        if len(loaders) > 1 and any("images" in variant.stand_ins for variant in variants):
            yield "The run is timing only, and its synthetic images leave the loader little to do."
        if (absolute or claim.figure == "seconds") and any(variant.sliced for variant in variants):
            yield "The run had only a slice of the data."
        if (absolute or claim.figure == "seconds") and self._plan.scale == "brief":
            yield "The brief scale trains less than the source did. Set scale=full."
        for variant in (variant for variant in variants if variant.sliced or self._plan.scale == "brief"):
            if (variant.effective_batch or 0) > variant.train_samples > 0:
                yield f"{variant.name} had too few images to fill one batch."
            batches = variant.steps * variant.settings.get("train.accumulation", 1)
            if claim.figure in TIMED_IN_TRIALS and 0 < batches < FEWEST_BATCHES:
                yield f"{variant.name} trained on {batches} batches, and a steady rate needs {FEWEST_BATCHES}."

    def _why_unknown(self, claim: Claim, name: str) -> str:
        trials, profile = self._trials[name], self._profiles.get(name)
        if trials and all(trial.status != "ok" for trial in trials):
            return _ENDINGS.get(trials[-1].status, "failed")
        if claim.from_profiles:
            if profile is None:
                return "was not profiled: set measure.profile=true"
            return f"has no {claim.figure} in its profile" if profile.step else "could not be profiled"
        if claim.figure in _TIMED and any(trial.resumed for trial in trials):
            return "was resumed from a checkpoint, so its time is no measurement"
        return f"has no {claim.figure}" if trials else "has no trial"

    def _figures(self, claim: Claim, name: str) -> dict[int, float]:
        variant, figure = self._variants.get(name), str(claim.figure)
        if variant is None or (figure in SCORES and variant.timing_only):
            return {}
        if figure == "ceiling_share":  # both its times are of one profile, so each profile is a round
            own = (profile for profile in self._every_profile if profile.variant == name)
            found = {number: _of_profile(figure, profile, variant) for number, profile in enumerate(own)}
        elif claim.from_profiles:
            found = {0: _of_profile(figure, self._profiles.get(name), variant)}
        elif figure == "metric":
            found = {t.seed: t.value_of(self._plan.metric) for t in self._trials[name] if t.status == "ok"}
        else:
            found = {trial.seed: _of_trial(figure, trial) for trial in self._trials[name]}
        if figure in SCORES:
            return {seed: value for seed, value in found.items() if value is not None}
        return {seed: math.log(value) for seed, value in found.items() if value and value > 0}


def _logs(figure: str, trials: Sequence[Trial]) -> dict[int, float]:
    return {trial.seed: math.log(value) for trial in trials if (value := _of_trial(figure, trial))}


def _of_trial(figure: str, trial: Trial) -> float | None:
    if trial.status != "ok" or (figure in _TIMED and not timed(trial)):
        return None
    seconds = {"seconds": trial.seconds.total, "train_seconds": trial.seconds.train}
    return seconds[figure] if figure in seconds else getattr(trial, figure)


def _of_profile(figure: str, profile: Profile | None, variant: Variant) -> float | None:
    if profile is None or (step := profile.step) is None:
        return None
    if figure == "ceiling_share":
        return step.images_per_second / step.ceiling_images_per_second
    return getattr(EpochTotals.of(step, variant), figure)
