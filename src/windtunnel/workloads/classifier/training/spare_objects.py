"""Keeps the warm-up from advancing a user's iterators, queues and shared counters, since it could not undo that.

The warm-up uses copies of them. What can't be copied, such as a generator, comes from a second call of the builder.
The user's file is not run again, because defining a custom operator anew invalidates the first definition.
"""

import copy
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from torch import nn

from windtunnel.speedups.model_state.guard import substituting
from windtunnel.speedups.model_state.search import Place, Search


def spare_objects(
    found: Search, is_replayed: bool, build_again: Callable[[], nn.Module]
) -> Callable[[], AbstractContextManager[None]]:
    """Return a context in which the model and the user's functions find the spare objects in place of their own."""
    if not (wanted := _cannot_be_put_back(found, is_replayed)):
        return nullcontext
    layers = {id(one): one for one in found.objects.values() if isinstance(one, nn.Module)}  # which are not copied
    spares: dict[int, Any] = {}
    for own in (found.objects[place] for place in wanted):
        with suppress(Exception):
            spares[id(own)] = copy.deepcopy(own, dict(layers))
    # A tuple or a bound method can't be changed, so one that leads to such an object is exchanged as a whole.
    ways = {place[:length] for place in wanted for length in range(1, len(place))}
    fixed = (ways & found.objects.keys()) - found.parts.keys() - found.tensors.keys()
    if missing := [place for place in (*wanted, *fixed) if id(found.objects[place]) not in spares]:
        with suppress(Exception), substituting(found, spares):  # a builder need not work twice
            second = Search(build_again()).objects
            spares |= {id(found.objects[place]): second[place] for place in missing if place in second}
    return partial(substituting, found, spares)


def _cannot_be_put_back(found: Search, is_replayed: bool) -> list[Place]:
    """A pass that a graph or a trace replays uses nothing shared, and a copy would hide it from that check.

    An event gets no spare, because another thread would set that one instead.
    """
    shared = () if is_replayed else (*found.shared_parts(), *found.shared_tensors())
    return [*found.unreadable, *(place for place in shared if type(found.objects[place]) is not threading.Event)]
