"""Writes docs/published.md and its charts from the kept data: the findings first, and then each claim."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from replication import advice, untested
from replication.catalog import ALL_OFF, ALL_ON
from replication.kept import Kept, read_kept
from replication.verdicts import Tested, Verdict, verdicts
from windtunnel.report import claims
from windtunnel.report import numbers as n
from windtunnel.report.blocks import Forest
from windtunnel.report.render.figures import to_png
from windtunnel.study.claims.findings import Finding
from windtunnel.study.verdicts.means import mean
from windtunnel.system.files import write_atomically

OPENING = """Windtunnel repeats five published experiments, to see which of their advice still pays. {tally}

A gain is a ratio of steady training speeds, without set-up but with an epoch's wait for its first batch.
Advice *pays* if the whole 95% interval of its gain lies above {least},
and *does not pay* if the whole interval lies below that. A claim *holds* only if the source's own figure
is borne out: the whole interval must lie within a point of an accuracy, or as a rule within 10% of a ratio.
So advice can pay while its claim does not hold, by gaining less than the source says, or more."""
FULL_SCALE = """Our figures are means, with the lowest and highest round in brackets. The times come from different
GPUs, so they get no verdict. Ours are from launch to exit, on {hardware}.
We found no GPU named in the source's repository. Its notebooks for EfficientNet and ResNet-50 ask Google Colab for the
"standard" class, which was usually a Tesla T4. `tuned` is the recipe of "off" with Windtunnel's own switches, and
stands beside the source's figures for "off"."""
ABOUT_VIT = """**`tuned` ViT scores over a point more than published. The likely cause is that the published figure
comes from a run with far fewer steps.** `tuned` takes 7,150 optimizer steps from timm's `augreg2_in21k_ft_in1k`
weights. The source's repository has one accuracy curve for ViT on CIFAR-10. It ends at about 97.1%, with a held-out
loss of about 0.36, after the 420 steps that accumulation leaves. The repository's only picture of "off" is a progress
bar at step 339 of 6,430. As we found no finished run of "off", we infer that both published accuracies come from that
curve.

Trained like that curve, ViT ends at **97.52%**, with a held-out loss of 0.33. That is one trial of
[`vit_few_steps.yaml`](../benchmarks/studies/vit_few_steps.yaml) on an H200, with 430 steps and 5,000 held-out images.
We could not read the source's notebook, but its known settings match a widely copied recipe for `transformers`. So
the trial also has that recipe's random crops and its weights, `google/vit-base-patch16-224-in21k`, converted to
timm's parameter names. It does not separate their effect from that of the steps."""
ABOUT_CLAIMS = """[Study files](study-files.md#claims) says how a verdict is reached, and each file in
[`studies/`](../studies) gives its claims' limits, where it departs from its source, and what was chosen where that is
silent. Brackets hold 95% intervals. A run that is "timing only" has made-up images or random weights.
A brief run trains one epoch, and tests only
ratios. It gets up to two more rounds if a claim, or whether its advice pays, is unresolved after three. The intervals
are [widened](statistics.md) for those further looks, for skewed noise and for the number of cases, which can make them
several times as wide as Student's. A figure "in 3 cases" is the range of three estimates, and no interval.
Verdicts use the unrounded bounds, so a bound that is shown as 1.05× may lie just above that limit."""
ABOUT_SIZES = """The words "earlier size" mark a run on fewer images than the study has now, in which the wait for
the first batch weighs more."""
MEASURING = """`python benchmarks/published.py page` writes this page from the data in [`docs/published/`](published),
which also has each study's date and commit, and each trial's time, rate, accuracy and memory. To measure, on a GPU:

```sh
python benchmarks/published.py run --dry          # lists each study's claims and estimated seconds; needs no GPU
python benchmarks/published.py run --minutes 10   # brief scale, cheapest claims first; the same command carries on
python benchmarks/published.py run --scale full   # as published, which takes days; --again repeats what is kept
# The full-scale table. The first command also trains ResNet-50 `tuned`, and adds its row.
python benchmarks/published.py run benchmarks/studies/nokhwal-resnet50-cifar10.yaml --scale full
python benchmarks/published.py run nokhwal-vit-cifar10 --scale full --only tuned -S repeats=1
windtunnel run -S study=benchmarks/studies/vit_few_steps.yaml -S repeats=1   # ViT after 430 steps
```

A run on another GPU or PyTorch measures a study again, and replaces its file in `docs/published/`. A run that tests
less, such as one on a slice of the data or with `--only`, does not. Its results stay in `results/published/`."""
# The study, its variant, the row's name, and the source's accuracy and time.
_FULL_SCALE_ROWS = (
    ("nokhwal-resnet50-cifar10", ALL_OFF, "ResNet-50, off", "93.07%", "0.86 h"),
    ("nokhwal-resnet50-cifar10", ALL_ON.format(2), "ResNet-50, on", "93.00%", "0.46 h"),
    ("nokhwal-resnet50-cifar10", "tuned", "ResNet-50, `tuned`", "93.07%", "0.86 h"),
    ("nokhwal-vit-cifar10", ALL_OFF, "ViT, off", "97.1%", "4.2 h"),
    ("nokhwal-vit-cifar10", ALL_ON.format(15), "ViT, on", "97.0%", "2.0 h"),
    ("nokhwal-vit-cifar10", "tuned", "ViT, `tuned`", "97.1%", "4.2 h"),
)
_COUNTED = {
    "holds": ("holds", "hold"),
    "does not hold here": ("does not hold here", "do not hold here"),
    "unresolved": ("is unresolved", "are unresolved"),
    None: ("is not tested", "are not tested"),
}


