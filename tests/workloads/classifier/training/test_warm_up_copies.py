"""The warm-up leaves a user's iterators unused, and what others share with the model as they wrote it."""

import sys

import pytest
import torch

from windtunnel.system.errors import WindtunnelError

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


@pytest.mark.parametrize(
    "source",
    [
        "ITEMS = (n for n in range(99))",
        "from torch.utils.data import DataLoader\nITEMS = iter(DataLoader(range(99), batch_size=None))",
        *(
            f"import multiprocessing, queue\nQUEUE = {kind}()\nfor n in [*range(99), None]: QUEUE.put(n)\n"
            "ITEMS = iter(QUEUE.get, None)"
            for kind in ("queue.Queue", "queue.SimpleQueue", "multiprocessing.Queue")
        ),
    ],
    ids=["generator", "DataLoader", "Queue", "SimpleQueue", "multiprocessing"],
)
def test_a_global_iterator_that_cannot_be_copied_gives_training_all_its_items(warmed_up, source):
    _, file = warmed_up(f"{source}\ndef build(classes): return Net(classes, lambda _: next(ITEMS))")
    assert list(file.ITEMS) == list(range(99))


def test_a_global_shared_value_starts_at_0(warmed_up):
    _, file = warmed_up(
        "import multiprocessing\nSTEPS = multiprocessing.Value('i')\n"
        "def count(_): STEPS.value += 1\ndef build(classes): return Net(classes, count)"
    )
    assert file.STEPS.value == 0


@pytest.mark.parametrize(
    ("kind", "expected"), [("Queue", range(99)), ("PriorityQueue", range(99)), ("LifoQueue", range(98, -1, -1))]
)
@pytest.mark.parametrize("effect", ["ITEMS.get(); ITEMS.task_done()", "ITEMS.put(-1)", "ITEMS.put(ITEMS.get() + 1)"])
def test_a_global_queue_of_the_model_alone_is_as_it_was(warmed_up, kind, expected, effect):
    _, file = warmed_up(
        f"import queue\nITEMS = queue.{kind}()\nfor n in range(99): ITEMS.put(n)\n"
        f"def use(_): {effect}\ndef build(classes): return Net(classes, use)"
    )
    assert file.ITEMS.unfinished_tasks == 99
    assert [file.ITEMS.get() for _ in range(file.ITEMS.qsize())] == list(expected)


def test_a_global_queue_that_a_thread_fills_gives_training_all_its_items(warmed_up):
    _, file = warmed_up(
        "import queue\nITEMS = queue.Queue(2)\n"
        "threading.Thread(target=lambda: [ITEMS.put(n) for n in range(99)], daemon=True).start()\n"
        "while ITEMS.empty(): pass\n"
        "def build(classes): return Net(classes, lambda _: ITEMS.get(timeout=60))"
    )
    assert [file.ITEMS.get(timeout=5) for _ in range(99)] == list(range(99))


@pytest.mark.parametrize(
    ("requests", "ask", "wait"),
    [
        ("queue.Queue()", "REQUESTS.put(1)", "REQUESTS.get()"),
        ("queue.SimpleQueue()", "REQUESTS.put(1)", "REQUESTS.get()"),
        ("threading.Semaphore(0)", "REQUESTS.release()", "REQUESTS.acquire()"),
    ],
)
@pytest.mark.parametrize("ahead", [0, 1])
def test_a_global_queue_through_which_a_thread_answers_is_refused(warmed_up, requests, ask, wait, ahead):
    with pytest.raises(WindtunnelError, match="queue ANSWERS"):
        warmed_up(
            f"import queue\nREQUESTS, ANSWERS = {requests}, queue.Queue()\nfor _ in range({ahead}): ANSWERS.put(0)\n"
            f"def serve():\n    while True: {wait}; ANSWERS.put(1)\n"
            "threading.Thread(target=serve, daemon=True).start()\n"
            f"def ask(_): {ask}; ANSWERS.get(timeout=60)\ndef build(classes): return Net(classes, ask)"
        )


