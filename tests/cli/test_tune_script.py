"""`windtunnel tune` on a script. The quick tests replace only the script's process, by times that are known."""

import sys

import pytest
from builders import make_machine
from programs import read, stored

from windtunnel.cli import tune as tune_module
from windtunnel.cli.tune import tune
from windtunnel.cli.tuning import script as tuning
from windtunnel.config.script_outcome import ScriptOutcome, ScriptTraining, SwitchOutcome
from windtunnel.pipeline import stages
from windtunnel.study.store.records import Measurement, Seconds
from windtunnel.study.tune.search import Search
from windtunnel.system.errors import BadInput, WindtunnelError
from windtunnel.workloads.script.injected.protocol import Observation, Timing
from windtunnel.workloads.script.settings import switches_of
from windtunnel.workloads.script.tune import probes
from windtunnel.workloads.script.workload import ScriptWorkload

LOSS = r"val loss (\S+)"
SAFE = {"train.fused_optimizer": "true", "train.cuda_graph": "true"}
STARVED = """
import time, torch

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.full((1, 2, 2), index / 24)

model = torch.nn.Linear(2, 1)
for batch in torch.utils.data.DataLoader(Slow(), batch_size=2):
    loss = model(batch).square().mean()
    model.zero_grad()
    loss.backward()
    for weight in model.parameters():
        weight.data -= 0.01 * weight.grad
print("val loss", loss.item())
torch.save(model.state_dict(), "model.pt")
"""


class MadeUpScript:
    """It takes 3,000 steps. `gains` and `losses` are by switch, or by the value of train.amp."""

    def __init__(self):
        self.gains, self.whole_gains = {"cuda_graph": 3, "bf16": 2}, {}
        self.losses, self.noise, self.host_speeds = {}, 0.0, {}  # the last are by variant and seed
        self.falls_back, self.in_part, self.falls_back_in_whole_runs = set(), set(), set()
        self.launches = []

    def measure(self, switches, seed, gains, dropped):
        on = [value if name == "amp" else name for name, value in switches.items() if name not in dropped]
        rate, loss = 100.0 + seed * (len(on) + 1), 1.0
        for name in on:
            rate, loss = rate * gains.get(name, 1), loss + self.losses.get(name, 0) + self.noise * (seed % 3 - 1)
        outcomes = [
            SwitchOutcome(
                key=f"train.{name}",
                acted=name not in dropped | self.in_part,
                dropped=name in dropped | self.in_part,
                acted_in_part=name in self.in_part,
                reason="a reason",
            )
            for name in switches
        ]
        training = ScriptTraining(torch_version="2", device="GPU", processes=1, steps=3000, steps_per_second=rate)
        return Measurement(
            status="ok",
            metric=loss,
            seconds=Seconds(total=6 + 3000 / rate, setup=4, train=3000 / rate, eval=1.5, finish=0.5),
            script=ScriptOutcome(exit_status=0, isolation="", seeding="", training=training, switches=outcomes),
        )

    def briefly(self, launcher, script, switches, seed, timeout, machine):
        self.launches.append("probe")
        measurement = self.measure(switches, seed, self.gains, self.falls_back)
        timing = Timing(measurement.script.training.steps_per_second, 4, 0, 200, 0)
        seen = Observation("2", on_gpu=True, steps=200, optimizer_steps=200, timing=timing, stopped=True)
        seen.operators["MmBackward0"] = 1
        return probes.ShortRun(measurement, seen, False, "")

    def whole(self, request):
        self.launches.append((request.variant.name, request.seed))
        dropped = self.falls_back | self.falls_back_in_whole_runs
        measured = self.measure(switches_of(request.variant), request.seed, self.gains | self.whole_gains, dropped)
        speed = self.host_speeds.get((request.variant.name, request.seed), 1)
        seconds = {part: value / speed for part, value in measured.seconds.model_dump().items() if value}
        return measured.model_copy(update={"seconds": Seconds(**seconds)})


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WINDTUNNEL_DEFER_TRACKING", "1")
    return tmp_path


