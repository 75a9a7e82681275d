"""The input and the result of the classifier's training processes, and how they are launched.

The parent process and the ranks both import this module, so it imports no torch.
"""

import json
from pathlib import Path
from typing import Any, Literal

from windtunnel.config.machine import Machine
from windtunnel.config.outcome import Confusion, Observed, Status
from windtunnel.config.resolved import Config, Frozen, ModelConfig
from windtunnel.launch.job import Backend, Checkpointing, Program
from windtunnel.system.project import Project
from windtunnel.system.secrets import variables_in
from windtunnel.workloads.classifier import kernel_cache
from windtunnel.workloads.classifier.models.catalog import is_function

Task = Literal["train", "profile", "time", "warm_up"]  # time is for `auto`; warm_up stops before the first timed step
# With CUDA's usual 8 work queues, nvJPEG's streams wait in line behind a whole step.
FOR_GPU_DECODING = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}
WARM_UP_RECORD = "warm-up.json"  # in the launch's folder


class Job(Frozen):
    """What each rank reads when it starts."""

    task: Task
    config: Config  # with any fallback applied
    seed: int
    dataset: Path
    model: ModelConfig  # located, as `build_model` takes it
    functions: dict[str, str] = {}  # the config's, located; any other is loaded as the config names it
    backend: Backend | None  # None: one process, no process group
    checkpointing: Checkpointing | None = None
    stop_after_epochs: int | None = None  # a re-timing trains only the first epochs of the config's schedule
    warm_up_record: Path | None = None  # where an earlier launch's would be; the first rank writes to WARM_UP_RECORD
    hang_seconds: float = 900.0
    launched: float = 0.0  # on the monotonic clock, which all of a machine's processes share

    @property
    def has_users_code(self) -> bool:
        """Whether the model, the loss or the transform comes from a user's file."""
        return is_function(self.model.name) or bool(self.config.functions)


class Outcome(Frozen):
    """A training run that came to its end, or diverged."""

    status: Status
    error: str | None
    observed: Observed
    accuracy: float | None
    macro_f1: float | None
    single_view_accuracy: float | None = None
    balanced_accuracy: float | None = None  # the mean of the classes' recalls
    confusion: Confusion | None = None
    chance: float  # the accuracy of always naming the commonest class
    eval_classes: int = 0  # the classes that have evaluation images
    eval_samples: int
    optimizer_steps: int
    setup_seconds: float
    compile_seconds: float | None
    checkpoint_seconds: float
    peak_gpu_bytes: int | None
    peak_gpu_bytes_by_device: tuple[int, ...]
    weights_sha256: str | None


def program_for(job: Job, project: Project) -> Program:
    """Describe the job to the launch, which knows nothing of classifiers."""
    train = job.config.train
    environment = {}
    if train.deterministic:
        environment["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if train.gpu_decode:
        environment |= FOR_GPU_DECODING
    return Program(
        title=f"{job.task}, seed {job.seed}",
        script=Path("workloads/classifier/training/entry_point.py"),
        job=json.loads(job.model_dump_json()),
        launch=job.config.launch,
        backend=job.backend,
        environment=environment,
        secret_variables=tuple(variables_in(job.model.args)),
        compile_cache=warm_compile_cache(project) if train.compile_cache == "warm" else None,
        kernel_cache=kernel_cache.folder(project) if train.has_own_kernels and train.compile_cache == "cold" else None,
        shared_files=_files_read_by(job),
        code_digest=f"{__name__}:{digest_on_this_node.__name__}",
        hang_seconds=job.hang_seconds,
        checkpointing=job.checkpointing,
        epochs=train.epochs,
        writes_outcome=job.task != "warm_up",
    )


def warm_compile_cache(project: Project) -> Path:
    return project.state / "cache" / "compiled"


def _files_read_by(job: Job) -> tuple[Path, ...]:
    files = [job.dataset]
    for name in (job.model.name, *job.functions.values()):
        script, is_script, _ = name.rpartition(".py:")
        if is_script:
            files.append(Path(f"{script}.py"))
    if job.model.weights:
        files.append(Path(job.model.weights))
    return tuple(files)


def digest_on_this_node(job: dict[str, Any], machine: Machine, project: Project) -> str:
    """Return the job's code digest with this node's files, packages and environment. Each node calls it."""
    from windtunnel.workloads.classifier.planning.code_digest import job_digest  # it imports this module

    return job_digest(Job.model_validate_json(json.dumps(job)), machine, project)
