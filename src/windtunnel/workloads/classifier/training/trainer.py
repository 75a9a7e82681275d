"""Puts a plain model, the data and the switches together, and warms them up.

This is where a switch is applied: in `__init__`, or in `_prepare_model` if it changes the model. `switch_evidence` then
reads back that it acted. The warm-up does all that happens only once, so that the timed epochs contain none of it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from windtunnel.config.resolved import LaunchConfig
from windtunnel.launch.ranks import Ranks
from windtunnel.measure.probe import usable_cores
from windtunnel.speedups.channels_last import to_channels_last
from windtunnel.speedups.compile import Compilation, compilation_so_far
from windtunnel.speedups.cudnn_benchmark import before_autotuning, set_autotuning, without_autotuning
from windtunnel.speedups.errors import attribute_errors_to
from windtunnel.speedups.model_state.saving import copy_outside_state_dict
from windtunnel.speedups.model_state.search import Search, with_functions
from windtunnel.speedups.model_state.state import ModelState
from windtunnel.speedups.precision import set_tf32
from windtunnel.system.errors import WindtunnelError
from windtunnel.workloads.classifier.data.loading.augment import Batch
from windtunnel.workloads.classifier.data.loading.feeds import Feed, HostFeed
from windtunnel.workloads.classifier.data.loading.order import StepShape
from windtunnel.workloads.classifier.data.loading.rank_data import Decoder, RankData
from windtunnel.workloads.classifier.job import Job
from windtunnel.workloads.classifier.models.build import architecture
from windtunnel.workloads.classifier.models.catalog import is_function
from windtunnel.workloads.classifier.models.stems import colour_convolution
from windtunnel.workloads.classifier.models.user_code import UserFiles
from windtunnel.workloads.classifier.training.criterion import Criterion, class_weights
from windtunnel.workloads.classifier.training.evaluation import Evaluation, evaluating
from windtunnel.workloads.classifier.training.graphed_step import GraphedStep
from windtunnel.workloads.classifier.training.mixing import Mixer
from windtunnel.workloads.classifier.training.objective import Objective, resized
from windtunnel.workloads.classifier.training.opaque_state_check import refuse_opaque_state
from windtunnel.workloads.classifier.training.schedule import lr_table
from windtunnel.workloads.classifier.training.seeding import build_seeded_model, seed_everything
from windtunnel.workloads.classifier.training.step import Step
from windtunnel.workloads.classifier.training.step_table import StepTable
from windtunnel.workloads.classifier.training.update import Update
from windtunnel.workloads.classifier.training.warm_up_copies import WarmUpCopies
from windtunnel.workloads.classifier.training.warm_up_record import WarmUpRecord
from windtunnel.workloads.classifier.training.whitening import sample_images, whiten

if TYPE_CHECKING:
    from windtunnel.workloads.classifier.training.gpu_decode import DecodingFeed

_LOSS = "optim.loss"


class Trainer:
    def __init__(self, job: Job, ranks: Ranks, model: nn.Module | None = None) -> None:
        """Pass `model` if `build_seeded_model` has already built it for this job."""
        self.config, self.ranks, self.seed = job.config, ranks, job.seed
        train = self.config.train
        set_tf32(train.amp)
        set_autotuning(train.cudnn_benchmark)
        if train.deterministic:
            torch.use_deterministic_algorithms(True)
        self.gpus = gpus_of(self.config.launch, ranks)
        self.threads = max(1, usable_cores() // self.config.launch.processes)  # for compiling
        seed_everything(self.seed, 0)  # a user's file may draw random numbers when it is loaded
        self.job, self._files = job, UserFiles(job.model.name)
        functions = self._load_functions()
        decoder = _decoder() if train.gpu_decode else None
        transform = functions.get("data.transform")
        data = RankData(
            job.dataset, self.config, job.seed, ranks.device, ranks.rank, ranks.processes, decoder, transform
        )
        self.info, self.order, self.feed = data.info, data.order, data.feed
        self.shapes = self.order.steps()
        self.passes_in = lru_cache(maxsize=1)(self.order.epoch)
        if train.fused_kernels and train.channels_last:
            with _suspecting("train.fused_kernels"):
                from windtunnel.workloads.classifier.training.fused_augment import fuse_decoding_feed, fuse_feeds

                first = self.order.rehearsal(self.shapes[0])
                fuse_feeds({data.feed: first, data.evaluation_feed: data.evaluation_passes}, self.threads)
                if decoder is not None:
                    fuse_decoding_feed(cast("DecodingFeed", data.feed), first)

        self.model = self._prepare_model(build_seeded_model(job, self.info, self._files) if model is None else model)
        optim, classes = self.config.optim, len(self.info.classes)
        weights = class_weights(optim, data.labels, classes)
        criterion = Criterion(optim.label_smoothing, weights, functions.get(_LOSS), ranks.device)
        self.objective = Objective(self.model, self.config, self.shapes[0].sizes[0], criterion)
        self.update = Update(self.model, optim, train, lr_table(optim, train.epochs, len(self.shapes)), classes)
        table = StepTable(self.order, None if weights is None else weights[data.labels], self._mixer(), ranks.device)
        self.step = Step(self.objective, self.update, table, ranks)
        self.as_built = copy_outside_state_dict(self.model)
        # Where training starts. A checkpoint holds the changes from it.
        in_step = {key: function for key, function in functions.items() if key == _LOSS}
        self.initial_state = ModelState(with_functions(self.model, in_step), copy_tensors=True)
        # The other functions run in the feed, outside any graph, so their state only has to be put back and saved.
        in_feed = {key: function for key, function in functions.items() if key != _LOSS}
        self._initial_feed_state = ModelState(with_functions(nn.Module(), in_feed), copy_tensors=True)
        self._with_functions = with_functions(self.model, functions)
        self.graph = GraphedStep(self.step, ranks, self.initial_state) if train.cuda_graph else None
        self.run_step: Callable[[StepShape, Feed], None] = self.graph or self.step

        self.evaluate = Evaluation(self.objective, data.evaluation_feed, data.evaluation_passes, classes, ranks)
        self.dtypes: tuple[str, ...] = ()
        self.compilation: Compilation | None = None  # at the end of the warm-up
        self.warm_up_record: WarmUpRecord | None = None  # likewise, with the fused kernels

    def shapes_in(self, epoch: int) -> list[StepShape]:
        """Return the shapes of an epoch's steps, at the resolution that data.early_sizes gives it."""
        sides = self.config.data.early_sizes
        if epoch > len(sides) or sides[epoch - 1] == (self.config.data.image_size or self.info.size):
            return self.shapes
        return [replace(shape, side=sides[epoch - 1]) for shape in self.shapes]

    def warm_up(self) -> None:
        """Autotune, compile and capture, and then undo all that this did to the training's state."""
        found = Search(self._with_functions) if self.config.functions else self.initial_state.found
        is_replayed = self.config.train.cuda_graph or self.config.train.fused_kernels
        self._copies = WarmUpCopies(found, self.initial_state.found if is_replayed else None, self._build_again)
        earlier = WarmUpRecord.read(self.job.warm_up_record) if self.objective.fusion else None
        with self._copies.in_use(), self._on_capture_stream():
            self._examine_model(is_replayed, earlier)
        self.initial_state.restore()
        with self._copies.in_use():
            self._run_every_shape(earlier)
        initial = self.initial_state if self.graph is None else self.graph.graphs.initial
        self._initial_feed_state.restore()
        initial.restore()
        self._copies.rewind()
        self.initial_state = ModelState(self._with_functions)  # frees the copy of the weights
        initial.forget_values()
        self.update.reset()
        self._clear_counts()
        seed_everything(self.seed, self.ranks.rank + 1)  # each rank drops out other units
        if self.config.train.compile:
            self.compilation = compilation_so_far()

    def _examine_model(self, is_replayed: bool, earlier: WarmUpRecord | None) -> None:
        tuning: AbstractContextManager[None] = before_autotuning() if self.objective.fusion else nullcontext()
        if earlier is not None and earlier.checked:  # then it has all of the training's convolutions
            with _suspecting("train.fused_kernels"):
                earlier.plan_convolutions(self.threads)  # quick if `preloading` has done it
            tuning = without_autotuning()  # so that the pass reuses those picks
        with tuning:
            self.objective.detect_probabilities(self.one_batch(self.shapes[0].sizes[0]).images)
        if is_replayed and (is_function(self.job.model.name) or _LOSS in self.config.functions):
            with _suspecting(None if self.config.train.activations == "keep" else "train.activations"):
                refuse_opaque_state(self)

    def _run_every_shape(self, earlier: WarmUpRecord | None) -> None:
        early = (shape for epoch, _ in enumerate(self.config.data.early_sizes, 1) for shape in self.shapes_in(epoch))
        shapes = list(dict.fromkeys([*self.shapes, *early]))
        if self.config.train.fused_kernels:
            with self._on_capture_stream(), _suspecting("train.fused_kernels"):
                from windtunnel.workloads.classifier.training.fusion_warm_up import warm_up_fusion

                self.warm_up_record = warm_up_fusion(self, shapes, earlier)
        if self.config.train.fused_kernels and self.config.train.compile:
            with self._on_capture_stream(), _suspecting("train.compile"):
                self.objective.compile_blocks(self.one_batch(self.shapes[0].sizes[0]).images)
        if self.ranks.backend and self.graph is None:
            self.step.objective = self._wrap_in_ddp()
        for shape in shapes:
            is_full_batch = shape.sizes == self.shapes[0].sizes
            with nullcontext() if is_full_batch else without_autotuning():
                self.prepare(shape, self.feed)
        # After the training's shapes: cuDNN keeps its first choice for a shape, and evaluation's is not tuned.
        with self._on_capture_stream():
            self.dtypes = self.evaluate.warm_up()
            if self.graph is not None:
                self.evaluate.capture(self.graph.graphs)
                self.graph.graphs.require_same_state()
        if self.ranks.on_gpu:
            torch.cuda.empty_cache()  # drops autotuning's scratch space, which is no part of the steady peak
            for gpu in self.gpus:
                torch.cuda.reset_peak_memory_stats(gpu)
            self._warm_up_step(self.run_step, self.shapes[0], self.feed)

    def prepare(self, shape: StepShape, feed: Feed) -> None:
        """Make `run_step` ready for this shape and feed. That takes a few steps, which change the weights."""
        train = self.config.train
        suspect = None
        if shape.side:  # the full resolution has worked by then
            suspect = "data.early_sizes"
        elif train.compile:  # the kernels have passed their check by then
            suspect = "train.compile"
        elif train.fused_kernels:
            suspect = "train.fused_kernels"
        elif train.activations != "keep":
            suspect = "train.activations"
        with self._on_capture_stream():
            with _suspecting(suspect):
                self._warm_up_step(self.step, shape, feed)
            self._warm_up_step(self.step, shape, feed)  # DDP rebuilds its buckets in the second step
            if self.graph is not None:
                self.graph.graphs.make_room_for(self.evaluate.run_in_float32)
                self.graph.capture(shape, feed, self.order.rehearsal(shape))

    def one_batch(self, size: int) -> Batch:
        self.feed.start(self.order.rehearsal(StepShape((size,), size)))
        return self.feed.next(size)

    def peak_gpu_bytes(self) -> int | None:
        return max(self.peak_gpu_bytes_by_device(), default=None)

    def peak_gpu_bytes_by_device(self) -> tuple[int, ...]:
        """Return the reserved peaks. PyTorch's allocated ones count a CUDA graph's activations as freed."""
        own = [torch.cuda.max_memory_reserved(gpu) for gpu in self.gpus]
        return tuple(peak for peaks in self.ranks.gather(own) for peak in peaks) if own else ()

    def _warm_up_step(self, run: Callable[[StepShape, Feed], None], shape: StepShape, feed: Feed) -> None:
        feed.start(self.order.rehearsal(shape))
        run(shape, feed)

    def _on_capture_stream(self) -> AbstractContextManager[None]:
        return nullcontext() if self.graph is None else self.graph.graphs.preparing()

    def _wrap_in_ddp(self) -> nn.Module:
        """Wrap the objective. `find_unused_parameters` slows every step, so it is on only if a pass leaves some."""
        with self.objective.offloading():
            loss, _ = self.objective.eager(*self.one_batch(self.shapes[0].sizes[0]))
        loss.backward()
        unused = any(self.ranks.gather(any(weight.grad is None for weight in self.update.weights)))
        self.update.optimizer.zero_grad()
        return DistributedDataParallel(self.objective, find_unused_parameters=unused)

    def _clear_counts(self) -> None:
        self.step.clear_totals()
        if self.graph is not None:
            self.graph.replays = 0
        if isinstance(self.feed, HostFeed):
            self.feed.clear_counts()

    def _mixer(self) -> Mixer | None:
        data = self.config.data
        if not (data.mixup or data.cutmix):
            return None
        return Mixer(data.mixup, data.cutmix, self.order.side, self.ranks.device)

    def _load_functions(self) -> dict[str, Callable[..., Any]]:
        names = self.config.functions | self.job.functions
        return {key: self._files.load_for_batches(key, name, self.ranks.device) for key, name in names.items()}

    def _build_again(self) -> nn.Module:
        size = self.config.data.image_size or self.info.size
        model = architecture(self.job.model, len(self.info.classes), size, self._files)
        return with_functions(model, self._load_functions())

    def _prepare_model(self, model: nn.Module) -> nn.Module:
        size = self.config.data.image_size or self.info.size
        model = model.to(self.ranks.device)
        if any(map(nn.parameter.is_lazy, model.parameters())):  # their sizes come from the first input
            with evaluating(model):
                model(torch.zeros(2, 3, size, size, device=self.ranks.device))
        if self.config.model.whiten and (layer := colour_convolution(model)):
            whiten(layer, (resized(images, size) for images in sample_images(self.feed, self.order, size)))
        if self.config.train.channels_last:
            to_channels_last(model)
        self.ranks.copy_from_first([*model.parameters(), *model.buffers()])
        return model


def gpus_of(launch: LaunchConfig, ranks: Ranks) -> list[torch.device]:
    """Return the GPUs that this process uses."""
    if not ranks.on_gpu:
        return []
    if launch.data_parallel:
        return [torch.device("cuda", number) for number in range(launch.data_parallel)]
    return [ranks.device]


def _suspecting(key: str | None) -> AbstractContextManager[None]:
    """Take an error as this switch's fault, unless it is one of ours, such as an image that can't be read."""
    return attribute_errors_to(key, unless=WindtunnelError) if key else nullcontext()


def _decoder() -> Decoder:
    with _suspecting("train.gpu_decode"):
        from windtunnel.workloads.classifier.training.gpu_decode import DecodingFeed

    return DecodingFeed
