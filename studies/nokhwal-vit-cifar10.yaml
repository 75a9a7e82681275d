extends: _nokhwal
question: What do mixed precision, accumulation and pinned memory gain for ViT on CIFAR-10?
notes:
  - >-
    Chosen here: ViT-B/16 at 224 px with timm's ImageNet weights, a cosine schedule, flips and two loader workers.
  - The variant tuned is not in the source. It is the recipe of "off" with every switch left to Windtunnel.
base:
  model:
    name: timm/vit_base_patch16_224.augreg2_in21k_ft_in1k
    pretrained: true
    weights: ${model.weights}
    weights_key: ${model.weights_key}
  data: {image_size: 224, augment: [flip]}
  train: {epochs: 10, batch_size: 70}
  optim: {name: adamw, lr: 2.0e-5, weight_decay: 0.01, schedule: cosine}
grid:
  train.amp: [off, fp16]
  train.accumulation: [1, 15]
  train.pin_memory: [false, true]
beside_grid:
  tuned:
    preset: switches_auto
scales:
  brief:
    base: {train.epochs: 1, data.holdout: 0.01, data.fraction: 0.08485}  # 4,200 images
    only:
      - {train.amp: off, train.accumulation: 1, train.pin_memory: false}
      - {train.amp: fp16, train.accumulation: 15, train.pin_memory: true}
claims:
  - text: The three switches make training 2.1 times as fast.
    published: 2.10x (4.2 h to 2.0 h)
    figure: images_per_second
    of: &on {train.amp: fp16, train.accumulation: 15, train.pin_memory: true}
    against: &off {train.amp: off, train.accumulation: 1, train.pin_memory: false}
    about: 2.10
  - text: The three switches leave the accuracy as it is.
    published: -0.1 points
    figure: accuracy
    of: *on
    against: *off
    about: -0.001
  - text: ViT's accuracy with the switches off.
    published: 97.1%
    untestable: &unknown_weights >-
      The source's ViT weights and augmentation are not known, and those chosen here may move the accuracy by more than
      the claim allows.
  - {text: ViT's accuracy with the switches on., published: 97.0%, untestable: *unknown_weights}
