from dataclasses import replace

import pytest
from builders import make_plan, make_trial, make_variant
from report.samples import SAMPLES, results_of

from windtunnel.config.metric import Metric
from windtunnel.config.outcome import Kernel
from windtunnel.config.switch_row import Switch
from windtunnel.config.switches import SWITCHES
from windtunnel.pipeline.report import describe
from windtunnel.report.render.markdown import to_markdown
from windtunnel.report.wording import change_range, speedup_range
from windtunnel.study.verdicts.summary import Interval
from windtunnel.workloads.classifier.diagnosis import diagnose
from windtunnel.workloads.classifier.report import evidence


def profiled(sample="typical", noise=(), **step):
    """The report, with only the sample's first profile, changed."""
    results = SAMPLES[sample]()
    first = results.profiles[0]
    changed = first.model_copy(update={"noise": noise, "step": first.step.model_copy(update=step)})
    return to_markdown(describe(replace(results, profiles=[changed])))


@pytest.mark.parametrize(
    ("noise", "rate", "cause"),
    [((), 109, None), ((), 111, "Its rate is 111% of its ceiling"), (("busy_host",), 90, "Other work kept the host")],
)
def test_a_noisy_or_impossible_profile_is_called_unreliable(noise, rate, cause):
    text = profiled(noise=noise, images_per_second=rate, ceiling_images_per_second=100)
    assert ("unreliable" in text) == ("Measure again" in text) == bool(cause)
    assert cause is None or f"The profile is unreliable. {cause}" in text


def test_a_profile_unlike_its_trials_is_pointed_out():
    assert "not typical" not in profiled()
    assert "The profile ran at 9,000 images/s and the trials at 13," in profiled(images_per_second=9000)


def test_only_a_cpus_operators_are_said_to_be_slowed():
    assert "can add up to more" in profiled("on_cpu")
    assert "can add up to more" not in profiled()


def test_a_kernel_loses_its_parameters_and_one_process_its_communication():
    name = "void at::(anonymous namespace)::apply<float, (Type)0>(params<float>, float const*)"
    text = profiled(top_kernels=[Kernel(name=name, calls=5, seconds=1e-3)])
    assert "#### tutorial" in text
    assert "| `at::apply<float, (Type)0>` | 5 | 1.00 ms |" in text
    assert "Communication" not in text
    assert "Communication" in to_markdown(describe(SAMPLES["grid"]()))


def test_uneven_trials_are_pointed_out_and_the_median_one_is_bold():
    variant = make_variant("a")
    trials = [make_trial(variant, seed, seconds) for seed, seconds in enumerate((83, 52, 76))]
    page = describe(results_of(make_plan([variant]), trials))
    assert "Its trials took from 52.0 s to 83.0 s" in to_markdown(page)
    assert "Its trials took" not in profiled()
    (series,) = next(chart for chart in page.charts() if chart.name == "accuracy-by-seconds").series
    assert [run[-1][0] for run in series.runs] == [trials[i].epochs[-1].elapsed for i in (2, 0, 1)]


def test_the_bold_curves_share_a_seed():
    """Or variants that score alike on every seed would seem to differ."""
    variants = [make_variant(name) for name in "ab"]
    trials = [
        make_trial(variant, seed, seconds, accuracy=0.5 + seed / 10)
        for variant, times in zip(variants, ((50, 60, 70), (50, 70, 61)), strict=True)
        for seed, seconds in enumerate(times)
    ]
    charts = describe(results_of(make_plan(variants), trials)).charts()
    ends = [series.runs[0][-1][1] for chart in charts if chart.name == "accuracy-by-epoch" for series in chart.series]
    assert ends == pytest.approx([0.6, 0.6])


def test_equal_loss_scales_share_a_line():
    variants, trials = [make_variant(name, {"train.amp": "fp16"}) for name in "abc"], []
    for variant, scale in zip(variants, (1024, 1024, 512), strict=True):
        epochs = [epoch.model_copy(update={"loss_scale": scale}) for epoch in make_trial(variant).epochs]
        trials.append(make_trial(variant, epochs=epochs))
    chart = next(c for c in describe(results_of(make_plan(variants), trials)).charts() if c.name == "loss-scale")
    assert [series.label for series in chart.series] == ["a and b", "c"]


def test_a_narrow_interval_shows_its_width():
    assert change_range(Interval(estimate=0, low=-3e-5, high=3e-5), Metric.accuracy()) == "−0.003 to +0.003"
    assert speedup_range(Interval(estimate=0.93, low=0.927, high=0.933)) == "0.927 to 0.933"


def test_a_profile_without_kernels_has_no_split_and_no_bottleneck():
    results = SAMPLES["typical"]()
    first, *others = results.profiles
    unknown = {"split": None, "cpu_seconds": None, "cuda_seconds": None, "kernel_calls": None, "top_kernels": ()}
    step, variant = first.step.model_copy(update=unknown), results.plan.variants[0]
    blind = first.model_copy(update={"step": step, "diagnosis": diagnose(step, variant.config, variant, first.machine)})
    for profiles, drawn in (([blind, *others], [["classic", "tuned"]]), ([blind], [])):
        page = describe(replace(results, profiles=profiles))
        assert [[row.label for row in chart.rows] for chart in page.charts() if chart.name == "step-split"] == drawn
        assert "| tutorial | Unknown. " in to_markdown(page)


def test_a_new_row_in_the_table_of_switches_gets_a_column_of_evidence(monkeypatch):
    new = Switch("new", "A new switch", auto=None, acted=lambda train, seen: seen.data_on_device)
    monkeypatch.setattr(evidence, "SWITCHES", (*SWITCHES, new))
    results = SAMPLES["typical"]()
    table = evidence.observed(results)[1]
    acted = {trial.variant: "yes" if trial.observed.data_on_device else "no" for trial in results.trials}
    assert table.columns[-1] == "A new switch"
    assert {row[0]: row[-1] for row in table.rows} == acted and set(acted.values()) == {"yes", "no"}