UNRESTORABLE = {
    "simple": "ITEMS = queue.SimpleQueue(); fill()\ndef take(): ITEMS.get()",
    "bound_method": "ITEMS = queue.SimpleQueue(); fill(); take = ITEMS.get",
    "counted": "ITEMS = queue.SimpleQueue()\ndef take(): ITEMS.put(1); ITEMS.qsize()",
    "multiprocessing": "ITEMS = multiprocessing.Queue(); fill()\ndef take(): ITEMS.get()",
    "pipe": "ITEMS, other = multiprocessing.Pipe()\ndef take(): other.send(1); ITEMS.recv()",
    "thread_of_a_pass": "ITEMS = queue.Queue()\ndef take(): start(ITEMS.put, 1); ITEMS.get(timeout=60)",
    "filled_late": "ITEMS, ASKED = queue.Queue(), []\n"
    "def wait():\n    while not ASKED: time.sleep(0.001)\n    fill()\n"
    "start(wait)\ndef take(): ASKED.append(1); ITEMS.get(timeout=60)",
}


@pytest.mark.parametrize("source", UNRESTORABLE.values(), ids=UNRESTORABLE)
def test_reading_a_global_queue_that_cannot_be_restored_is_refused(warmed_up, source):
    with pytest.raises(WindtunnelError, match=r"queue (ITEMS|take).*builder"):
        warmed_up(
            "import multiprocessing, queue, time\ndef fill(): [ITEMS.put(n) for n in range(99)]\n"
            "def start(job, *args): threading.Thread(target=job, args=args, daemon=True).start()\n"
            f"{source}\ndef build(classes): return Net(classes, lambda _: take())"
        )


@pytest.mark.parametrize("kind", ["queue.Queue", "queue.SimpleQueue", "multiprocessing.Queue"])
def test_a_pass_may_write_to_a_global_queue_that_a_thread_reads(warmed_up, kind):
    _, file = warmed_up(
        f"import multiprocessing, queue\nLOG, SEEN = {kind}(), threading.Event()\n"
        "threading.Thread(target=lambda: (LOG.get(), SEEN.set()), daemon=True).start()\n"
        "def log(_): LOG.put(1); SEEN.wait(60)\ndef build(classes): return Net(classes, log)"
    )
    assert (file.SEEN.is_set(), file.LOG.get(timeout=60)) == (True, 1)


def test_a_pass_may_get_answers_from_a_global_executor(warmed_up):
    model, _ = warmed_up(
        "from concurrent.futures import ThreadPoolExecutor\nPOOL = ThreadPoolExecutor(1)\n"
        "def build(classes): return Net(classes, lambda _: POOL.submit(abs, -2).result())"
    )
    assert model.effect(model) == 2


def test_a_builders_thread_gives_training_its_first_answer(warmed_up):
    model, _ = warmed_up(
        "import queue\ndef serve(requests, answers):\n    for n in itertools.count(): requests.get(); answers.put(n)\n"
        "def ask(net): net.requests.put(1); return net.answers.get(timeout=60)\n"
        "def build(classes):\n    net = Net(classes, ask); net.requests, net.answers = queue.Queue(), queue.Queue()\n"
        "    threading.Thread(target=serve, args=(net.requests, net.answers), daemon=True).start(); return net"
    )
    assert model.effect(model) == 0


COROUTINE = "def count():\n    total = 0\n    while True: total += yield {answer}\n"


def test_a_global_generator_that_answers_send_is_refused(warmed_up):
    with pytest.raises(WindtunnelError, match=r"TOTAL.*send\(\)"):
        warmed_up(
            COROUTINE.format(answer="total") + "TOTAL = count(); next(TOTAL)\n"
            "def build(classes): return Net(classes, lambda _: TOTAL.send(1))"
        )


def test_a_builders_generator_that_answers_send_starts_unused(warmed_up):
    model, _ = warmed_up(
        COROUTINE.format(answer="total") + "def build(classes):\n"
        "    net = Net(classes, lambda net: net.total.send(1)); net.total = count(); next(net.total); return net"
    )
    assert model.total.send(1) == 1


def test_sending_none_takes_an_item_as_next_does(warmed_up):
    _, file = warmed_up(
        "ITEMS = (n for n in range(99))\ndef build(classes): return Net(classes, lambda _: ITEMS.send(None))"
    )
    assert [file.ITEMS.send(None) for _ in range(99)] == list(range(99))


def test_a_global_generator_that_only_receives_is_used_as_it_is(warmed_up):
    _, file = warmed_up(
        COROUTINE.format(answer="None") + "LOG = count(); next(LOG)\n"
        "def build(classes): return Net(classes, lambda _: LOG.send(1))"
    )
    assert file.LOG.gi_frame.f_locals["total"] > 0
