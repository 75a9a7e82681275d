"""Sentences that put a source's gains into context, with figures from the trials that were kept for it."""

from collections.abc import Iterator, Sequence

from replication.catalog import ALL_OFF, ALL_ON
from replication.kept import Kept, Row
from replication.verdicts import tested_by
from windtunnel.report import numbers as n
from windtunnel.report.claims import read
from windtunnel.study.verdicts.means import mean

_RESNET = "nokhwal-resnet50-cifar10"
BUSY = 0.8  # below this utilization, the GPU waits for the host


def on_full_training(runs: Sequence[Kept]) -> Iterator[str]:
    """Give the accuracy and memory of Nokhwal's ResNet-50 at full scale, and say if the host limits its rate."""
    full = [kept for kept in runs if kept.is_as_published]
    off, on = (_rows(full, _RESNET, variant) for variant in (ALL_OFF, ALL_ON.format(2)))
    if not (off and on):
        return
    scores = [n.percent(mean(row.accuracy for row in rows)) for rows in (on, off)]
    yield (
        f"[At full scale](#nokhwal-et-al-at-full-scale), ResNet-50 on CIFAR-10 scored {scores[0]} with all three on "
        f"and {scores[1]} with them off, and its peak GPU memory was {n.size(on[-1].peak_gpu_bytes)} against "
        f"{n.size(off[-1].peak_gpu_bytes)}."
    )
    busy_on, busy_off = (_utilizations(rows) for rows in (on, off))
    if busy_on and busy_off and max(busy_on) < BUSY:
        yield (
            "**Its GPU waits for the host**, so the gain follows the speed of the host's CPU. Over the rounds, GPU "
            f"utilization was {n.span(busy_on, n.share)} with them on, and {n.span(busy_off, n.share)} with them off."
        )
    for kept in runs:
        if (kept.study, kept.scale) == (_RESNET, "brief"):
            for finding in tested_by(kept):
                yield f"In trials of one short epoch, the gain was {read(finding.claim, finding.readings[0])}."


def on_larger_batches(runs: Sequence[Kept]) -> Iterator[str]:
    """Give the rate and the peak memory beside Iwano's claims, whose profiler figures are easily taken for those."""
    small, large = (_rows(runs, "iwano-resnet152", f"fraction=1.0 batch_size={b} processes=1") for b in (128, 2048))
    if small and large:
        yield (
            f"In one epoch of each, batch 2,048 trained {n.times(_rates(large)[-1] / _rates(small)[-1])} the images a "
            f"second of batch 128, and **its peak GPU memory was {n.size(large[-1].peak_gpu_bytes)} against "
            f"{n.size(small[-1].peak_gpu_bytes)}**."
        )


def on_slow_workers(runs: Sequence[Kept]) -> Iterator[str]:
    """Say why FP16 gains less on Watkins' JPEG files than on CIFAR-10, if the workers are the reason."""
    variant = "1-gpu amp={} batch_size=256 num_workers={}".format
    in_memory = _rates(_rows(runs, "watkins-resnet50-cifar10", variant("fp16", 8)))
    one_worker, half, full = (
        _rates(_rows(runs, "watkins-resnet50-folder", variant(amp, workers)))
        for amp, workers in (("fp16", 1), ("fp16", 8), ("fp32", 8))
    )
    if in_memory and one_worker and half and full and 8 * max(one_worker) < min(in_memory):
        yield (
            "**On JPEG files, eight workers can't keep up with FP16**, so its gain follows the speed of the host's "
            f"CPU. Over the rounds, one worker gave {_rate_span(one_worker)} images/s. With eight, FP16 trained "
            f"{_rate_span(half)} and float32 {_rate_span(full)}. On CIFAR-10, FP16 reaches "
            f"{n.whole(round(max(in_memory)))}."
        )


def _rows(runs: Sequence[Kept], study: str, variant: str) -> list[Row]:
    """Return the variant's trials that have a rate, from the last of the study's runs."""
    trials = {kept.study: kept.trials for kept in runs}.get(study, ())
    return [row for row in trials if row.variant == variant and row.images_per_second]


def _rates(rows: Sequence[Row]) -> list[float]:
    return [row.images_per_second for row in rows if row.images_per_second]


def _utilizations(rows: Sequence[Row]) -> list[float]:
    return [row.gpu_utilization_percent / 100 for row in rows if row.gpu_utilization_percent is not None]


def _rate_span(rates: Sequence[float]) -> str:
    return n.span([round(rate) for rate in rates], n.whole)
