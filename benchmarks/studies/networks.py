"""Small versions of torchvision's VGG with BatchNorm and of its ViT, for 32 px images. kernels.yaml trains them."""

from torch import nn
from torchvision.models import VisionTransformer, vgg


def small_vgg(num_classes: int) -> nn.Module:
    features = vgg.make_layers([64, "M", 128, "M", 256, 256, "M"], batch_norm=True)
    return nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, num_classes))


def small_vit(num_classes: int) -> nn.Module:
    model: nn.Module = VisionTransformer(
        image_size=32, patch_size=4, num_layers=4, num_heads=3, hidden_dim=192, mlp_dim=768, num_classes=num_classes
    )
    return model
