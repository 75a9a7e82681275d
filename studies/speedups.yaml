question: Which speed-ups pay here?
reference: tutorial
several_gpus_only: [tuned-one-gpu]
variants:
  # PyTorch as its tutorials use it.
  tutorial: &tutorial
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
  # The three switches that most guides recommend.
  classic:
    <<: *tutorial
    train.amp: ${train.amp}
    train.pin_memory: ${train.pin_memory}
    train.accumulation: ${train.accumulation}
  tuned: {}
  tuned-one-gpu:
    launch.processes: 1
