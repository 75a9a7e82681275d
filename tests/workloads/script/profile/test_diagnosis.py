"""Traces as the profiler writes them on a GPU, made by a model of a host that launches kernels onto one stream."""

import json
import warnings
from itertools import count

import pytest
import torch
from builders import make_machine
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from windtunnel.workloads.script.injected.profiler import WaitingLines
from windtunnel.workloads.script.injected.protocol import (
    PAUSE_ENDED,
    STEP_ENDED,
    WAITED_AT,
    Observation,
    SwitchResult,
    Timing,
)
from windtunnel.workloads.script.profile.diagnosis import Situation, diagnose
from windtunnel.workloads.script.profile.text import profile_lines
from windtunnel.workloads.script.switch_table import parse_switches

STEPS = 12
H100 = make_machine((9, 0), cores=16, can_compile=True)


class Loop:
    """Times are in microseconds."""

    def __init__(self):
        self.events, self.host, self.gpu, self.loader_wait = [], 0.0, 0.0, 0.0
        self._launches = count()

    def add(self, category, name, start, length, **args):
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length, "tid": 1, "args": args}
        )

    def mark(self, label):
        self.add("user_annotation", label, self.host, 0.001)
        self.host += 0.002

    def python(self, length):
        self.host += length

    def load(self, length):
        self.host += length
        self.loader_wait += length

    def launch(self, length, name="gemm", category="kernel"):
        launch = next(self._launches)
        self.add("cuda_runtime", "cudaLaunchKernel", self.host, 5, correlation=launch)
        self.host += 10
        self.gpu = max(self.gpu, self.host)
        self.add(category, name, self.gpu, length, correlation=launch)
        self.gpu += length

    def wait(self, place="train.py:9", operator="aten::item"):
        waited = max(self.gpu - self.host, 0) + 4
        self.add("cpu_op", operator, self.host, waited)
        self.add("cuda_runtime", "cudaStreamSynchronize", self.host + 1, waited - 2)
        self.host += waited
        if place:
            self.mark(WAITED_AT + place)


def profile_of(step, pause=None, asked=None, machine=H100, kernels=True, **seen):
    loop = Loop()
    loop.mark(PAUSE_ENDED)
    for _ in range(STEPS):
        step(loop)
        loop.mark(STEP_ENDED)
    seconds, loader_wait = max(loop.host, loop.gpu) / STEPS / 1e6, loop.loader_wait / STEPS / 1e6
    if pause:
        pause(loop)
        loop.mark(PAUSE_ENDED)
    observation = Observation(
        **{"torch_version": "2.11.0", "device": "H100", "on_gpu": True, "optimizer_steps": 100, **seen},
        timing=Timing(1 / seconds, 3.0, 0.0, 100, loader_wait),
        waiting_lines={"train.py:9": "total += loss.item()  # \x1b[31m"},
    )
    events = [event for event in loop.events if kernels or event["cat"] != "kernel"]
    situation = Situation("python train.py --seed {seed}", asked or {}, observation, 1, machine)
    return diagnose(situation, json.dumps({"traceEvents": events}).encode())


def starved(loop):
    loop.load(8000)
    loop.launch(2000)
    loop.wait()


def launch_bound(loop):
    for _ in range(300):
        loop.launch(2)
    loop.wait()


def starved_and_launch_bound(loop):
    loop.load(1000)
    launch_bound(loop)


def compute_bound(loop):
    loop.launch(10_000)
    loop.python(7000)


def item_in_the_loop(loop):
    loop.launch(10_000)
    loop.wait()
    loop.python(7000)


def harmless_item(loop):
    loop.launch(10_000)
    loop.wait()


def large_copies(loop):
    loop.launch(6000, "Memcpy HtoD (Pageable -> Device)", "gpu_memcpy")
    loop.launch(4000)


def all_reduce(loop):
    loop.launch(4000)
    loop.launch(6000, "ncclDevKernel_AllReduce")


@pytest.mark.parametrize(
    ("step", "bottleneck", "switches"),
    [
        (starved, "data", {"num_workers": 8, "pin_memory": True}),
        (launch_bound, "launch", {"cuda_graph": True}),
        (item_in_the_loop, "synchronisation", {}),
        (compute_bound, "compute", {"amp": "bf16"}),
        (harmless_item, "compute", {"amp": "bf16"}),
        (large_copies, "copies", {"pin_memory": True}),
        (all_reduce, "communication", {}),
    ],
)
def test_the_bottleneck_is_named_with_the_switches_against_it(step, bottleneck, switches):
    profile = profile_of(step, loader_workers=2)
    assert (profile.bottleneck, parse_switches(profile.advice.switches)) == (bottleneck, switches)
    assert profile.explanation in profile_lines(profile)[0]


