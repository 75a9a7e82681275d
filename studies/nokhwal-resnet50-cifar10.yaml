extends: _nokhwal
question: What do mixed precision, accumulation and pinned memory gain for ResNet-50 on CIFAR-10?
notes:
  - >-
    The source's script for "on" neither clips nor scales the loss, and its script for "off" pins memory too. Here
    every variant clips each entry of the gradient at 0.01, fp16 has a loss scaler, and "off" does not pin.
  - The source's one-cycle schedule is PyTorch's, which also cycles Adam's first beta. Here that stays at 0.9.
  - >-
    The times for "on" are 0.46 and 0.18 hours in the paper, and 46 and 18 minutes in the code's README. The claims use
    the paper's.
  - The variant tuned is not in the source. It is the same recipe with every switch left to Windtunnel.
base:
  model: {name: resnet50, stem: small}
  data: {augment: [shift, flip], shift_pixels: 4, padding: reflect}
  train: {epochs: 30, batch_size: 128}
  optim: {name: adam, lr: 1.0e-3, weight_decay: 1.0e-3, schedule: one_cycle, clip: 0.01, clip_by: value}
grid:
  train.amp: [off, fp16]
  train.accumulation: [1, 2]
  train.pin_memory: [false, true]
beside_grid:
  tuned:
    preset: switches_auto
scales:
  brief:
    base: {train.epochs: 1, data.holdout: 0.01, data.fraction: 0.25859}  # 12,800 images
    only:
      - {train.amp: off, train.accumulation: 1, train.pin_memory: false}
      - {train.amp: fp16, train.accumulation: 2, train.pin_memory: true}
claims:
  - text: The three switches make training 1.9 times as fast.
    published: 1.87x (0.86 h to 0.46 h)
    figure: images_per_second
    of: &on {train.amp: fp16, train.accumulation: 2, train.pin_memory: true}
    against: &off {train.amp: off, train.accumulation: 1, train.pin_memory: false}
    about: 1.87
  - text: The three switches leave the accuracy as it is.
    published: -0.07 points
    figure: accuracy
    of: *on
    against: *off
    about: -0.0007
  - {text: Accuracy with the switches off., published: 93.07%, figure: accuracy, of: *off, about: 0.9307}
  - {text: Accuracy with the switches on., published: 93.00%, figure: accuracy, of: *on, about: 0.93}
