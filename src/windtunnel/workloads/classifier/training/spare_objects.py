"""Keeps the warm-up from advancing a user's iterators or filling their queues, since it could not undo that.

It takes those of a second copy of the model and the user's functions instead.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from torch import nn

from windtunnel.speedups.model_state.guard import substituting
from windtunnel.speedups.model_state.search import Search
from windtunnel.workloads.classifier.models.user_code import UserFiles


def spare_objects(
    found: Search, build: Callable[[UserFiles], nn.Module], files: UserFiles
) -> Callable[[], AbstractContextManager[None]]:
    """Return a context in which the model uses the spare objects. `build` makes a copy from the given files."""
    spare = Search(build(files)).objects
    # A global needs a second run of its file. That is the last resort, as a registry may refuse a class twice.
    if any(spare.get(place) is found.objects[place] for place in found.unreadable):
        modules = dict(sys.modules)
        spare = Search(build(files.unloaded())).objects
        sys.modules.update(modules)  # where torch.compile looks up a function's globals
    # A tuple or a bound method can't be changed, so one that leads to such an object is exchanged as a whole.
    ways = {place[:length] for place in found.unreadable for length in range(1, len(place) + 1)}
    places = (ways & found.objects.keys() & spare.keys()) - found.parts.keys() - found.tensors.keys()
    return partial(substituting, found, {id(found.objects[place]): spare[place] for place in places})
