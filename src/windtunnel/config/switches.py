"""The table of switches: all that is known about each speed-up outside the training process.

A switch is a key of the `train` section of params.yaml. Its row in `SWITCHES` says what turns it off, when `auto`
turns it on, what prevents it, and how a trial proves that it acted. Planning, the verdicts' notes, the report, `tune`,
the profile's advice and the study files' presets all read the rows, so a new switch needs no code in any of them.
`switch_row` says what a row can hold.

To add one, give it a row here, and a field in each of `TrainParams`, `TrainConfig` and `SwitchEvidence`.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from windtunnel.config.fields import COUNT, Auto, Count, Flag, FlagOrAuto, Frozen, Section, Whole
from windtunnel.config.switch_row import FROM_PARAMS, Reasons, Situation, Switch

if TYPE_CHECKING:
    from windtunnel.config.machine import Machine

Amp = Literal["off", "fp32", "tf32", "fp16", "bf16"]
Activations = Literal["keep", "recompute", "offload"]
HALF_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
HAS_JPEG_DECODERS = ((8, 0), (9, 0), (10, 0))  # compute capabilities; other GPUs decode on one core of the host


def _read_amp(value: Any) -> Any:
    """YAML 1.1 tools turn `off` and `on` into flags, and people type all of them."""
    word = str(value).lower()
    if word in ("true", "on", "yes"):
        return "auto"
    return "off" if word in ("false", "no") else word


class TrainParams(Section):
    """The `train` section of params.yaml."""

    epochs: Count = Field(default=10, description=COUNT)
    batch_size: Count = Field(default=128, description=COUNT)
    batch_scope: Literal["process", "total"] = Field(default="process", description="process or total")
    accumulation: Count = Field(default=1, description=COUNT)
    amp: Annotated[Amp | Auto, BeforeValidator(_read_amp)] = Field(
        default="auto", description="auto, off, fp32, tf32, fp16 or bf16"
    )
    pin_memory: FlagOrAuto = "auto"
    num_workers: Annotated[Whole, Field(le=256)] | Auto = Field(
        default="auto", description="a whole number from 0 to 256, or auto"
    )
    data_on_device: FlagOrAuto = "auto"
    gpu_decode: FlagOrAuto = "auto"
    channels_last: FlagOrAuto = "auto"
    cudnn_benchmark: FlagOrAuto = "auto"
    fused_optimizer: FlagOrAuto = "auto"
    fused_kernels: FlagOrAuto = "auto"
    compile: FlagOrAuto = "auto"
    compile_cache: Literal["cold", "warm"] = Field(default="cold", description="cold or warm")
    cuda_graph: FlagOrAuto = "auto"
    activations: Activations = Field(default="keep", description="keep, recompute or offload")
    deterministic: Flag = False


class TrainConfig(Frozen):
    """The `train` section with every `auto` resolved. Trials store it, so a new switch defaults to its off value."""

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
    activations: Activations
    deterministic: bool
    fused_kernels: bool = False
    gpu_decode: bool = False

    @property
    def has_own_kernels(self) -> bool:
        return any(switch.builds_kernels and switch.is_on(self) for switch in SWITCHES)


class SwitchEvidence(Frozen):
    """What a trial read back from PyTorch about its switches. Trials store it, so a new field needs a default."""

    dtypes: tuple[str, ...]  # of the convolutions' and linear layers' outputs
    tf32_convolutions: bool | None  # None on a CPU
    tf32_matmul: bool | None
    cudnn_benchmark: bool
    channels_last: bool
    data_on_device: bool
    num_workers: int
    host_batches: int  # training batches that came from the host's loader
    pinned_batches: int
    fused_optimizer: bool
    compiled: bool
    graph_breaks: int | None
    recompiles: int | None
    cuda_graph: bool
    optimizer_in_graph: bool
    graph_replays: int  # steps that ran as a replay
    recomputed_blocks: int = 0  # modules whose activations are computed again in the backward pass
    offloaded_bytes: int = 0  # of activations, moved to the host in one pass
    fused_layers: int = 0  # the model's layers that a Triton kernel replaced
    gpu_decoded_images: int = 0  # training images, over all epochs


def best_amp(capability: tuple[int, int], stock_batch_norm: bool) -> Amp:
    """Choose the precision. GPUs before 7.0 have no tensor cores, and those before 8.0 only emulate bf16.

    On later ones PyTorch's own BatchNorm measures faster in fp16. All else gets bf16, which needs no loss scaling.
    """
    if capability >= (8, 0) and not stock_batch_norm:
        return "bf16"
    return "fp16" if capability >= (7, 0) else "off"


def best_workers(machine: "Machine", processes: int) -> int:
    return max(0, min(8, machine.cores // processes - 1))


def _amp_acted(train: TrainConfig, seen: SwitchEvidence) -> bool:
    if train.amp in HALF_DTYPES:
        return HALF_DTYPES[train.amp] in seen.dtypes
    return train.amp != "tf32" or bool(seen.tf32_matmul)


def _why_amp_idled(train: TrainConfig, seen: SwitchEvidence, on_gpu: bool) -> str:
    if train.amp in HALF_DTYPES:
        return f"no convolution or linear layer computed in {HALF_DTYPES[train.amp]}"
    return "TF32 was not in use" if on_gpu else "a CPU has no TF32"


def _why_nothing_was_pinned(train: TrainConfig, seen: SwitchEvidence, on_gpu: bool) -> str:
    if not on_gpu:
        return "a CPU copies no batches"
    return _ON_DEVICE if seen.data_on_device else "no batch was pinned"


def _why_activations_stayed(train: TrainConfig, seen: SwitchEvidence, on_gpu: bool) -> str:
    if train.activations == "recompute":
        return "no block was recomputed"
    return "nothing was moved to the host" if on_gpu else "a CPU has nowhere to move them"


def _channels_last_helps(s: Situation) -> bool:
    """On a GPU the layout only helps tensor cores, which strict float32 and older GPUs don't use."""
    if not s.on_gpu:
        return True
    if s.train.amp in HALF_DTYPES:
        return s.capability >= (7, 0)
    return s.train.amp != "fp32" and s.capability >= (8, 0)


