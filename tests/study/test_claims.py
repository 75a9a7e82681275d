import json
import math
import random
import re

import pytest
from builders import make_failure, make_machine, make_plan, make_trial, make_variant
from report.samples import profile_of

from windtunnel.config.load import dotted
from windtunnel.config.params import Params
from windtunnel.pipeline.report import describe
from windtunnel.report.claims import measured
from windtunnel.report.render.markdown import to_markdown
from windtunnel.report.render.web import to_html
from windtunnel.report.terminal import print_results
from windtunnel.study.claims.claim import Claim
from windtunnel.study.claims.findings import check_claims
from windtunnel.study.planning.plan import NotRun
from windtunnel.study.planning.variants import load_study
from windtunnel.study.results.folder import read_results, write_results
from windtunnel.system.errors import BadInput

A, B, C = (make_variant(name) for name in "abc")
HOLDS, FAILS, OPEN, UNTESTABLE = "holds", "does not hold here", "unresolved", "not testable here"
GRID = (
    "variants: {plain: {}, mixed: {train.amp: bf16}}\ngrid: {train.batch_size: [64, 256], data.fraction: [1.0, 0.5]}\n"
)


def claim(figure="images_per_second", cells=(("b", "a"),), about=None, **fields):
    limits = {} if about is None else {"at_least": about, "at_most": about}
    return Claim(text="It is so.", published="so", figure=figure, cells=cells, **limits | fields)


TWICE = claim(about=2, tolerance=0.1)
ACCURATE = claim("accuracy", (("b", None),), about=0.9, tolerance=0.01)
A_MINUTE = claim("seconds", (("b", None),), about=50, tolerance=0.1)


def rounds(variant, *seconds, **fields):
    return [make_trial(variant, seed, each, **fields) for seed, each in enumerate(seconds)]


USUAL = rounds(A, 100, 101, 99) + rounds(B, 50, 50.2, 49.9)


def found(one, trials=USUAL, profiles=(), variants=(A, B, C), **fields):
    return check_claims(make_plan(variants, claims=[one], **fields), trials, profiles)[0]


@pytest.fixture
def read(project):
    def read(claims, study=GRID):
        (project.folder / "mine.yaml").write_text(f"{study}claims: [{claims}]")
        return load_study("mine.yaml", dotted(Params()), 1, project).claims

    return read


def test_a_variant_is_set_against_the_one_that_is_otherwise_the_same(read):
    words = "text: t, published: 2, figure: seconds, about: 2"
    paired, alone = read(
        f"{{{words}, of: {{variant: mixed, data.fraction: 1}}, against: plain}}, "
        "{text: t, published: p, figure: accuracy, of: 'plain batch_size=64 fraction=0.5', at_least: 0.9}"
    )
    assert paired.cells == tuple(
        (f"mixed batch_size={n} fraction=1.0", f"plain batch_size={n} fraction=1.0") for n in (64, 256)
    )
    assert paired.limits == pytest.approx((2 / 1.1, 2.2))
    assert (alone.cells, alone.limits) == ((("plain batch_size=64 fraction=0.5", None),), (0.9, float("inf")))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("figure: acuracy, about: 0.9", "Did you mean accuracy"),
        ("figure: [accuracy], about: 0.9", "figure is"),
        ("figure: accuracy, about: 93", "0.93 for 93%"),
        ("figure: seconds", "either about"),
        ("figure: seconds, about: 1, at_most: 2", "either about"),
        ("figure: seconds, about: 2x", "without a unit"),
        ("figure: seconds, about: .nan", "takes a number"),
        ("figure: seconds, about: 0", "above 0"),
        ("figure: seconds, at_least: 3, at_most: 2", "Swap them"),
        ("figure: seconds, about: 1, tolerance: 10", "fraction from 0"),
        ("figure: seconds, about: 1, over: all", "each or mean"),
        ("figure: seconds, about: 1, agianst: plain", "Did you mean against"),
        ("figure: seconds, about: 1, of: mixd", "of: .*Did you mean mixed"),
        ("figure: seconds, about: 1, of: [mixed]", "a variant's name"),
        ("figure: seconds, about: 1, of: {train.batch_size: 128}", "has 64, 256, not 128"),
        ("figure: seconds, about: 1, of: {train.amp: bf16}", "the study varies"),
        ("figure: seconds, about: 1, of: plain, against: plain", "against itself"),
        ("figure: seconds, untestable: why", "Remove one"),
    ],
)
def test_a_mistake_in_a_claim_is_named(read, given, words):
    with pytest.raises(BadInput, match=f"mine.yaml, claim 1.*{words}"):
        read(f"{{text: t, published: p, {given}}}")


