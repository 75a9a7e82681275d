"""Records which speed-ups really acted in a trial. It reads PyTorch's settings and the counters, not the config."""

import torch

from windtunnel.config.switches import SwitchEvidence
from windtunnel.speedups.channels_last import is_channels_last
from windtunnel.speedups.compile import compilation_so_far
from windtunnel.workloads.classifier.data.loading.feeds import HostFeed
from windtunnel.workloads.classifier.training.trainer import Trainer


def switch_evidence(trainer: Trainer) -> SwitchEvidence:
    on_gpu, graph, objective = trainer.ranks.on_gpu, trainer.graph, trainer.objective
    host = trainer.feed if isinstance(trainer.feed, HostFeed) else None
    compiled = compilation_so_far() if trainer.compilation else None
    has_tf32 = on_gpu and torch.cuda.get_device_capability() >= (8, 0)
    fused = bool(trainer.update.optimizer.defaults["fused"])
    return SwitchEvidence(
        dtypes=trainer.dtypes,
        tf32_convolutions=has_tf32 and torch.backends.cudnn.allow_tf32 if on_gpu else None,
        tf32_matmul=has_tf32 and torch.backends.cuda.matmul.allow_tf32 if on_gpu else None,
        cudnn_benchmark=on_gpu and torch.backends.cudnn.benchmark,
        channels_last=is_channels_last(trainer.model),
        data_on_device=host is None,
        num_workers=host.loader.num_workers if host else 0,
        host_batches=host.batches if host else 0,
        pinned_batches=host.pinned if host else 0,
        gpu_decoded_images=host.decoded if host else 0,
        fused_optimizer=fused,
        compiled=compiled is not None and compiled.graphs > 0,
        graph_breaks=compiled.graph_breaks if compiled else None,
        recompiles=compiled.graphs - trainer.compilation.graphs if compiled and trainer.compilation else None,
        cuda_graph=graph is not None and graph.replays > 0,
        optimizer_in_graph=graph is not None and fused,
        graph_replays=graph.replays if graph else 0,
        recomputed_blocks=len(objective.checkpointing.ran) if objective.checkpointing else 0,
        offloaded_bytes=objective.offload.bytes if objective.offload else 0,
        fused_layers=len(objective.fusion.state.ran) if objective.fusion else 0,
    )
