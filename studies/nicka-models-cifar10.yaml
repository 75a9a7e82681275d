extends: _nicka
question: What time and GPU memory do six models take on CIFAR-10, and how accurate are they?
notes:
  - The models are pretrained, and all their layers train. The report flags a GPU that another process used.
base: {model.pretrained: true}
grid:
  model.name: [resnet18, vgg16_bn, vgg19, alexnet, squeezenet1_0, densenet121]
tolerates: [out_of_memory]
claims:
  - text: The newer of two clusters' GPUs is 40% faster.
    published: 1.4x
    untestable: It compares two machines. Run the study on each, and compare the folders with `windtunnel judge`.
