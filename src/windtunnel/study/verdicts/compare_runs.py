"""Compares two runs variant by variant, such as two DVC experiments or one study on two machines."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from windtunnel.config.metric import Metric
from windtunnel.config.resolved import Config, Frozen, Work
from windtunnel.study.results.folder import Results
from windtunnel.study.store.records import Trial
from windtunnel.study.verdicts.compare import compare
from windtunnel.study.verdicts.decide import Rounds, Run
from windtunnel.study.verdicts.differences import Counterparts, Difference, machine_differences, variant_differences
from windtunnel.study.verdicts.means import finished_pairs, means, timed
from windtunnel.study.verdicts.notes import NOISE
from windtunnel.study.verdicts.options import NO_OPTIONS, Options
from windtunnel.study.verdicts.sittings import timed_together
from windtunnel.study.verdicts.summarise import trials_by_variant
from windtunnel.study.verdicts.summary import Comparison, Interval, Means, Rules
from windtunnel.system.errors import BadInput

Outcome = Literal["beats", "does_not_beat", "trade_off", "unresolved", "unchanged"]
APART = "The two machines' trials were not interleaved: whatever else changed between them is in these figures."
SAME_MACHINE = (
    "Two commands timed these on the same machine, whose speed may have changed between them. "
    "For a verdict on time, use --retime. If code or data was edited in between, make them two variants of one study."
)


class NamedRun(NamedTuple):
    name: str  # as the user typed it: a folder, an experiment or a revision
    results: Results


class VariantComparison(Comparison):
    """A variant of the second run, against its counterpart in the first."""

    outcome: Outcome
    first_means: Means  # over its finished trials there, paired or not
    second_means: Means


class RunComparison(Frozen):
    format: Literal[1] = 1
    first: str
    second: str
    rules: Rules
    main: str | None  # the variant that says whether the second run beats the first, if a single one does
    variants: tuple[VariantComparison, ...]
    only_in_first: tuple[str, ...]
    only_in_second: tuple[str, ...]
    differences: tuple[Difference, ...]
    notes: tuple[str, ...]


def compare_runs(first: NamedRun, second: NamedRun, options: Options = NO_OPTIONS) -> RunComparison:
    """What is not given is as the first run had it."""
    a, b = first.results, second.results
    matched, rules = counterparts(first, second), shared_rules(first, second, options)
    changed = [both.second.name for both in matched if not _is_unchanged(both)]
    variants = []
    for both in matched:
        found = _compare(both, rules, max(len(changed), 1))
        variants.append(
            VariantComparison(
                **dict(found),
                outcome="unchanged" if _is_unchanged(both) else _outcome(found),
                first_means=means(both.first_trials, rules.metric, a.summary.price_per_gpu_hour),
                second_means=means(both.second_trials, rules.metric, b.summary.price_per_gpu_hour),
            )
        )
    main = changed[0] if len(changed) == 1 else None
    if b.plan.own in changed:
        main = b.plan.own
    notes = [f"{both.second.name}: {note}" for both in matched for note in _notes(both, rules.metric)]
    if a.plan.machine != b.plan.machine:
        notes.insert(0, APART)
    return RunComparison(
        first=first.name,
        second=second.name,
        rules=rules,
        main=main,
        variants=tuple(variants),
        only_in_first=tuple(v.name for v in a.plan.variants if v.name not in {both.first.name for both in matched}),
        only_in_second=tuple(v.name for v in b.plan.variants if v.name not in {both.second.name for both in matched}),
        differences=(*machine_differences(a.plan.machine, b.plan.machine), *variant_differences(matched)),
        notes=tuple(notes),
    )


def counterparts(first: NamedRun, second: NamedRun) -> list[Counterparts]:
    """Match each variant with its namesake.

    The second run's own variant, which trains exactly params.yaml, may have no namesake, or one with the same trials.
    It is then matched with the first run's own.
    """
    a, b = first.results, second.results
    old, new = trials_by_variant(a.plan, a.trials), trials_by_variant(b.plan, b.trials)

    def match(then: str, now: str) -> Counterparts:
        return Counterparts(a.plan.variant(then), old[then], b.plan.variant(now), new[now])

    matched = {name: match(name, name) for name in old if name in new}
    if a.plan.own and b.plan.own and (b.plan.own not in matched or _is_unchanged(matched[b.plan.own])):
        matched[b.plan.own] = match(a.plan.own, b.plan.own)
    if not matched:
        raise BadInput(f"{first.name} and {second.name} have no variant in common. Run the same study for both.")
    return list(matched.values())


def shared_rules(first: NamedRun, second: NamedRun, options: Options = NO_OPTIONS) -> Rules:
    a, b = first.results.summary.rules, second.results.summary.rules
    have_scores = all(metric and metric.is_score for metric in (a.metric, b.metric))
    metric = a.metric
    if options.column is not None:
        if not have_scores or (asked := options.column.score()) is None:
            raise BadInput(
                "Two runs are judged by their own metric. For the classifier, you can also write --minimize eval_loss, "
                "or --maximize with accuracy, balanced_accuracy or macro_f1."
            )
        metric = next((own for own in (a.metric, b.metric) if _metric_text(own) == _metric_text(asked)), asked)
    elif _metric_text(a.metric) != _metric_text(b.metric):
        if not have_scores:
            raise BadInput(
                f"{first.name} judges {_metric_text(a.metric)}, and {second.name} {_metric_text(b.metric)}. "
                "Run both with the same metric."
            )
        metric = b.metric  # the later choice
    return options.applied_to(Rules(margin=a.margin, sequential=a.sequential or b.sequential, metric=metric))


def timed_apart(both: Counterparts) -> list[tuple[Trial, Trial]]:
    """List the pairs, first run first, that one machine timed and no single command did."""
    pairs = finished_pairs(both.first_trials, both.second_trials)
    return [(a, b) for a, b in pairs if a.machine == b.machine and timed(a) and timed(b) and not timed_together((a, b))]


def _metric_text(metric: Metric | None) -> str:
    return "times alone" if metric is None else f"{metric.name} ({metric.goal})"


def _is_one_trial(a: Trial, b: Trial) -> bool:
    return a.model_copy(update={"retimings": b.retimings}) == b


def _is_unchanged(both: Counterparts) -> bool:
    second = {trial.seed: trial for trial in both.second_trials}
    pairs = [(trial, second[trial.seed]) for trial in both.first_trials if trial.seed in second]
    return bool(pairs) and all(_is_one_trial(a, b) for a, b in pairs)


def _compare(both: Counterparts, rules: Rules, comparisons: int) -> Comparison:
    """Between two machines, the machine is what is judged. On one, a change in its speed would pass for an effect."""

    def judged(by_sitting: bool) -> Comparison:
        return compare(both.second.name, both.first.name, *_rounds(both, rules.metric, by_sitting), rules, comparisons)

    pairs = finished_pairs(both.first_trials, both.second_trials)
    found = judged(by_sitting=any(a.machine == b.machine for a, b in pairs))
    if found.pairs > 1 or not timed_apart(both):
        return found
    as_stored = judged(by_sitting=False)
    no_verdict = {"time_verdict": "unresolved", "time_more_rounds": None, "slowdown_ruled_out": False}
    if as_stored.pairs > 1:  # else no re-timing would give a verdict
        no_verdict["time_reason"] = SAME_MACHINE
    return as_stored.model_copy(update=no_verdict | {"speedup_bounds": Interval(estimate=as_stored.speedup.estimate)})


def _outcome(found: Comparison) -> Outcome:
    """To beat its counterpart, a variant must be better in time or in the metric, and shown to be no worse in both."""
    is_faster = found.time_verdict == "faster" and not found.differs_in
    is_better = is_faster or found.metric_improved
    if found.time_verdict == "slower" or found.metric_verdict == "lost":
        return "trade_off" if is_better else "does_not_beat"
    if "unresolved" in (found.time_verdict, found.metric_verdict):
        return "unresolved"
    if is_better:
        return "beats"
    return "unresolved" if found.differs_in else "does_not_beat"


def _rounds(both: Counterparts, metric: Metric | None, by_sitting: bool) -> tuple[Rounds, Rounds]:
    """Return the second run's rounds, and the first's."""
    timing_only = both.first.timing_only or both.second.timing_only

    def run(trial: Trial, work: Work) -> Run:
        found = replace(Run.of(trial, timing_only, metric), work=work)
        return found if by_sitting else replace(found, sitting="", retimed=())

    new = {trial.seed: trial for trial in both.second_trials}
    old: Rounds = {t.seed: run(t, _work_beside(t, new.get(t.seed, t))) for t in both.first_trials}
    return {seed: run(trial, trial.work) for seed, trial in new.items()}, old


def _work_beside(trial: Trial, other: Trial) -> Work:
    """Label a trial's work by its data's content. Between runs, data may move, change its form, or be edited."""
    if not (isinstance(trial.config, Config) and isinstance(other.config, Config)):
        return trial.work
    if trial.data_digest == other.data_digest:
        part = trial.config.data.model_dump(include={"holdout", "fraction", "image_size"})
        return trial.config.model_copy(update={"data": other.config.data.model_copy(update=part)}).work
    is_edited = trial.config.with_data_path(other.config.data.path).data.source == other.config.data.source
    sizes = {trial.eval_samples, other.eval_samples} - {None}
    if is_edited or len(sizes) > 1:
        return Work(trial.work.model, trial.data_digest, trial.data_digest)
    return trial.work


def _notes(both: Counterparts, metric: Metric | None) -> Iterator[str]:
    resumed = f"resumed (counted for {metric.name} alone)" if metric else "resumed (not counted)"
    pairs = finished_pairs(both.first_trials, both.second_trials)
    if 0 < (copies := sum(_is_one_trial(*pair) for pair in pairs)) < len(pairs):
        yield f"{copies} of {len(pairs)} pairs are one stored trial on both sides, and so show nothing."
    together = [(pair, timed_together(pair)) for pair in pairs if not _is_one_trial(*pair)]
    retimed = [now for pair, now in together if now and now != list(pair)]
    if retimed:
        yield f"The speed-up uses one command's re-timing of {len(retimed)} pairs. The mean times are the stored ones."
    if noise := sorted({flag for pair in retimed for trial in pair for flag in trial.noise}):
        yield from (f"{NOISE[flag]} during the re-timing." for flag in noise)
    for which, trials in (("first", both.first_trials), ("second", both.second_trials)):
        for flag, count in sorted(Counter(flag for trial in trials for flag in trial.noise).items()):
            yield f"{NOISE[flag]} during {count} of its {len(trials)} trials in the {which} run."
        flags = Counter[str](trial.status for trial in trials if trial.status != "ok")
        flags.update(resumed for trial in trials if trial.resumed)
        if flags:
            counts = ", ".join(f"{count} {flag}" for flag, count in sorted(flags.items()))
            yield f"Of its {len(trials)} trials in the {which} run: {counts}."
