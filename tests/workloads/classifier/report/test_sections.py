"""What the page says of resumed trials, other work, several GPUs and the profiler's sweeps."""

import re
from dataclasses import replace

import pytest
from builders import make_observed, make_plan, make_variant
from report.samples import SAMPLES, results_of, rounds_of, simple, thinned

from windtunnel.pipeline.report import describe
from windtunnel.report.content.commands import commands
from windtunnel.report.render import style
from windtunnel.report.render.markdown import to_markdown
from windtunnel.report.terminal import answer
from windtunnel.study.results.folder import read_results

OLD, NEW = make_variant("old"), make_variant("new")
FLAT = {"remarks": ("It did not learn. Lower optim.lr.",)}


def pair(old=None, new=None, seconds=25, **fields):
    trials = rounds_of(OLD, 50, **old or {}) + rounds_of(NEW, seconds, **new or {})
    return results_of(make_plan([OLD, NEW], **fields), trials)


def charts(results):
    return {chart.name: chart for chart in describe(results).charts()}


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ({}, {"resumed": 1}, "new could not be compared. Of the 6 trials behind this, 3 had to resume"),
        ({"resumed": 1}, {}, "no verdict on time, as every finished trial of the reference, old, was resumed"),
    ],
)
def test_resumed_trials_are_in_no_figure_against_time(old, new, said):
    results = pair(old, new)
    assert said in answer(results)
    assert commands(results) == []
    found, clean = charts(results), ["new" if old else "old"]
    assert [series.label for series in found["accuracy-by-epoch"].series] == ["old", "new"]
    assert [series.label for series in found["accuracy-by-seconds"].series] == clean
    assert [row.label for row in found["time-split"].rows] == [row.label for row in found["energy"].rows] == clean
    text = to_markdown(describe(results))
    assert text.count("| finished, resumed | – | – |") == 3
    assert "3 of 3 finished trials carried on from a checkpoint" in text


@pytest.mark.parametrize(
    ("old", "new", "seconds", "advice"),
    [({}, FLAT, 25, "Stay with old."), (FLAT, FLAT, 25, None), (FLAT, {}, 80, None), (FLAT, {}, 25, "Train with new.")],
)
def test_what_did_not_learn_is_never_recommended(old, new, seconds, advice):
    results = pair(old, new, seconds)
    assert [block.text.partition(" params")[0] for block in commands(results)[:1]] == [advice] * bool(advice)
    assert "did not learn" in answer(results)
    assert "In 3 of 3 trials: It did not learn. Lower optim.lr." in to_markdown(describe(results))


def test_other_models_and_data_get_a_table_and_no_command():
    results = SAMPLES["models"]()
    text = to_markdown(describe(results))
    assert "so a shorter time is no free speed-up" in answer(results)
    assert commands(results) == []
    ten, _, hundred = text.partition("On CIFAR-10\n")[2].partition("On CIFAR-100\n")
    assert "| resnet18 cifar10 | pretrained ResNet-18 | 29.8 s | 90.99% | 2.15 GB | 2.5% |" in ten
    assert "| vgg19 cifar100 | pretrained vgg19 | 80.7 s | 70.00% | 2.15 GB | 2.5% |" in hundred
    assert [mark.verdict or mark.value for mark in charts(results)["verdicts"].panels[1].marks] == [
        *("reference", "kept", "not compared", "not compared")
    ]
    assert "| vgg19 | original | pretrained | mean 0.5 0.5 0.5; std 0.25 0.25 0.25 |" in text


def test_the_command_trains_the_fastest_variant_with_the_same_model():
    small = make_variant("small", {"model.name": "tiny"})
    results = results_of(make_plan([OLD, NEW, small]), rounds_of(OLD, 50) + rounds_of(NEW, 25) + rounds_of(small, 5))
    assert answer(results).startswith("new is ")
    assert answer(results).endswith("small differs in its model, so its time is that of other work.")
    assert commands(results)[0].text.startswith("Train with new.")


def test_a_run_for_timing_only_says_so_first_and_shows_no_accuracy():
    variants = [variant.model_copy(update={"stand_ins": ("weights",)}) for variant in (OLD, NEW)]
    page = describe(results_of(make_plan(variants), rounds_of(OLD, 50) + rounds_of(NEW, 25)))
    assert "timing only" in page.answer
    assert "timing only" in page.setting
    assert not {"accuracy", "accuracy-by-epoch"} & {chart.name for chart in page.charts()}
    assert "91." not in to_markdown(page)


def test_the_page_shows_what_proves_each_new_switch():
    seen = make_observed(NEW.config, 10, processes=4, nodes=2, backend="nccl", recomputed_blocks=8)
    threads = make_observed(OLD.config, 10, data_parallel=2, offloaded_bytes=2**20)
    origin = pair().trials[0].origin.model_copy(update={"image": "windtunnel:abc"})
    results = pair(
        {"observed": threads, "peak_gpu_bytes_by_device": (2**31, 2**30)}, {"observed": seen, "origin": origin}
    )
    text = to_markdown(describe(results))
    expected = ["4 on 2 nodes (nccl)", "8 blocks recomputed", "1, DataParallel on 2 GPUs", "1.00 MiB offloaded"]
    expected += ["| old | 2.00 GiB, 1.00 GiB |", "**Container image:** windtunnel:abc", "| for small images | random |"]
    assert [piece for piece in expected if piece not in text] == []


