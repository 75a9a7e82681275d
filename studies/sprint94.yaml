question: How fast does the sprint recipe reach its accuracy?
notes:
  - The recipe follows Keller Jordan's airbench94_muon. Like that, it was tuned on CIFAR-10's test set.
# All that decides the training. The data, and the switches that only change the speed, are params.yaml's.
base:
  data:
    image_size: 32
    augment: [shift, flip]
    shift_pixels: 2
    padding: reflect
    alternate_flips: true
    early_sizes: [24, 24, 24, 28, 28]
    cutout: 0
    auto_augment: none
    transform: null
    mixup: 0
    cutmix: 0
    test_views: 6
    view_share: 0.25
    mean: auto
    std: auto
  model: {name: sprint_lean, pretrained: false, weights: null, weights_key: null, stem: original, dropout: null, freeze: false, whiten: true, args: {}}
  train:
    epochs: 9
    batch_size: 1563 # 32 steps an epoch
    batch_scope: process
    accumulation: 1
    compile: false # a run of seconds can't repay it, so `auto` need not measure anything
    amp: bf16 # fp16's scaler would skip some of under 300 steps
  optim:
    name: muon
    muon_lr: 0.2
    muon_momentum: 0.655
    lr: 100 # of the offsets and the head, whose scores the model scales down
    momentum: 0.85
    nesterov: true
    weight_decay: 3.2e-5
    schedule: linear
    warmup_epochs: 0
    label_smoothing: 0.1
    class_weights: null
    loss: null
    decay_norms_and_biases: true
    clip: null
    average: null
  launch: {processes: 1, nodes: 1, data_parallel: 0}
variants:
  sprint94: {}
