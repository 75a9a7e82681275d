extends: _nokhwal
question: What do mixed precision, accumulation and pinned memory gain for EfficientNet on CIFAR-10?
notes:
  - >-
    Chosen here: torchvision's EfficientNet-B0 and its weights, one learning rate for all layers, and flips.
    Nesterov's momentum and cuDNN's autotuning are as in the source's notebook.
base:
  model:
    name: efficientnet_b0
    pretrained: true
    weights: ${model.weights}
    weights_key: ${model.weights_key}
    dropout: 0.2
  data: {image_size: 224, augment: [flip]}
  train: {epochs: 20, batch_size: 96, cudnn_benchmark: true}
  optim: {lr: 0.01, nesterov: true, weight_decay: 1.0e-3, schedule: exponential, decay: 0.975}
grid:
  train.amp: [off, fp16]
  train.accumulation: [1, 2]
  train.pin_memory: [false, true]
scales:
  brief:
    base: {train.epochs: 1, data.holdout: 0.01, data.fraction: 0.19394}  # 9,600 images
    only:
      - {train.amp: off, train.accumulation: 1, train.pin_memory: false}
      - {train.amp: fp16, train.accumulation: 2, train.pin_memory: true}
claims:
  - text: The three switches make training 1.7 times as fast.
    published: 1.71x (1.80 h to 1.05 h)
    figure: images_per_second
    of: &on {train.amp: fp16, train.accumulation: 2, train.pin_memory: true}
    against: &off {train.amp: off, train.accumulation: 1, train.pin_memory: false}
    about: 1.71
  - text: The three switches leave the accuracy as it is.
    published: no change
    figure: accuracy
    of: *on
    against: *off
    about: 0
  - {text: Accuracy with the switches off., published: 98%, figure: accuracy, of: *off, about: 0.98}
  - {text: Accuracy with the switches on., published: 98%, figure: accuracy, of: *on, about: 0.98}
