question: What does each switch add, from the tutorial to the tuned path?
reference: tutorial
# Each rung keeps the ones below it and takes one more switch from params.yaml.
ladder: true
variants:
  tutorial:
    launch.processes: 1
    train.batch_size: ${baseline.batch_size}
    train.batch_scope: process
    train.accumulation: 1
    train.amp: off
    train.pin_memory: false
    train.num_workers: 4
    train.data_on_device: false
    train.gpu_decode: false
    train.channels_last: false
    train.cudnn_benchmark: auto
    train.fused_optimizer: false
    train.fused_kernels: false
    train.compile: false
    train.cuda_graph: false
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
  compile:
    train.compile: ${train.compile}
  cudnn_benchmark:
    train.cudnn_benchmark: ${train.cudnn_benchmark}
  batch_size:
    train.batch_size: ${train.batch_size}
    train.batch_scope: ${train.batch_scope}
  accumulation:
    train.accumulation: ${train.accumulation}
  # The last switch is the process count. On one device, the highest rung that changes anything takes this name.
  tuned:
    launch.processes: ${launch.processes}
