"""TF32 and cuDNN autotuning in a script. Their flags can be set without a GPU."""

import pytest
import torch
from script_switches import conv_net, switched, train

from windtunnel.workloads.script.injected.switches.backend_flags import Tf32Switch


@pytest.fixture
def matmul(monkeypatch):
    monkeypatch.setattr(Tf32Switch, "_has_tf32", lambda self, device: True)
    return torch.backends.cuda.matmul


def test_tf32_is_turned_on_and_both_interfaces_can_read_it(matmul):
    with switched(amp="tf32") as results:
        train(conv_net(), steps=1)
        assert (matmul.allow_tf32, matmul.fp32_precision) == (True, "tf32")
        assert torch.get_float32_matmul_precision() == "high"
    assert results.amp.acted


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cuda.matmul], ids=["all", "matmul"])
def test_a_script_that_uses_the_newer_flags_keeps_them(matmul, owner, precision):
    with switched(amp="tf32") as results:
        owner.fp32_precision = precision
        train(conv_net(), steps=1)
        assert matmul.fp32_precision == precision
    assert not results.amp.acted
    assert precision in results.amp.detail


@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cuda.matmul], ids=["all", "matmul"])
def test_newer_flags_set_during_training_are_not_mixed_with_ours(matmul, owner):
    with switched(amp="tf32") as results:
        train(conv_net(), steps=1)
        owner.fp32_precision = "ieee"
        assert (matmul.allow_tf32, matmul.fp32_precision) == (False, "ieee")  # a mix raises an error here
    assert results.amp.dropped


def test_gpu_switches_say_why_they_do_nothing_on_a_cpu():
    with switched(amp="tf32", cudnn_benchmark=True) as results:
        train(conv_net(), steps=1)
    for result in (results.amp, results.cudnn_benchmark):
        assert not result.acted and "GPU" in result.detail
