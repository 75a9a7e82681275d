extends: _published
source: Watkins, "Lessons for Improving Training Performance, Part 1"
question: How near do precision, batch size and input threads bring ResNet-50 to its synthetic ceiling?
notes:
  - >-
    The source used TensorFlow. Chosen here: three epochs, SGD at 0.01 with momentum 0.9, pinned memory, cuDNN's
    autotuning, strict float32 as the baseline, and one loader worker against eight as the input threads.
base:
  model.name: resnet50
  data: {image_size: 224, augment: [flip]}
  train: {epochs: 3, pin_memory: true, cudnn_benchmark: true}
  optim.lr: 0.01
variants:
  1-gpu: {}
  2-gpus: {launch.processes: 2}
  4-gpus: {launch.processes: 4}
  8-gpus: {launch.processes: 8}
  16-gpus: {launch.processes: 8, launch.nodes: 2}
  32-gpus: {launch.processes: 8, launch.nodes: 4}
grid:
  train.amp: [fp32, fp16]
  train.batch_size: [64, 256]
  train.num_workers: [1, 8]
tolerates: [out_of_memory]
scales:
  brief:
    base: {train.epochs: 1, data.holdout: 0.01, data.fraction: 0.15515}  # 7,680 images
    only: [{variant: 1-gpu, train.num_workers: 8}]
    run: {measure.profile: true}
claims:
  - text: FP16 trains 1.5 to 2 times as fast, on one GPU.
    published: 1.5 to 2x
    figure: images_per_second
    of: &best {variant: 1-gpu, train.amp: fp16, train.batch_size: 256, train.num_workers: 8}
    against: {train.amp: fp32}
    at_least: 1.5
    at_most: 2
    tolerance: 0.05
  - text: FP16 trains 1.5 to 2 times as fast at every number of GPUs.
    published: 1.5 to 2x
    figure: images_per_second
    of: {train.amp: fp16, train.batch_size: 256, train.num_workers: 8}
    against: {train.amp: fp32}
    at_least: 1.5
    at_most: 2
    tolerance: 0.05
  - text: Batch 256 trains 1.5 times as fast as 64.
    published: 1.5x
    figure: images_per_second
    of: *best
    against: {train.batch_size: 64}
    about: 1.5
  - text: Tuning the input threads gives 1.5 times the rate.
    published: 1.5x
    untestable: CIFAR is in memory, so the loader decodes nothing. The study watkins-resnet50-folder tests it.
  - text: A larger batch comes closer to the ceiling that synthetic data on the GPU sets.
    published: closer
    figure: ceiling_share
    of: {variant: 1-gpu, train.batch_size: 256, train.num_workers: 8}
    against: {train.batch_size: 64}
    over: mean
    at_least: 1
  - text: A newer software stack gives 2.5 times the rate on the same hardware.
    published: 2.5x (TensorFlow 1.4 to 1.10)
    untestable: It compares two stacks. Run the study under each, and compare the folders with `windtunnel judge`.
