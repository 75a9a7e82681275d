"""Stored trials, and a machine whose speed has changed since they ran."""

import math
from random import Random
from types import SimpleNamespace

import pytest
from builders import make_machine, make_plan, make_trial, make_variant
from report.samples import profile_of
from study.toys import ReadingEveryKey, plan_toy, runner_for

from windtunnel.config.load import load_params
from windtunnel.launch.reservation import Reservation
from windtunnel.report.content.verdicts import RETIMED, chart, key
from windtunnel.study.claims.claim import Claim
from windtunnel.study.claims.findings import check_claims
from windtunnel.study.results.folder import read_results, summary_of, write_results
from windtunnel.study.running.estimate import remaining_work
from windtunnel.study.running.retiming import epochs_to_retime, extrapolate
from windtunnel.study.running.schedule import run_rounds
from windtunnel.study.store.records import Measurement, Origin, ProfileMeasurement, Seconds
from windtunnel.study.store.store import RETIMINGS, Store
from windtunnel.study.verdicts.compare_runs import NamedRun, compare_runs
from windtunnel.study.verdicts.summary import Comparison
from windtunnel.study.verdicts.tables.judge import judge_table
from windtunnel.study.verdicts.tables.trials_csv import trials_csv
from windtunnel.system.errors import BadInput
from windtunnel.workloads.classifier.tune.short_trials import Prober
from windtunnel.workloads.classifier.workload import ClassifierWorkload

QUIET = ("measure.warm_up=false", "train.epochs=10", "optim.lr=0.1")
SWEEP = "variants: {old: {train.batch_size: 32}, kept: {train.batch_size: 16}, new: {}}\n"
ANY = make_variant("any")
LATER = Origin(started="2026-02-03T18:00:00+00:00", sitting="second", study="s", overrides={})


class ChangingMachine:
    """Replaces a workload's runs. Each takes 10 s to set up and 50 s to train, times the two slow-downs."""

    def __init__(self):
        super().__init__()
        self.setup = self.steps = 1.0
        self.launches, self.random = [], Random(0)
        self.fails = lambda request: False
        self.interrupt_after = math.inf

    def run(self, request):
        if len(self.launches) >= self.interrupt_after:
            raise KeyboardInterrupt
        settings = request.variant.settings
        self.launches.append((settings["train.batch_size"], request.seed, request.first_epochs))
        if self.fails(request):
            return Measurement(status="failed", error="It broke.", seconds=Seconds(total=1))
        setup = 10 * self.setup * self.random.uniform(0.999, 1.001)
        variant = make_variant("any", {"train.epochs": settings["train.epochs"]})
        whole = make_trial(variant, seconds=setup + 49 * self.steps + self.setup, setup=setup)
        epochs = whole.epochs[: request.first_epochs]
        return Measurement(
            status="ok",
            metric=1 + self.random.uniform(0, 0.001),
            epochs=epochs,
            seconds=whole.seconds.model_copy(update={"total": epochs[-1].elapsed + self.setup}),
            samples_seen=whole.samples_seen,
            images_per_second=whole.images_per_second,
        )

    def can_profile(self, variant):
        return True

    def profile(self, request):
        step = profile_of(make_trial(ANY), ANY, 1, 1, 1, 1, 1).step
        return ProfileMeasurement(status="ok", step=step)


class ChangingToy(ChangingMachine, ReadingEveryKey):
    def plan_variant(self, request):
        """A claim about profiles is per epoch, so it needs an epoch's size."""
        variant = super().plan_variant(request)
        config = variant.config.model_copy(update={"effective_batch": request.params.train.batch_size})
        return variant.model_copy(update={"config": config, "train_samples": 1000})


class ChangingClassifier(ChangingMachine, ClassifierWorkload):
    """For the search of `windtunnel tune`, which changes the classifier's keys."""


@pytest.fixture
def machine():
    return ChangingToy()


@pytest.fixture
def run(machine, project):
    def run(*overrides, study=SWEEP, **changes):
        plan = plan_toy(project, *QUIET, *overrides, study=study, workload=machine).model_copy(update=changes)
        machine.launches.clear()
        runner = runner_for(plan, machine, project)
        ahead = remaining_work(runner)
        trials = run_rounds(runner, ahead.failed_before)
        return SimpleNamespace(plan=plan, trials=trials, summary=summary_of(plan, trials), ahead=ahead)

    return run


def verdicts(comparisons):
    return {one.time_verdict for one in comparisons}


