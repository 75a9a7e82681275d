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
    found: Search, replayed: Search | None, build_again: Callable[[], nn.Module]
) -> Callable[[], AbstractContextManager[None]]:
    """Return a context in which the model and the user's functions find the spare objects in place of their own.

    `replayed` is the part of `found` that belongs to a graph or a trace, if there is one.
    """
    if not (wanted := _cannot_be_put_back(found, replayed)):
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


def _cannot_be_put_back(found: Search, replayed: Search | None) -> list[Place]:
    shared = {place: found.objects[place] for place in (*found.shared_parts(), *found.shared_tensors())}
    if replayed is not None:  # its passes are refused if they use one, and a copy would hide that
        shared = {place: one for place, one in shared.items() if id(one) not in replayed.places}
    # An event gets no spare, because another thread would set that one instead.
    return [*found.unreadable, *(place for place, one in shared.items() if type(one) is not threading.Event)]
