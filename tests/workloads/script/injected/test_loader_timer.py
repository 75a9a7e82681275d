"""Profiles of scripts whose real loader workers need 80 ms for a step's batches, while its own work takes 66 ms."""

import pytest
from builders import make_machine
from observed_runs import observe, write

from windtunnel.workloads.script.injected.protocol import RunFolder
from windtunnel.workloads.script.profile.diagnosis import Situation, diagnose

pytestmark = pytest.mark.slow
SCRIPT = """
    import multiprocessing, time, torch
    from torch.utils.data import DataLoader, Dataset

    steps_done = multiprocessing.Value("i", 0)

    class Samples(Dataset):
        def __len__(self):
            return {length}

        def __getitem__(self, index):
            {before_loading}
            time.sleep({batch_seconds})
            return torch.ones(4)

    def epochs():
        while True:
            yield from DataLoader(Samples(), num_workers=2, persistent_workers={persistent})

    model, batches = torch.nn.Linear(4, 1), epochs()
    while True:
        loss = sum(model(next(batches)).sum() for _ in range({batches_per_step}))
        loss.backward()
        time.sleep(0.065)
        steps_done.value += 1
"""


def profile_of(
    folder, batches_per_step=1, step_loading=0.080, before_loading="", length=10**6, persistent=False, switches=()
):
    script = SCRIPT.format(
        batches_per_step=batches_per_step,
        batch_seconds=2 * step_loading / batches_per_step,
        before_loading=before_loading,
        length=length,
        persistent=persistent,
    )
    write(folder, train=script)
    command = ("timeout", "100", "python", "train.py")
    run = observe(folder, *command, profile=True, stop_after_steps=60, switches=dict(switches))
    (seen,) = run.observations
    assert (seen.stopped, seen.problems) == (True, ()), run.output
    return diagnose(Situation("python train.py", {}, seen, 1, make_machine()), RunFolder(run.folder).trace.read_bytes())


@pytest.mark.parametrize("batches_per_step", [1, 2])
def test_workers_that_the_steps_hardly_wait_for_are_found_to_set_the_pace(tmp_path, batches_per_step):
    profile = profile_of(tmp_path, batches_per_step)
    assert profile.loader_seconds == pytest.approx(0.080, rel=0.25)
    assert profile.bottleneck == "data"


@pytest.mark.parametrize("options", [{}, {"persistent": True}, {"switches": {"num_workers": 2}}], ids=str)
def test_they_are_found_when_the_trace_ends_just_before_the_epoch(tmp_path, options):
    profile = profile_of(tmp_path, length=74, **options)
    assert profile.traced_steps == 12
    assert profile.loader_seconds == pytest.approx(0.080, rel=0.25)
    assert profile.bottleneck == "data"


def test_an_epoch_of_three_batches_for_each_worker_is_timed_whole(tmp_path):
    profile = profile_of(tmp_path, length=6)
    assert 0.080 <= profile.loader_seconds <= profile.step_seconds


def test_workers_that_keep_up_are_not_the_bottleneck(tmp_path):
    assert profile_of(tmp_path, step_loading=0.010).bottleneck == "compute"


@pytest.mark.parametrize("reaction", ["time.sleep(1000)", "raise ValueError"], ids=["waits", "fails"])
def test_a_data_set_that_cannot_get_ahead_of_the_training_is_still_profiled(tmp_path, reaction):
    profile = profile_of(tmp_path, before_loading=f"if index > steps_done.value + 5: {reaction}")
    assert profile.loader_seconds is None
    assert profile.traced_steps >= 12
