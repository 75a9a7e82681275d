"""benchmarks/published.py: the page that it writes."""

import shlex

import pytest
from builders import make_machine, make_trial
from programs import ROOT
from published_runs import H100, OFF, ON, RESNET

from windtunnel.study.results.folder import write_results
from windtunnel.system.errors import BadInput

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]


def test_the_page_is_what_the_committed_data_generates(parts):
    text, charts = parts.page.page(ROOT / "docs")
    assert (ROOT / "docs" / "published.md").read_text() == text
    names = {f"{name}.{scale}.json" for name in parts.catalog.published() for scale in ("brief", "full")}
    assert {path.name for path in (ROOT / "docs" / "published").glob("*")} - names == {f"{c.name}.png" for c in charts}


def test_the_full_scale_decides_unless_only_the_brief_one_has_a_verdict(parts, plan_for, tmp_path):
    def page(scale, on_seconds, rounds):
        plan = plan_for(f"study={RESNET}", f"scale={scale}", machine=H100)
        seconds = {OFF: 100, ON: on_seconds}
        trials = [
            make_trial(plan.variant(name), seed, seconds[name] + seed / 10, 0.931)
            for name in seconds
            for seed in range(rounds)
        ]
        write_results(out := tmp_path / f"{scale}{rounds}", plan, trials, [])
        parts.keeping.keep(out, tmp_path)
        return " ".join(parts.page.page(tmp_path)[0].split())

    said = page("brief", 99, 3)
    assert "It **does not pay** to turn all three on for ResNet-50 on CIFAR-10 (1.01×)." in said
    assert "93.10%" not in said
    assert "*does not hold here* | brief, 3 rounds" in page("full", 53, 1)
    said = page("full", 53, 3)
    assert "(1.89×)." in said and "*holds* | full, 3 rounds" in said and "does not hold here" not in said

    plan = plan_for()
    write_results(tmp_path / "other", plan, [make_trial(plan.variants[0])], [])
    with pytest.raises(BadInput, match="not of a published study"):
        parts.keeping.keep(tmp_path / "other", tmp_path)


def test_two_rounds_that_decide_nothing_show_no_interval_in_the_findings(bench):
    bench.seconds = lambda variant, seed: 10 + seed * (variant == OFF)
    bench.run(RESNET, "-Srepeats=2")
    assert "too few rounds yet to say whether it pays to turn all three on for ResNet-50 on CIFAR-10." in bench.page


def test_each_command_for_an_untested_claim_trains_all_its_variants(bench, parts, monkeypatch, capsys):
    monkeypatch.setattr(parts.script, "probe", lambda: make_machine(*[(9, 0)] * 8))
    for verdict in parts.verdicts.verdicts([]):
        if not verdict.claim.untestable:
            ((_, _, command),) = parts.untested.rows([verdict])
            bench.run(*shlex.split(command.strip("`")), "--dry")
            assert f"  {verdict.claim.text}" in capsys.readouterr().out.splitlines(), command


def test_one_untested_claim_in_two_studies_counts_twice(parts):
    twins = [one for one in parts.verdicts.verdicts([]) if one.claim.text.startswith("The newer of two clusters")]
    ((claims, _, _),) = parts.untested.rows(twins)
    assert claims.startswith("Nicka: 2 claims, such as")


def test_iwanos_memory_figure_stands_beside_the_peak(parts):
    (kept,) = (one for one in parts.kept.read_kept(ROOT / "docs") if one.study == "iwano-resnet152")
    small, large = (row.peak_gpu_bytes / 2**30 for row in kept.trials if row.variant.startswith("fraction=1.0"))
    page = " ".join(parts.page.page(ROOT / "docs")[0].split())
    assert f"peak GPU memory was {large:.1f} GiB against {small:.2f} GiB" in page


def committed_runs(parts, change_row):
    runs = parts.kept.read_kept(ROOT / "docs")
    return [kept.model_copy(update={"trials": tuple(map(change_row, kept.trials))}) for kept in runs]


@pytest.mark.parametrize(("one_worker", "is_said"), [(200.0, True), (400.0, False)])
def test_the_page_blames_watkins_workers_only_if_eight_are_slower_than_the_gpu(parts, one_worker, is_said):
    def with_rate(row):
        return row.model_copy(update={"images_per_second": one_worker}) if "num_workers=1" in row.variant else row

    runs = committed_runs(parts, with_rate)
    said = " ".join(parts.remarks.on_slow_workers(runs))
    assert (f"one worker gave {one_worker:.0f} images/s" in said) == is_said


@pytest.mark.parametrize(("percent", "is_said"), [(50.0, True), (95.0, False), (None, False)])
def test_the_page_blames_the_host_for_resnets_rate_only_if_the_gpu_was_idle(parts, percent, is_said):
    def with_utilization(row):
        return row.model_copy(update={"gpu_utilization_percent": percent if row.variant == ON else 99.0})

    runs = committed_runs(parts, with_utilization)
    said = " ".join(parts.remarks.on_full_training(runs))
    assert ("GPU utilization was 50% with them on, and 99% with them off." in said) == is_said
    assert ("waits for the host" in said) == is_said


def test_the_full_scale_has_its_own_accuracies_and_the_range_of_its_times(bench):
    bench.seconds = lambda variant, seed: 200 + 50 * seed
    bench.run(RESNET, "-Srepeats=1")
    assert "At full scale" not in bench.page
    bench.run(RESNET, "--scale=full", "--only", OFF, "--only", ON, "-Smeasure.profile=false", "-Smeasure.warm_up=false")
    assert "scored 93.10% with all three on and 93.10% with them off" in bench.page
    assert "In trials of one short epoch, the gain was 1.00×." in bench.page
    assert "| 0.46 h | 250 s (200 s to 300 s) |" in bench.page
