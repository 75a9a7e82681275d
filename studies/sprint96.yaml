extends: sprint94
question: How fast does the longer sprint recipe reach its accuracy?
base:
  data: {shift_pixels: 4, cutout: 12, early_sizes: [24, 24, 24, 24, 24, 24, 24, 24, 28, 28, 28, 28, 28, 28, 28, 28]}
  model: {args: {widths: [128, 384, 512], residual: true, patch_filters: 32, patch_bias: false}}
  train: {epochs: 30, batch_size: 1000}
  optim: {muon_lr: 0.12, muon_momentum: 0.655, lr: 50, warmup_epochs: 1, label_smoothing: 0.2}
variants:
  sprint96: {}
