"""A user's command through the planner, the rounds and the store."""

import json
import shlex
import sys
from types import SimpleNamespace

import fake_nvml
import pytest
from builders import make_machine
from hypothesis import given
from hypothesis import strategies as st
from observed_runs import leaving

from windtunnel.config.load import make_params
from windtunnel.launch import gpu_lock
from windtunnel.measure.probe import probe
from windtunnel.measure.sensors import Sensors
from windtunnel.pipeline import stages
from windtunnel.pipeline.workloads import load_workload, make_plan
from windtunnel.study.results.folder import summary_of
from windtunnel.study.store.store import Store
from windtunnel.system.environment import remembering_environment
from windtunnel.system.errors import BadInput, WindtunnelError
from windtunnel.system.project import Project
from windtunnel.tracking.destination import SETTINGS
from windtunnel.workloads.script import planning
from windtunnel.workloads.script.comparison import comparison_study
from windtunnel.workloads.script.injected.protocol import Timing
from windtunnel.workloads.script.settings import switches_of

LOSS = r"loss (\S+)"
CPU, GPU = make_machine(), make_machine((9, 0))
PYTHON = f"{sys.executable} -S"  # without site-packages it starts in a few milliseconds


@pytest.fixture(autouse=True)
def untracked(monkeypatch):
    monkeypatch.setenv("WINDTUNNEL_DEFER_TRACKING", "1")


def plan_for(project, command, machine=CPU, **changes):
    values = {"study": "single", "repeats": 1, "script.command": command, "script.minimize": LOSS}
    return make_plan(make_params(values | {k.replace("__", "."): v for k, v in changes.items()}), machine, project)


def trials_of(project, command, **changes):
    return stages.train(plan_for(project, command, **changes), project)


def write(project, name, text):
    (project.folder / name).parent.mkdir(exist_ok=True)
    (project.folder / name).write_text(text)


def switches_by_variant(plan):
    return {variant.name: switches_of(variant) for variant in plan.variants}


@pytest.mark.slow
def test_the_default_study_is_as_written_then_amp_and_pinned_memory_then_tuned(project):
    plan = plan_for(project, "true", GPU, study="speedups")
    switches = switches_by_variant(plan)
    assert (plan.reference, list(switches)) == ("as-written", ["as-written", "classic", "tuned"])
    assert (switches["as-written"], switches["classic"]) == ({}, {"amp": "bf16", "pin_memory": True})
    assert switches["tuned"].items() > switches["classic"].items()


@pytest.mark.slow
def test_without_a_metric_auto_keeps_the_arithmetic(project):
    plan = plan_for(project, "true", GPU, study="speedups", script__minimize=None)
    assert plan.metric is None
    assert not any("amp" in switches for switches in switches_by_variant(plan).values())
    assert any("AMP stays off" in notice for notice in plan.variant("tuned").notices)


def test_other_studies_run_a_script_as_written_unless_they_name_a_switch(project):
    write(project, "mine.yaml", "grid: {train.amp: [off, bf16, auto]}")
    plan = plan_for(project, "true", GPU, study="mine.yaml")
    assert switches_by_variant(plan) == {"amp=off": {}, "amp=bf16": {"amp": "bf16"}, "amp=auto": {}}
    assert any("auto is off unless script.tuned" in notice for notice in plan.notices)


@pytest.mark.parametrize(
    ("study", "command", "cause"),
    [
        ("grid: {train.batch_size: [32, 64]}", "true", "write {batch_size} in script.command"),
        ("grid: {script.placeholders.lr: [1, 2]}", "echo {rate}", "the command has no {lr}"),
        ("grid: {script.placeholders.seed: [1, 2]}", "echo {seed}", "fills {seed} itself"),
        ("variants: {a: {script.command: 'true'}, b: {}}", None, "can't mix a script"),
        ("variants: {a: {}}", None, "script.minimize is set, but script.command is not"),
    ],
)
def test_a_study_that_would_not_run_what_it_names_is_refused(project, study, command, cause):
    write(project, "mine.yaml", study)
    with pytest.raises(BadInput) as refusal:
        plan_for(project, command, study="mine.yaml")
    assert cause in str(refusal.value)


def test_a_scripts_identity_holds_the_injected_code_and_not_the_classifiers(monkeypatch):
    hashed = []
    monkeypatch.setattr(planning, "hash_file", lambda path: hashed.append(path.as_posix()) or "")
    planning._injected_digest.__wrapped__(with_switches=False)
    assert any("observer" in path for path in hashed)
    assert [path.partition("/speedups/")[2] for path in hashed if "speedups" in path] == ["outside_dynamo.py"]
    planning._injected_digest.__wrapped__(with_switches=True)
    assert any("speedups/cuda_graph" in path for path in hashed) and not any("classifier" in path for path in hashed)


