"""The models that come with Windtunnel."""

from torch import nn


def tiny(num_classes: int) -> nn.Module:
    """Three convolutions: learns digits in a second on a CPU."""

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *block(3, 32),
        *block(32, 32),
        nn.MaxPool2d(2),
        *block(32, 64),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, num_classes),
    )


def resnet18(num_classes: int) -> nn.Module:
    """torchvision's ResNet-18 with a small-image stem: a 3 x 3 convolution, no stride and no pooling."""
    from torchvision import models  # takes a second, which other models need not pay

    model: nn.Module = models.resnet18(num_classes=num_classes)
    model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    # torchvision's own initialisation suits deep ImageNet runs; PyTorch's default learns faster in short ones.
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.reset_parameters()
    return model
