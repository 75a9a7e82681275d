import pytest
from builders import make_failure, make_machine, make_observed, make_plan, make_trial, make_variant

from windtunnel.config.outcome import StepDown
from windtunnel.config.params import Params
from windtunnel.study.store.records import Origin, Seconds
from windtunnel.study.verdicts.rounds import next_round
from windtunnel.study.verdicts.summarise import summarise
from windtunnel.workloads.classifier.verdicts import ClassifierVerdicts

A, B, C = (
    make_variant("a"),
    make_variant("b", {"train.amp": "bf16"}),
    make_variant("c", {"train.amp": "fp16"}),
)


def rounds(variant, seconds=50.0, count=3, **fields):
    """Later rounds are slower for every variant alike."""
    return [make_trial(variant, seed, seconds * (1 + seed / 100), **fields) for seed in range(count)]


def against_a(variant, trials, **fields):
    return summarise(make_plan([A, variant], **fields), rounds(A) + trials, ClassifierVerdicts()).variant(variant.name)


def texts(notes, kind):
    return " ".join(note.text for note in notes if note.kind == kind)


def test_the_verdict_is_on_the_total_however_good_the_steady_rate():
    b = against_a(B, [make_trial(B, seed, 50 * (1 + seed / 100), setup=40 * (1 + seed / 100)) for seed in range(3)])
    assert (b.time_verdict, b.steady_speedup.estimate) == ("same", pytest.approx(4))
    assert b.means.seconds.setup == pytest.approx(40.4)


@pytest.mark.parametrize("broken", ["a", "b"])
def test_a_variant_without_a_finished_trial_has_nulls(broken):
    trials = [
        make_failure(v, seed, "out_of_memory") if v.name == broken else make_trial(v, seed)
        for v in (A, B)
        for seed in range(2)
    ]
    summary = summarise(make_plan([A, B, C]), trials, ClassifierVerdicts())
    assert summary.variant(broken).failures == {"out_of_memory": 2}
    assert summary.variant(broken).means.seconds.total is None
    assert "2 ran out of memory" in texts(summary.variant(broken).notes, "failed")
    for name in "bc":
        assert (summary.variant(name).speedup.estimate, summary.variant(name).time_verdict) == (
            None,
            "unresolved",
        )


def test_unequal_rounds_are_paired_by_seed():
    b = against_a(B, rounds(B, 25, count=6)[1:])
    assert (b.trials, b.pairs, b.speedup.estimate) == (5, 2, pytest.approx(2))


def test_time_energy_and_cost_to_the_target():
    params = Params(verdict={"target_accuracy": 0.85, "price_per_gpu_hour": 3.6})
    two = make_variant("two", {"launch.processes": 2})
    trials = [make_trial(two, seed, machine=make_machine((9, 0), (9, 0))) for seed in range(2)]
    found = against_a(two, trials, params=params)
    elapsed = 10 + 39.2 * 0.7  # 0.9 * (1 - 0.6 * 0.3**2) is the first accuracy above 0.85
    assert (found.target.reached, found.target.epochs) == (2, 7)
    assert (found.target.seconds, found.target.energy_joules) == pytest.approx((elapsed, 300 * elapsed))
    assert (found.means.cost, found.target.cost) == pytest.approx((0.1, elapsed / 500))
    for miss in (make_trial(two, 2, accuracy=0.8), make_failure(two, 2, "diverged")):
        missed = against_a(two, [*trials, miss], params=params).target
        assert (missed.reached, missed.missed, missed.seconds, missed.energy_joules) == (2, 1, None, None)


@pytest.mark.parametrize(("train", "epochs"), [(20, 16), (45, None)])
def test_a_compile_pays_from_where_the_lines_cross(train, epochs):
    compiled = make_variant("compiled", {"train.amp": "bf16", "train.compile": True})

    def timed(variant, setup, train):
        seconds = Seconds(total=setup + train + 2, setup=setup, train=train, eval=2, finish=0)
        return [trial.model_copy(update={"seconds": seconds}) for trial in rounds(variant)]

    trials = timed(A, 5, 90) + timed(B, 5, 40) + timed(compiled, 35, train)
    summary = summarise(make_plan([A, B, compiled]), trials, ClassifierVerdicts())
    found = summary.variant("compiled").payback
    assert (found.against, found.extra_seconds, found.epochs) == ("b", 30, epochs)
    assert summary.variant("b").payback is None


@pytest.mark.parametrize(
    ("changes", "seen"),
    [
        ({"train.data_on_device": True, "train.pin_memory": True}, {}),
        ({"train.data_on_device": True, "train.num_workers": 4}, {}),
        ({"train.amp": "bf16"}, {"dtypes": ["float32"]}),
        ({"train.amp": "tf32"}, {"tf32_matmul": False}),
        ({"train.cuda_graph": True}, {"graph_replays": 0}),
        ({"train.compile": True}, {"compiled": False}),
        ({"train.channels_last": True}, {"channels_last": False}),
        ({"train.fused_optimizer": True}, {"fused_optimizer": False}),
        ({"launch.device": "cpu", "train.cudnn_benchmark": True}, {"cudnn_benchmark": False}),
    ],
)
def test_a_switch_that_did_not_act_is_named_once(changes, seen):
    variant = make_variant("v", changes)
    notes = against_a(variant, rounds(variant, observed=make_observed(variant.config, 10, **seen))).notes
    assert texts(notes, "no_effect").count("had no effect") == 1
    assert list(changes)[-1] in texts(notes, "no_effect")


