"""The train.gpu_decode switch: streamed JPEGs are decoded, resized and augmented on the GPU."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.io import ImageReadMode, decode_jpeg  # deprecated for TorchCodec from torchvision 0.29 on

from windtunnel.speedups.errors import CannotUse, attribute_errors_to, is_out_of_memory
from windtunnel.speedups.kernels import resize
from windtunnel.system.errors import WindtunnelError
from windtunnel.workloads.classifier.data.loading.augment import Batch, BatchMaker
from windtunnel.workloads.classifier.data.loading.feeds import HostFeed, Transform, apply
from windtunnel.workloads.classifier.data.loading.jpeg_batches import JpegBatch, pack
from windtunnel.workloads.classifier.data.loading.order import SEED, Passes

KEY = "train.gpu_decode"
_AHEAD = 2  # batches


class DecodingFeed(HostFeed):
    """The loader's workers read the files. A thread decodes them, as that call blocks until it is done."""

    def __init__(self, make: BatchMaker, workers: int, pin: bool, transform: Transform | None) -> None:
        assert make.reader is not None
        self.make, self.reader, self.files = make, make.reader, make.reader.files
        super().__init__(partial(pack, self.reader), make.device, workers, pin, transform)
        self.most_ahead += _AHEAD
        self._stream = torch.cuda.Stream(self.device, priority=-1) if self.device.type == "cuda" else None
        self._thread, self._left, self._has_decoded = ThreadPoolExecutor(1), 0, False
        self._is_checked = False
        # From the pixels, and the rows on the device and on the host. train.fused_kernels replaces it.
        self.batch_of: Callable[[Tensor, Tensor, Tensor], Batch] = lambda pixels, rows, host_rows: make.finish(
            make.augment(pixels, rows, host_rows), rows
        )
        self._decoding: deque[Future[tuple[JpegBatch, Tensor, Tensor, int]]] = deque()
        self._used: deque[torch.cuda.Event] = deque()

    def start(self, passes: Passes) -> None:
        wait(self._decoding)
        self._decoding.clear()
        super().start(passes)
        self._left = len(passes.sizes)
        self._look_ahead()

    def next(self, size: int) -> Batch:
        if len(self._used) > _AHEAD:  # or a host that only replays a graph would fill the GPU with batches
            self._used.popleft().synchronize()
        began = time.perf_counter()
        jpeg_batch, pixels, rows, decoded = self._decoding.popleft().result()
        self.waited += time.perf_counter() - began
        self._look_ahead()
        self._count(jpeg_batch.rows)
        self.decoded += decoded
        if self._stream is not None:
            steps = torch.cuda.current_stream()
            pixels.record_stream(steps)
            rows.record_stream(steps)
            self._used.append(steps.record_event())
        return apply(self.transform, self.batch_of(pixels, rows, jpeg_batch.rows))

    def _look_ahead(self) -> None:
        while self._left and len(self._decoding) < _AHEAD:
            self._decoding.append(self._thread.submit(self._decode_next))
            self._left -= 1

    def _decode_next(self) -> tuple[JpegBatch, Tensor, Tensor, int]:
        jpeg_batch: JpegBatch = self._take()
        if self._stream is None:
            return jpeg_batch, *self._unpack(jpeg_batch)
        torch.cuda.set_stream(self._stream)  # of this thread
        unpacked = self._unpack(jpeg_batch)
        self._stream.synchronize()  # the decoder writes from a stream of its own, to memory that this one has freed
        return jpeg_batch, *unpacked

    def _unpack(self, jpeg_batch: JpegBatch) -> tuple[Tensor, Tensor, int]:
        """Return the pixels and the rows on the device, and how many of the images were decoded there."""
        there = partial(Tensor.to, device=self.device, non_blocking=self.pin)
        with attribute_errors_to(KEY, unless=WindtunnelError):
            jpegs = list(jpeg_batch.jpegs.split(jpeg_batch.lengths.tolist())) if len(jpeg_batch.lengths) else []
            images = self._decoded(jpegs) if jpegs else []
            pixels = torch.empty((len(jpeg_batch.rows), *self.files.shape[1:]), dtype=torch.uint8, device=self.device)
            if images:
                resize.fused(images, there(jpeg_batch.table), pixels)
                if not self._is_checked:
                    _check_resizing(images, jpeg_batch.table, pixels)
                    self._is_checked = True
            elif jpegs:
                seeded = zip(jpegs, jpeg_batch.rows[jpeg_batch.table[:, 0], SEED].tolist(), strict=True)
                by_pillow = [torch.from_numpy(self.reader.read(jpeg.numpy().tobytes(), seed)) for jpeg, seed in seeded]
                pixels[there(jpeg_batch.table[:, 0])] = there(torch.stack(by_pillow))
            pixels[there(jpeg_batch.places)] = there(jpeg_batch.decoded)
        return pixels, there(jpeg_batch.rows), len(images)

    def _decoded(self, jpegs: list[Tensor]) -> list[Tensor]:
        """Decode on the GPU, or return no image if one has a flaw that only Pillow forgives.

        If no batch has been decoded yet, the error is raised instead, and the switch fails.
        """
        try:
            images = decode_jpeg(jpegs, ImageReadMode.RGB, self.device)
        except RuntimeError as error:
            if not self._has_decoded or is_out_of_memory(error):
                raise
            return []
        self._has_decoded = True
        return list(images)


def _check_resizing(images: list[Tensor], table: Tensor, batch: Tensor) -> None:
    """Compare the kernel's first few images with PyTorch's, in case this GPU or Triton miscompiles it."""
    for image, (place, _, _, *boxes) in zip(images[:4], table.tolist(), strict=False):
        left, top, width, height, to_left, to_top, to_width, to_height = boxes
        box = image[None, :, top : top + height, left : left + width].cpu().float()
        expected = torch.zeros(batch.shape[1:])
        resized = functional.interpolate(box, (to_height, to_width), mode="bilinear", antialias=True)
        expected[to_top : to_top + to_height, to_left : to_left + to_width] = resized[0].permute(1, 2, 0)
        if (batch[place].cpu() - expected).abs().max() > 2:
            raise CannotUse(KEY, "the resizing kernel disagrees with PyTorch on this GPU and Triton")
