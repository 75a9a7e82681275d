"""Sentences that put a source's gains into context, with figures from the trials that were kept for it."""

from collections.abc import Iterator, Sequence

from replication.kept import Kept, Row
from windtunnel.report import numbers as n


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
            f"CPU. Over the rounds, one worker gave {_span(one_worker)} images/s. With eight, FP16 trained "
            f"{_span(half)} and float32 {_span(full)}. On CIFAR-10, FP16 reaches {n.whole(round(max(in_memory)))}."
        )


def _rows(runs: Sequence[Kept], study: str, variant: str) -> list[Row]:
    """Return the variant's trials that have a rate, from the last of the study's runs."""
    trials = {kept.study: kept.trials for kept in runs}.get(study, ())
    return [row for row in trials if row.variant == variant and row.images_per_second]


def _rates(rows: Sequence[Row]) -> list[float]:
    return [row.images_per_second for row in rows if row.images_per_second]


def _span(rates: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(n.whole(round(rate)) for rate in (min(rates), max(rates))))
