# The study of this name, with only the variants that its claims need, and the tuned path.
extends: nokhwal-resnet50-cifar10
only:
  - {train.amp: off, train.accumulation: 1, train.pin_memory: false}
  - {train.amp: fp16, train.accumulation: 2, train.pin_memory: true}
  - tuned
