extends: nokhwal-resnet50-cifar10
question: What do mixed precision, accumulation and pinned memory gain for ResNet-50 on CIFAR-100?
base: {data.name: cifar100}
claims:
  - text: The three switches make training 4.7 times as fast.
    published: 4.72x (0.85 h to 0.18 h)
    figure: images_per_second
    of: &on {train.amp: fp16, train.accumulation: 2, train.pin_memory: true}
    against: &off {train.amp: off, train.accumulation: 1, train.pin_memory: false}
    about: 4.72
  - text: The three switches leave the accuracy as it is.
    published: +0.11 points
    figure: accuracy
    of: *on
    against: *off
    about: 0.0011
  - {text: Accuracy with the switches off., published: 75.12%, figure: accuracy, of: *off, about: 0.7512}
  - {text: Accuracy with the switches on., published: 75.23%, figure: accuracy, of: *on, about: 0.7523}
