"""The records of how `auto` chose switches by measurement. Trials store them, so a new field needs a default."""

from pydantic import Field

from windtunnel.config.resolved import Frozen


class StepTiming(Frozen):
    """What the ranks report of a launch that sets up as a trial does, and then times a few steps."""

    setup_seconds: float  # from launch to the first step
    warm_up_seconds: float  # the part of that in which the switches were prepared
    step_seconds: float
    # The parts of a step that a switch could shorten. If the profiler saw no kernels, any switch might.
    convolution_seconds: float
    own_kernel_seconds: float
    compilable_seconds: float  # in PyTorch's operators other than convolutions, products and the optimiser
    idle: tuple[str, ...] = ()  # the keys of switches that were on and had no effect


class Attempt(Frozen):
    """One such launch, with one combination of the switches."""

    on: tuple[str, ...]  # the keys of the measured switches that were on
    seconds: float  # that the launch took
    timing: StepTiming | None = None
    error: str | None = None  # why there is no timing
    unusable: str | None = None  # the key of the switch that the error blames
    ended_after: float | None = None  # it was ended, as its set-up took more than these seconds
    filled_cache: bool = False  # so later launches will set up faster than this one
    key: str | None = Field(default=None, pattern=r"^[0-9a-f]{20}$")  # under which the store remembers it, if it does


class Choice(Frozen):
    on: tuple[str, ...]
    steps: int  # of the run that it was made for
    attempts: tuple[Attempt, ...]  # in order

    @property
    def seconds(self) -> float:
        """The cost of finding out."""
        return sum(attempt.seconds for attempt in self.attempts)
