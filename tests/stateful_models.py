"""Models that keep state in Python, one for each kind of place. The state scales their logits in training."""

import ctypes
import itertools
import multiprocessing
import queue
import random
import threading
import time
from array import array
from collections import defaultdict, deque
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

STEPS = 0
NUMBERS = itertools.count(1)
TABLE = {"steps": 0}


class Scaled(nn.Module):
    """`factor(self, logits)` is called in each training pass."""

    def __init__(self, classes, factor, **attributes):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten())
        self.head, self.factor = nn.Linear(8 * 6 * 6, classes), factor
        vars(self).update(attributes)

    def forward(self, images):
        logits = self.head(self.features(images))
        return logits * self.factor(self, logits) if self.training else logits


def ramp(steps):
    return steps / (steps + 5)


def counted(holder, key):
    holder[key] += 1
    return ramp(holder[key])


def added_to(counter):
    counter.value += 1
    return counter.value


def in_attribute(classes):
    return Scaled(classes, lambda model, _: counted(vars(model), "steps"), steps=0)


def in_dict(classes):
    return Scaled(classes, lambda model, _: counted(model.state["inner"], "steps"), state={"inner": defaultdict(int)})


def in_list(classes):
    def factor(model, logits):
        model.seen.append((logits.detach().std(), np.float32(1), b"x"))
        return ramp(len(model.seen)) / (1 + model.seen[0][0])

    return Scaled(classes, factor, seen=[])


def in_deque(classes):
    def factor(model, _):
        model.recent.append(sum(model.recent) % 7 + 1)
        return ramp(model.recent[0])

    return Scaled(classes, factor, recent=deque([1], maxlen=3))


def in_set(classes):
    return Scaled(classes, lambda model, _: model.seen.add(len(model.seen)) or ramp(len(model.seen)), seen=set())


def in_namespace(classes):
    return Scaled(classes, lambda model, _: counted(vars(model.state[0]), "steps"), state=(SimpleNamespace(steps=0),))


@dataclass(slots=True)
class Counter:
    steps: int = 0

    def __call__(self, *_):
        self.steps += 1
        return ramp(self.steps)


def in_slots(classes):
    return Scaled(classes, Counter())


def in_array(classes):
    return Scaled(classes, lambda model, _: float(counted(model.steps, 0)), steps=np.zeros(1))


def in_typed_array(classes):
    return Scaled(classes, lambda model, _: model.steps.append(1) or ramp(len(model.steps)), steps=array("i"))


def in_thread_local(classes):
    local = threading.local()
    local.steps = 0
    return Scaled(classes, lambda model, _: counted(vars(model.local), "steps"), local=local)


def in_c_integer(classes):
    return Scaled(classes, lambda model, _: ramp(added_to(model.steps)), steps=ctypes.c_int(0))


def in_shared_value(classes):
    return Scaled(classes, lambda model, _: ramp(added_to(model.steps)), steps=multiprocessing.Value("i", 0))


def in_raw_value(classes):
    return Scaled(classes, lambda model, _: ramp(added_to(model.steps)), steps=multiprocessing.RawValue("i", 0))


def in_event(classes):
    def factor(model, _):
        model.odd.clear() if model.odd.is_set() else model.odd.set()
        return 1 + model.odd.is_set()

    return Scaled(classes, factor, odd=threading.Event())


def in_context_variable(classes):
    def factor(model, _):
        model.steps.set(model.steps.get() + 1)
        return ramp(model.steps.get())

    return Scaled(classes, factor, steps=ContextVar("steps", default=0))


def in_cpu_tensor(classes):
    return Scaled(classes, lambda model, _: float(ramp(model.steps.add_(1))), steps=torch.zeros(()))


def running_mean(classes):
    def factor(model, logits):
        model.mean = 0.9 * model.mean + 0.1 * logits.detach().float().abs().mean()
        return 1 / (1 + model.mean)

    return Scaled(classes, factor, mean=0.0)


def rebound_buffer(classes):
    model = running_mean(classes)
    del model.mean
    model.register_buffer("mean", torch.zeros(()))
    return model


def numpy_generator(classes):
    return Scaled(classes, lambda model, _: model.rng.uniform(0.5, 1.5), rng=np.random.default_rng(0))


def legacy_numpy_generator(classes):
    return Scaled(classes, lambda model, _: 1 + model.draw(), draw=partial(np.random.RandomState(0).normal, 0, 0.1))


def python_generator(classes):
    return Scaled(classes, lambda model, _: 0.5 + model.draw(), draw=random.Random(0).random)


def torch_generator(classes):
    return Scaled(classes, lambda model, _: 0.5 + float(torch.rand((), generator=model.rng)), rng=torch.Generator())


def in_closure(classes):
    steps = 0

    def factor(*_):
        nonlocal steps
        steps += 1
        return ramp(steps)

    return Scaled(classes, factor)


def in_default_argument(classes):
    return Scaled(classes, lambda _, __, steps=[0]: counted(steps, 0))


