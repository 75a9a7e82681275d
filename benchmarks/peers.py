"""Stock PyTorch loops to measure against. They share no code with Windtunnel."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms


class _Images(Dataset[tuple[Tensor, int]]):
    """As torchvision's CIFAR10 class serves them: one PIL image at a time."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, side: int) -> None:
        self.images, self.labels = images, labels.tolist()
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(images.shape[1], padding=4),
                transforms.RandomHorizontalFlip(),
                *([] if side == images.shape[1] else [transforms.Resize(side)]),
                transforms.ToTensor(),
                transforms.Normalize((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


class TutorialLoop:
    """Four workers, PyTorch's default precision, and the loss read after every step."""

    def __init__(self, model: nn.Module, images: np.ndarray, labels: np.ndarray, batch: int, side: int) -> None:
        dataset = _Images(images, labels, side)
        self.loader = DataLoader(dataset, batch, shuffle=True, num_workers=4, persistent_workers=True, drop_last=True)
        self.model = model
        self.optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4)
        self.loss = 0.0

    def steps(self) -> Iterator[None]:
        while True:
            for images, labels in self.loader:
                self.optimizer.zero_grad()
                loss = functional.cross_entropy(self.model(images.cuda()), labels.cuda())
                loss.backward()
                self.optimizer.step()
                self.loss += loss.item()
                yield


class StockCeiling:
    """bf16, channels_last, torch.compile, fused SGD and one CUDA graph, on one batch that lies on the GPU."""

    def __init__(self, model: nn.Module, batch: int, side: int, classes: int) -> None:
        self.images = torch.randn(batch, 3, side, side, device="cuda").contiguous(memory_format=torch.channels_last)
        self.labels = torch.randint(classes, (batch,), device="cuda")
        model = model.to(memory_format=torch.channels_last)
        self.model = torch.compile(model)
        self.optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, fused=True)
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                self._step()
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            self._step()

    def _step(self) -> None:
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = functional.cross_entropy(self.model(self.images), self.labels)
        loss.backward()
        self.optimizer.step()

    def steps(self) -> Iterator[None]:
        while True:
            self.graph.replay()
            yield


class TimmLoop:
    """ResNet-50 from timm's parts, set as its train.py is for speed: prefetcher, bf16, channels_last and fused SGD."""

    def __init__(self, folder: Path, batch: int, workers: int, compiled: bool) -> None:
        import timm.optim  # here, so that it adds nothing to the other peers' set-up

        images = timm.data.create_dataset("", str(folder))
        self.loader = timm.data.create_loader(
            images,
            (3, 224, 224),
            batch,
            is_training=True,
            num_workers=workers,
            pin_memory=True,
            color_jitter=0.0,  # with bilinear resizing, its cheapest augmentation and the same as ours
            interpolation="bilinear",
        )
        model = timm.create_model("resnet50", num_classes=len(images.reader.class_to_idx))
        model = model.cuda().to(memory_format=torch.channels_last)
        self.model = torch.compile(model) if compiled else model
        self.optimizer = timm.optim.create_optimizer_v2(model, "sgd", lr=0.01, weight_decay=5e-4, fused=True)

    def warm_up(self) -> None:
        """Starts the workers, and lets cuDNN autotune."""
        self._step(*next(iter(self.loader)))

    def epoch(self) -> int:
        return sum(self._step(*batch) for batch in self.loader)

    def _step(self, images: Tensor, labels: Tensor) -> int:
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            scores = self.model(images.contiguous(memory_format=torch.channels_last))
            loss = functional.cross_entropy(scores, labels)
        loss.backward()
        self.optimizer.step()
        return len(labels)

    def load(self) -> int:
        """No setting of the model or the optimiser can be faster than this."""
        return sum(len(labels) for _, labels in self.loader)
