"""A check's extra passes take no item from an iterator, and repeat no write."""

import contextvars
import csv
import ctypes
import functools
import itertools
import json
import logging
import multiprocessing
import queue
import sqlite3
import sys
import threading
import types
from array import array
from contextlib import closing
from operator import iadd, setitem

import fake_script_graphs
import numpy as np
import pytest
import torch
from script_loops import Net, train
from script_switches import switched
from torch.utils.data import DataLoader

from windtunnel.workloads.script.injected.switches.checking import undisturbed
from windtunnel.workloads.script.injected.switches.side_effects.rehearsal import lasting_effect
from windtunnel.workloads.script.injected.switches.switch import Call

NUMBERS = None
STEPS = 4


def calling(effect):
    return Net(lambda net, x: (effect(), net.plain(x))[1])


def run_and_explain(model, name="amp"):
    with switched(**{name: "bf16" if name == "amp" else True}) as results:
        train(model, "cpu", steps=STEPS)
    return getattr(results, name)


@pytest.fixture(params=["amp", "cuda_graph"])
def switch(request, monkeypatch):
    """One is checked at the first call, and the other at the third."""
    if request.param == "cuda_graph":
        fake_script_graphs.install(monkeypatch.setattr)
    return request.param


def from_global(numbers):
    globals()["NUMBERS"] = numbers
    return lambda: next(NUMBERS)


def in_a_loop(numbers):
    def take():
        for _ in numbers:
            break

    return take


def catching_errors(numbers):
    def take():
        try:  # noqa: SIM105
            next(numbers)
        except Exception:
            pass

    return take


TAKERS = {
    "global": from_global,
    "loop": in_a_loop,
    "caught": catching_errors,
    "method": lambda numbers: numbers.__next__,
    "partial": lambda numbers: functools.partial(next, numbers),
    "default": lambda numbers: lambda source=numbers: next(source),
    "nested": lambda numbers: functools.partial(
        lambda held: list(itertools.islice(held["a"][0], 1)), {"a": (numbers,)}
    ),
}


@pytest.mark.parametrize("way", TAKERS)
def test_no_item_is_taken_from_a_generator(way):
    numbers = (number for number in range(99))
    result = run_and_explain(calling(TAKERS[way](numbers)))
    assert next(numbers) == STEPS and "uses an iterator" in result.detail


@pytest.mark.parametrize("make", [itertools.count, lambda: iter(DataLoader(range(99)))], ids=["count", "loader"])
def test_no_item_is_taken_from_a_global_iterator(make, switch):
    numbers = make()
    result = run_and_explain(calling(from_global(numbers)), switch)
    assert next(numbers) == STEPS and "NUMBERS" in result.detail and not result.acted


def test_no_item_is_taken_from_an_argument():
    model, numbers = Net(lambda net, x, more: net.plain(x) * next(more["numbers"])), itertools.count()
    with switched(amp="bf16") as results:
        model(torch.ones(2, 4), more={"numbers": numbers})
    assert next(numbers) == 1 and "(an argument)" in results.amp.detail


def append_to(path):
    with open(path, "a") as file:  # noqa: PTH123
        print("pass", file=file)


WRITERS = {
    "write": lambda file: lambda: file.write("pass\n"),
    "print": lambda file: lambda: print("pass", file=file),
    "json": lambda file: lambda: json.dump(0, file) or file.write("\n"),
    "csv": lambda file: functools.partial(csv.writer(file).writerow, ["pass"]),
    "open": lambda file: functools.partial(append_to, file.name),
}


@pytest.mark.parametrize("way", WRITERS)
def test_no_write_to_a_file_is_repeated(way, switch, tmp_path):
    with (tmp_path / "log").open("a") as file:
        result = run_and_explain(calling(WRITERS[way](file)), switch)
    assert len((tmp_path / "log").read_text().splitlines()) == STEPS
    assert "a check would repeat that" in result.detail and not result.acted


