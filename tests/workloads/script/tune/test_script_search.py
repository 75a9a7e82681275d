"""The search on made-up scripts whose times are known."""

import pytest
import torch
from builders import make_machine
from hypothesis import given
from hypothesis import strategies as st

from windtunnel.study.tune.search import Search
from windtunnel.workloads.script.injected.probe import operators_behind
from windtunnel.workloads.script.switch_table import SCRIPT_SWITCH_BY_KEY, keeps_arithmetic, switches_from
from windtunnel.workloads.script.tune.candidates import MATRIX_PRODUCTS, Candidates, ScriptProbe, Traits, risky_changes

H100 = make_machine((9, 0))
LINEAR, CONVOLUTIONAL = {"AddmmBackward0": 4}, {"ConvolutionBackward0": 20, "CudnnBatchNormBackward0": 20}
GRAPH = {"cuda_graph": True, "fused_optimizer": True}


def script(launch=10.0, compute=2.0, loading=None, steps=3000, falls_back=(), breaks=()):
    """Times are milliseconds of a step. The GPU, the host and the loader's workers run side by side."""

    def probe(changes):
        if any(f"train.{name}" in changes for name in breaks):
            return ScriptProbe(changes=changes, status="failed")
        unused = {key: "why" for key, value in changes.items() if {key.removeprefix("train."), value} & {*falls_back}}
        changes = {key: value for key, value in changes.items() if key not in unused}
        on = switches_from(changes)
        host = launch * (0.2 if "cuda_graph" in on else 1) * (1.2 if on.get("amp") == "bf16" else 1)
        gpu = compute * {"tf32": 0.5, "bf16": 0.25, "fp16": 0.25, None: 1}[on.get("amp")]
        gpu *= (0.7 if "compile" in on else 1) * (0.8 if "channels_last" in on else 1)
        model, workers = max(host, gpu), on.get("num_workers", 0)
        step = max(model, (loading or 0) / workers) if workers else model + (loading or 0)
        return ScriptProbe(
            changes=changes,
            status="ok",
            seconds=5 + 25 * ("compile" in on) + 4 * ("cudnn_benchmark" in on) + steps * step / 1000,
            unused=unused,
            step_seconds=steps * step / 1000,
            loader_share=1 - model / step,
            loader_workers=None if loading is None else workers,
        )

    return probe


def searched(probe, operators=LINEAR, machine=H100, has_metric=True, has_optimizer=True, excluded=()):
    """Return the finalists' switches, fastest first, and those of each probe after the script as written."""
    asked = []
    search = Search(lambda changes: asked.append(switches_from(changes)) or probe(changes))
    search.run(Candidates(Traits(bool(machine.gpus), 1, has_optimizer, operators), machine, has_metric, excluded))
    return [switches_from(finalist.changes) for finalist in search.finalists(3, risky_changes)], asked[1:]


def test_a_launch_bound_script_gets_the_graph_in_three_probes():
    finalists, probes = searched(script())
    assert finalists == [GRAPH]
    assert probes == [GRAPH, GRAPH | {"amp": "tf32"}, GRAPH | {"amp": "bf16"}]


def test_a_compute_bound_script_has_a_finalist_for_each_precision():
    finalists, _ = searched(script(launch=10, compute=8, steps=4000))
    assert [finalist.get("amp") for finalist in finalists] == ["bf16", "tf32", None]


def test_the_graph_is_tried_again_once_a_lower_precision_has_shortened_the_kernels():
    finalists, _ = searched(script(launch=8, compute=12))
    assert finalists == [{"cuda_graph": True, "amp": "bf16"}, {"cuda_graph": True, "amp": "tf32"}]


@pytest.mark.parametrize(("falls_back", "amp"), [((), "bf16"), (("tf32",), "bf16"), (("bf16",), "tf32")])
def test_a_lower_precision_and_the_graph_are_found_where_neither_pays_alone(falls_back, amp):
    finalists, _ = searched(script(launch=14, compute=14, steps=2000, falls_back=falls_back))
    assert finalists[0] == {"cuda_graph": True, "amp": amp}


