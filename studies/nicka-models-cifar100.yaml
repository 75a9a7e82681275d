extends: nicka-models-cifar10
question: What time and GPU memory do six models take on CIFAR-100, and how accurate are they?
base: {data.name: cifar100}
scales:
  brief:
    only: [{model.name: resnet18}, {model.name: alexnet}]