@pytest.mark.parametrize("repeats", [3, "auto"])
@pytest.mark.parametrize(("setup", "steps"), [(1.4, 1.4), (1.4, 1), (1, 0.7)])
def test_an_equal_variant_is_the_same_whichever_part_of_the_machine_has_changed(run, machine, setup, steps, repeats):
    first = run(f"repeats={repeats}", "train.batch_size=64")
    machine.setup, machine.steps = setup, steps
    found = run(f"repeats={repeats}", "train.batch_size=128")
    new = found.summary.variant("new")
    assert (new.time_verdict, new.pairs, new.noise) == ("same", 3, ())
    assert new.steady_speedup.estimate == pytest.approx(1, abs=0.01)
    assert "the reference's trial came from an earlier command, so its first epochs ran again" in new.notes[-1].text
    assert found.summary.variant("kept") == first.summary.variant("kept")
    # Only the reference is re-timed, for two epochs, and on the side of the new trial where the rotation puts it.
    assert machine.launches == [(32, 0, 2), (128, 0, None), (128, 1, None), (32, 1, 2), (128, 2, None), (32, 2, 2)]
    assert found.ahead.retimings == 3


def test_the_note_on_a_trial_without_epochs_says_that_it_ran_again_whole(run, machine):
    machine.run = lambda request: Measurement(status="ok", metric=1, seconds=Seconds(total=60 * machine.steps))
    run("train.batch_size=64")
    machine.steps = 1.5
    note = run("train.batch_size=128").summary.variant("new").notes[-1]
    assert "so it ran again. It now takes 90.0 s, where it took 60.0 s." in note.text
    assert "it compares 90.00 s with the reference's 90.00 s, and not the means shown." in note.text


def test_the_chart_marks_the_speed_ups_that_its_mean_times_do_not_give(run, machine, tmp_path):
    def shown(found, folder):
        write_results(tmp_path / folder, found.plan, found.trials, [])
        results = read_results(tmp_path / folder)
        forest = chart(results, "")
        marked = [name for name, line in forest.rows if "re-timed" in line]
        return marked, RETIMED in forest.caption, RETIMED in key(results.summary)[0].text

    assert shown(run("train.batch_size=64"), "first") == ([], False, False)
    machine.steps = 1.5
    assert shown(run("train.batch_size=128"), "second") == (["new"], True, True)


def test_a_finished_command_gives_the_same_answer_without_a_launch_whatever_ran_since(run, machine):
    answers = {}
    for size in (64, 128, 256):
        machine.steps += 0.2
        answers[size] = run(f"train.batch_size={size}")
    for size, before in answers.items():
        again = run(f"train.batch_size={size}")
        assert (machine.launches, again.ahead.retimings) == ([], 0)
        assert (again.trials, again.summary) == (before.trials, before.summary)


def test_judging_the_table_gives_the_runs_verdicts(run, machine, tmp_path):
    run("train.batch_size=64")
    machine.steps = 1.4
    found, table = run("train.batch_size=128"), tmp_path / "trials.csv"
    table.write_text(text := trials_csv(found.plan, found.trials), newline="")
    for ours, theirs in zip(found.summary.variants, judge_table(table).variants, strict=True):
        assert all(getattr(ours, field) == getattr(theirs, field) for field in Comparison.model_fields)
    unlinked = judge_table(table, reference="kept").variant("new")
    assert (unlinked.time_verdict, unlinked.pairs, unlinked.metric_verdict) == ("unresolved", 0, "kept")
    assert "Different commands timed the two trials in 3 of 3 pairs" in unlinked.time_reason
    table.write_text(text.replace(f"{found.trials[0].retimings[0].sitting}=", "x=-"), newline="")
    with pytest.raises(BadInput, match="retimed_seconds is"):
        judge_table(table)


def test_more_repeats_need_no_retiming_and_an_interrupted_round_does(run, machine):
    run("repeats=2")
    machine.steps, machine.interrupt_after = 1.4, 2
    with pytest.raises(KeyboardInterrupt):
        run("repeats=4")
    assert machine.launches == [(128, 2, None), (32, 2, None)]
    machine.steps, machine.interrupt_after = 2, math.inf
    found = run("repeats=4")
    assert [launch for launch in machine.launches if launch[1] == 2] == [(32, 2, 2), (16, 2, None)]
    assert (verdicts(found.summary.variants), found.summary.variant("kept").pairs) == ({"same"}, 4)


@pytest.mark.slow
def test_rungs_effects_and_claims_are_retimed_too(run, machine):
    grid = "grid: {{train.batch_size: [16, 32, {}], optim.momentum: [0.9, 0.8]}}\n"
    for study in (grid.format(64), grid.format(128), SWEEP):
        machine.steps += 0.3
        found = run(study=study).summary
        assert {(one.time_verdict, one.rounds) for one in found.main_effects + found.interactions} <= {("same", 3)}
    machine.steps += 0.3
    assert verdicts(run("train.batch_size=64", ladder=True).summary.rungs) == {"same"}
    machine.steps += 0.3
    equal = Claim(text="t", published="1", figure="train_seconds", cells=[("new", "kept")], at_least=0.98, at_most=1.02)
    found = run("train.batch_size=256", claims=(equal,))
    assert check_claims(found.plan, found.trials, [])[0].outcome == "holds"


