"""Writes switches out as plain PyTorch: a short training loop in which each switch's lines are marked with its key.

The loop is a function that runs as it stands, and its marked lines are what to paste into a loop of one's own.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_HALF_DTYPES = {"bf16": "torch.bfloat16", "fp16": "torch.float16"}
_WITHOUT_PLAIN_CODE = {
    "fused_kernels": "runs Windtunnel's own kernels. The nearest in PyTorch is model.compile()",
    "gpu_decode": 'runs Windtunnel\'s own loader. The nearest is torchvision.io.decode_jpeg(device="cuda")',
    "activations": "needs torch.utils.checkpoint or torch.autograd.graph.save_on_cpu around the model's blocks",
}


@dataclass(frozen=True)
class Recipe:
    """What the loop needs besides the switches. The defaults stand in for a script's own, which we don't know."""

    optimizer: str = "AdamW"
    optimizer_options: Mapping[str, Any] = field(default_factory=lambda: {"lr": 0.001})
    batch_size: int = 128
    accumulation: int = 1
    remarks: tuple[str, ...] = ("The batch size and the optimiser stand in for your own.",)


def plain_code(switches: Mapping[str, Any], on_gpu: bool, recipe: Recipe | None = None) -> str:
    """Return a module that defines `train`. `switches` holds those that are on, by name: `{"amp": "bf16"}`."""
    recipe = recipe or Recipe()
    remarks = ["Each marked line belongs to a switch.", *recipe.remarks]
    remarks += [f"train.{name} {why}." for name, why in _WITHOUT_PLAIN_CODE.items() if name in switches]
    if not on_gpu:
        switches = {name: value for name, value in switches.items() if name not in ("cuda_graph", "pin_memory")}
    loop = _Loop(switches, "cuda" if on_gpu else "cpu", recipe)
    head = [*(f"# {remark}" for remark in remarks), "import torch", "", ""]
    return "\n".join([*head, "def train(model, dataset, loss_function, epochs):", *loop.lines, ""])


class _Loop:
    def __init__(self, switches: Mapping[str, Any], device: str, recipe: Recipe) -> None:
        self.lines: list[str] = []
        self._on, self._device, self._recipe = switches, device, recipe
        self._amp = switches.get("amp")
        self._add_flags()
        self._add_data()
        self._add_model()
        self._add_steps()

    def _add(self, depth: int, code: str, switch: str | None = None) -> None:
        """Add a line. One that belongs to a switch is left out while that switch is off."""
        if switch is None:
            self.lines.append("    " * depth + code)
        elif switch in self._on:
            self.lines.append(f"{'    ' * depth}{code}  # train.{switch}")

    def _add_flags(self) -> None:
        if self._amp == "tf32":
            self._add(1, "torch.backends.cuda.matmul.allow_tf32 = True", "amp")
        if self._amp == "fp32":
            self._add(1, "torch.backends.cudnn.allow_tf32 = False", "amp")
        self._add(1, "torch.backends.cudnn.benchmark = True", "cudnn_benchmark")

    def _add_data(self) -> None:
        if "data_on_device" in self._on:
            columns = "torch.utils.data.default_collate([dataset[index] for index in range(len(dataset))])"
            self._add(1, f"samples = {columns}")
            self._add(1, f'all_inputs, all_targets = (part.to("{self._device}") for part in samples)', "data_on_device")
            return
        self._add(1, "loader = torch.utils.data.DataLoader(")
        for argument in ("dataset", f"batch_size={self._recipe.batch_size}", "shuffle=True"):
            self._add(2, f"{argument},")
        self._add(2, f"num_workers={self._on.get('num_workers')},", "num_workers")
        self._add(2, "persistent_workers=True,", "num_workers")
        self._add(2, "pin_memory=True,", "pin_memory")
        self._add(2, "drop_last=True,", "cuda_graph")
        self._add(1, ")")

    def _add_model(self) -> None:
        self._add(1, f'model.to("{self._device}").train()')
        self._add(1, "model.to(memory_format=torch.channels_last)", "channels_last")
        if "channels_last" in self._on and self._device == "cuda":
            self._add(1, "# In that layout, a padded average pool gets wrong gradients (pytorch/pytorch#188344).")
            self._add(1, "pool = torch.nn.functional.avg_pool2d", "channels_last")
            contiguous_pool = "lambda input, *args, **kwargs: pool(input.contiguous(), *args, **kwargs)"
            self._add(1, f"torch.nn.functional.avg_pool2d = {contiguous_pool}", "channels_last")
        self._add(1, f"optimizer = torch.optim.{self._recipe.optimizer}(")
        self._add(2, "model.parameters(),")
        for name, value in self._recipe.optimizer_options.items():
            self._add(2, f"{name}={value!r},")
        self._add(2, "fused=True,", "fused_optimizer")
        self._add(1, ")")
        if self._amp == "fp16":
            self._add(1, f'scaler = torch.amp.GradScaler("{self._device}")', "amp")
            if "fused_optimizer" in self._on and self._recipe.optimizer_options.get("momentum"):
                self._add(1, "# If its first step is skipped, fused SGD leaves these uninitialised.")
                self._add(1, "for weight in model.parameters():", "amp")
                self._add(2, 'optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)', "amp")
        self._add(1, "model.compile()", "compile")
        if "cuda_graph" in self._on:
            self._add_graph()

    def _add_graph(self) -> None:
        batch = f"all_inputs[: {self._recipe.batch_size}].clone()"
        batch = batch if "data_on_device" in self._on else 'next(iter(loader))[0].to("cuda")'
        self._add(1, f"example = {batch}", "cuda_graph")
        # A compiled model keeps its call apart from `forward`, which is what PyTorch replaces with the graph.
        self._add(1, "graphed = torch.nn.Sequential(model)", "cuda_graph")
        depth = self._add_autocast(1)
        self._add(
            depth, "torch.cuda.make_graphed_callables(graphed, (example,), allow_unused_input=True)", "cuda_graph"
        )

    def _add_autocast(self, depth: int) -> int:
        """Return the depth of the lines that run under autocast."""
        if self._amp not in _HALF_DTYPES:
            return depth
        cache = ", cache_enabled=False" if "cuda_graph" in self._on else ""
        self._add(depth, f'with torch.autocast("{self._device}", {_HALF_DTYPES[self._amp]}{cache}):', "amp")
        return depth + 1

    def _add_steps(self) -> None:
        is_graphed = "cuda_graph" in self._on
        if self._recipe.accumulation > 1:
            self._add(1, "passes = 0")
            if is_graphed:
                self._add(1, "# Or `.grad` would become the graph's own memory, which the next pass overwrites.")
                self._add(1, "for weight in model.parameters():", "cuda_graph")
                self._add(2, "weight.grad = torch.zeros_like(weight) if weight.requires_grad else None", "cuda_graph")
        self._add(1, "for _ in range(epochs):")
        self._add_batches()
        depth = self._add_autocast(3)
        self._add(
            depth, f"outputs = {'graphed' if is_graphed else 'model'}(inputs)", "cuda_graph" if is_graphed else None
        )
        outputs = "outputs.float()" if self._amp in _HALF_DTYPES else "outputs"
        share = f" / {self._recipe.accumulation}" if self._recipe.accumulation > 1 else ""
        self._add(3, f"loss = loss_function({outputs}, targets){share}")
        scaled = "amp" if self._amp == "fp16" else None
        self._add(3, "scaler.scale(loss).backward()" if scaled else "loss.backward()", scaled)
        if share:
            self._add(3, "passes += 1")
            self._add(3, f"if passes % {self._recipe.accumulation}:")
            self._add(4, "continue")
        for line in ("scaler.step(optimizer)", "scaler.update()") if scaled else ("optimizer.step()",):
            self._add(3, line, scaled)
        self._add(3, "optimizer.zero_grad(set_to_none=False)" if share and is_graphed else "optimizer.zero_grad()")

    def _add_batches(self) -> None:
        size = self._recipe.batch_size
        if "data_on_device" in self._on:
            self._add(2, f'order = torch.randperm(len(dataset), device="{self._device}")', "data_on_device")
            self._add(2, f"order = order[: len(order) // {size} * {size}]", "cuda_graph")
            self._add(2, f"for chosen in order.split({size}):", "data_on_device")
            self._add(3, "inputs, targets = all_inputs[chosen], all_targets[chosen]", "data_on_device")
            return
        self._add(2, "for batch in loader:")
        pinned = "pin_memory" if "pin_memory" in self._on else None
        options = ", non_blocking=True" if pinned else ""
        self._add(3, f'inputs, targets = (part.to("{self._device}"{options}) for part in batch)', pinned)