@pytest.fixture
def script(here, monkeypatch):
    made_up = MadeUpScript()
    monkeypatch.setattr(tune_module, "probe", lambda: make_machine((9, 0)))
    for module in (tuning, probes):
        monkeypatch.setattr(module, "run_briefly", made_up.briefly)
    monkeypatch.setattr(ScriptWorkload, "run", lambda _, request: made_up.whole(request))
    monkeypatch.setattr(stages, "report", lambda *_: None)
    return made_up


@pytest.fixture
def tuned(script, here, capsys):
    def run(**options):
        tune(["true", "a b"], **{"minimize": LOSS} | options)
        return read(here / "results/tune/tune.json"), capsys.readouterr().out

    return run


@pytest.mark.slow
def test_it_ends_with_the_exec_line_and_plain_code_and_the_first_run_serves_as_a_round(script, tuned):
    record, said = tuned()
    line = "windtunnel exec -S train.amp=bf16 -S train.fused_optimizer=true -S train.cuda_graph=true -- true 'a b'"
    assert (record["winner"], record["command"]) == ("tuned-bf16", line)
    assert f"  {line}\n" in said and said.endswith(record["code"]) and "torch.autocast(" in record["code"]
    assert [probe["seconds"] for probe in record["probes"]] == pytest.approx([36, 16, 16, 11])
    assert [launch[1] for launch in script.launches if launch[0] == "as-written"] == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"repeats": "3"}, {"overrides": ["repeats=3"]}], ids=str)
def test_a_gain_that_noise_hides_gets_more_rounds_unless_their_number_is_given(script, tuned, options):
    script.host_speeds = {("tuned", 0): 0.8, ("tuned", 1): 1.2}
    record, _ = tuned(minimize=None, **options)
    rounds = sum(launch[0] == "as-written" for launch in script.launches)
    assert (record["winner"], rounds > 3) == ((None, False) if options else ("tuned", True))


@pytest.mark.slow
def test_a_finalist_that_loses_the_metric_gives_way_to_a_safer_one(script, tuned):
    script.losses = {"bf16": 0.1}
    record, said = tuned()
    assert (record["winner"], record["overrides"]) == ("tuned", SAFE)
    assert "tuned-bf16 is ruled out: its val loss is worse" in said


@pytest.mark.slow
def test_with_an_unresolved_metric_the_arithmetic_stays_and_nothing_is_called_a_winner(script, tuned):
    script.noise = 0.1
    record, said = tuned()
    assert (record["winner"], record["chosen"], record["overrides"]) == (None, "tuned", SAFE)
    assert "varies too much" in said and "It keeps" not in said and "-S measure.budget_minutes=" in said
    assert 3 < sum(launch[0] == "as-written" for launch in script.launches) <= 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"gains": {}}, {"whole_gains": {"cuda_graph": 1, "bf16": 1}}, {"losses": {"cuda_graph": 0.1}}], ids=str
)
def test_without_a_confirmed_gain_the_script_stays_as_written(script, tuned, change):
    vars(script).update(change)
    record, said = tuned()
    assert (record["chosen"], record["overrides"], record["code"]) == (None, {}, None)
    assert said.endswith("Run it as written.\n\n  true 'a b'\n")


@pytest.mark.parametrize(
    ("kind", "is_in_line"), [("falls_back", False), ("falls_back_in_whole_runs", False), ("in_part", True)]
)
def test_the_line_has_just_the_switches_that_the_measured_gain_came_from(script, tuned, kind, is_in_line):
    setattr(script, kind, {"fused_optimizer"})
    record, said = tuned(minimize=None)
    assert record["overrides"] == (SAFE if is_in_line else {"train.cuda_graph": "true"})
    assert ("acted only in part" in said) == is_in_line


