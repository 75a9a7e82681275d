"""What a pass reads from outside its model: the standard library's holders, a package, the clock and files."""

import configparser
import contextvars
import ctypes
import datetime
import functools
import gc
import logging
import mmap
import multiprocessing
import os
import queue
import threading
import time
import weakref
from array import array
from operator import setitem
from types import MappingProxyType
from xml.etree.ElementTree import Element

import kiwisolver
import markupsafe
import numpy as np
import pydantic
import pytest
import torch
import torchvision
from PIL import Image
from script_loops import Net, assert_replayed, squared, train
from sklearn.utils import murmurhash3_32
from timm.layers import config as timm_config


class Schedule:
    scale = 1.0


def cached(size):
    scales = iter([1.0, 0.5])
    scale = functools.lru_cache(size)(lambda: next(scales))
    return scale, scale.cache_clear


def cached_object():
    settings = functools.cache(Schedule)
    return lambda: settings().scale, lambda: setattr(settings(), "scale", 0.5)


def context_variable():
    scale = contextvars.ContextVar("scale", default=1.0)
    return scale.get, lambda: scale.set(0.5)


def thread_local():
    local = threading.local()
    return lambda: getattr(local, "scale", 1.0), lambda: setattr(local, "scale", 0.5)


def event():
    flag = threading.Event()
    return lambda: 0.5 if flag.is_set() else 1.0, flag.set


def environment():
    os.environ["GRAPH_TEST_SCALE"] = "1"
    return lambda: float(os.getenv("GRAPH_TEST_SCALE")), lambda: os.environ.update(GRAPH_TEST_SCALE="0.5")


def ini_options():
    options = configparser.ConfigParser()
    options["train"] = {"scale": "1"}
    return lambda: options["train"].getfloat("scale"), lambda: options.set("train", "scale", "0.5")


def shared_value():
    scale = multiprocessing.Value("d", 1.0)
    return lambda: scale.value, lambda: setattr(scale, "value", 0.5)


def typed_array():
    scales = array("d", [1.0])
    return lambda: scales[0], lambda: scales.insert(0, 0.5)


def read_only_mapping():
    options = {"scale": 1.0}
    view = MappingProxyType(options)
    return lambda: view["scale"], lambda: options.update(scale=0.5)


def weak_reference():
    schedule = Schedule()
    link = weakref.ref(schedule)
    return lambda: link().scale, lambda: setattr(schedule, "scale", 0.5)


def package_option():
    timm_config.set_exportable(False)
    return lambda: 0.5 if timm_config.is_exportable() else 1.0, lambda: timm_config.set_exportable(True)


def closure():
    scale = 1.0

    def change():
        nonlocal scale
        scale = 0.5

    return lambda: scale, change


def class_attribute():
    class Own(Schedule):
        pass

    return lambda: Own.scale, lambda: setattr(Own, "scale", 0.5)


