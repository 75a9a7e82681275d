"""train.compile beside train.fused_kernels: torch.compile takes the blocks in which the kernels leave much undone.

Each of a model's repeated blocks runs either in the kernels or compiled. Compiled blocks of the same class, settings
and shapes share one compilation, which PyTorch calls regional compilation. The choice counts bytes and not time, so
every trial and every rank makes the same one.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from windtunnel.speedups.compile import compile_for_fixed_shapes
from windtunnel.speedups.fused_kernels.tracing import FusedForward

# A block is compiled if PyTorch's other operators move more than this share of the bytes that its products move.
MOST_LEFT = 0.5
_MOST_COMPILATIONS = 1024  # past its limit, which is 8 by default, torch.compile runs a block eagerly
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_PRODUCT = re.compile(r"convolution|mm$|mm_activation|attention")
_MOVES_NOTHING = re.compile(r"empty|_unsafe_view|set_$")


class CompiledBlocks:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.blocks: list[nn.Module] = []
        self._without_kernels: list[nn.Module] = []
        self._compiled = compile_for_fixed_shapes(_plain_forward)

    def choose(self, forward: Callable[[], object]) -> None:
        """`forward` is a training pass inside `applied`. A pass with the kernels must have run before.

        The kernels may span blocks, as they do in a transformer, and then can't leave out single ones. If too much
        is left there, the model runs without them, and if too much is left outside its blocks, it is compiled whole.
        """
        blocks = _count_bytes(self.model, forward).slow_blocks()
        if blocks is not None:
            self.blocks = self._without_kernels = blocks
            return
        self._without_kernels = [self.model]
        blocks = _count_bytes(self.model, forward).slow_blocks()
        if blocks is None and _own_forward(self.model) is not None:  # the user's replacement must run
            self._without_kernels = []
        else:
            self.blocks = [self.model] if blocks is None else blocks

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Compile the chosen blocks for one forward pass. Enter it inside `Fusion.applied`."""
        parts = dict.fromkeys(part for module in self._without_kernels for part in module.modules())
        fused = {part: vars(part).pop("forward") for part in parts if isinstance(_own_forward(part), FusedForward)}
        for block in self.blocks:
            vars(block)["forward"] = partial(self._compiled, block)
        limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), _MOST_COMPILATIONS)
        try:
            with torch._dynamo.config.patch(limits):
                yield
        finally:
            for block in self.blocks:
                del vars(block)["forward"]
            for part, forward in fused.items():
                vars(part)["forward"] = forward


def _plain_forward(block: nn.Module, /, *inputs: Any, **options: Any) -> Any:
    """As an argument, the block is an input of the compiled graph, and any block like it reuses that graph."""
    return type(block).forward(block, *inputs, **options)


def _own_forward(module: nn.Module) -> object:
    return vars(module).get("forward")


def _repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Return all modules of the classes that one container holds several of, such as Bottleneck."""
    classes: set[type] = set()
    for container in model.modules():
        if isinstance(container, _CONTAINERS):
            inner = Counter(type(m) for m in container.children() if m._modules and not isinstance(m, _CONTAINERS))
            classes |= {kind for kind, count in inner.items() if count > 1}
    blocks = [module for module in model.modules() if type(module) in classes]
    return [block for block in blocks if _own_forward(block) is None and not isinstance(block, torch.jit.ScriptModule)]


class _ByteCounter(TorchDispatchMode):
    """Adds up the bytes of activations that PyTorch's operators read and write. Triton's kernels don't pass here."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.running: list[nn.Module] = []  # outermost first
        self.products: Counter[nn.Module] = Counter()  # by each module that was running
        self.left: Counter[nn.Module] = Counter()
        # Under the model's own checkpoint(). The backward pass would run these again uncompiled, with other dropout.
        self.recomputed: set[nn.Module] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, inputs: Any = (), options: Any = None) -> Any:
        result = operator(*inputs, **(options or {}))
        name, read = operator.overloadpacket.__name__, _activations((inputs, options))
        if read and not operator.is_view and not _MOVES_NOTHING.search(name):
            counts = self.products if _PRODUCT.search(name) else self.left
            size = sum(tensor.nbytes for tensor in (*read, *_activations(result)))
            counts.update(dict.fromkeys(self.running, size))
        return result

    def enter(self, module: nn.Module, *_: object) -> None:
        self.running.append(module)
        if not torch.is_grad_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(True):
            self.recomputed.add(module)

    def leave(self, *_: object) -> None:
        self.running.pop()

    def slow_blocks(self) -> list[nn.Module] | None:
        """Return the innermost blocks with too much left, or None if too much would still be left after them."""
        products, left = self.products, self.left
        ran = dict.fromkeys(m for m in (*products, *left) if m is not self.model and m not in self.recomputed)
        innermost = [block for block in ran if not any(part in ran for part in block.modules() if part is not block)]
        slow = [block for block in innermost if left[block] > MOST_LEFT * products[block]]
        still_left = left[self.model] - sum(left[block] for block in slow)
        return None if still_left > MOST_LEFT * products[self.model] else slow


def _activations(values: Any) -> list[Tensor]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor) and not value.is_sparse)
    return [tensor for tensor in tensors if tensor.is_floating_point() and not isinstance(tensor, nn.Parameter)]


def _count_bytes(model: nn.Module, forward: Callable[[], object]) -> _ByteCounter:
    """A block that the kernels' graph has absorbed is not called, so its bytes count for what contains it."""
    with ExitStack() as hooks, _ByteCounter(model) as counter:
        for module in (model, *_repeated_blocks(model)):
            hooks.enter_context(module.register_forward_pre_hook(counter.enter))
            hooks.enter_context(module.register_forward_hook(counter.leave))
        forward()
    return counter
