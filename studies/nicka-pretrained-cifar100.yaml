extends: nicka-pretrained-cifar10
question: What do pretrained weights gain on CIFAR-100, after one epoch and after 100?
base: {data.name: cifar100}
claims:
  - text: Accuracy after one epoch from pretrained weights, if all layers train.
    published: 53%
    figure: accuracy
    of: {variant: pretrained, train.epochs: 1}
    about: 0.53
  - text: Accuracy after one epoch from pretrained weights, if only the head trains.
    published: 53%
    figure: accuracy
    of: {variant: head-only, train.epochs: 1}
    about: 0.53
  - text: Accuracy after one epoch from scratch.
    published: 1 to 22%, on either data set
    figure: accuracy
    of: {variant: scratch, train.epochs: 1}
    at_least: 0.01
    at_most: 0.22
    tolerance: 0.01
