question: What does each switch add, from the tutorial to the tuned path?
reference: tutorial
# Each variant keeps the overrides of those above it, and takes one more switch from params.yaml.
ladder: true
variants:
  tutorial:
    preset: tutorial
  pin_memory:
    train.pin_memory: ${train.pin_memory}
  amp:
    train.amp: ${train.amp}
  channels_last:
    train.channels_last: ${train.channels_last}
  data_on_device:
    train.data_on_device: ${train.data_on_device}
    train.num_workers: ${train.num_workers}
  fused_optimizer:
    train.fused_optimizer: ${train.fused_optimizer}
  cuda_graph:
    train.cuda_graph: ${train.cuda_graph}
  gpu_decode:
    train.gpu_decode: ${train.gpu_decode}
  fused_kernels:
    train.fused_kernels: ${train.fused_kernels}
  # From here on, `auto` measures whether the switches pay.
  compile:
    train.compile: ${train.compile}
  cudnn_benchmark:
    train.cudnn_benchmark: ${train.cudnn_benchmark}
  batch_size:
    train.batch_size: ${train.batch_size}
    train.batch_scope: ${train.batch_scope}
  accumulation:
    train.accumulation: ${train.accumulation}
  # Last come the process count and any switch not named above. If these change nothing, the last variant that does
  # takes this name.
  tuned:
    preset: switches_from_params
    launch.processes: ${launch.processes}