def _needs_a_pass_without_python(s: Situation) -> Reasons:
    return [
        (s.launch.data_parallel > 0, "launch.data_parallel copies the model in Python for each pass"),
        (s.train.activations != "keep", f"train.activations={s.train.activations} runs Python in each pass"),
    ]


def _needs_triton(s: Situation) -> Reasons:
    return [
        (s.capability < (8, 0), "it needs an NVIDIA GPU of compute capability 8.0 or later"),
        (not s.machine.can_compile, _NO_COMPILER),
    ]


_NO_COMPILER = "it needs gcc, g++ and Python's headers, which are not all installed"
_ON_DEVICE = "the data was on the device"
_USE_THE_LOADER = "Set train.data_on_device=false to measure it."

# `auto` is resolved from the top down. A rule sees the rows above it resolved, and an `auto` below it as off.
SWITCHES = (
    Switch(
        "amp",
        "Mixed precision",
        off="off",
        tutorial="off",
        # By the model and the machine alone, so that turning another switch off does not change the precision too.
        auto=lambda s: best_amp(s.capability, s.has_batch_norm and not s.kernels_suit_model),
        notices=lambda s: [
            (
                s.train.amp == "tf32" and s.capability < (8, 0),
                "train.amp=tf32 has no effect without a GPU of compute capability 8.0. "
                "Try fp16 on a GPU, bf16 on a CPU.",
            ),
            (
                s.train.amp == "bf16" and s.on_gpu and s.capability < (8, 0),
                "This GPU only emulates bf16, which is slow. Set train.amp=fp16.",
            ),
        ],
        acted=_amp_acted,
        why_idle=_why_amp_idled,
    ),
    Switch(
        "data_on_device",
        "Data on the device",
        auto=lambda s: s.data_share_of_gpu < 0.25,
        obstacles=lambda s: [
            (s.streamed, "the images are streamed from disk (data.stream)"),
            (not s.streamed and s.data_share_of_gpu > 0.9, "the data does not fit on the GPU"),
        ],
        acted=lambda train, seen: seen.data_on_device,
        helps_with=("data", "copies"),
    ),
    Switch(
        "pin_memory",
        "Pinned memory",
        auto=lambda s: s.loads_to_gpu,
        notices=lambda s: [
            (not s.on_gpu, "train.pin_memory has no effect without a GPU to copy to. Run on one, or set it to auto."),
            (
                s.on_gpu and s.train.data_on_device,
                f"train.pin_memory has no effect while the data is kept on the GPU. {_USE_THE_LOADER}",
            ),
        ],
        acted=lambda train, seen: seen.pinned_batches > 0,
        why_idle=_why_nothing_was_pinned,
    ),
    Switch(
        "num_workers",
        "Loader workers",
        off=0,
        tutorial=4,
        auto=lambda s: best_workers(s.machine, s.launch.processes) if s.loads_to_gpu or s.streamed else 0,
        notices=lambda s: [
            (
                s.train.data_on_device,
                f"train.num_workers has no effect while the data is kept on the device. {_USE_THE_LOADER}",
            ),
            (
                not s.train.data_on_device and s.train.num_workers * s.launch.processes > s.machine.cores,
                f"The loader workers outnumber the {s.machine.cores} usable cores, which slows the trials here.",
            ),
        ],
        acted=lambda train, seen: seen.num_workers > 0 and seen.host_batches > 0,
        why_idle=lambda train, seen, on_gpu: _ON_DEVICE if seen.data_on_device else "no worker loaded a batch",
    ),
    Switch(
        "channels_last",
        "Channels last",
        auto=_channels_last_helps,
        obstacles=lambda s: [
            (not s.takes_channels_last, "the model fails in that layout, as .view() does where .reshape() would work")
        ],
        acted=lambda train, seen: seen.channels_last,
    ),
    Switch(
        "cudnn_benchmark",
        "cuDNN autotuning",
        tutorial="auto",
        auto=lambda s: s.on_gpu,
        is_measured=lambda s: True,
        obstacles=lambda s: [
            (s.train.deterministic, "train.deterministic is true too, and autotuning picks kernels by the clock")
        ],
        notices=lambda s: [
            (not s.on_gpu, "train.cudnn_benchmark has no effect without a GPU. Run on one, or set it to auto.")
        ],
        acted=lambda train, seen: seen.cudnn_benchmark,
        why_idle=lambda train, seen, on_gpu: "autotuning was off" if on_gpu else "a CPU has no cuDNN",
    ),
    Switch(
        "fused_optimizer",
        "Fused optimiser",
        auto=lambda s: True,
        acted=lambda train, seen: seen.fused_optimizer,
        helps_with=("launch",),
    ),
    Switch(
        "cuda_graph",
        "CUDA graph",
        auto=lambda s: True,
        obstacles=lambda s: [
            (not s.on_gpu, "it needs an NVIDIA GPU, and none can be seen"),
            *_needs_a_pass_without_python(s),
        ],
        notices=lambda s: [
            (
                not s.train.fused_optimizer,
                "An unfused optimiser stays outside the CUDA graph. Set train.fused_optimizer=true to capture it too.",
            )
        ],
        acted=lambda train, seen: seen.graph_replays > 0,
        why_idle="no step was replayed from a graph",
        helps_with=("launch",),
    ),
    Switch(
        "gpu_decode",
        "JPEG decoding on the GPU",
        # Outside a graph, the decoding thread would take Python's lock from the one that launches kernels.
        # With small images, the loader's workers keep up.
        auto=lambda s: s.train.cuda_graph and s.capability in HAS_JPEG_DECODERS and s.stored_resolution >= 128,
        obstacles=lambda s: [*_needs_triton(s), (not s.streamed, "no images are streamed from disk (data.stream)")],
        acted=lambda train, seen: seen.gpu_decoded_images > 0,
        why_idle="no image was a JPEG of the kind that the GPU decodes",
        builds_kernels=True,
    ),
    Switch(
        "fused_kernels",
        "Fused kernels",
        # Outside a graph, launching the kernels would cost the host more than they save. Whoever sets only
        # train.compile gets the whole model compiled.
        auto=lambda s: (
            s.train.cuda_graph and s.train.amp in HALF_DTYPES and s.kernels_suit_model and not s.train.compile
        ),
        is_measured=lambda s: s.train.fused_kernels,
        obstacles=lambda s: [
            *_needs_triton(s),
            *_needs_a_pass_without_python(s),
            (not s.train.channels_last, "train.channels_last is off, and the kernels read only that layout"),
        ],
        acted=lambda train, seen: seen.fused_layers > 0,
        why_idle="the model has no layer that a kernel can replace",
        builds_kernels=True,
    ),
    Switch(
        "compile",
        "Compiled",
        auto=lambda s: False,
        is_measured=lambda s: True,
        obstacles=lambda s: [
            *_needs_a_pass_without_python(s),
            (not s.machine.can_compile, _NO_COMPILER),
            (s.on_gpu and s.capability < (7, 0), "it needs a GPU of compute capability 7.0 or later"),
        ],
        acted=lambda train, seen: seen.compiled,
        why_idle=lambda train, seen, on_gpu: (
            "the fused kernels left no block worth compiling" if train.fused_kernels else "nothing was compiled"
        ),
    ),
    # Gradient checkpointing or offloading. It saves memory and costs time, so nothing turns it on unasked.
    Switch(
        "activations",
        "Activations",
        off="keep",
        tutorial=FROM_PARAMS,
        auto=None,
        notices=lambda s: [
            (
                s.train.activations == "offload" and not s.on_gpu,
                "train.activations=offload has no effect without a GPU to move them from. Try recompute.",
            )
        ],
        acted=lambda train, seen: seen.recomputed_blocks > 0 or seen.offloaded_bytes > 0,
        why_idle=_why_activations_stayed,
    ),
)
SWITCH_BY_KEY = {switch.key: switch for switch in SWITCHES}
