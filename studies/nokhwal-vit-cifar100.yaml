extends: nokhwal-vit-cifar10
question: What do mixed precision, accumulation and pinned memory gain for ViT on CIFAR-100?
base: {data.name: cifar100, train.epochs: 15, optim.lr: 3.0e-5}
grid: {train.accumulation: [1, 20]}
scales:
  brief:
    only:
      - {train.amp: off, train.accumulation: 1, train.pin_memory: false}
      - {train.amp: fp16, train.accumulation: 20, train.pin_memory: true}
claims:
  - text: The three switches make training 2.5 times as fast.
    published: 2.48x (6.2 h to 2.5 h)
    figure: images_per_second
    of: &on {train.amp: fp16, train.accumulation: 20, train.pin_memory: true}
    against: &off {train.amp: off, train.accumulation: 1, train.pin_memory: false}
    about: 2.48
  - text: The three switches leave the accuracy as it is.
    published: no change
    figure: accuracy
    of: *on
    against: *off
    about: 0
  - text: ViT's accuracy with the switches off.
    published: 84.3%
    untestable: &unknown_weights >-
      The source's ViT weights and augmentation are not known, and those chosen here may move the accuracy by more than
      the claim allows.
  - {text: ViT's accuracy with the switches on., published: 84.3%, untestable: *unknown_weights}
