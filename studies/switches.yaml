question: Which of mixed precision, gradient accumulation and pinned memory earns the gain?
# The tutorial variant of `speedups`, less the three switches.
base:
  launch.processes: 1
  train.batch_size: ${baseline.batch_size}
  train.batch_scope: process
  train.num_workers: 4
  train.data_on_device: false
  train.gpu_decode: false
  train.channels_last: false
  train.cudnn_benchmark: auto
  train.fused_optimizer: false
  train.fused_kernels: false
  train.compile: false
  train.cuda_graph: false
grid:
  train.amp: [off, auto]
  train.accumulation: [1, 2]
  train.pin_memory: [false, true]
