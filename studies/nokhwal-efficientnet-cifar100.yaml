extends: nokhwal-efficientnet-cifar10
question: What do mixed precision, accumulation and pinned memory gain for EfficientNet on CIFAR-100?
base: {data.name: cifar100}
claims:
  - text: The three switches make training 1.5 times as fast.
    published: 1.53x (1.70 h to 1.11 h)
    figure: images_per_second
    of: &on {train.amp: fp16, train.accumulation: 2, train.pin_memory: true}
    against: &off {train.amp: off, train.accumulation: 1, train.pin_memory: false}
    about: 1.53
  - text: The three switches leave the accuracy as it is.
    published: no change
    figure: accuracy
    of: *on
    against: *off
    about: 0
  - {text: Accuracy with the switches off., published: 90%, figure: accuracy, of: *off, about: 0.9}
  - {text: Accuracy with the switches on., published: 90%, figure: accuracy, of: *on, about: 0.9}
