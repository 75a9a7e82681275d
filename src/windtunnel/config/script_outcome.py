"""What a trial of a user's command records beyond its time and its metric. Unknown is None, never 0."""

from windtunnel.config.fields import Frozen


class SwitchOutcome(Frozen):
    key: str  # as in "train.amp"
    acted: bool  # on every rank
    dropped: bool = False  # it was tried, and turned off again
    reason: str  # the proof that it acted, or why it was dropped or idle
    acted_in_part: bool = False  # it did not act everywhere, but did for some model, mode or rank

    @property
    def had_effect(self) -> bool:
        """If not, leaving the switch out runs the same code."""
        return self.acted or self.acted_in_part


class ScriptTraining(Frozen):
    """What was seen inside a command that imports PyTorch. A step is a backward pass of the first rank."""

    torch_version: str
    device: str | None
    processes: int  # that trained
    steps: int | None  # None, like the rate, if the process was killed before it could report them
    steps_per_second: float | None  # steady: without set-up, and without pauses such as evaluation
    losses: tuple[tuple[int, float | None], ...] = ()  # (step, loss), thinned out. A loss that is not finite is None
    loader_workers: int | None = None
    epoch_start_seconds: float | None = None  # a step's share of the wait for the first batch after an evaluation


class ScriptOutcome(Frozen):
    exit_status: int | None  # negative for a signal; None if it was ended at its time limit
    isolation: str  # how the project was kept from its writes
    seeding: str  # a sentence on how the round's seed was applied
    training: ScriptTraining | None = None
    switches: tuple[SwitchOutcome, ...] = ()  # one for each switch that was on