def test_workers_are_tried_only_while_the_steps_wait_for_the_loader():
    assert "num_workers" not in str(searched(script(loading=0.1))[1])
    assert searched(script(loading=0.8))[1][:2] == [GRAPH, GRAPH | {"num_workers": 14, "pin_memory": True}]


def test_nothing_else_is_tried_on_a_script_that_its_workers_still_starve():
    finalists, probes = searched(script(loading=200), CONVOLUTIONAL)
    assert finalists == probes == [GRAPH | {"num_workers": 14, "pin_memory": True}]


def test_set_up_counts_against_the_runs_length():
    short, probes = searched(script(launch=1, compute=10, steps=1500), CONVOLUTIONAL, has_metric=False)
    assert short == [{"channels_last": True}] and "compile" not in str(probes)
    (long,), _ = searched(script(launch=1, compute=10, steps=30_000), CONVOLUTIONAL, has_metric=False)
    assert long.keys() >= {"channels_last", "compile"}


def test_a_recurrent_script_without_an_optimiser_tries_tf32_and_not_bf16():
    operators = {"CudnnRnnBackward0": 1, "AddmmBackward0": 1}
    _, probes = searched(script(compute=8), operators, has_optimizer=False)
    assert probes == [{"cuda_graph": True}, {"cuda_graph": True, "amp": "tf32"}]


def test_an_already_tuned_script_has_no_finalist_and_is_not_compiled_again():
    already = ("tf32", "bf16", "fused_optimizer", "channels_last", "cudnn_benchmark")
    finalists, probes = searched(script(1, 10, steps=10**5, falls_back=already), {"CompiledFunctionBackward": 1})
    assert (finalists, len(probes)) == ([], 3)


def test_a_switch_that_breaks_the_script_does_not_lose_the_others():
    assert searched(script(loading=20, breaks=["cuda_graph"]))[0][-1]["num_workers"] == 14
    assert searched(script(loading=5, breaks=["num_workers"]))[0][-1] == GRAPH


@pytest.mark.parametrize(("gpus", "tried"), [([(6, 1)], set()), ([(7, 0)], {"fp16"}), ([], {"bf16"})])
def test_only_the_precisions_that_the_device_has_are_tried(gpus, tried):
    _, probes = searched(script(compute=8), machine=make_machine(*gpus))
    assert {probe["amp"] for probe in probes if "amp" in probe} == tried


SWITCHES = st.sets(st.sampled_from([row.name for row in SCRIPT_SWITCH_BY_KEY.values()]))
TIMES = st.floats(0.1, 100)


@given(TIMES, TIMES, st.none() | TIMES, SWITCHES, SWITCHES, st.booleans())
def test_no_finalist_is_slower_or_has_a_switch_that_it_must_not(launch, compute, loading, falls_back, off, has_metric):
    probe = script(launch, compute, loading, falls_back=falls_back)
    excluded = [f"train.{name}" for name in off]
    finalists, probes = searched(probe, CONVOLUTIONAL | {"MmBackward0": 30}, has_metric=has_metric, excluded=excluded)
    assert not any(switches.keys() & off for switches in probes)
    assert has_metric or all(map(keeps_arithmetic, probes))
    for switches in finalists:
        assert not switches.keys() & falls_back
        assert probe({f"train.{name}": value for name, value in switches.items()}).seconds < probe({}).seconds


def test_the_operators_of_a_real_backward_pass_have_the_names_that_the_search_looks_for():
    layers = torch.nn.Conv2d(1, 2, 1), torch.nn.BatchNorm2d(2), torch.nn.Flatten(), torch.nn.Linear(8, 2)
    outputs = torch.nn.Sequential(*layers)(torch.ones(3, 1, 2, 2))
    loss = (outputs @ outputs.T).sum()
    loss.backward()
    traits = Traits(False, 1, False, operators_behind(loss))
    assert [traits.count(*parts) for parts in (["Convolution"], ["BatchNorm"], MATRIX_PRODUCTS)] == [1, 1, 2]
