extends: _published
source: Nicka, "Performance Improvements of Deep Learning Networks using PyTorch" (2021)
notes:
  - >-
    Chosen here, unless the study varies it: torchvision's models (SqueezeNet 1.0, DenseNet-121) at 224 px, one epoch,
    batch 128, SGD at 0.001 with momentum 0.9, flips, and four loader workers with pinned memory.
base:
  model.name: resnet18
  data: {image_size: 224, augment: [flip]}
  train: {epochs: 1, batch_size: 128, num_workers: 4, pin_memory: true}
  optim.lr: 0.001
scales:
  brief:
    base: {data.fraction: 0.06, data.holdout: 0.02}