def test_switches_that_acted_and_only_change_speed_leave_no_note():
    on = ("pin_memory", "channels_last", "cudnn_benchmark", "fused_optimizer", "compile", "cuda_graph")
    variant = make_variant("v", {f"train.{key}": True for key in on} | {"train.amp": "bf16"})
    found = against_a(variant, [make_trial(variant, seed, 20 + seed) for seed in range(3)])
    assert (found.notes, found.noise) == ((), ())


def test_step_downs_and_skipped_steps_are_told():
    variant = make_variant("v", {"train.compile": True, "train.amp": "fp16"})
    down = [StepDown(key="train.compile", reason="no compiler")]
    seen = make_observed(variant.config, 10, compiled=False, step_downs=down, skipped_steps=7)
    found = against_a(variant, rounds(variant, observed=seen))
    assert "no compiler" in texts(found.notes, "stepped_down")
    assert not texts(found.notes, "no_effect")
    assert "7 of 3910" in texts(found.notes, "skipped_steps")
    assert found.means.skipped_steps == 7


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"train.accumulation": 2}, "effective batch 256 against 128"),
        ({"train.accumulation": 2, "train.batch_size": 64}, "BatchNorm's batch per pass 64 against 128"),
        ({"optim.lr": 0.2}, "optim.lr 0.2 against 0.1"),
        ({"optim.name": "adam"}, "optim.name"),
        ({"train.epochs": 2}, "train.epochs"),
        ({"data.fraction": 0.5}, "data.fraction"),
        ({"model.name": "tiny"}, "model.name"),
    ],
)
def test_a_change_of_the_optimisation_is_named(changes, named):
    variant = make_variant("v", changes)
    assert named in texts(against_a(variant, rounds(variant)).notes, "optimisation")


def test_splitting_a_batch_changes_nothing_without_batch_norm():
    variant = make_variant("v", {"train.accumulation": 2, "train.batch_size": 64}, has_batch_norm=False)
    assert not texts(against_a(variant, rounds(variant)).notes, "optimisation")


def test_accuracy_on_synthetic_data_is_never_kept():
    variant = make_variant("v", {"data.name": "synthetic"})
    found = against_a(variant, rounds(variant, 10))
    assert (found.time_verdict, found.accuracy_verdict) == ("faster", "unresolved")
    assert texts(found.notes, "synthetic")


def test_noise_and_other_sittings_are_flagged():
    later = Origin(started="2026-02-03T18:00:00+00:00", sitting="second", study="s", overrides={})
    noise = against_a(B, [*rounds(B, count=2), make_trial(B, 2, origin=later, noise=["gpu_shared"])]).noise
    assert "1 of 3 trials" in texts(noise, "gpu_shared")
    assert "1 of 3 pairs" in texts(noise, "not_interleaved")


def test_each_rung_is_judged_against_the_one_before():
    summary = summarise(
        make_plan([A, B, C], ladder=True), rounds(A, 60) + rounds(B, 20) + rounds(C, 40), ClassifierVerdicts()
    )
    assert [(r.name, r.against, r.time_verdict) for r in summary.rungs] == [
        ("b", "a", "faster"),
        ("c", "b", "slower"),
    ]
    assert summary.rungs[1].speedup.estimate == pytest.approx(0.5)


def grid(broken=None):
    seconds = {("0", "0"): 120, ("1", "0"): 60, ("0", "1"): 40, ("1", "1"): 5}  # 2x, 3x, and 4x more together
    variants = [make_variant(x + y, cell={"variant": "only", "x": x, "y": y}) for x, y in seconds]
    trials = [
        make_failure(v, t.seed) if v.name == broken else t
        for v in variants
        for t in rounds(v, seconds[tuple(v.name)], accuracy=0.8 if v.cell["x"] == "1" else 0.9)
    ]
    return summarise(make_plan(variants), trials, ClassifierVerdicts())


def test_main_effects_and_interactions():
    summary = grid()
    found = {tuple(level.factor for level in e.levels): e for e in summary.main_effects + summary.interactions}
    assert {key: e.speedup.estimate for key, e in found.items()} == pytest.approx({("x",): 4, ("y",): 6, ("x", "y"): 4})
    assert [e.accuracy_change.estimate for e in found.values()] == pytest.approx([-0.1, 0, 0])


def test_equal_accuracies_give_an_effect_the_width_that_they_give_a_comparison():
    summary = grid()
    compared, main, both = (
        one.accuracy_change.high - one.accuracy_change.low
        for one in (summary.variants[1], summary.main_effects[1], summary.interactions[0])
    )
    assert compared > 1e-4
    assert (main, both) == pytest.approx((compared, compared * 2**0.5))


