"""One rank's data: the order that it trains in, and its feeds for training and evaluation."""

from pathlib import Path

import torch

from windtunnel.config.resolved import Config
from windtunnel.data.augment import BatchMaker, shift_for
from windtunnel.data.feeds import DeviceFeed, Feed, HostFeed
from windtunnel.data.order import TrainingOrder, evaluation_order
from windtunnel.data.stored import Dataset
from windtunnel.data.subset import Split, select


class Supply:
    def __init__(self, folder: Path, config: Config, seed: int, device: torch.device, rank: int, ranks: int) -> None:
        self._config, self._device = config, device
        dataset = Dataset.open(folder)
        self.info = dataset.info
        training, evaluation = select(dataset, config.data)
        self.order = TrainingOrder(
            samples=len(training[1]),
            batch=config.process_batch,
            accumulation=config.train.accumulation,
            processes=ranks,
            rank=rank,
            seed=seed,
            shift=shift_for(self.info.size) if "shift" in config.data.augment else 0,
            flip="flip" in config.data.augment,
        )
        rows = sum(sum(shape.sizes) for shape in self.order.steps())
        self.feed = self._feed(training, rows, self.order.shift, self.order.flip)
        # At the training's batch size, so that evaluation does not set the peak memory.
        self.evaluation_passes = evaluation_order(len(evaluation[1]), self.order.batch, ranks, rank)
        self.evaluation_feed = self._feed(evaluation, len(self.evaluation_passes.rows))

    def _feed(self, split: Split, rows: int, shift: int = 0, flip: bool = False) -> Feed:
        train = self._config.train
        home = self._device if train.data_on_device else "cpu"
        images, labels = (torch.from_numpy(part).to(home) for part in split)
        make = BatchMaker(images, labels, self.info.mean, self.info.std, shift, flip, train.channels_last)
        if train.data_on_device:
            return DeviceFeed(make, rows)
        return HostFeed(make, self._device, train.num_workers, train.pin_memory)