@pytest.mark.slow
def test_an_edit_of_the_code_or_a_declared_input_runs_it_again_and_nothing_else_does(project):
    write(project, "train.py", "import sibling\nprint('loss', sibling.SCALE * int(open('data/n.txt').read()))")
    write(project, "sibling.py", "SCALE = 1")
    write(project, "data/n.txt", "2")

    def run():
        plan = plan_for(project, f"{PYTHON} train.py", script__inputs=["data"])
        (trial,) = stages.train(plan, project)
        return trial.metric, trial.id, plan.model_dump_json()  # DVC decides by the plan

    first = run()
    write(project, "notes.md", "Try a larger model.")
    assert run() == first and first[0] == 2
    write(project, "sibling.py", "SCALE = 10")
    second = run()
    write(project, "data/n.txt", "3")
    third = run()
    assert (second[0], third[0]) == (20, 30)
    assert len({first[2], second[2], third[2]}) == 3


@pytest.mark.slow
def test_a_trial_during_which_the_code_changed_is_not_stored(project):
    write(project, "train.sh", "echo loss 1")
    plan = plan_for(project, "sh train.sh")
    write(project, "train.sh", "echo loss 22")
    with pytest.raises(WindtunnelError, match="code of single changed during the run"):
        stages.train(plan, project)
    assert not list(Store(project).trials.all())


@pytest.mark.slow
def test_a_script_gets_the_variables_of_the_users_shell(project, monkeypatch):
    own = {"MLFLOW_TRACKING_URI": "file:theirs", "MLFLOW_RUN_ID": "7", "OMP_NUM_THREADS": "3", "MKL_NUM_THREADS": "5"}
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    for name in (*SETTINGS, "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DVC_STAGE", "train")
    names = [*own, *SETTINGS, "HF_HUB_OFFLINE", "DVC_STAGE", "PYTHONSAFEPATH"]
    write(project, "train.py", f"import json, os\nprint(json.dumps({{n: os.environ.get(n) for n in {names}}}))")
    with remembering_environment(), monkeypatch.context() as later:
        for name, value in (SETTINGS | {"HF_HUB_OFFLINE": "1"}).items():  # as tracking and a Slurm job do
            later.setenv(name, value)
        (trial,) = trials_of(project, f"{PYTHON} train.py", script__minimize=None)
    seen = json.loads((Store(project).trials.folder(trial.id) / "log.txt").read_text())
    assert {name: value for name, value in seen.items() if value is not None} == own


@pytest.mark.slow
def test_silence_is_no_fault_and_a_metric_may_show_only_in_a_tqdm_bar(project):
    script = """
import time, tqdm
time.sleep(1.5)
with tqdm.trange(3, disable=None, leave=False) as bar:  # it draws only on a terminal
    for step in bar:
        bar.set_postfix(**{f"a_long_name_{i}": i for i in range(8)}, val_loss=1 / (step + 2))
"""
    write(project, "train.py", script)
    command = f"{sys.executable} train.py"
    (trial,) = trials_of(project, command, script__minimize=r"val_loss=(\S+)", launch__hang_seconds=1)
    assert (trial.status, trial.metric) == ("ok", 0.25)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "status", "causes", "rounds"),
    [
        ("echo epoch 1; echo val_acc 0.9", "failed", ["matches nothing", "  epoch 1\n  val_acc 0.9"], 1),
        ("echo loss 0.5; echo loss nan", "diverged", ["Its loss is nan"], 2),
        ("echo loss 0.5; echo oops; exit 3", "failed", ["exited with status 3", "oops"], 1),
        ("echo torch.OutOfMemoryError: CUDA out of memory; exit 1", "out_of_memory", ["Lower its batch size"], 1),
        ("echo loss 0.5; kill -KILL $$", "failed", ["signal 9", "memory runs out"], 1),
    ],
)
def test_a_trial_that_goes_wrong_says_why_and_has_no_metric(project, script, status, causes, rounds):
    write(project, "train.sh", script)
    trials = trials_of(project, "sh train.sh", repeats=2, measure__warm_up=False)
    assert [(trial.status, trial.metric) for trial in trials] == [(status, None)] * rounds
    assert all(cause in trials[0].error for cause in causes)


@pytest.mark.slow
def test_a_command_that_never_ends_is_stopped_at_its_timeout(project):
    (trial,) = trials_of(project, "sh -c 'echo loss 1; sleep 1000'", script__timeout=0.3)
    assert trial.status == "failed" and "did not end within its timeout of 0.3 s" in trial.error


@pytest.mark.slow
def test_each_trial_gets_its_seed_and_a_new_folder_and_values_stay_one_argument(project):
    script = """
import json, os, sys
_, seed, out, text = sys.argv
assert os.listdir(out) == [] and text == "a b; $(exit 1) {seed}", sys.argv
json.dump({"val": {"loss": int(seed)}}, open(f"{out}/m.json", "w"))
"""
    write(project, "train.py", script)
    trials = trials_of(
        project,
        f"{PYTHON} train.py {{seed}} {{out}} {{text}}",
        script__minimize="json:{out}/m.json:val.loss",
        script__placeholders={"text": "a b; $(exit 1) {seed}"},
        repeats=2,
        seed=5,
    )
    assert [trial.metric for trial in trials] == [5, 6], trials[0].error


