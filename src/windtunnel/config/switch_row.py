"""What a row in the table of switches is, and what its rules look at. The table itself is in `switches`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from windtunnel.config.machine import Machine
    from windtunnel.config.resolved import LaunchConfig
    from windtunnel.config.switches import SwitchEvidence, TrainConfig


@dataclass(frozen=True)
class Situation:
    """What a row's rules look at: the settings, the machine, the data and the model.

    The defaults block no switch. They serve the profile's advice, which inspects no model or data.
    """

    train: TrainConfig
    launch: LaunchConfig
    machine: Machine
    streamed: bool  # the images are read from disk in each epoch
    has_batch_norm: bool
    takes_channels_last: bool = True
    stored_resolution: int = 0
    data_share_of_gpu: float = 0.0  # the data set's size over the GPU's memory

    @property
    def on_gpu(self) -> bool:
        return bool(self.machine.gpus)

    @property
    def capability(self) -> tuple[int, int]:
        """The compute capability of the oldest GPU, or (0, 0) without one."""
        return min((gpu.capability for gpu in self.machine.gpus), default=(0, 0))

    @property
    def loads_to_gpu(self) -> bool:
        return self.on_gpu and not self.train.data_on_device

    @property
    def kernels_suit_model(self) -> bool:
        return self.capability >= (8, 0) and self.machine.can_compile and self.takes_channels_last


Reasons = list[tuple[bool, str]]  # conditions, each with the sentence to say if it holds
FROM_PARAMS = None  # as a row's `tutorial`: the tutorial baseline leaves the switch as params.yaml has it


@dataclass(frozen=True)
class Switch:
    """One row of the table. `obstacles`, `notices` and `acted` matter only while the switch is on."""

    name: str
    title: str  # of its column in the report
    auto: Callable[[Situation], Any] | None  # the value of `auto` where no obstacle holds; None if it takes no `auto`
    acted: Callable[[TrainConfig, SwitchEvidence], bool]  # the proof, from a finished trial
    why_idle: Callable[[TrainConfig, SwitchEvidence, bool], str] | str = "the trial ran without it"  # bool: on a GPU
    off: Any = False
    tutorial: Any = False  # its value in the tutorial baseline
    obstacles: Callable[[Situation], Reasons] = lambda s: []  # planning refuses the switch for these
    notices: Callable[[Situation], Reasons] = lambda s: []  # planning accepts it, and warns
    helps_with: tuple[str, ...] = ()  # a profile suggests it for these: data, copies, launch, compute, communication
    builds_kernels: bool = False  # it runs our Triton kernels, which are compiled once and then cached
    # Where this holds and no obstacle does, `auto`'s value is only the first that is measured: see classifier/auto.
    is_measured: Callable[[Situation], bool] = lambda s: False

    @property
    def key(self) -> str:
        return f"train.{self.name}"

    def is_on(self, train: TrainConfig) -> bool:
        return bool(getattr(train, self.name) != self.off)

    def blocked_by(self, situation: Situation) -> list[str]:
        return [reason for holds, reason in self.obstacles(situation) if holds]

    def no_effect(self, train: TrainConfig, seen: SwitchEvidence, on_gpu: bool) -> str | None:
        """Return why the switch was on and left no trace in the trial, or None if it was off or it acted."""
        if not self.is_on(train) or self.acted(train, seen):
            return None
        return self.why_idle if isinstance(self.why_idle, str) else self.why_idle(train, seen, on_gpu)
