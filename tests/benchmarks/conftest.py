import os
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from builders import make_machine
from classifier_plans import plan_for, planning_project  # noqa: F401
from programs import ROOT
from published_runs import bench, parts, said  # noqa: F401

from windtunnel.config.choice import Attempt, StepTiming
from windtunnel.system.project import Project
from windtunnel.workloads.classifier import kernel_cache
from windtunnel.workloads.classifier.auto.attempts import Attempts


@pytest.fixture
def benchmark(monkeypatch):
    """Imports a module of benchmarks/."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module


@pytest.fixture
def made_up_gpu(benchmark, planning_project, monkeypatch):  # noqa: F811
    """An H100 for `auto`, whose launches take 20 s longer if they compile our kernels, and fill the caches."""
    gpu = SimpleNamespace(machine=make_machine((9, 0)), launches=0)

    def launch(_, request, on, warm, longest_setup):
        gpu.launches += 1
        train, kernels = request.variant.config.train, kernel_cache.folder(request.project)
        is_cold = train.fused_kernels and not kernel_cache.own_files(request.project)
        files = [kernels / "a" / "norm.cubin"] * is_cold + [kernels / "b" / "triton_poi.cubin"] * train.compile
        for file in files + [Path(cuda, "conv") for cuda in [os.environ.get("CUDA_CACHE_PATH")] if cuda]:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        setup, step = 5 + 20 * is_cold + 40 * train.compile, 0.2 - 0.05 * (train.fused_kernels + train.compile)
        thirds = dict.fromkeys(("convolution_seconds", "own_kernel_seconds", "compilable_seconds"), step / 3)
        timing = StepTiming(setup_seconds=setup, warm_up_seconds=1, step_seconds=step, **thirds)
        return Attempt(on=tuple(sorted(on)), seconds=setup + 2, timing=timing, filled_cache=is_cold)

    monkeypatch.delenv("CUDA_CACHE_PATH", raising=False)
    monkeypatch.setattr(Project, "here", lambda: planning_project)
    monkeypatch.setattr(benchmark("timing"), "probe", lambda: gpu.machine)
    monkeypatch.setattr(Attempts, "_launch", launch)
    return gpu