@pytest.mark.slow
@pytest.mark.usefixtures("quick_imports")
def test_a_pytorch_script_is_observed_and_its_switches_are_accounted_for(project):
    script = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(40):
    optimizer.zero_grad()
    loss = model(torch.randn(8, 4)).square().mean()
    loss.backward()
    optimizer.step()
print("loss", loss.item())
"""
    write(project, "train.py", script)
    plan = plan_for(project, f"{sys.executable} train.py", seed=5, train__fused_optimizer=True, train__pin_memory=True)
    (trial,) = stages.train(plan, project)
    assert "seeded from 5" in trial.script.seeding and "torch.manual_seed(0)" in trial.script.seeding
    seconds = trial.seconds
    assert (trial.script.training.steps, trial.optimizer_steps) == (40, 40)
    assert seconds.setup + seconds.train + seconds.eval + seconds.finish == pytest.approx(seconds.total)
    assert {one.key: one.acted for one in trial.script.switches} == {
        "train.fused_optimizer": True,
        "train.pin_memory": False,
    }
    (summary,) = summary_of(plan, [trial], load_workload("script")).variants
    assert summary.means.steps_per_second == pytest.approx(trial.script.training.steps_per_second)
    assert [note.text.split()[0] for note in summary.notes] == ["train.pin_memory=true"]


@pytest.mark.slow
def test_a_script_that_is_killed_under_a_wrapper_gets_no_count_and_no_rate(project):
    timing = Timing(steps_per_second=10, setup_seconds=5, pause_seconds=0, steady_steps=18, loader_wait_seconds=0)
    command = shlex.join(leaving(steps=21, timing=timing, complete=False))
    (trial,) = trials_of(project, command, script__minimize=None)
    assert (trial.status, trial.script.training.steps, trial.steps_per_second) == ("ok", None, None)
    assert trial.seconds.setup > 0 and trial.seconds.train is None
    assert "not observed to its end" in trial.remarks[0]


@pytest.mark.slow
@pytest.mark.usefixtures("quick_imports")
def test_a_command_that_never_trains_is_told_so(project):
    (trial,) = trials_of(project, f"{sys.executable} -c 'import torch'")
    assert "never ran a backward pass" in trial.error


@pytest.mark.slow
def test_memory_and_energy_are_those_of_the_gpu_that_the_command_used(project, monkeypatch):
    gpus = fake_nvml.install(monkeypatch.setattr, "H100", "H100")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpu_lock, "LOCKS", project.folder)
    read, readings = Sensors.read, []

    def read_and_advance(sensors):
        readings.append(read(sensors))
        gpus["GPU-0"]["TotalEnergyConsumption"] += 1_000  # idle
        gpus["GPU-0"]["ComputeRunningProcesses"] = ["another program"] * 2
        gpus["GPU-1"]["TotalEnergyConsumption"] += 50_000
        gpus["GPU-1"]["MemoryInfo"] = SimpleNamespace(total=80 * fake_nvml.GIB, used=20 * fake_nvml.GIB)
        return readings[-1]

    monkeypatch.setattr(Sensors, "read", read_and_advance)
    (trial,) = trials_of(project, "sh -c 'sleep 0.6; echo loss 1'", machine=make_machine((9, 0), (9, 0)))
    assert trial.energy_joules == pytest.approx(50 * (len(readings) - 1))
    assert (trial.gpu.memory_percent, trial.gpu.power_watts) == (25, 250)
    assert "gpu_shared" not in trial.noise


@pytest.mark.gpu
def test_a_script_on_a_real_gpu_gets_its_memory_and_energy(project):
    script = """
import time, torch
weights = torch.randn(8192, 8192, device="cuda", requires_grad=True)
steps, end = 0, time.time() + 1.5
while (steps := steps + 1) <= 30 or time.time() < end:  # beside other tests, the first step alone can take that long
    loss = (weights @ weights).mean()
    loss.backward()
    print("loss", loss.item())
"""
    write(project, "train.py", script)
    (trial,) = trials_of(project, f"{sys.executable} train.py", machine=probe())
    assert trial.status == "ok", trial.error
    assert 3 * 2**28 <= trial.peak_gpu_bytes < trial.gpu.memory_bytes
    assert 20 < trial.energy_joules / trial.seconds.total < 1000  # watts
    assert trial.gpu.utilization_percent > 10 and trial.steps_per_second > 1


@given(st.lists(st.lists(st.sampled_from(["--lr", "1", "a", "(2)", "x" * 30]), max_size=4), min_size=1, max_size=5))
def test_every_command_gets_a_name_of_its_own(arguments):
    commands = [" ".join(["train", *words]) for words in arguments]
    entries = comparison_study(commands, (), (), Project.here()).entries
    assert len({entry.name for entry in entries}) == len(commands)
    assert all(0 < len(entry.name) < 50 for entry in entries)
    assert [entry.overrides["script.command"] for entry in entries] == commands


def test_long_commands_are_named_after_what_differs():
    commands = [f"python train.py --config configs/large.yaml --lr {rate} --epochs 3" for rate in (0.1, 0.3)]
    assert [entry.name for entry in comparison_study(commands, (), (), Project.here()).entries] == [
        "--lr 0.1",
        "--lr 0.3",
    ]
