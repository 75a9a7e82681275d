"""Describes the machine and measures what it does during a trial. Nothing here imports torch.

`probe` describes the hardware and the libraries, and `gpu_choice` picks the GPUs that a run uses. `sensors` samples
them through `nvml` while the ranks train. `trace` reads torch.profiler's output, and `bottleneck` picks what
limits a profiled step.
"""
