extends: _nicka
question: What do pretrained weights gain on CIFAR-10, after one epoch and after 100?
notes:
  - A pretrained model is run both ways, training all its layers and only its head, and the claim is checked on each.
variants:
  scratch: {}
  pretrained: {model.pretrained: true}
  head-only: {model.pretrained: true, model.freeze: true}
grid:
  model.name: [resnet18, vgg16_bn, vgg19, alexnet, squeezenet1_0, densenet121]
  train.epochs: [1, 100]
within: [model.name, train.epochs]
scales:
  brief:
    only:
      - {variant: scratch, model.name: resnet18, train.epochs: 1}
      - {variant: pretrained, model.name: resnet18, train.epochs: 1}
claims:
  - text: Accuracy after one epoch from pretrained weights, if all layers train.
    published: 72 to 75%
    figure: accuracy
    of: {variant: pretrained, train.epochs: 1}
    at_least: 0.72
    at_most: 0.75
    tolerance: 0.01
  - text: Accuracy after one epoch from pretrained weights, if only the head trains.
    published: 72 to 75%
    figure: accuracy
    of: {variant: head-only, train.epochs: 1}
    at_least: 0.72
    at_most: 0.75
    tolerance: 0.01
  - text: Accuracy after one epoch from scratch.
    published: 1 to 22%, on either data set
    figure: accuracy
    of: {variant: scratch, train.epochs: 1}
    at_least: 0.01
    at_most: 0.22
    tolerance: 0.01
