# Four GPUs at 128 each give this effective batch, with BatchNorm over 128 samples, as accumulation does.
question: Does the automatic learning rate hold up at an effective batch of 512?
variants:
  batch-128: {}
  auto: { train.accumulation: 4 }
  half: { train.accumulation: 4, optim.lr: 0.2 }
  unscaled: { train.accumulation: 4, optim.lr: 0.1 }