def test_each_share_of_the_data_gets_five_charts_and_two_peaks_with_gaps():
    results = SAMPLES["sweep"]()
    found = {name: chart for name, chart in charts(results).items() if name.startswith("profile-")}
    assert len(found) == 2 * 7
    calls = found["profile-kernel-calls-2"]
    assert calls.title == "Kernel calls per epoch (thousands), 10% of the data"
    # 312 calls a step; 5,000 images are 40 steps of 128, and 3 of 2,048.
    assert [(series.label, *series.runs) for series in calls.series] == [
        ("1 GPU", [(128, 12.48)]),
        ("1 GPU", [(2048, 0.936)]),
        ("4 GPUs", [(128, 3.12), (512, 0.936), (2048, 0.312)]),
    ]
    assert [label for label, _ in style.legend(calls.series)] == ["1 GPU", "4 GPUs"]
    assert found["profile-cuda-seconds-2"].series[1].runs[0] == [(2048, pytest.approx(133 * 5000 / 2048))]
    assert found["profile-operator-gpu-bytes-1"].series[0].runs[0] == [(128, 2 * 50_000 / 128)]
    assert found["profile-peak-gpu-bytes-1"].series[0].runs[0] == [(128, 1.5)]
    assert "**1 512 x1 and 0.1 512 x1:** No point: it ran out of memory." in to_markdown(describe(results))


def test_a_variant_that_the_sweeps_leave_out_is_named(tune_results):
    page = to_markdown(describe(read_results(tune_results)))
    assert re.findall(r"\*\*(.*):\*\* Not in these charts", page) == ["start"]


def test_an_unknown_figure_gets_no_chart_and_a_study_without_a_sweep_none_at_all():
    assert not [name for name in charts(SAMPLES["grid"]()) if "operator" in name]
    for results in (SAMPLES["typical"](), replace(SAMPLES["sweep"](), profiles=[]), simple(("a", 5, 0.9))):
        assert not [name for name in charts(results) if name.startswith("profile-")]
    assert not {"Scaling", "Models and data sets"} & {part.title for part in describe(SAMPLES["typical"]()).sections}


def test_scaling_shows_each_interval_of_the_summary():
    results = SAMPLES["sweep"]()
    for fixed, names in (("total", ["1 512 x4"]), ("process", ["1 128 x4", "1 2048 x4"])):
        chart, rows = (
            charts(results)[f"scaling-fixed-{fixed}"],
            [r for r in results.summary.scaling if r.fixed == fixed],
        )
        assert [name for name, _ in chart.rows if name.startswith("1 ")] == names
        for panel, field in zip(chart.panels, ("speedup", "efficiency"), strict=True):
            intervals = [getattr(row, field) for row in rows]
            assert [(m.estimate, *m.bounds) for m in panel.marks] == [(i.estimate, i.low, i.high) for i in intervals]


@pytest.mark.parametrize(
    ("cells", "drawn", "lacking"),
    [
        (("00", "01", "10", "11"), {"main-effects", "interactions"}, None),
        (("00", "01", "10"), {"main-effects"}, "x: 0 → 1 with y: 0 → 1."),
        (("00", "11"), set(), "x: 0 → 1, y: 0 → 1 and x: 0 → 1 with y: 0 → 1."),
    ],
)
def test_an_effect_without_variants_to_compare_is_named_and_not_drawn(cells, drawn, lacking):
    results = thinned(*cells)
    assert charts(results).keys() & {"main-effects", "interactions"} == drawn
    said = re.search(r"no round has the variants to compare: (.*)", to_markdown(describe(results)))
    assert (said and said[1]) == lacking


VIEWED = {"single_view_accuracy": 0.9}


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ({}, {}, []),
        ({}, VIEWED, ["Accuracy is with test-time augmentation for new."]),
        (VIEWED, VIEWED, ["Accuracy is with test-time augmentation."]),
    ],
)
def test_an_accuracy_from_several_views_is_marked_in_the_answer_the_chart_and_the_curves(old, new, said):
    results = pair(old, new)
    assert re.findall(r"Accuracy is with test-time[^.]*\.", answer(results)) == said
    assert ["several views" in standing for _, standing in charts(results)["verdicts"].rows] == [bool(old), bool(new)]
    assert ("enters the last epoch alone" in to_markdown(describe(results))) == bool(said)


def test_a_lone_variants_chart_speaks_of_no_comparison():
    assert "Against old; lines are" in charts(pair())["verdicts"].caption
    assert "Against" not in charts(simple(("old", 50, 0.91)))["verdicts"].caption
