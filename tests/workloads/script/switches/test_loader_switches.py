import atexit
import gc
import multiprocessing
import os
import random
import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from script_switches import switched
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, TensorDataset, get_worker_info

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker|fork)")
OFFSET = 0


class Numbers(Dataset):
    """Gives each index through the test's function, with the id of the process that read it."""

    def __init__(self, read=lambda self, index: index, **attributes):
        self.read = read
        vars(self).update(attributes)

    def __len__(self):
        return 22

    def __getitem__(self, index):
        return self.read(self, index), str(os.getpid())


def epoch(loader):
    batches = list(loader)
    return [value for values, _ in batches for value in values.tolist()], {pid for _, pids in batches for pid in pids}


@pytest.mark.slow
@pytest.mark.parametrize("own_workers", [0, 1])
def test_workers_give_the_same_batches_and_stay_between_epochs(own_workers):
    def epochs():
        torch.manual_seed(0)
        loader = DataLoader(Numbers(), 4, shuffle=True, num_workers=own_workers)
        return [epoch(loader) for _ in range(3)], (loader.num_workers, len(iter(loader)))

    with switched(num_workers=2) as results:
        actual, settings = epochs()
    assert results.num_workers.detail == "Numbers: 2 workers read its batches"
    assert [values for values, _ in actual] == [values for values, _ in epochs()[0]]
    assert settings == (own_workers, 6)
    assert len(actual[0][1] - {str(os.getpid())}) == 2
    assert actual[0][1] == actual[2][1]


@pytest.mark.slow
@settings(max_examples=8)
@example(4, True, True, [1, 30, 30])  # a pass that stops early, a whole one, and one on the same workers
@example(4, False, False, [5, 0])  # it stops just after the short last batch
@given(st.integers(1, 22), st.booleans(), st.booleans(), st.lists(st.integers(0, 30), min_size=2, max_size=3))
def test_any_loader_gives_the_same_batches_wherever_its_epochs_stop(batch_size, drop_last, own_generator, stops):
    def batches():
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1) if own_generator else None
        loader = DataLoader(Numbers(), batch_size, shuffle=True, drop_last=drop_last)
        loader = DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, generator=generator)
        return [[values.tolist() for values, _ in islice(loader, stop + 1)] for stop in stops]

    with switched(num_workers=2) as results:
        actual = batches()
    assert results.num_workers.acted
    assert actual == batches()


@pytest.mark.slow
def test_random_augmentation_differs_between_workers_and_epochs():
    dataset = Numbers(lambda self, index: torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()]))
    loader = DataLoader(dataset, 4)
    with switched(num_workers=2) as results:
        drawn = np.array([epoch(loader)[0] for _ in range(2)])
    assert results.num_workers.acted
    assert len(np.unique(drawn)) == drawn.size


@pytest.mark.slow
def test_two_passes_at_once_and_a_loader_without_batches():
    loader = DataLoader(TensorDataset(torch.arange(5)), batch_size=None)
    with switched(num_workers=2) as results:
        list(loader)
        pairs = [(one.item(), other.item()) for (one,), (other,) in zip(loader, loader, strict=True)]
    assert pairs == [(number, number) for number in range(5)]
    assert results.num_workers.acted


class Stream(IterableDataset):
    def __iter__(self):
        return ((number, "") for number in range(22))


class InOrder(Sampler):
    def __iter__(self):
        return iter(range(22))


def _count(self, index):
    self.count += 1
    return self.count


def _count_in_tensor(self, index):
    return int(self.count.add_(1))


def _read_file(self, index):
    self.file.seek(index)
    return self.file.read(1)[0]


def _fail_in_worker(self, index):
    if get_worker_info() is not None:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    return index


LEFT_AS_WRITTEN = {
    "iterable": (lambda file: DataLoader(Stream(), 4), "IterableDataset"),
    "counter": (lambda file: DataLoader(Numbers(_count, count=0), 4), "keeps state"),
    "tensor": (lambda file: DataLoader(Numbers(_count_in_tensor, count=torch.zeros(())), 4), "keeps state"),
    "generator": (
        lambda file: DataLoader(Numbers(lambda self, _: self.rng.random(), rng=np.random.default_rng(0)), 4),
        "keeps state",
    ),
    "file": (lambda file: DataLoader(Numbers(_read_file, file=file), 4), "can't share"),
    "cuda": (lambda file: DataLoader(Numbers(_fail_in_worker), 4), "CUDA"),
    "other samples": (lambda file: DataLoader(Numbers(lambda *_: int(get_worker_info() is None)), 4), "other samples"),
    "sampler": (lambda file: DataLoader(Numbers(), 4, sampler=InOrder()), "sampler"),
}


@pytest.mark.parametrize("case", LEFT_AS_WRITTEN)
def test_a_data_set_that_workers_would_misread_is_left_as_written(case, tmp_path):
    make, reason = LEFT_AS_WRITTEN[case]
    (tmp_path / "data").write_bytes(bytes(range(22)))
    with (tmp_path / "data").open("rb") as file:
        with switched(num_workers=2) as results:
            actual = epoch(make(file))
        assert actual == epoch(make(file))
    assert not results.num_workers.acted
    assert reason in results.num_workers.detail


@pytest.mark.slow
@pytest.mark.parametrize("what", ["attribute", "array", "global"])
def test_a_change_between_epochs_reaches_the_workers(what, monkeypatch):
    dataset = Numbers(lambda self, index: int(self.offset + self.array[0] + OFFSET), offset=0, array=np.zeros(1))
    loader = DataLoader(dataset, 4)
    with switched(num_workers=2) as results:
        assert set(epoch(loader)[0]) == {0}
        if what == "attribute":
            dataset.offset = 1
        elif what == "array":
            dataset.array += 1
        else:
            monkeypatch.setitem(globals(), "OFFSET", 1)
        assert set(epoch(loader)[0]) == {1}
    assert not results.num_workers.dropped


