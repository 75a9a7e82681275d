"""A rank ignores the errors of its preloading threads, so only these tests would notice one."""

import pytest
import torch

from windtunnel.workloads.classifier.training import preloading


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_first_operators_run_and_draw_no_random_number(dtype):
    before, cpu = torch.get_rng_state(), torch.device("cpu")
    preloading._convolve(cpu, dtype)
    preloading._train_a_head(cpu, dtype)
    assert torch.equal(torch.get_rng_state(), before)