def test_no_numbered_file_is_left_behind(tmp_path):
    run_and_explain(calling(lambda: torch.save(0, tmp_path / f"{len(list(tmp_path.iterdir()))}.pt")))
    assert len(list(tmp_path.iterdir())) == STEPS


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_nothing_more_is_put_in_a_queue(kind):
    items = kind()
    run_and_explain(calling(lambda: items.put(0)))
    assert items.qsize() == STEPS


def thread_local():
    local = threading.local()
    local.value = 0
    return local


# How to make a counter that starts at 0, how to read it, and how to set it.
BY_VALUE = (lambda one: one.value, lambda one, count: setattr(one, "value", count))
BY_INDEX = (lambda one: one[0], lambda one, count: setitem(one, 0, count))
COUNTERS = {
    "shared value": (lambda: multiprocessing.Value("i"), *BY_VALUE),
    "shared array": (lambda: multiprocessing.Array("i", 1), *BY_INDEX),
    "raw value": (lambda: multiprocessing.RawValue("i"), *BY_VALUE),
    "raw array": (lambda: multiprocessing.RawArray("i", 1), *BY_INDEX),
    "NumPy on a raw array": (lambda: np.frombuffer(multiprocessing.RawArray("d", 1)), *BY_INDEX),
    "shared tensor": (lambda: torch.zeros(1).share_memory_(), *BY_INDEX),
    "shared tensor's data": (lambda: torch.zeros(1).share_memory_(), torch.sum, lambda one, n: one.data.fill_(n)),
    "tensor on a raw array": (lambda: torch.from_numpy(np.frombuffer(multiprocessing.RawArray("d", 1))), *BY_INDEX),
    "ctypes": (ctypes.c_int, *BY_VALUE),
    "array": (lambda: array("i", [0]), *BY_INDEX),
    "thread-local": (thread_local, *BY_VALUE),
    "context": (lambda: contextvars.ContextVar("n", default=0), lambda one: one.get(), lambda one, n: one.set(n)),
}


@pytest.mark.parametrize("kind", COUNTERS)
def test_no_check_is_counted_as_a_pass(kind):
    make, read, write = COUNTERS[kind]
    counter = make()
    run_and_explain(calling(lambda: write(counter, read(counter) + 1)))
    assert read(counter) == STEPS


@pytest.mark.parametrize("kind", [kind for kind in COUNTERS if "shared" in kind or "raw" in kind])
def test_a_check_keeps_what_another_process_writes_meanwhile(kind):
    make, read, write = COUNTERS[kind]
    model = Net(counter=make())
    with undisturbed(Call(model, (), {})):
        other = multiprocessing.get_context("fork").Process(target=write, args=(model.counter, 7))
        other.start()
        other.join()
    assert read(model.counter) == 7


def test_a_model_that_only_holds_shared_memory_keeps_its_switch():
    model = Net(counter=multiprocessing.RawValue("i"), table=np.frombuffer(multiprocessing.RawArray("d", 1)))
    model.tensor = torch.zeros(1).share_memory_()
    assert run_and_explain(model).acted


def test_memory_that_is_borrowed_but_private_is_put_back(tmp_path):
    np.save(tmp_path / "counts.npy", np.zeros(1))
    counters = np.load(tmp_path / "counts.npy", mmap_mode="c"), torch.from_numpy(np.zeros(1))
    assert run_and_explain(calling(lambda: [setitem(one, 0, one[0] + 1) for one in counters])).acted
    assert [one[0] for one in counters] == [STEPS, STEPS]


def test_a_write_to_shared_memory_is_stopped_before_it_happens():
    flag = multiprocessing.RawValue("i")
    model = calling(lambda: setattr(flag, "value", 1))
    assert "uses shared memory" in lasting_effect(Call(model, (torch.ones(1, 4),), {}), model)
    assert flag.value == 0


ARITHMETIC = {
    "on the left": lambda table: table * 2,
    "on the right": lambda table: 1 - table,
    "in place": lambda table: iadd(table, 1),
    "with a tensor": lambda table: torch.ones(1) + table,
    "negation": lambda table: -table,
    "comparison": lambda table: table > 0,
}


