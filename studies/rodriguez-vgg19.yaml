extends: _published
source: 'Rodriguez, "Case Study: Data parallelization using Pytorch"'
question: Does a second GPU speed up VGG19, under DataParallel and under DDP?
notes:
  - >-
    Chosen here: five epochs from scratch, SGD at 0.001 with momentum 0.9, and two loader workers. The variant ddp is
    not in the source, whose author calls the results inconclusive.
  - The source ran out of memory without finding a remedy. train.activations=offload or recompute is one.
base:
  model.name: vgg19
  data.image_size: 224
  train: {epochs: 5, batch_scope: total, num_workers: 2}
  optim.lr: 0.001
variants:
  one-gpu: {}
  data-parallel: {launch.data_parallel: 2}
  ddp: {launch.processes: 2}
grid:
  train.batch_size: [32, 64, 100]
tolerates: [out_of_memory]
scales:
  brief:
    base: {train.epochs: 1, data.holdout: 0.01, data.fraction: 0.06465}  # 3,200 images
claims:
  - text: At batch 32, two GPUs take longer than one.
    published: one is faster
    figure: train_seconds
    of: {variant: data-parallel, train.batch_size: 32}
    against: one-gpu
    at_least: 1
  - text: At batch 64, two GPUs nearly halve the time.
    published: nearly 0.5x
    figure: train_seconds
    of: {variant: data-parallel, train.batch_size: 64}
    against: one-gpu
    at_most: 0.5
    tolerance: 0.2
  - text: Batch 100 takes longer than 64, on one GPU.
    published: 100 is slower
    figure: train_seconds
    of: {variant: one-gpu, train.batch_size: 100}
    against: {train.batch_size: 64}
    at_least: 1
  - text: Batch 100 takes longer than 64, on two GPUs.
    published: 100 is slower
    figure: train_seconds
    of: {variant: data-parallel, train.batch_size: 100}
    against: {train.batch_size: 64}
    at_least: 1
  - text: Accuracy does not depend on the number of GPUs.
    published: no change
    figure: accuracy
    of: data-parallel
    against: one-gpu
    about: 0