def test_a_retiming_that_fails_gives_no_time_and_loses_no_trial_and_is_tried_again(run, machine, tmp_path):
    run("train.batch_size=64")
    machine.steps, machine.fails = 1.4, lambda request: request.first_epochs
    new = run().summary.variant("new")
    assert (new.time_verdict, new.speedup.estimate, new.metric_verdict) == ("unresolved", None, "kept")
    assert [note.kind for note in new.noise] == ["not_interleaved"]
    machine.fails = lambda request: False
    assert run().summary.variant("new").time_verdict == "same"
    assert [epochs for *_, epochs in machine.launches] == [2] * 6
    next(tmp_path.rglob(RETIMINGS)).write_text("[{")
    assert (run().summary.variant("new").pairs, len(machine.launches)) == (3, 2)


def test_a_variant_that_keeps_failing_costs_no_retiming(run, machine):
    machine.fails = lambda request: request.variant.settings["train.batch_size"] == 128
    run()
    run()
    assert machine.launches == [(128, seed, None) for seed in range(3)]


@pytest.mark.slow
@pytest.mark.preloaded
def test_a_stored_probe_is_retimed_before_a_new_one_is_set_against_it(planning_project):
    machine, project = ChangingClassifier(), planning_project
    params = load_params(project, (*QUIET, "seed=1001"))  # the store is shared, so the seed is this test's own

    def search(*changes):
        machine.launches.clear()
        prober = Prober(machine, params, make_machine(), project, Reservation(project), math.inf, fresh=False)
        return [prober(change).seconds for change in ({}, *changes)]

    search()
    machine.setup = machine.steps = 1.4
    start, equal = seconds = search({"train.channels_last": True})
    assert equal == pytest.approx(start, rel=0.01)
    assert (search({"train.channels_last": True}), machine.launches) == (seconds, [])


@pytest.mark.slow
@pytest.mark.preloaded
def test_a_probe_takes_as_many_gpus_as_the_whole_run(planning_project):
    project, two_gpus = planning_project, make_machine((9, 0), (9, 0))
    params = load_params(project, (*QUIET, "seed=1002", "data.name=digits", "model.name=tiny", "train.epochs=400"))
    probe = Prober(ChangingClassifier(), params, two_gpus, project, Reservation(project), math.inf, fresh=False)({})
    (trial,) = [trial for trial in Store(project).trials.all() if trial.seed == 1002]
    assert trial.config.launch.processes == probe.config.launch.processes == 2


def test_profiles_that_a_claim_compares_come_from_one_command(run, machine, project):
    claim = Claim(text="t", published="1", figure="cpu_seconds", cells=[("new", "old")], at_least=1)
    found = run("repeats=1", claims=(claim,))
    old, kept, new = found.plan.variants

    def stored(variant, sitting):
        return runner_for(found.plan, machine, project, fresh=True, sitting=sitting).profile(variant)

    def reused():
        later = runner_for(found.plan, machine, project)
        return [later.stored_profile(variant) is not None for variant in (old, kept, new)]

    profiles = [stored(old, "one"), stored(kept, "two")]
    assert reused() == [False, True, False]
    (finding,) = check_claims(found.plan, found.trials, [*profiles, stored(new, "two")])
    assert (finding.outcome, "one command" in finding.reason) == ("not testable here", True)
    assert reused() == [False, True, False]
    stored(new, "one")
    assert reused() == [True, True, True]


@pytest.mark.parametrize(("other", "verdict"), [({}, "unresolved"), ({"machine": make_machine((8, 0))}, "slower")])
def test_two_folders_get_a_time_verdict_only_between_two_machines(other, verdict, tmp_path):
    variant = make_variant("a")
    for name, seconds, fields in (("one", 50, {}), ("two", 60, {"origin": LATER, **other})):
        trials = [make_trial(variant, seed, seconds + seed / 10, **fields) for seed in range(3)]
        write_results(tmp_path / name, make_plan([variant]), trials, [])
    (found,) = compare_runs(*(NamedRun(name, read_results(tmp_path / name)) for name in ("one", "two"))).variants
    assert (found.time_verdict, found.speedup.estimate) == (verdict, pytest.approx(5 / 6, rel=0.01))
    assert (found.speedup_bounds.low is None) == (verdict == "unresolved")


@pytest.mark.parametrize(("epochs", "seconds", "again"), [(1, 100, 1), (10, 100, 2), (10, 12, 4), (10, 1, 10)])
def test_a_retiming_runs_at_least_two_seconds_after_the_first_epoch(epochs, seconds, again):
    trial = make_trial(make_variant("a", {"train.epochs": epochs}), seconds=seconds)
    assert epochs_to_retime(trial) == again
    assert extrapolate(trial, trial).total == pytest.approx(seconds)
