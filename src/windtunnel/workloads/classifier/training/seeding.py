"""Seeds the global random generators, and builds the model with the initial weights of a trial's seed."""

import random

import numpy as np
import torch
from torch import nn

from windtunnel.workloads.classifier.data.stored import DatasetInfo
from windtunnel.workloads.classifier.job import Job
from windtunnel.workloads.classifier.models.build import build_model
from windtunnel.workloads.classifier.models.user_code import UserFiles


def seed_everything(seed: int, stream: int) -> None:
    mixed = int(np.random.SeedSequence([seed, stream]).generate_state(1)[0])
    random.seed(mixed)
    np.random.seed(mixed)
    torch.manual_seed(mixed)


def build_seeded_model(job: Job, info: DatasetInfo, files: UserFiles | None = None) -> nn.Module:
    """Build the model on the host. Meanwhile no other thread may draw from the host's global generators."""
    seed_everything(job.seed, 0)
    return build_model(job.model, len(info.classes), job.config.data.image_size or info.size, files)
