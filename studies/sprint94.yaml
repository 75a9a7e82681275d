question: How fast does the sprint recipe reach its accuracy?
notes:
  - The recipe's values are those of Keller Jordan's airbench94_muon, which were tuned on CIFAR-10's test set.
# All that decides the training. The data, and the switches that only change the speed, are params.yaml's.
base:
  data:
    image_size: 32
    augment: [shift, flip]
    shift_pixels: 2
    padding: reflect
    alternate_flips: true
    early_sizes: []
    cutout: 0
    test_views: 6
    view_share: 0.25
    mean: auto
    std: auto
  model: {name: sprint, pretrained: false, weights: null, stem: original, dropout: null, freeze: false, whiten: true, args: {}}
  train:
    epochs: 8
    batch_size: 2000
    batch_scope: process
    accumulation: 1
    amp: bf16 # fp16's scaler would skip some of only 200 steps
  optim:
    name: muon
    muon_lr: 0.24
    muon_momentum: 0.6
    lr: 106 # of the offsets and the head, whose scores the model scales down
    momentum: 0.85
    nesterov: true
    weight_decay: 3.8e-5
    schedule: linear
    warmup_epochs: 0
    label_smoothing: 0.2
    clip: null
    average: null
  launch: {processes: 1, nodes: 1, data_parallel: 0}
variants:
  sprint94: {}
