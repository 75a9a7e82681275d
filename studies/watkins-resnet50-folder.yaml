extends: watkins-resnet50-cifar10
question: How near do precision, batch size and input threads bring ResNet-50 to its ceiling, on images from disk?
notes:
  - It needs an ImageNet-style folder in data.path, whose images the workers read and decode in every epoch.
  - The brief scale trains on 6% of the folder, so a verdict at batch 256 needs about 90,000 images in it.
base:
  data: {name: folder, augment: [crop, flip], stream: true}
scales:
  brief:
    base: {data.holdout: 0.02, data.fraction: 0.06}
    only:
      - {variant: 1-gpu, train.num_workers: 8}
      - {variant: 1-gpu, train.amp: fp16, train.batch_size: 256}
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
    figure: images_per_second
    of: *best
    against: {train.num_workers: 1}
    about: 1.5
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