HOLDERS = {
    "lru_cache": lambda: cached(8),
    "cache": lambda: cached(None),
    **{
        make.__name__: make
        for make in (
            *(cached_object, context_variable, thread_local, event, environment, ini_options, shared_value),
            *(typed_array, read_only_mapping, weak_reference, package_option, closure, class_attribute),
        )
    },
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_change_outside_the_model_leads_to_a_new_capture(device, same_as_eager, monkeypatch, holder):
    monkeypatch.setenv("GRAPH_TEST_SCALE", "")  # these two are put back after the test
    monkeypatch.setattr(timm_config, "_EXPORTABLE", False)

    def script():
        read, change = HOLDERS[holder]()
        read()

        def loss_of(model, batch, step):
            if step == 4:
                change()
                read()
            return squared(model, batch, step)

        return train(Net(lambda net, x: net.plain(x) * read()), device, loss_of)

    assert_replayed(same_as_eager(script), 4, 2)


# How to make each, how to read 0 from it, and how to change that to 1.
HIDDEN = {
    "Pillow": (lambda: Image.new("L", (1, 1)), lambda one: one.getpixel((0, 0)), lambda one: one.putpixel((0, 0), 1)),
    "mmap": (lambda: mmap.mmap(-1, 1), lambda one: one[0], lambda one: setitem(one, 0, 1)),
    "memoryview": (lambda: memoryview(bytearray(1)), lambda one: one[0], lambda one: setitem(one, 0, 1)),
    "Queue": (queue.Queue, lambda one: one.qsize(), lambda one: one.put(1)),
    "SimpleQueue": (queue.SimpleQueue, lambda one: one.qsize(), lambda one: one.put(1)),
    "XML": (lambda: Element("options"), len, lambda one: one.append(Element("late"))),
    "process event": (multiprocessing.Event, lambda one: one.is_set(), lambda one: one.set()),
}


@pytest.mark.parametrize("holder", HIDDEN)
def test_a_pass_that_reads_an_object_whose_contents_are_hidden_stays_eager(device, same_as_eager, holder):
    make, read, change = HIDDEN[holder]

    def script():
        held = make()

        def loss_of(model, batch, step):
            if step == 5:
                change(held)
            return squared(model, batch, step)

        return train(Net(lambda net, x: net.plain(x) * (1 + read(held))), device, loss_of)

    run = same_as_eager(script)
    assert not run.graph.acted and "could change unseen" in run.graph.detail, run.graph.detail


def test_a_cache_may_get_further_entries(device, same_as_eager):
    scale = functools.lru_cache(lambda length: 1 / length)

    def loss_of(model, batch, step):
        scale(100 + step)
        return squared(model, batch, step)

    assert_replayed(same_as_eager(lambda: train(Net(lambda net, x: net.plain(x) * scale(4)), device, loss_of)), 6, 1)


# Each gives 1 in the first steps, so no comparison at the capture could show the difference.
READS = {
    "the clock with time()": lambda folder: 1 + 0 * time.time(),
    "the clock with now()": lambda folder: 1 + 0 * datetime.datetime.now().second,
    "a file with open()": lambda folder: float((folder / "scale.txt").read_text()),
    "a file with stat()": lambda folder: 0.5 if (folder / "late").exists() else 1.0,
    "a file": lambda folder: torch.load(folder / "scale.pt"),
    "the system's random numbers": lambda folder: 1 + 0 * np.random.default_rng().random(),
}


@pytest.mark.parametrize("switch", ["cuda_graph", "compile"])
@pytest.mark.parametrize("source", READS)
def test_a_pass_that_reads_the_clock_or_a_file_stays_eager(device, same_as_eager, tmp_path, source, switch):
    def loss_of(model, batch, step):
        scale = 1.0 if step < 6 else 0.5
        (tmp_path / "scale.txt").write_text(str(scale))
        torch.save(scale, tmp_path / "scale.pt")
        (tmp_path / "late").touch() if step >= 6 else (tmp_path / "late").unlink(missing_ok=True)
        return squared(model, batch, step)

    def script():
        return train(Net(lambda net, x: net.plain(x) * READS[source](tmp_path)), device, loss_of)

    result = same_as_eager(script, **{switch: True}).results[switch]
    assert not result.acted and f"each pass reads {source}" in result.detail, result.detail


def test_a_pass_may_log_and_load_a_constant_once(device, same_as_eager, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (tmp_path / "scale.txt").write_text("0.5")

    def body(model, features):
        logging.getLogger("script").info("forward")
        if model.scale is None:
            model.scale = float((tmp_path / "scale.txt").read_text())
        return model.plain(features) * model.scale

    assert_replayed(same_as_eager(lambda: train(Net(body, scale=None), device)), 6, 1)


def test_a_callback_that_times_the_garbage_collector_is_no_part_of_the_pass(device, same_as_eager):
    def body(model, features):
        assert len([[] for _ in range(2 * gc.get_threshold()[0])])  # enough new objects for a collection
        return model.plain(features)

    gc.callbacks.append(lambda *_: time.perf_counter())
    try:
        assert_replayed(same_as_eager(lambda: train(Net(body), device)), 6, 1)
    finally:
        gc.callbacks.pop()


torch.library.define("outside_state::copy", "(Tensor features) -> Tensor")
torch.library.impl("outside_state::copy", "default", torch.clone)
C_LIBRARY = ctypes.CDLL(None)
C_OBJECT = kiwisolver.Variable()
EXTENSIONS = {
    "C function": lambda x: len(markupsafe.escape("a")),
    "operator": lambda x: torch.ops.outside_state.copy(x),
    "method of a C class": lambda x: 1 + C_OBJECT.value(),
    "ctypes": lambda x: C_LIBRARY.abs(-1),
    "Cython": lambda x: 1 + 0 * murmurhash3_32(0),
}


@pytest.mark.parametrize("kind", EXTENSIONS)
def test_a_pass_that_calls_a_compiled_extension_stays_eager(device, same_as_eager, kind):
    run = same_as_eager(lambda: train(Net(lambda net, x: net.plain(x) * EXTENSIONS[kind](x)), device))
    assert not run.graph.acted and "compiled extension" in run.graph.detail, run.graph.detail


@torch.library.custom_op("outside_state::double", mutates_args=())
def double(gradient: torch.Tensor) -> torch.Tensor:
    return 2 * gradient


@pytest.mark.parametrize("operator", [torch.ops.outside_state.copy, double], ids=["torch.ops", "custom_op"])
def test_an_operator_that_only_the_backward_pass_calls_is_an_extension_too(device, same_as_eager, operator):
    class ChangedGradient(torch.autograd.Function):
        forward = staticmethod(lambda context, features: features.clone())
        backward = staticmethod(lambda context, gradient: operator(gradient))

    run = same_as_eager(lambda: train(Net(lambda net, x: ChangedGradient.apply(net.plain(x))), device))
    assert not run.graph.acted and "compiled extension (outside_state)" in run.graph.detail, run.graph.detail


def test_the_compiled_classes_of_pytorch_and_numpy_are_no_extension(device, same_as_eager):
    def body(model, features):
        return model.plain(features) * model.scales[0] * model.kind.isSubtypeOf(model.kind)

    held = {"scales": np.ones(1, np.float32), "kind": torch._C.IntType.get()}
    assert_replayed(same_as_eager(lambda: train(Net(body, **held), device)), 6, 1)


def test_options_in_a_pydantic_model_are_watched(device, same_as_eager):
    class Options(pydantic.BaseModel):
        scale: float = 1.0

    def loss_of(model, batch, step):
        model.options.scale = 1.0 if step < 5 else 0.5
        return squared(model, batch, step)

    run = same_as_eager(
        lambda: train(Net(lambda net, x: net.plain(x) * net.options.scale, options=Options()), device, loss_of)
    )
    assert run.graph.acted, run.graph.detail


def test_the_operators_of_pytorch_and_torchvision_are_no_extension(device, same_as_eager):
    def body(model, features):
        boxes = features.new_ones(1, 5).triu(3)
        pooled = torchvision.ops.roi_align(features.new_ones(1, 1, 6, 4), boxes, 1).view(1, 1)
        return torch.ops.aten.mul(model.plain(features), pooled)

    assert_replayed(same_as_eager(lambda: train(Net(body), device)), 6, 1)