def write_page(docs: Path) -> None:
    text, charts = page(docs)
    for source in advice.SOURCES:
        (docs / "published" / f"{source.author.lower()}.png").unlink(missing_ok=True)
    for chart in charts:
        write_atomically(docs / "published" / f"{chart.name}.png", to_png(chart))
    write_atomically(docs / "published.md", text)


def page(docs: Path) -> tuple[str, list[Forest]]:
    """Return the Markdown, and the charts that it shows."""
    kept = list(read_kept(docs))
    every = verdicts(kept)
    opening = OPENING.format(tally=_tally(every, "their"), least=n.times(1 + advice.MARGIN))
    parts, charts = ["# Published results", *map(_wrapped, opening.split("\n\n"))], []
    for source in advice.SOURCES:
        own = [verdict for verdict in every if verdict.source.startswith(source.author)]
        gains = list(advice.gains(source, own))
        runs = [verdict.tested.kept for verdict in own if verdict.tested]
        parts += [f"## {source.heading}", _wrapped(" ".join([*advice.sentences(gains), _tally(own, "the source's")]))]
        if gains:
            charts.append(advice.chart(source, gains))
            parts.append(f"![The gain from each piece of advice](published/{charts[-1].name}.png)")
        scope = [source.scope, *source.remarks(kept), *_provenance(runs)]
        parts.append(_wrapped(" ".join([*scope, f"Source: {own[0].source}."])))
    parts += _full_scale(kept)
    if tested := [_claim_row(verdict, verdict.tested) for verdict in every if verdict.tested]:
        columns = ["study", "claim", "published", "ours", "verdict", "measured on"]
        resized = any(not verdict.tested.kept.of_todays_size for verdict in every if verdict.tested)
        parts += [
            "## The claims that were tested",
            _wrapped(f"{ABOUT_CLAIMS} {ABOUT_SIZES * resized}"),
            _table(columns, tested),
        ]
    parts += ["## The claims that need more", _table(untested.COLUMNS, untested.rows(every))]
    return "\n\n".join([*parts, "## Measure again", MEASURING]) + "\n", charts


def _tally(own: Sequence[Verdict], whose: str) -> str:
    counts = Counter(verdict.outcome for verdict in own)
    parts = [f"{counts[key]} {words[counts[key] > 1]}" for key, words in _COUNTED.items() if counts[key]]
    return f"Of {whose} {len(own)} claims, {n.listed(parts)}."


