extends: sprint94
question: What does each part of the sprint recipe add?
reference: sprint94
notes:
  - Each variant changes one part, and nothing is tuned again for it. The learning rate of no-muon is a guess.
tolerates: [diverged]
variants:
  no-whitening: {model.whiten: false}
  no-muon: {optim.name: sgd, optim.lr: 1, optim.muon_lr: "${optim.muon_lr}", optim.muon_momentum: "${optim.muon_momentum}"}
  random-flips: {data.alternate_flips: false}
  one-view: {data.test_views: 1, data.view_share: 1}
  full-size-images: {data.early_sizes: []}
  averaged-weights: {optim.average: 0.9}
