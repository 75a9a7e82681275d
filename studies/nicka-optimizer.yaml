extends: _nicka
question: Which optimiser and learning rate get furthest in one epoch?
notes:
  - >-
    ResNet-18 from scratch is chosen here. The choice is made on a tenth of the training images, so that the test set
    takes no part in it. There is no published figure to check.
base: {data.holdout: 0.1}
grid:
  optim.name: [sgd, adam]
  optim.lr: [0.001, 0.01, 0.1]
tolerates: [diverged]
scales:
  brief:
    base: {data.fraction: 0.1}
    only: [{optim.name: sgd}, {optim.name: adam, optim.lr: 0.001}]