def in_hook(classes):
    model, counter = Scaled(classes, lambda *_: 1), Counter()
    model.head.register_forward_hook(lambda layer, _, output: output * counter() if layer.training else output)
    return model


def in_global(classes):
    def factor(*_):
        global STEPS
        STEPS += 1
        return ramp(STEPS)

    return Scaled(classes, factor)


def in_global_dict(classes):
    return Scaled(classes, lambda *_: counted(TABLE, "steps"))


def in_class(classes):
    class Counting(Scaled):
        steps = 0

    def factor(model, _):
        type(model).steps += 1
        return ramp(model.steps)

    return Counting(classes, factor)


def alternating(classes):
    def factor(model, _):
        model.pair.reverse()
        return model.pair[0]["factor"]

    return Scaled(classes, factor, pair=[{"factor": 0.5}, {"factor": 1.5}])


CHANGING = [
    *("in_attribute", "in_dict", "in_list", "in_deque", "in_set", "in_namespace", "in_slots", "in_array"),
    *("running_mean", "rebound_buffer", "numpy_generator", "legacy_numpy_generator", "python_generator"),
    *("torch_generator", "in_closure", "in_default_argument", "in_hook", "in_global", "in_global_dict", "in_class"),
    *("alternating", "in_typed_array", "in_thread_local", "in_c_integer", "in_context_variable"),
    "in_cpu_tensor",
]
SHARED = ["in_shared_value", "in_raw_value", "in_event"]


def in_iterator(classes):
    return Scaled(classes, lambda model, _: ramp(next(model.steps)), steps=itertools.count(1))


def in_global_iterator(classes):
    return Scaled(classes, lambda *_: ramp(next(NUMBERS)))


def in_bound_method(classes):
    return Scaled(classes, lambda model, _: ramp(model.steps[0]()), steps=(itertools.count(1).__next__,))


def in_generator(classes):
    """It is bound to its model, and is only long enough for the three passes of a test."""

    def factors():
        for step in range(3):
            yield ramp(step + model.first)

    model = Scaled(classes, lambda model, _: next(model.steps, 1.0), steps=factors(), first=1)
    return model


class Steps(ctypes.Structure):
    _fields_ = (("value", ctypes.c_int),)


def in_c_structure(classes):
    return Scaled(classes, lambda model, _: ramp(added_to(model.steps)), steps=Steps())


def in_c_string(classes):
    def factor(model, _):
        model.steps.value += b"."
        return ramp(len(model.steps.value))

    return Scaled(classes, factor, steps=ctypes.c_char_p(b""))


def in_queue(classes):
    return Scaled(classes, lambda model, _: model.steps.put(1) or ramp(model.steps.qsize()), steps=queue.Queue())


UNREADABLE = [
    *("in_iterator", "in_global_iterator", "in_bound_method", "in_generator"),
    *("in_queue", "in_c_structure", "in_c_string"),
]


def making_objects(classes):
    return Scaled(classes, lambda model, _: model.made.append(Counter()) or ramp(len(model.made)), made=[])


def counting_epochs(classes):
    class Counting(Scaled):
        def train(self, mode=True):
            self.epochs += mode
            return super().train(mode)

    return Counting(classes, lambda model, _: ramp(model.epochs), epochs=1)


def initialised_by_first_batch(classes):
    """As ActNorm is."""

    def factor(model, logits):
        if not model.ready:
            model.scale.data.copy_(2 / logits.detach().std())
            model.ready = True
        return model.scale

    model = Scaled(classes, factor, ready=False)
    model.scale = nn.Parameter(torch.ones(()))
    return model


def outside_python(classes):
    return Scaled(classes, lambda *_: 0.5 + ctypes.CDLL(None).rand() % 2**16 / 2**16)


def reading_the_clock(classes):
    late = time.time() + 3600
    return Scaled(classes, lambda *_: 0.5 if time.time() > late else 1.0)


def caching_a_constant(classes):
    def factor(model, logits):
        if model.mask is None:
            model.mask = torch.linspace(0.5, 1.5, classes, device=logits.device)
        return model.mask

    return Scaled(classes, factor, mask=None)


def counting_on_the_device(classes):
    model = Scaled(classes, lambda model, _: ramp(model.steps.add_(1)))
    model.register_buffer("steps", torch.zeros(()))
    return model


class Centred(Scaled):
    """Evaluation depends on a running mean, a step count and a buffer, none of which is in the state dict."""

    def __init__(self, classes):
        super().__init__(classes, None, mean=0.0, state={"steps": 0})
        self.register_buffer("shift", torch.zeros(classes), persistent=False)

    def forward(self, images):
        logits = self.head(self.features(images))
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * logits.detach().mean(0)
            self.shift[0] += 0.1
            self.state["steps"] += 1
        return (logits - self.mean + self.shift) * ramp(self.state["steps"])


def normalised_weights(classes):
    model = Scaled(classes, lambda *_: 1)
    nn.utils.spectral_norm(model.head)
    return model
