"""A study with every `auto` resolved. It holds no absolute path and no date, so DVC can cache on it."""

from typing import Literal

from windtunnel.config.machine import Machine
from windtunnel.config.params import Params
from windtunnel.config.resolved import Config, Frozen


class Variant(Frozen):
    name: str
    config: Config
    automatic: tuple[str, ...]  # keys that `auto` decided
    changes: dict[str, str]  # its parameters that differ from Windtunnel's defaults, spelled as for `-S`
    apply: dict[str, str]  # what `-S` must set for this params.yaml to train it
    cell: dict[str, str] = {}  # in a grid: its level of each factor; the named variants are factor "variant"
    notices: tuple[str, ...] = ()  # switches that can have no effect, each with its remedy
    train_samples: int
    steps: int  # of the whole run
    has_batch_norm: bool
    flops_per_image: int | None  # forward and backward
    code_digest: str  # of the training code and the user's model files


class Plan(Frozen):
    format: Literal[1] = 1
    study: str
    question: str
    reference: str
    own: str | None  # the variant that trains exactly params.yaml, if there is one
    ladder: bool  # each variant builds on the one before
    variants: tuple[Variant, ...]
    params: Params
    machine: Machine
    copies: dict[str, str] = {}  # each data.path's digest
    notices: tuple[str, ...] = ()  # about the whole study; the console and the report show them

    def variant(self, name: str) -> Variant:
        return next(variant for variant in self.variants if variant.name == name)
