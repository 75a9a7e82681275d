"""Models and a loss that use state whose changes can't be seen. Nothing changes in their first steps."""

import ctypes
import multiprocessing

import markupsafe
import numpy as np
import pydantic
import torch
import torchvision
from stateful_models import Scaled

C_LIBRARY = ctypes.CDLL(None)


@torch.library.custom_op("opaque_state::copy", mutates_args=())
def copy(values: torch.Tensor) -> torch.Tensor:
    return values.clone()


class CopiedGradient(torch.autograd.Function):
    forward = staticmethod(lambda context, values: values.clone())
    backward = staticmethod(lambda context, gradient: copy(gradient))


def c_function(classes):
    return Scaled(classes, lambda *_: len(markupsafe.escape("a")))


def c_library(classes):
    return Scaled(classes, lambda *_: C_LIBRARY.abs(-1))


def operator_in_backward_pass(classes):
    return Scaled(classes, lambda _, logits: CopiedGradient.apply(logits))


def operator_in_evaluation(classes):
    class Copying(Scaled):
        def forward(self, images):
            return super().forward(images if self.training else copy(images))

    return Copying(classes, lambda *_: 1)


def shared_value(classes):
    return Scaled(classes, lambda model, _: model.scale.value, scale=multiprocessing.Value("d", 1.0))


def shared_array(classes):
    scales = np.frombuffer(multiprocessing.RawArray("d", [1.0]))
    return Scaled(classes, lambda model, _: float(model.scales[0]), scales=scales)


def shared_tensor(classes):
    return Scaled(classes, lambda model, _: model.scale, scale=torch.ones(()).share_memory_())


def tensor_on_a_shared_array(classes):
    scale = torch.from_numpy(np.frombuffer(multiprocessing.RawArray("f", [1.0]), np.float32))
    return Scaled(classes, lambda model, _: float(model.scale), scale=scale)


class Options(pydantic.BaseModel):
    scale: float = 1.0


def harmless(classes):
    """It reads its options, calls an operator of torchvision, and holds a library and a shared value unused."""

    def factor(model, logits):
        boxes = logits.new_ones(1, 5).triu(3) * getattr(model.options, "scale", 1)
        return torchvision.ops.roi_align(logits.new_ones(1, 1, 6, 4), boxes, 1).view(1, 1)

    return Scaled(classes, factor, options=Options(), c_library=C_LIBRARY, shared_epoch=multiprocessing.Value("i"))


def loss(logits, labels):
    return torch.nn.functional.cross_entropy(CopiedGradient.apply(logits), labels)
