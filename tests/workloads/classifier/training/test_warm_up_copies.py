"""The warm-up leaves a user's iterators unused, and what others share with the model as they wrote it."""

import sys

import pytest
import torch

FORWARD = """
import itertools, threading
from torch import nn

class Net(nn.Linear):
    def __init__(self, classes, effect):
        super().__init__(3 * 8 * 8, classes)
        self.effect, self.calls = effect, (number for number in itertools.count())

    def forward(self, images):
        self.effect(self)
        return super().forward(images.flatten(1))
"""


@pytest.fixture
def warmed_up(harness, tmp_path):
    trainers = []

    def warm_up(source):
        (tmp_path / "net.py").write_text(FORWARD + source)
        trainer = harness.trainer(model=f"{tmp_path / 'net.py'}:build")
        trainer.warm_up()
        trainers.append(trainer)  # as in a trial, it lives on
        return trainer.model, sys.modules["windtunnel_user_model"]

    return warm_up


def test_the_file_runs_once(warmed_up, capsys):
    model, _ = warmed_up("print('loaded')\ndef build(classes): return Net(classes, lambda net: next(net.calls))")
    assert (next(model.calls), capsys.readouterr().out.count("loaded")) == (0, 1)


def test_a_builder_that_takes_from_the_iterator_of_the_passes(warmed_up):
    _, file = warmed_up(
        "IDS = itertools.count()\ndef build(classes): next(IDS); return Net(classes, lambda _: next(IDS))"
    )
    assert next(file.IDS) == 1


def test_a_builder_that_works_only_once(warmed_up):
    model, _ = warmed_up("RATES = iter([0.1])\ndef build(classes): next(RATES); return Net(classes, id)")
    assert next(model.calls) == 0


def test_an_iterator_of_an_imported_file(warmed_up, tmp_path, monkeypatch):
    (tmp_path / "schedules.py").write_text("import itertools\ncalls = itertools.count()")
    monkeypatch.delitem(sys.modules, "schedules", raising=False)
    _, file = warmed_up("import schedules\ndef build(classes): return Net(classes, lambda _: next(schedules.calls))")
    assert next(file.schedules.calls) == 0


def test_an_event_that_another_thread_sets_stays_set(warmed_up):
    _, file = warmed_up(
        "READY = threading.Event()\n"
        "def wait(_): threading.Thread(target=lambda: READY.set()).start(); assert READY.wait(60)\n"
        "def build(classes): return Net(classes, wait)"
    )
    assert file.READY.is_set()


@pytest.mark.parametrize("key", ["optim.loss", "data.transform"])
def test_the_warm_up_takes_nothing_from_the_iterator_of_a_loss_or_a_transform(harness, tmp_path, key):
    (tmp_path / "own.py").write_text(
        "import itertools, torch\ncalls = itertools.count()\n"
        "def loss(logits, labels): next(calls); return torch.nn.functional.cross_entropy(logits, labels)\n"
        "def transform(images): next(calls); return images\n"
    )
    function = key.rpartition(".")[2]
    harness.trainer({key: f"{tmp_path / 'own.py'}:{function}"}).warm_up()
    assert next(sys.modules[f"windtunnel_user_{function}"].calls) == 0


def test_a_transforms_shared_counter_starts_at_0_beside_the_kernels(harness, tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\ncalls = torch.zeros(()).share_memory_()\ndef transform(images): calls.add_(1); return images"
    )
    changes = {"train.fused_kernels": True, "train.channels_last": True, "train.batch_size": 4}
    changes["launch.device"] = "cuda" if torch.cuda.is_available() else "cpu"
    harness.trainer(changes | {"data.transform": f"{tmp_path / 'own.py'}:transform"}).warm_up()
    assert sys.modules["windtunnel_user_transform"].calls == 0


@pytest.mark.parametrize("items", ["(n for n in range(99))", "iter(DataLoader(range(99), batch_size=None))"])
def test_a_global_iterator_that_cannot_be_copied_gives_training_all_its_items(warmed_up, items):
    _, file = warmed_up(
        f"from torch.utils.data import DataLoader\nITEMS = {items}\n"
        "def build(classes): return Net(classes, lambda _: next(ITEMS))"
    )
    assert list(file.ITEMS) == list(range(99))


def test_a_global_shared_value_starts_at_0(warmed_up):
    _, file = warmed_up(
        "import multiprocessing\nSTEPS = multiprocessing.Value('i')\n"
        "def count(_): STEPS.value += 1\ndef build(classes): return Net(classes, count)"
    )
    assert file.STEPS.value == 0
