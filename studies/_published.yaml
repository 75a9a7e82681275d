# What every published study starts from: plain PyTorch on one GPU. Nothing here follows params.yaml or `auto`'s
# choice of switches, so only data.path and the way that its images are read and split are yours to set.
about_gpus: true
notes:
  - Every switch that the source does not name is off.
  - >-
    Windtunnel's loader handles whole batches, and resizes CIFAR on the GPU. It has less to do and less to copy than
    one that resizes each image with PIL, so loader workers and pinned memory may matter less than in the source.
base:
  preset: switches_off
  data:
    name: cifar10
    fraction: 1.0
    holdout: 0.0
    image_size: null
    augment: none
    shift_pixels: auto
    padding: black
    crop_area: 0.35
    crop_from: square
    mean: auto
    std: auto
    stream: false
    alternate_flips: false
    early_sizes: []
    cutout: 0
    auto_augment: none
    randaugment_ops: 2
    randaugment_magnitude: 9
    transform: null
    mixup: 0
    cutmix: 0
    test_views: 1
    view_share: 1.0
  model: {pretrained: false, weights: null, weights_key: null, stem: original, dropout: null, freeze: false, whiten: false, args: {}}
  train:
    batch_scope: process
    accumulation: 1
    compile_cache: cold
    deterministic: false
  optim:
    name: sgd
    momentum: 0.9
    nesterov: false
    weight_decay: 0
    schedule: constant
    decay: 0.975
    warmup_epochs: 0
    label_smoothing: 0
    class_weights: null
    loss: null
    decay_norms_and_biases: true
    clip: null
    clip_by: norm
    muon_lr: 0.05
    muon_momentum: 0.9
    average: null
  launch: {processes: 1, nodes: 1, data_parallel: 0}
# A brief scale trains only the variants that its claims about speed compare, on enough batches for a steady rate. Its
# fractions give whole batches, because a short last one is a new shape for cuDNN to plan. It evaluates on few images.
scales:
  brief:
    run: {measure.warm_up: false, measure.profile: false, tracking.log_model: false}
