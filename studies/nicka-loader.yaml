extends: _nicka
question: What do pinned memory and more loader workers gain?
notes:
  - The models train from scratch, which takes as long. More workers means eight against four.
variants:
  unpinned: {train.pin_memory: false}
  pinned: {}
  more-workers: {train.num_workers: 8}
grid:
  model.name: [resnet18, vgg16_bn, vgg19, alexnet, squeezenet1_0, densenet121]
within: [model.name]
scales:
  brief:
    base: {data.holdout: 0.01, data.fraction: 0.07758}  # 3,840 images
    exceptions:  # the faster models need more to train for over a second
      - {of: {model.name: resnet18}, data.fraction: 0.15515}  # 7,680
      - {of: {model.name: squeezenet1_0}, data.fraction: 0.15515}
      - {of: {model.name: alexnet}, data.fraction: 0.46545}  # 23,040
claims:
  - text: Without pinned memory, training takes 40% longer on average.
    published: 1.4x
    figure: train_seconds
    of: unpinned
    against: pinned
    over: mean
    about: 1.4
  - text: Without pinned memory, training VGG16-BN takes 60% longer.
    published: 1.6x
    figure: train_seconds
    of: {variant: unpinned, model.name: vgg16_bn}
    against: pinned
    about: 1.6
  - text: More workers gain nothing.
    published: no gain
    figure: images_per_second
    of: more-workers
    against: pinned
    at_most: 1
    tolerance: 0.05
