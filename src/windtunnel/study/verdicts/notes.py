"""Notes that qualify a verdict in any workload: what disturbed the timings, and what the trials said of themselves.

The notes about a workload's own switches come from `VerdictHooks.notes`.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from windtunnel.config.metric import Metric
from windtunnel.study.store.records import Noise, Trial
from windtunnel.study.verdicts.compare import AGAIN
from windtunnel.study.verdicts.means import finished_pairs, timed, timed_pairs
from windtunnel.study.verdicts.summary import Note

NOISE: dict[Noise, str] = {
    "gpu_shared": "Another process used the GPU",
    "thermal_throttling": "The GPU slowed down to cool",
    "busy_host": "Other work kept the host busy",
}


def remark_notes(trials: Sequence[Trial]) -> list[Note]:
    """Remarks that differ only in their figures are said once, in the first one's words."""
    alike: dict[str, list[str]] = {}
    for trial in trials:
        for remark in dict.fromkeys(trial.remarks):
            alike.setdefault(re.sub(r"\d[\d.,]*", "", remark), []).append(remark)
    return [Note(kind="remark", text=f"In {len(same)} of {len(trials)} trials: {same[0]}") for same in alike.values()]


def noise_notes(trials: Sequence[Trial], reference: Sequence[Trial], metric: Metric | None) -> list[Note]:
    done = [trial for trial in trials if timed(trial)]
    flags = (set(trial.noise).union(*(retiming.noise for retiming in trial.retimings)) for trial in done)
    counts = Counter(flag for own in flags for flag in own)
    notes = [
        Note(kind=flag, text=f"{text} during {counts[flag]} of {len(done)} trials. {AGAIN}")
        for flag, text in NOISE.items()
        if counts[flag]
    ]
    pairs = [pair for pair in finished_pairs(done, reference) if timed(pair[1])]
    if apart := len(pairs) - len(timed_pairs(done, reference)):
        text = f"In {apart} of {len(pairs)} pairs, it and the reference were timed by different commands."
        counted = f"count for {metric.name} alone" if metric else "are left out"
        effect = f"The machine's speed may have changed between them, so those pairs {counted}."
        notes.append(Note(kind="not_interleaved", text=f"{text} {effect} {AGAIN}"))
    return notes


def retiming_notes(trials: Sequence[Trial], reference: Sequence[Trial]) -> Iterator[Note]:
    """Say why a speed-up may differ from the ratio of the two mean times."""
    pairs = timed_pairs(trials, reference)
    for side, (who, originals) in enumerate((("its own", trials), ("the reference's", reference))):
        stored = {trial.seed: trial.seconds for trial in originals}
        times = [(stored[pair[side].seed], pair[side].seconds) for pair in pairs]
        if retimed := [(then.total, now.total) for then, now in times if then != now]:
            then, now = (fmean(seconds) for seconds in zip(*retimed, strict=True))
            compared = [fmean(trial.seconds.total for trial in one) for one in zip(*pairs, strict=True)]
            in_part = any(trial.epochs for trial in originals)
            again = "its first epochs ran again. By them it would take" if in_part else "it ran again. It now takes"
            yield Note(
                kind="retimed",
                text=f"In {len(retimed)} of {len(pairs)} pairs {who} trial came from an earlier command, so {again} "
                f"{now:,.1f} s, where it took {then:,.1f} s. The speed-up uses the new time, so it compares "
                f"{compared[0]:,.2f} s with the reference's {compared[1]:,.2f} s, and not the means shown.",
            )