@pytest.mark.parametrize(
    ("one", "trials", "outcome", "why"),
    [
        (TWICE, USUAL, HOLDS, "within"),
        (claim(about=3, tolerance=0.1), USUAL, FAILS, "outside"),
        (claim(at_most=1), USUAL, FAILS, "outside"),
        (claim("train_seconds", at_most=0.6), USUAL, HOLDS, "within"),
        (TWICE, rounds(A, 100, 100, 100) + rounds(B, 45, 50, 55), OPEN, "crosses"),
        (TWICE, rounds(A, 100) + rounds(B, 50), OPEN, "One trial"),
        (TWICE, rounds(A, 100) + rounds(B, 500), OPEN, "One trial"),
        (ACCURATE, USUAL, HOLDS, "within"),
        (ACCURATE, rounds(B, 1, 1, 1, accuracy=0.87), FAILS, "outside"),
        (ACCURATE, rounds(B, 1, 1, 1, eval_samples=20), OPEN, "crosses"),  # equal scores, in steps of 5 points
        (ACCURATE, [*USUAL, make_failure(B, 3, "diverged")], OPEN, "diverged"),
        (ACCURATE, rounds(B, 1, 1, 1, resumed=1), HOLDS, "within"),
        (TWICE, [*USUAL, make_trial(A, 3, 100), make_trial(B, 3, 5, resumed=1)], HOLDS, "within"),
        (TWICE, USUAL[:3] + rounds(B, 50, 50, 50, resumed=1), UNTESTABLE, "b was resumed"),
        (TWICE, [*USUAL[:3], make_failure(B, 0, "out_of_memory")], UNTESTABLE, "b ran out of memory"),
        (TWICE, [make_trial(A, 0), make_trial(B, 1)], UNTESTABLE, "No round"),
        (TWICE, USUAL[:3] + rounds(B, 50, 50.2, 49.9, noise=["gpu_shared"]), HOLDS, "noisy"),
        (claim("kernel_calls", at_most=1), USUAL, UNTESTABLE, "measure.profile"),
    ],
)
def test_a_claim_is_decided_by_its_interval(one, trials, outcome, why):
    finding = found(one, trials)
    assert finding.outcome == outcome and why in finding.reason


def test_an_accuracys_interval_stays_among_possible_scores():
    (reading,) = found(ACCURATE, [make_trial(B, 0, accuracy=0.5), make_trial(B, 1, accuracy=0.9)]).readings
    assert dict(reading.value) == pytest.approx({"estimate": 0.7, "low": 0, "high": 1})


def test_a_change_in_accuracy_names_its_unit_once():
    trials = [*USUAL[:3], *(make_trial(B, seed, accuracy=0.92 + seed / 1000) for seed in range(3))]
    said = measured(found(claim("accuracy", about=0, tolerance=0.01), trials))
    assert re.fullmatch(r"accuracy \+2\.10 points \(\+1\.\d\d to \+2\.\d\d\)", said)


def test_the_interval_is_students_on_the_logarithms_of_paired_rounds_widened_for_skew():
    (reading,) = found(TWICE, rounds(A, 100, 200, 400) + rounds(B, 50, 50, 50)).readings
    reach = 2 ** (1.8 * 4.302653 / 3**0.5)  # the ratios are 2, 4 and 8
    assert dict(reading.value) == pytest.approx({"estimate": 4, "low": 4 / reach, "high": 4 * reach}, rel=1e-5)


@pytest.mark.parametrize(
    ("variant", "fields", "untestable", "why"),
    [
        ({}, {"scale": "full"}, (), ""),
        ({}, {"scale": "brief"}, (ACCURATE, A_MINUTE), "scale=full"),
        ({"sliced": True}, {}, (ACCURATE, A_MINUTE), "slice"),
        ({"sliced": True, "train_samples": 100}, {}, (TWICE, ACCURATE, A_MINUTE), "had"),
        ({"steps": 12}, {"scale": "full"}, (), ""),
        ({"stand_ins": ("weights",)}, {}, (ACCURATE, A_MINUTE), "timing only"),
        ({}, {"machine": make_machine()}, (), ""),
        ({}, {"machine": make_machine(), "about_gpus": True}, (TWICE, A_MINUTE), "on a CPU"),
    ],
)
def test_a_run_unlike_the_sources_tests_only_what_carries_over(variant, fields, untestable, why):
    for one in (TWICE, ACCURATE, A_MINUTE):
        finding = found(one, variants=(A, B.model_copy(update=variant)), **fields)
        assert finding.outcome == (UNTESTABLE if one in untestable else HOLDS)
        assert why in finding.reason or one not in untestable
        assert bool(finding.readings) != (one is ACCURATE and "stand_ins" in variant)


