extends: _published
source: Iwano, "Comparative Analysis of Runtime and Memory Optimization with ResNet152"
question: How do ResNet-152's profiled time, kernel calls and memory change with data, batch and GPUs?
notes:
  - >-
    Chosen here: one epoch from scratch at 32 px with the original stem, a batch size that counts for each GPU, and no
    loader workers, so that the profiler sees the loading.
  - >-
    A few steps of the first GPU are profiled and scaled to an epoch. The two memory figures are what one operator
    allocates, which the source calls memory transfer. They are not peaks.
  - >-
    A figure falls if it is at least 3% lower at batch 2048 than at 128 on one GPU, or on four GPUs than on one at
    batch 128. For times, the three fractions are the repeats.
base:
  model.name: resnet152
  data.name: cifar100
  train: {epochs: 1, num_workers: 0}
  optim.lr: 0.001
grid:
  data.fraction: [1.0, 0.5, 0.1]
  train.batch_size: [128, 512, 1024, 2048]
  launch.processes: [1, 2, 4]
within: [data.fraction]
tolerates: [out_of_memory]
scales:
  brief:
    only: [{train.batch_size: 128}, {train.batch_size: 2048}]
    run: {repeats: 1, measure.profile: true}  # the claims read only the profiles
claims:
  - text: CPU time falls with a larger batch.
    published: falls
    figure: cpu_seconds
    of: &large {train.batch_size: 2048, launch.processes: 1}
    against: &small {train.batch_size: 128}
    over: mean
    at_most: 0.97
  - text: CUDA time falls with a larger batch.
    published: falls
    figure: cuda_seconds
    of: *large
    against: *small
    over: mean
    at_most: 0.97
  - text: Kernel calls fall with a larger batch.
    published: falls
    figure: kernel_calls
    of: *large
    against: *small
    at_most: 0.97
  - text: The CPU memory figure stays flat with a larger batch.
    published: flat
    figure: operator_cpu_bytes
    of: *large
    against: *small
    about: 1
  - text: The GPU memory figure falls with a larger batch.
    published: falls
    figure: operator_gpu_bytes
    of: *large
    against: *small
    at_most: 0.97
  - text: CPU time falls with more GPUs.
    published: falls
    figure: cpu_seconds
    of: &four {train.batch_size: 128, launch.processes: 4}
    against: &one {launch.processes: 1}
    over: mean
    at_most: 0.97
  - text: CUDA time falls with more GPUs.
    published: falls
    figure: cuda_seconds
    of: *four
    against: *one
    over: mean
    at_most: 0.97
  - text: Kernel calls fall with more GPUs.
    published: falls
    figure: kernel_calls
    of: *four
    against: *one
    at_most: 0.97
  - text: The CPU memory figure stays flat with more GPUs.
    published: flat
    figure: operator_cpu_bytes
    of: *four
    against: *one
    about: 1
  - text: The GPU memory figure falls with more GPUs.
    published: falls
    figure: operator_gpu_bytes
    of: *four
    against: *one
    at_most: 0.97
  - text: Time and calls fall least on a tenth of the data.
    published: least on the tenth
    untestable: Windtunnel multiplies one step's figure by the number of steps, so it does not measure this.
