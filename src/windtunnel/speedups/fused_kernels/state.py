"""What all fused layers of one model share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from windtunnel.speedups.fused_kernels.weight_grad_stream import WeightGradStream

Watch = Callable[[nn.Module, Tensor], None]


@dataclass
class FusionState:
    weight_grad_stream: WeightGradStream | None
    kernels: bool = True  # False runs the references, which shows the rewriting alone
    ran: set[nn.Module] = field(default_factory=set)  # the model's layers that a kernel has replaced
    watch: Watch | None = None

    def watched(self, layer: nn.Module, output: Tensor) -> Tensor:
        """Show an output to the warm-up's check. The kernel and its reference must show theirs in the same order."""
        if self.watch is not None:
            self.watch(layer, output)
        return output


def half_dtype(like: Tensor) -> torch.dtype | None:
    return torch.get_autocast_dtype(like.device.type) if torch.is_autocast_enabled(like.device.type) else None