@pytest.mark.parametrize(("steps", "accumulation", "outcome"), [(19, 1, UNTESTABLE), (20, 1, HOLDS), (2, 15, HOLDS)])
def test_a_brief_ratio_of_times_needs_twenty_batches(steps, accumulation, outcome):
    short = make_variant("b", {"train.accumulation": accumulation}, steps=steps)
    assert found(TWICE, variants=(A, short), scale="brief").outcome == outcome


def test_synthetic_images_do_not_test_the_loader():
    variants = [make_variant(n, {"train.num_workers": w}, stand_ins=("images",)) for n, w in (("a", 1), ("b", 8))]
    assert found(TWICE, variants=variants).outcome == UNTESTABLE


def test_a_claim_about_several_cells_needs_them_all():
    cells, trials = (("b", "a"), ("c", "a")), USUAL + rounds(C, 12.5, 12.6, 12.4)
    each, mean = claim(cells=cells, about=2, tolerance=0.1), claim(cells=cells, about=4, tolerance=0.1, over="mean")
    assert [reading.outcome for reading in found(each, trials).readings] == [HOLDS, FAILS]
    assert found(each, trials).outcome == FAILS
    assert found(each, trials).readings[0].value.high > found(TWICE).readings[0].value.high
    assert found(mean, trials).outcome == HOLDS
    left_out = found(each, variants=(A, B), not_run=[NotRun(name="c", cell={}, reason="needs 2 GPUs")])
    assert (left_out.outcome, left_out.reason) == (UNTESTABLE, "c was not run: it needs 2 GPUs.")
    assert "brief scale leaves out 1 of the 3" in found(each, variants=(A, B), scale="brief").reason


def test_one_case_refutes_a_claim_about_each_just_as_it_would_with_the_others():
    cells, trials = (("b", "a"), ("c", "a")), USUAL + rounds(C, 12.5, 12.6, 12.4)
    each = claim(cells=cells, about=4, tolerance=0.1)
    alone, whole = found(each, variants=(A, B)), found(each, trials)
    assert (alone.outcome, alone.readings) == (FAILS, whole.readings[:1])
    assert "fails in 1 of its 2 cases" in alone.reason
    assert found(each.model_copy(update={"over": "mean"}), variants=(A, B)).outcome == UNTESTABLE
    assert found(each, variants=(A, B), machine=make_machine(), about_gpus=True).outcome == UNTESTABLE


def test_each_profile_is_a_round_for_the_share_of_the_ceiling():
    def finding(*waits):  # the milliseconds that a waits in a step of 10, in each round; b never waits
        profiles = [profile_of(USUAL[0], A, wait, 0, 10 - wait, 0, 0) for wait in waits]
        profiles += [profile_of(USUAL[3], B, 0, 0, 10, 0, 0) for _ in waits]
        return found(claim("ceiling_share", at_least=1), profiles=profiles)

    (reading,) = finding(5, 5.1, 4.9).readings
    assert (reading.outcome, reading.samples, reading.value.estimate) == (HOLDS, 3, pytest.approx(2, rel=1e-3))
    assert finding(5).outcome == finding(0, 1, 5).outcome == OPEN