def test_synchronisation_is_what_the_step_gains_without_the_wait():
    waiting, not_waiting = profile_of(item_in_the_loop), profile_of(compute_bound)
    assert waiting.split.synchronisation == approx(waiting.step_seconds - not_waiting.step_seconds, rel=0.01)
    assert "train.py:9" in waiting.advice.text


def test_each_wait_is_counted_at_its_line_the_longest_first():
    def step(loop):
        loop.wait("train.py:5", "aten::to")
        loop.wait("train.py:5", "aten::to")
        loop.launch(10_000)
        loop.wait()
        loop.launch(100)
        loop.wait(place=None)
        loop.python(6000)

    profile = profile_of(step)
    lines = [(line.place, line.operation, line.calls) for line in profile.waiting_lines]
    assert lines == [("train.py:9", "aten::item", 1), (None, "aten::item", 1), ("train.py:5", "aten::to", 2)]
    assert "10.0 ms        1 call  train.py:9 (aten::item): total += loss.item()" in "\n".join(profile_lines(profile))
    assert "\x1b" not in "".join(profile_lines(profile))


def test_evaluation_during_the_trace_is_left_out():
    def evaluate(loop):
        loop.launch(500_000, "evaluation")
        loop.wait("train.py:30")

    assert profile_of(launch_bound, pause=evaluate) == profile_of(launch_bound)


def test_without_kernels_in_the_trace_the_split_and_the_bottleneck_are_unknown():
    profile = profile_of(compute_bound, kernels=False)
    assert (profile.split, profile.bottleneck, profile.kernel_calls, profile.advice.switches) == (None, None, None, ())
    assert profile_lines(profile)[0].startswith("Bottleneck: unknown. The profiler recorded no GPU kernels")


def test_the_command_to_try_keeps_the_switches_that_worked():
    dropped = SwitchResult("cuda_graph", acted=False, detail="the model copies from the host", dropped=True)
    profile = profile_of(launch_bound, asked={"amp": "bf16", "cuda_graph": True}, switches=(dropped,))
    options = "-S train.amp=bf16 -S train.fused_optimizer=true"
    assert profile.advice.exec_command == f"windtunnel exec {options} -- python train.py --seed 0"
    assert profile.notes == ("train.cuda_graph did not act: the model copies from the host",)


def test_more_workers_are_not_advised_without_cores_for_them():
    profile = profile_of(starved, machine=make_machine((9, 0), cores=2), loader_workers=4)
    assert (profile.bottleneck, profile.advice.exec_command) == ("data", None)


ACTIONS = st.tuples(st.sampled_from(["python", "load", "launch", "wait"]), st.integers(1, 20_000))


@given(st.lists(ACTIONS, max_size=8))
def test_the_parts_of_any_step_add_up_to_it(actions):
    def step(loop):
        loop.launch(5)
        for action, length in actions:
            loop.wait() if action == "wait" else getattr(loop, action)(length)

    profile = profile_of(step)
    assert min(seconds for _, seconds in profile.split) >= -1e-12
    assert sum(seconds for _, seconds in profile.split) == approx(profile.step_seconds)


def test_torchs_warning_of_a_wait_becomes_a_mark_with_the_scripts_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", torch.cuda.Event.synchronize)
    script = tmp_path / "train.py"
    script.write_text("for _ in range(2):\n    log()\ntorch.cuda.synchronize()\nwarnings.warn('another warning')\n")
    names = {"torch": torch, "warnings": warnings}
    library = "def log():\n    warnings.warn('called a synchronizing CUDA operation (Triggered internally at ...)')"
    exec(compile(library, "/venv/lib/site-packages/trainer/logs.py", "exec"), names)
    lines, shown = WaitingLines(), []
    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("default")
        warnings.showwarning = lambda message, *_: shown.append(str(message))
        lines.install()
        exec(compile(script.read_text(), str(script), "exec"), names)
    logged = "train.py:2 via trainer/logs.py:2"
    assert lines.code_by_place == {logged: "log()", "train.py:3": "torch.cuda.synchronize()"}
    marks = [event.name.removeprefix(WAITED_AT) for event in profiler.events() if event.name.startswith(WAITED_AT)]
    assert (marks, shown) == ([logged, logged, "train.py:3"], ["another warning"])


def test_workers_that_need_the_whole_step_are_the_bottleneck_despite_larger_launch_gaps():
    quick, slow = (profile_of(starved_and_launch_bound, loader_workers=2, loader_seconds=s) for s in (0.001, 0.004))
    assert slow.split.launch_gaps > 2 * slow.split.data_wait
    assert (quick.bottleneck, quick.advice.switches) == ("launch", ("train.cuda_graph=true",))
    assert (slow.bottleneck, slow.advice.switches[0].partition("=")[0]) == ("data", "train.num_workers")
    assert "Loading alone takes 100% of a step's time" in slow.explanation