def test_a_cell_that_never_finished_takes_its_counterpart_out_of_an_effect():
    summary = grid(broken="11")
    x = summary.main_effects[0]
    assert (x.speedup.estimate, x.cells, x.cells_left_out) == (pytest.approx(2), 2, 2)
    assert summary.interactions[0].speedup.estimate is None


def automatic(variants, minutes=30, **fields):
    return make_plan(variants, params=Params(repeats="auto", measure={"budget_minutes": minutes}), **fields)


def noisy(variant, seconds=50):
    return [make_trial(variant, seed, seconds * factor) for seed, factor in enumerate((0.9, 1.1, 1))]


def test_rounds_start_with_the_reference_and_go_on_only_where_needed():
    plan = automatic([B, A, C], reference="a")
    assert next_round(plan, []) == ["a", "b", "c"]
    assert next_round(plan, rounds(A, count=2) + rounds(B, 10, 2) + rounds(C, 10, 2)) == ["a", "b", "c"]
    assert next_round(plan, rounds(A) + rounds(B, 10) + noisy(C)) == ["a", "c"]
    assert next_round(plan, rounds(A) + rounds(B, 10) + rounds(C, 10)) == []


@pytest.mark.parametrize(
    ("fail_on", "wanted"),
    [
        ("", "abc"),
        ("slower", "ab"),
        ("lost", "ac"),
        ("slower lost", ""),
        ("lost unresolved", "ac"),
    ],
)
def test_a_gate_goes_on_only_where_a_round_could_change_its_answer(fail_on, wanted):
    """b has lost accuracy, in an unresolved time. c is slower, with an unresolved accuracy."""
    lost = [make_trial(B, seed, 50 * factor, accuracy=0.5) for seed, factor in enumerate((0.9, 1.1, 1))]
    slower = [make_trial(C, seed, 100 + seed, accuracy) for seed, accuracy in enumerate((0.87, 0.93, 0.9))]
    plan = automatic([A, B, C], fail_on=tuple(fail_on.split()))
    assert "".join(next_round(plan, rounds(A) + lost + slower)) == wanted


@pytest.mark.parametrize(("fail_on", "wanted"), [("", "ab"), ("slower", ""), ("slower unresolved", "ab")])
def test_a_gate_stops_once_a_slowdown_is_ruled_out(fail_on, wanted):
    """b is between 1% and 3% faster, so it may be `faster` or the `same`."""
    trials = rounds(A, count=6) + [make_trial(B, seed, 50 * (0.976 + seed / 100 + seed % 2 / 80)) for seed in range(6)]
    plan = automatic([A, B], fail_on=tuple(fail_on.split()))
    b = summarise(plan, trials, ClassifierVerdicts()).variant("b")
    assert b.time_verdict == "unresolved" and 1 / 1.03 < b.speedup_bounds.low < 1 and b.slowdown_ruled_out
    assert "".join(next_round(plan, trials)) == wanted


def test_a_ladder_goes_on_for_an_unresolved_rung():
    trials = rounds(A, 90) + rounds(B, 5) + noisy(C, 5)
    assert next_round(automatic([A, B, C]), trials) == []
    assert next_round(automatic([A, B, C], ladder=True), trials) == ["a", "b", "c"]


def test_a_round_that_would_overrun_the_budget_is_not_started():
    trials = rounds(A) + noisy(B)  # 301.5 s spent, and 106 s for another round
    assert next_round(automatic([A, B], minutes=6.8), trials) == ["a", "b"]
    assert next_round(automatic([A, B], minutes=6.7), trials) == []


@pytest.mark.parametrize("count", [1, 2])
def test_the_first_three_rounds_run_whatever_the_budget(count):
    assert next_round(automatic([A, B], minutes=0.1), rounds(A, count=count) + rounds(B, 100, count)) == ["a", "b"]


def test_what_keeps_failing_is_given_up():
    def failing(variant):
        return [make_failure(variant, seed) for seed in range(2)]

    plan = automatic([A, B, C])
    assert next_round(plan, rounds(A, count=2) + failing(B) + rounds(C, count=2)) == ["a", "c"]
    assert next_round(plan, failing(A) + rounds(B, count=2) + rounds(C, count=2)) == []


def test_automatic_repeats_need_more_proof_from_the_same_trials():
    trials = rounds(A) + [make_trial(B, seed, seconds) for seed, seconds in enumerate((44.1, 45, 46.1))]
    assert summarise(make_plan([A, B]), trials, ClassifierVerdicts()).variant("b").time_verdict == "faster"
    assert summarise(automatic([A, B]), trials, ClassifierVerdicts()).variant("b").time_verdict == "unresolved"


@pytest.mark.parametrize(("share", "words"), [(1.0, "each test image"), (0.25, "the least confident 25% of")])
def test_the_note_on_views_says_which_images_got_them(share, words):
    variant = make_variant("v", {"data.test_views": 6, "data.view_share": share})
    trial = make_trial(variant, 0, 10).model_copy(update={"single_view_accuracy": 0.9})
    (summary,) = summarise(make_plan([variant]), [trial], ClassifierVerdicts()).variants
    assert [f"6 views of {words}" in note.text for note in summary.notes if note.kind == "views"] == [True]