def test_profiles_are_scaled_to_an_epoch_and_only_counts_need_no_repeats():
    variants = [make_variant(f"{n}{k}", {"train.batch_size": n}) for n in (100, 500) for k in "xyz"]
    trials = [make_trial(variant) for variant in variants]
    profiles = [
        profile_of(t, v, 1, 1, 10 + i / 10, 0, 1) for i, (t, v) in enumerate(zip(trials, variants, strict=True))
    ]
    pairs = [(f"500{k}", f"100{k}") for k in "xyz"]

    def finding(figure, cells, **fields):
        return found(claim(figure, cells, at_most=0.97, **fields), trials, profiles, variants)

    calls = finding("kernel_calls", pairs[:1])
    assert (calls.outcome, calls.readings[0].value.estimate) == (HOLDS, pytest.approx(0.2))
    assert finding("cuda_seconds", pairs).outcome == OPEN
    assert finding("cuda_seconds", pairs, over="mean").outcome == HOLDS
    assert finding("cuda_seconds", [(own, "100x") for own, _ in pairs], over="mean").outcome == OPEN
    assert "has no operator_gpu_bytes" in finding("operator_gpu_bytes", pairs).reason


def test_a_claim_at_its_limit_is_rarely_decided_even_with_skewed_noise():
    noise, at_limit, decided = random.Random(0), claim(at_least=2), 0
    plan = make_plan([A, B], claims=[at_limit])
    for _ in range(400):
        rates = [2 * math.exp(0.1 - noise.expovariate(10)) if t.variant == "b" else 1 for t in USUAL]
        trials = [t.model_copy(update={"images_per_second": rate}) for t, rate in zip(USUAL, rates, strict=True)]
        decided += check_claims(plan, trials, [])[0].outcome != OPEN
    assert 8 <= decided <= 34  # 5% of 400, within three standard deviations


def test_findings_are_stored_and_shown_everywhere(tmp_path, capsys):
    awkward = TWICE.model_copy(update={"text": "<b>Twice</b> | [as fast]", "published": "2.04x"})
    never = Claim(text="Elsewhere.", published="3x", untestable="It needs another machine.")
    plan = make_plan([A, B], claims=[awkward, never], source="Someone, 2020", notes=["Chosen here: all."])
    write_results(tmp_path, plan, USUAL, [])
    results = read_results(tmp_path)
    page = describe(results)
    print_results(results)
    assert page.answer.startswith("Of 2 claims, 1 holds and 1 is not testable here. b is 2.00×")
    assert page.sections[0].title == "Published and measured"
    for text in (to_html(page), to_markdown(page), capsys.readouterr().out):
        assert all(words in text for words in ("2.04x", "2.00× (", "It needs another machine.", "tolerance of 10%"))
    assert "<b>Twice" not in to_html(page) and "Chosen here: all." in to_html(page)


@pytest.mark.slow
@pytest.mark.preloaded
def test_groups_are_judged_against_their_own_references(plan_for, tmp_path, capsys):
    plan = plan_for(study=GRID + "within: [data.fraction]\nreference: {variant: plain, train.batch_size: 256}")
    trials = [
        trial
        for v in plan.variants
        for trial in rounds(
            v, *(v.config.data.fraction * (1 + (v.cell["variant"] == "plain")) * s for s in (50, 50.1, 50.2))
        )
    ]
    write_results(tmp_path, plan, trials, [])
    results = read_results(tmp_path)
    half = results.summary.variant("mixed batch_size=64 fraction=0.5")
    assert (half.against, half.speedup.estimate) == ("plain batch_size=256 fraction=0.5", pytest.approx(2))
    assert {effect.levels[0].factor for effect in results.summary.main_effects} == {"variant", "train.batch_size"}
    page = describe(results)
    assert page.answer.startswith("In the first of 2 groups (data.fraction=1.0): “mixed") and "2.00×" in page.answer
    assert [len(chart.rows) for chart in page.charts() if chart.name.startswith("verdicts")] == [4, 4]
    print_results(results)
    assert capsys.readouterr().out.count("reference") == 2


@pytest.mark.slow
@pytest.mark.preloaded
def test_the_answer_names_a_loss_of_accuracy_outside_the_first_group(plan_for, tmp_path):
    plan = plan_for(study=GRID + "within: [data.fraction]\nreference: {variant: plain, train.batch_size: 256}")
    worse = "mixed batch_size=64 fraction=0.5"
    trials = [
        make_trial(v, seed, 50 + seed / 10, 0.4 if v.name == worse else 0.9) for v in plan.variants for seed in range(3)
    ]
    write_results(tmp_path, plan, trials, [])
    answer = describe(read_results(tmp_path)).answer
    assert answer.endswith(f"Outside that group, accuracy is kept for 2 variants and lost by “{worse}”.")
    short = json.loads((tmp_path / "metrics.json").read_text())["answer"]
    assert short.endswith(f"; in other groups, accuracy lost by {worse}")
