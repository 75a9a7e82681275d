extends: _nicka
question: What does mixed precision gain for VGG19-BN on an ImageNet-style folder?
notes:
  - >-
    The source proposes this experiment and has no result. It needs data.path. Chosen here: ten epochs from scratch,
    SGD at 0.01 with a cosine schedule, random crops and flips, and eight workers that stream the images from disk.
base:
  model.name: vgg19_bn
  data: {name: folder, augment: [crop, flip], stream: true}
  train: {epochs: 10, num_workers: 8}
  optim: {lr: 0.01, weight_decay: 1.0e-4, schedule: cosine}
variants:
  plain: {train.amp: off}
  mixed: {train.amp: fp16}
scales:
  brief:
    base: {train.epochs: 1}
