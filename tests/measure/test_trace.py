import pytest
from builders import make_machine, make_variant

from windtunnel.config.outcome import StepProfile
from windtunnel.measure.peaks import peak_flops
from windtunnel.measure.trace import Trace
from windtunnel.workloads.classifier.diagnosis import diagnose


def event(category, name, start, milliseconds, thread=1):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "ts": 1e12 + 1000 * start,
        "dur": 1000 * milliseconds,
        "tid": thread,
    }


ONE_STEP = [
    event("user_annotation", "Optimizer.step", 0, 9),
    event("cpu_op", "aten::conv2d", 0, 3),
    event("cpu_op", "aten::cudnn_convolution", 0.5, 2),
    event("cuda_runtime", "cudaLaunchKernel", 1, 1),
    event("cuda_runtime", "cudaDeviceSynchronize", 9, 5),
    event("gpu_user_annotation", "Optimizer.step", 0, 9, 7),
    event("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)", 0, 1, 7),
    event("kernel", "conv", 2, 3, 7),
    event("kernel", "conv", 5, 1, 7),
    event("kernel", "ncclDevKernel_AllReduce", 5, 3, 8),
    {"ph": "M", "name": "process_name"},
]


def test_a_kernel_is_counted_once_and_not_again_under_its_operator():
    trace = Trace(ONE_STEP, 1, on_gpu=True)
    assert (trace.cpu_seconds(), trace.cuda_seconds(), trace.kernel_calls()) == pytest.approx((0.003, 0.008, 3))
    assert [(kernel.name[:4], kernel.calls) for kernel in trace.top_kernels()] == [("conv", 2), ("nccl", 1)]


def test_copies_between_gpus_are_communication():
    events = [event("gpu_memcpy", "Memcpy PtoP (Device -> Device)", 0, 2), event("kernel", "conv", 2, 1)]
    split = Trace(events, 1, on_gpu=True).split(0.003, 0)
    assert (split.copies, split.compute, split.communication) == pytest.approx((0, 0.001, 0.002))


@pytest.mark.parametrize(
    ("missed", "cpu_seconds"),
    [({"kernel", "gpu_memcpy", "gpu_user_annotation", "cuda_runtime"}, None), ({"kernel"}, pytest.approx(0.003))],
    ids=["all of CUDA", "the kernels"],
)
def test_what_the_profiler_missed_on_a_gpu_is_unknown(missed, cpu_seconds):
    events = [each for each in ONE_STEP if each.get("cat") not in missed]
    trace, found = Trace(events, 1, on_gpu=True), diagnosis(events, 0.01, 0)
    assert (trace.split(0.01, 0), trace.cuda_seconds(), trace.kernel_calls()) == (None, None, None)
    assert (trace.cpu_seconds(), trace.top_kernels()) == (cpu_seconds, ())
    assert (found.bottleneck, found.try_next, found.ceiling_share) == (None, None, 0.5)
    assert "CUPTI" in found.explanation


def test_on_a_cpu_an_operator_has_its_own_time_only():
    kernels = Trace(ONE_STEP[:3], 1, on_gpu=False).top_kernels()
    assert {k.name: k.seconds for k in kernels} == pytest.approx(
        {"aten::cudnn_convolution": 0.002, "aten::conv2d": 0.001}
    )


@pytest.mark.parametrize(
    ("step", "waited", "parts"),
    [(10, 1, (1, 1, 4, 2, 2)), (10, 9, (3, 1, 4, 2, 0)), (3.5, 3, (0, 0.5, 2, 1, 0))],
    ids=["gaps", "starved", "waiting hidden behind the GPU"],
)
def test_the_split_adds_up_to_the_unprofiled_step(step, waited, parts):
    split = Trace(ONE_STEP, 1, on_gpu=True).split(step / 1000, waited / 1000)
    assert [1000 * seconds for _, seconds in split] == pytest.approx(parts)


@pytest.mark.parametrize(
    ("step", "waited", "bottleneck", "advice"),
    [
        (20, 12, "data", "train.data_on_device=true"),
        (20, 1, "launch", "train.cuda_graph=true"),
        (7, 0, "communication", "train.accumulation=2"),
    ],
)
def test_the_largest_overhead_is_the_bottleneck(step, waited, bottleneck, advice):
    found = diagnosis(ONE_STEP, step / 1000, waited / 1000)
    assert (found.bottleneck, found.try_next) == (bottleneck, advice)


@pytest.mark.parametrize(("loader", "bottleneck"), [(None, "launch"), (4, "launch"), (15, "launch"), (19, "data")])
def test_workers_that_need_the_whole_step_are_the_bottleneck_despite_larger_launch_gaps(loader, bottleneck):
    found = diagnosis(ONE_STEP, 0.020, 0.004, loader and loader / 1000)
    assert found.bottleneck == bottleneck
    if bottleneck == "data":
        assert found.try_next == "train.data_on_device=true"
        assert found.explanation.startswith("20% of a step is spent waiting for the loader. Loading alone takes 95%")


@pytest.mark.parametrize(("step", "bottleneck"), [(4.1, "compute"), (4.8, "data")])
def test_such_workers_are_not_the_bottleneck_if_the_computation_takes_as_long(step, bottleneck):
    kernel = [event("kernel", "gemm", 0, 4)]
    assert diagnosis(kernel, step / 1000, 0.001, step / 1000).bottleneck == bottleneck


def test_small_overheads_leave_compute_as_the_bottleneck():
    found = diagnosis(ONE_STEP[:-2], 0.0055, 0)
    assert (found.bottleneck, found.try_next, found.ceiling_share) == ("compute", "train.amp=fp16", 0.5)
    assert found.peak_share == pytest.approx(3.3e9 * 15_000 / 495e12)


def diagnosis(events, seconds, waited, loader_seconds=None):
    unused = dict.fromkeys(("cuda_seconds", "kernel_calls", "peak_cpu_bytes", "peak_gpu_bytes"))
    rates = {"images_per_second": 15_000, "ceiling_images_per_second": 30_000}
    split = Trace(events, 1, on_gpu=True).split(seconds, waited)
    step = StepProfile(steps=1, cpu_seconds=1, step_seconds=seconds, split=split, top_kernels=(), **unused, **rates)
    step = step.model_copy(update={"loader_seconds": loader_seconds})
    variant = make_variant("tutorial")
    return diagnose(step, variant.config, variant, make_machine((9, 0)))


@pytest.mark.parametrize(
    ("card", "tflops"),
    [
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA A10G", None),
        ("NVIDIA L40", None),
    ],
)
def test_a_gpu_gets_its_own_peak_or_none(card, tflops):
    assert peak_flops(card, "fp16") == (tflops and tflops * 1e12)
