# The study of this name, with only ResNet-18's first epoch. That can refute a claim about all six models, though it
# can't bear one out. model.weights may name a copy of torchvision's weights, for a machine that can't download them.
extends: nicka-pretrained-cifar100
variants:
  pretrained: {model.pretrained: true, model.weights: "${model.weights}"}
  head-only: {model.pretrained: true, model.weights: "${model.weights}", model.freeze: true}
only: [{model.name: resnet18, train.epochs: 1}]