@pytest.mark.parametrize("kind", ARITHMETIC)
def test_arithmetic_on_a_shared_array_is_explained_as_a_use_of_shared_memory(kind):
    table = np.frombuffer(multiprocessing.RawArray("d", 1))
    model = calling(lambda: ARITHMETIC[kind](table))
    assert "uses shared memory" in lasting_effect(Call(model, (torch.ones(1, 4),), {}), model)
    assert table[0] == 0


def test_no_row_is_added_to_a_database():
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table passes (number)")
        run_and_explain(calling(lambda: database.execute("insert into passes values (0)")))
        assert database.total_changes == STEPS


def test_no_call_of_an_experiment_tracker_is_repeated():
    tracker = types.ModuleType("wandb")
    exec("step = 0\ndef log():\n    global step\n    step += 1", vars(tracker))
    result = run_and_explain(calling(lambda: tracker.log()))
    assert tracker.step == STEPS and "calls wandb.log" in result.detail


@pytest.mark.parametrize("owner", ["weight", "layer", "tensor"])
def test_no_write_of_a_backward_hook_is_repeated(owner, tmp_path):
    def log(*_):
        append_to(tmp_path / "log")

    def body(model, features):
        hidden = model.first(features)
        if owner == "tensor":
            hidden.register_hook(log)
        return model.last(hidden)

    model = Net(body)
    if owner != "tensor":
        (model.last.weight.register_hook if owner == "weight" else model.last.register_full_backward_hook)(log)
    run_and_explain(model)
    assert (tmp_path / "log").read_text() == "pass\n" * STEPS


def test_a_write_that_begins_with_the_captured_call_is_not_repeated(tmp_path, monkeypatch):
    def loss_of(model, batch, step):
        model.logs = step == 2
        return model(batch).mean()

    fake_script_graphs.install(monkeypatch.setattr)
    with switched(amp="bf16", cuda_graph=True) as results:
        train(Net(lambda net, x: (net.logs and append_to(tmp_path / "log"), net.plain(x))[1]), "cpu", loss_of)
    assert (tmp_path / "log").read_text() == "pass\n" and results.amp.acted


def test_a_switch_that_fails_on_a_later_call_that_writes_is_dropped(tmp_path):
    def body(model, features):
        output = model.plain(features)
        if len(features) == 1:
            output.detach().numpy()
            append_to(tmp_path / "log")
        return output

    model = Net(body)
    with switched(amp="bf16") as results:
        model(torch.ones(2, 4))
        model(torch.ones(1, 4))
    assert (tmp_path / "log").read_text() == "pass\n" and results.amp.dropped


def test_a_model_that_prints_logs_reads_files_and_holds_an_iterator_keeps_its_switch(tmp_path, capsys):
    logger = logging.Logger("script")
    (tmp_path / "settings").write_text("1")

    @functools.cache
    def warning_once():
        logger.warning("once")

    def effect():
        if not logger.handlers:  # as `logging.warning` does
            logger.addHandler(logging.StreamHandler())
        logger.info("logged")
        warning_once()
        print("printed", (tmp_path / "settings").read_text(), file=sys.stderr)

    model = calling(effect)
    model.unused = iter(range(3))
    assert run_and_explain(model).acted
    assert sorted(capsys.readouterr().err.splitlines()) == ["logged"] * STEPS + ["once"] + ["printed 1"] * STEPS


def test_another_thread_goes_on_printing_and_taking_items_during_a_check(capsys):
    numbers, asked, answered = itertools.count(), threading.Semaphore(0), threading.Semaphore(0)
    model = calling(lambda: asked.release() or answered.acquire(timeout=10))

    def serve():
        while asked.acquire(timeout=10) and not finished.is_set():
            print(next(numbers))
            answered.release()

    finished, thread = threading.Event(), threading.Thread(target=serve)
    model.serve = serve
    thread.start()
    result = run_and_explain(model)
    finished.set()
    asked.release()
    thread.join()
    printed = capsys.readouterr().out.split()
    assert result.acted and len(printed) > STEPS and printed == list(map(str, range(next(numbers))))
