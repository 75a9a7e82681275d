"""A config: everything that decides one training run, with no `auto` left in it.

Stored trials hold these, so a field added later needs a default that means "as before".
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Amp = Literal["off", "fp32", "tf32", "fp16", "bf16"]
Augmentation = Literal["shift", "flip"]
DataName = Literal["cifar10", "cifar100", "digits", "synthetic"]
OptimizerName = Literal["sgd", "adam", "adamw"]
ScheduleName = Literal["one_cycle", "cosine", "constant"]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class DataConfig(Frozen):
    name: DataName
    path: str | None
    fraction: float
    holdout: float
    image_size: int | None
    augment: tuple[Augmentation, ...]


class ModelConfig(Frozen):
    name: str
    pretrained: bool


class TrainConfig(Frozen):
    epochs: int
    batch_size: int
    batch_scope: Literal["process", "total"]
    accumulation: int
    amp: Amp
    pin_memory: bool
    num_workers: int
    data_on_device: bool
    channels_last: bool
    cudnn_benchmark: bool
    fused_optimizer: bool
    compile: bool
    compile_cache: Literal["cold", "warm"]
    cuda_graph: bool
    activations: Literal["keep"]
    deterministic: bool


class OptimConfig(Frozen):
    name: OptimizerName
    lr: float
    momentum: float
    nesterov: bool
    weight_decay: float
    schedule: ScheduleName
    clip: float | None


class LaunchConfig(Frozen):
    device: Literal["cpu", "cuda"]
    processes: int
    nodes: int


class Config(Frozen):
    data: DataConfig
    model: ModelConfig
    train: TrainConfig
    optim: OptimConfig
    launch: LaunchConfig

    @property
    def process_batch(self) -> int:
        """Samples in one forward pass of one process."""
        split = self.launch.processes if self.train.batch_scope == "total" else 1
        return self.train.batch_size // split

    @property
    def effective_batch(self) -> int:
        return self.process_batch * self.train.accumulation * self.launch.processes


def flatten(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys, the form that `-S` takes."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def spell(value: Any) -> str:
    """A value as it is typed in params.yaml or after `-S KEY=`."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spell, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)
