"""Real torchrun and gloo, with `windtunnel join` as the second node."""

import pytest
from cluster.parts import plan_with

from windtunnel.study import nodes

SMALL = {"train.batch_size": 32, "train.epochs": 1}
APART = SMALL | {"launch.nodes": 2}


@pytest.fixture
def second_node(harness, python, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    python(harness.project.folder, "-m", "windtunnel", "join")
    with nodes.leading(harness.project):
        yield lambda: nodes.gather(harness.job(APART, backend="gloo"), plan_with(), harness.project)


def test_two_nodes_train_as_one_with_two_ranks(harness, second_node):
    second_node()
    two = harness.torchrun(APART, "dropping", "gloo")
    one = harness.torchrun(SMALL | {"launch.processes": 2}, "dropping", "gloo")
    assert two.outcome.weights_sha256 == one.outcome.weights_sha256
    assert all(two.weights[name].equal(weights) for name, weights in one.weights.items())
    assert (two.outcome.accuracy, two.outcome.eval_samples) == (one.outcome.accuracy, 360)
    assert (two.observed.nodes, two.observed.processes, two.observed.threads) == (2, 2, one.observed.threads)


@pytest.mark.system
def test_a_fault_of_the_second_nodes_rank_is_the_cause_shown(harness, second_node):
    for model, cause, trace in (
        ("raising_on_second_rank", "Rank 1: ValueError: invalid literal", 'int("the cause")'),
        ("killed_on_second_rank", "Rank 1 was killed by SIGKILL", "exitcode: -9"),
    ):
        second_node()
        run, _ = harness.launch(APART, model, "gloo")
        assert run.failure.error.startswith("Node 1 (")
        assert cause in run.failure.error
        assert trace in run.log.partition("==== Node 1")[2]