@pytest.mark.slow
def test_a_change_in_each_step_ends_the_workers():
    def values():
        dataset, seen = Numbers(lambda self, index: index + self.offset, offset=0), []
        for batch, _ in DataLoader(dataset, 4):
            seen += batch.tolist()
            dataset.offset += 100
        return seen

    with switched(num_workers=2) as results:
        actual = values()
    assert actual == values()
    assert "changed it during an epoch" in results.num_workers.detail


@pytest.mark.slow
def test_no_sample_is_lost_when_a_worker_fails_later():
    loader = DataLoader(Numbers(lambda self, index: index if index < 10 else _fail_in_worker(self, index)), 4)
    with switched(num_workers=2) as results:
        assert [epoch(loader)[0] for _ in range(2)] == [list(range(22))] * 2
    assert "a worker failed" in results.num_workers.detail


@pytest.mark.slow
def test_the_data_sets_own_error_reaches_the_script():
    with switched(num_workers=2), pytest.raises(ZeroDivisionError):
        list(DataLoader(Numbers(lambda self, index: 1 / (index - 10)), 4))


def test_too_little_shared_memory_is_named(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, own=shutil.disk_usage: own(path)._replace(free=100))
    with switched(num_workers=2) as results:
        epoch(DataLoader(Numbers(), 4))
    assert "--shm-size" in results.num_workers.detail


@pytest.mark.slow
def test_a_loader_made_for_one_evaluation_starts_no_workers():
    loader = DataLoader(Numbers(), 4)
    with switched(num_workers=2), torch.no_grad():
        assert [len(epoch(loader)[1]) for _ in range(2)] == [1, 2]


def _as_tuple(samples):
    values = torch.tensor([value for value, _ in samples])
    return values, values.to_sparse(), values[:1].expand(3)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}], ids=["alone", "with workers"])
@pytest.mark.gpu
def test_batches_are_pinned_and_otherwise_the_same(workers):
    loader = DataLoader(Numbers(), 4, collate_fn=_as_tuple)
    torch.ones(1).cuda()
    with switched(pin_memory=True, **workers) as results:
        batches = [*loader, *loader]
    assert results.pin_memory.acted and not loader.pin_memory
    assert all(type(batch) is tuple and batch[0].is_pinned() for batch in batches)
    assert torch.cat([batch[0] for batch in batches]).tolist() == 2 * list(range(22))
    assert not workers or results.num_workers.acted


@pytest.mark.gpu
@pytest.mark.parametrize("holds", [True, False])
def test_a_data_set_that_uses_the_gpu_is_left_as_written(holds):
    values = torch.arange(22).cuda()
    dataset = TensorDataset(values) if holds else Numbers(lambda self, index: torch.tensor(index).cuda())
    with switched(num_workers=2, pin_memory=True) as results:
        assert torch.equal(torch.cat([batch[0] for batch in DataLoader(dataset, 4)]), values)
    assert results.num_workers.dropped and not results.num_workers.acted


def test_pinning_without_a_gpu_changes_nothing_and_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with switched(pin_memory=True) as results:
        assert epoch(DataLoader(Numbers(), 4))[0] == list(range(22))
    assert not results.pin_memory.acted and "GPU" in results.pin_memory.detail


def test_pinning_reaches_only_the_tensors_that_can_be_pinned(monkeypatch):
    """Stands in for the GPU's driver, which alone can pin memory."""
    pinned = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor) or tensor)
    loader = DataLoader(Numbers(), 22, collate_fn=_as_tuple)
    with switched(pin_memory=True):
        (batch,) = loader
    assert type(batch) is tuple and len(pinned) == 1 and pinned[0] is batch[0]
    assert (loader.pin_memory, loader.collate_fn) == (False, _as_tuple)


def _started_by(action):
    before = set(multiprocessing.active_children())
    result = action()
    return result, set(multiprocessing.active_children()) - before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("switches", "own"),
    [
        ({"num_workers": 2, "pin_memory": True}, {}),
        ({"num_workers": 2}, {"pin_memory": True}),
        ({"pin_memory": True}, {"num_workers": 2, "persistent_workers": True}),
    ],
)
def test_pinned_workers_are_told_to_stop_before_pytorch_waits_for_them_at_exit(switches, own, monkeypatch):
    at_exit = []
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *device: tensor)
    monkeypatch.setattr(atexit, "register", lambda *call: at_exit.append(call))
    loader = DataLoader(Numbers(), 4, **own)
    with switched(**switches):
        _, workers = _started_by(lambda: [epoch(loader), epoch(loader)])
        places = [place for place, call in enumerate(at_exit) if call[0].__module__.startswith("windtunnel")]
        waits = [place for place, call in enumerate(at_exit) if call[0].__module__.startswith("torch")]
        assert len(places) == 1 and all(wait < places[0] for wait in waits)
        stop, *arguments = at_exit[places[0]]
        stop(*arguments)
        assert [worker.is_alive() for worker in workers] == [False, False]


@pytest.mark.slow
def test_workers_of_an_epoch_that_is_left_in_a_reference_cycle_end_without_being_terminated(monkeypatch):
    terminated = []
    with switched(num_workers=2):
        cycle, workers = _started_by(lambda: [iter(DataLoader(Numbers(), 4))])
        for worker in workers:
            monkeypatch.setattr(worker, "terminate", lambda worker=worker: terminated.append(worker) or worker.kill())
        next(cycle[0])
        cycle.append(cycle)
        del cycle
        gc.collect()
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert not terminated