def _provenance(runs: Sequence[Kept]) -> Iterator[str]:
    if runs:
        yield f"Measured on {_hardware(runs)}."
    if not all(kept.of_todays_size for kept in runs):
        yield "Some runs were shorter than the studies are now; the table of claims marks them."
    if any(kept.made_up for kept in runs):
        yield "The JPEG files are made up, in ImageNet's usual size."
    if any(kept.timing_only and not kept.made_up for kept in runs):
        yield "Random weights stand in for pretrained ones in the timings."


def _hardware(runs: Sequence[Kept]) -> str:
    """Name each machine once."""
    machines = []
    for kept in runs:
        gpus = kept.machine.gpus
        device = f"{len(gpus)} x {gpus[0].name}" if gpus else f"a CPU ({kept.machine.cpu})"
        machines.append(f"{device} with torch {kept.machine.libraries.get('torch')}")
    return " and ".join(dict.fromkeys(machines))


def _full_scale(kept: Sequence[Kept]) -> Iterator[str]:
    runs = {one.study: one for one in kept if one.is_as_published}
    rows, used = [], {}
    for study, variant, name, accuracy, hours in _FULL_SCALE_ROWS:
        trials = runs[study].trials if study in runs else ()
        if done := [row for row in trials if row.variant == variant and row.status == "ok"]:
            score = _mean_and_range([row.accuracy for row in done], n.percent)
            seconds = _mean_and_range([row.seconds for row in done], n.duration)
            gpu = next((one.name for one in runs[study].machine.gpus), "none")
            rows.append([name, str(len(done)), accuracy, score, hours, seconds, gpu])
            used[study] = runs[study]
    if rows:
        yield "## Nokhwal et al. at full scale"
        columns = ["on CIFAR-10", "rounds", "published accuracy", "our accuracy", "published time", "our time"]
        yield _table([*columns, "our GPU"], rows)
        yield _wrapped(FULL_SCALE.format(hardware=_hardware(list(used.values()))))
    if "nokhwal-vit-cifar10" in used:
        yield from map(_wrapped, ABOUT_VIT.split("\n\n"))


def _mean_and_range(values: Sequence[float | None], write: Callable[[float | None], str]) -> str:
    known = [value for value in values if value is not None]
    spread = f" ({write(min(known))} to {write(max(known))})" if len(known) > 1 else ""
    return write(mean(known)) + spread


def _claim_row(verdict: Verdict, tested: Tested) -> list[str]:
    finding, kept, claim = tested.finding, tested.kept, verdict.claim
    counts = [row.train_samples for row in kept.trials if row.variant in claim.variants and row.train_samples]
    images = n.span(counts or kept.train_samples, n.whole)
    marks = {
        "earlier size": not kept.of_todays_size,
        "a slice of the data": kept.sliced,
        "timing only": kept.timing_only and claim.figure != "accuracy",
        "flagged as noisy": finding.reason.endswith("noisy."),
    }
    run = [kept.scale, _rounds(tested), f"{images} images", *(mark for mark in marks if marks[mark])]
    return [
        f"`{verdict.study}`",
        claim.text,
        claim.published,
        claims.measured(finding) + _open_cases(finding),
        f"*{finding.outcome}*",
        ", ".join(run),
    ]


def _rounds(tested: Tested) -> str:
    """A claim's cases can differ in their rounds, as only an unresolved one gets more."""
    finding = tested.finding
    fewest = min((one.samples for one in finding.readings if not finding.claim.from_profiles), default=tested.rounds)
    return f"{fewest} to " * (fewest < tested.rounds) + n.counted(tested.rounds, "round")


def _open_cases(finding: Finding) -> str:
    """The range of several estimates does not show why a claim is unresolved, so add the intervals that do."""
    if finding.outcome != "unresolved" or len(finding.readings) == 1:
        return ""
    cases = [one for one in finding.readings if one.outcome == "unresolved" and one.samples > 1]
    intervals = n.listed([claims.read(finding.claim, one) for one in cases])
    return f"; {len(cases)} unresolved, at {intervals}" if cases else ""


def _wrapped(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 120, break_long_words=False, break_on_hyphens=False)


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (columns, *rows))
    return "\n".join([head, "|---" * len(columns) + "|", *body])