@pytest.mark.slow
def test_the_same_command_reuses_its_probes_and_trials_unless_it_is_fresh(script, tuned):
    tuned(overrides=["train.amp=off"])
    first, script.launches = script.launches, []
    tuned(overrides=["train.amp=off"])
    assert script.launches == ["probe"]  # the warm-up
    script.launches = []
    tuned(overrides=["train.amp=off"], fresh=True)
    assert script.launches == first and len(first) == 2 + 6


def test_a_search_that_runs_out_of_time_says_so(tuned):
    record, said = tuned(minutes=1e-12)
    assert len(record["probes"]) == 1 and "Raise --minutes" in said


@pytest.mark.slow
def test_without_a_command_it_tunes_the_script_in_params_yaml(script, here):
    (here / "params.yaml").write_text("script: {command: sleep 1}")
    tune()
    assert read(here / "results/tune/tune.json")["command"].endswith("cuda_graph=true -- sleep 1")


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"command": ["python train.py"]}, "without quotes"),
        ({"command": ["no-such-program"]}, "not found on PATH"),
        ({"minimize": LOSS}, "--minimize needs a command"),
        ({"command": ["true"], "start": "tutorial"}, "only the built-in classifier"),
        ({"command": ["true"], "name": "tuned"}, "does not start with tuned"),
    ],
)
def test_bad_input_is_refused_before_any_run(script, options, remedy):
    with pytest.raises(BadInput, match=remedy):
        tune(**options)
    assert script.launches == []


@pytest.mark.slow
@pytest.mark.preloaded
@pytest.mark.parametrize(
    ("code", "timeout", "said"),
    [
        ("pass", None, "PyTorch was not seen.*windtunnel compare"),
        ("import torch", None, "never ran a backward pass"),
        ("raise KeyError('oops')", None, "(?s)exited with status 1.*oops"),
        ("import time; time.sleep(60)", "0.5", "before any backward pass.*raise --timeout"),
    ],
)
def test_a_command_that_does_not_train_gets_the_cause_and_the_remedy(here, code, timeout, said):
    (here / "train.py").write_text(code)
    with pytest.raises(WindtunnelError, match=said):
        tune([sys.executable, "train.py"], timeout=timeout)


@pytest.mark.slow
def test_a_script_that_never_ends_is_stopped_without_any_option(here, monkeypatch):
    monkeypatch.setattr(tuning, "run_briefly", MadeUpScript().briefly)
    monkeypatch.setattr(tuning, "FIRST_TIMEOUT", 0.3)
    with pytest.raises(WindtunnelError, match=r"did not end within its timeout of 0.3 s.*Limit its steps"):
        tune(["sleep", "60"])


@pytest.mark.slow
@pytest.mark.preloaded
def test_a_real_script_that_waits_for_its_data_is_probed_and_confirmed_with_workers(here, monkeypatch, capsys):
    (here / "train.py").write_text(STARVED)
    monkeypatch.setattr(tune_module, "probe", lambda: make_machine(cores=3))
    monkeypatch.setattr(probes, "PROBE_SECONDS", 0.05)
    # Every probe counts as a gain, so that a busy machine can't change the outcome.
    monkeypatch.setattr(probes, "HOPELESS_SECONDS", 600)
    monkeypatch.setattr(Search, "improve", lambda search, change, _, own=Search.improve: own(search, change, -1e6))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    tune([sys.executable, "train.py"], minimize=LOSS, repeats="2", overrides=["train.amp=off"])
    record, summary = read(here / "results/tune/tune.json"), read(here / "results/tune/summary.json")
    assert [probe["changes"] for probe in record["probes"]] == [{}, {"train.num_workers": 1}]
    reference, finalist = summary["variants"]
    assert (reference["finished"], finalist["finished"], finalist["metric_verdict"]) == (2, 2, "kept")
    assert record["winner"] == summary["best"] and record["command"] in capsys.readouterr().out
    assert len(stored(here)) == 4 and not (here / "model.pt").exists()
