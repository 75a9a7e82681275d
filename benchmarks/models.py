"""Any torchvision or timm models: Windtunnel's rate, GPU memory and cold set-up, against stock PyTorch's ceiling.

    python benchmarks/models.py                       # twelve common models
    python benchmarks/models.py swin_t:64 timm/regnety_016 resnet18:512:32 --also train.compile=true

A model is NAME, NAME:BATCH or NAME:BATCH:PIXELS, by default with 128 images of 224 px. Its run is planned for 20 epochs
of synthetic images in CIFAR-10's shape, which ours augments and enlarges. Each contender's process has empty caches.

Several models are set up at once, and all the others are stopped while one is timed. Its contenders take turns, and
each ratio is taken within a round. Sharing the machine lengthens the set-ups and can mislead autotuning, so take exact
figures with --at-once 1.

First `auto` chooses each model's switches by measurement, as before a trial. -S train.compile=false skips that.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
from timing import at_least, chosen, need_gpu, plan_of, spread

from windtunnel.cli.console import plain_errors
from windtunnel.config.resolved import Config
from windtunnel.measure.probe import probe
from windtunnel.system.environment import child_environment
from windtunnel.system.errors import WindtunnelError
from windtunnel.system.project import Project
from windtunnel.workloads.classifier.data.catalog import prepare

# The slowest to set up come first.
MODELS = (
    *("efficientnet_b0:96", "timm/efficientnet_b0:96", "densenet121:64", "convnext_tiny:64", "resnet152:128:32"),
    *("resnet50:128", "vit_b_16:70", "vgg16_bn:64", "vgg19:64", "squeezenet1_0:128", "alexnet:128", "resnet18:128:32"),
)
OURS, CEILING, TUTORIAL = "Windtunnel", "stock ceiling", "tutorial loop"
SHOWN_SWITCHES = ("fused_kernels", "compile", "cudnn_benchmark")


@dataclass
class Result:
    model: str
    contender: str
    switches: str = ""  # those of SHOWN_SWITCHES that were on
    rates: list[float] = field(default_factory=list)  # images a second, in each round
    gpu_mib: float = 0.0  # that PyTorch keeps reserved, ours with its data
    setup_seconds: float = 0.0  # from the process's start to its first timed step
    kernels: list[tuple[str, float, float]] = field(default_factory=list)  # name, calls and milliseconds in a step
    error: str | None = None


class Contender:
    """A process of contender.py."""

    def __init__(self, result: Result, config: Config, caches: Path) -> None:
        self.result, self._log = result, caches / "log.txt"
        own = {"TRITON_CACHE_DIR": str(caches / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor")}
        program = Path(__file__).with_name("contender.py")
        self._began, self.stopped_seconds = time.monotonic(), 0.0
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, program, result.contender, config.model_dump_json()],
                env=child_environment() | own | {"OMP_NUM_THREADS": "2", "PYTHONSAFEPATH": ""},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def wait_until_ready(self) -> None:
        self.result.gpu_mib = self._answer() or 0.0
        self.result.setup_seconds = time.monotonic() - self._began - self.stopped_seconds

    def ask(self, *request: object) -> Any:
        """Return None if the process has failed, which its result then says."""
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self.process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        if line := self.process.stdout.readline():
            return json.loads(line)
        self.result.error = self._log.read_text(errors="replace")[-1500:] or "The process ended without a message."
        return None

    def family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []


class Contenders:
    """All the processes that run, of all models."""

    def __init__(self) -> None:
        self._running: list[Contender] = []
        self._lock, self.closed = threading.Lock(), False

    @contextmanager
    def started(self, result: Result, config: Config) -> Iterator[Contender]:
        with TemporaryDirectory(ignore_cleanup_errors=True) as caches:
            with self._lock:
                if self.closed:
                    raise KeyboardInterrupt
                self._running.append(contender := Contender(result, config, Path(caches)))
            try:
                yield contender
            finally:
                _send(contender.family(), "kill")
                contender.process.wait()
                self._running.remove(contender)

    @contextmanager
    def alone(self, timed: list[Contender]) -> Iterator[None]:
        """Stop all other contenders, and leave that time out of their set-up."""
        with self._lock:
            others = [contender for contender in self._running.copy() if contender not in timed]
            processes, began = [process for other in others for process in other.family()], time.monotonic()
            _send(processes, "suspend")
            try:
                yield
            finally:
                for other in others:
                    other.stopped_seconds += time.monotonic() - began
                _send(processes, "resume")

    def close(self) -> None:
        self.closed = True
        _send([process for contender in self._running.copy() for process in contender.family()], "kill")


def _send(processes: list[psutil.Process], action: str) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            getattr(process, action)()


def configs_of(model: str, options: argparse.Namespace) -> dict[str, Config]:
    """By contender. The peers take the model, the batch size and the resolution from theirs."""
    parts = re.fullmatch(r"(.*?)(?::(\d+))?(?::(\d+))?", model)
    assert parts is not None
    name, batch, side = parts[1], parts[2] or 128, parts[3] or 224
    usual = ["data.name=synthetic", "train.epochs=20", f"model.name={name}", f"train.batch_size={batch}"]
    usual += [f"data.image_size={side}", *options.overrides]
    extras = {OURS: ""} | {f"{OURS}, {extra}": extra for extra in options.also}
    plans = {who: chosen(plan_of([*usual, *extra.split()])) for who, extra in extras.items()}
    configs = {who: plan.variants[0].config_as(Config) for who, plan in plans.items()}
    prepare(configs[OURS].data.source, Project.here())
    peers = {CEILING: not options.no_ceiling, TUTORIAL: options.tutorial}
    return configs | {peer: configs[OURS] for peer, is_wanted in peers.items() if is_wanted}


def measure(model: str, configs: dict[str, Config], everyone: Contenders, options: argparse.Namespace) -> list[Result]:
    results = [Result(model, name) for name in configs]
    with ExitStack() as stack:
        contenders = [stack.enter_context(everyone.started(result, configs[result.contender])) for result in results]
        with ThreadPoolExecutor(len(contenders)) as pool:
            list(pool.map(Contender.wait_until_ready, contenders))
        with everyone.alone(contenders):
            for contender in contenders:
                contender.ask("time", options.seconds)  # finds how many steps take that long
            for number in range(options.rounds):
                for index in np.roll(range(len(contenders)), -number):
                    contenders[index].result.rates.append(contenders[index].ask("time", options.seconds))
        if options.kernels:
            for contender in contenders:
                contender.ask("kernels", 0)  # starts the profiler, which is slow
            with everyone.alone(contenders):
                for contender in contenders:
                    contender.result.kernels = contender.ask("kernels", options.kernels) or []
    for result in results:
        if result.contender.startswith(OURS):
            train = configs[result.contender].train
            result.switches = " ".join(name for name in SHOWN_SWITCHES if getattr(train, name)) or "none"
    return results


def ratios(result: Result, peer: str, results: list[Result]) -> list[float]:
    """In each round. There are none if either has failed."""
    other = next((one for one in results if (one.model, one.contender) == (result.model, peer)), None)
    if other is None or other.error or result.error or not result.contender.startswith(OURS):
        return []
    return np.divide(result.rates, other.rates).tolist()


def describe(result: Result, results: list[Result]) -> str:
    title = f"{result.model}, {result.contender}" + (f" [{result.switches}]" if result.switches else "")
    if result.error:
        return f"{title} failed:\n{result.error}"
    lines = [
        f"{title}: {spread(result.rates, ',.0f')} images/s, {result.gpu_mib:,.0f} MiB, "
        f"{result.setup_seconds:.1f} s of set-up"
    ]
    for peer in (CEILING, TUTORIAL):
        if found := ratios(result, peer, results):
            lines.append(f"    {spread(found, '.3f')} x the {peer}")
    lines += [f"    {ms:8.3f} ms {calls:5.0f} x {name[:150]}" for name, calls, ms in result.kernels]
    return "\n".join(lines)


def print_means(results: list[Result]) -> None:
    """Over the models for which both ours and the ceiling have a result."""
    ceilings = {result.model: result for result in results if result.contender == CEILING}
    for name in dict.fromkeys(result.contender for result in results):
        own = [result for result in results if result.contender == name and ratios(result, CEILING, results)]
        if not own:
            continue
        rates = [statistics.median(ratios(result, CEILING, results)) for result in own]
        memory = statistics.geometric_mean(one.gpu_mib / ceilings[one.model].gpu_mib for one in own)
        setup = statistics.geometric_mean(one.setup_seconds / ceilings[one.model].setup_seconds for one in own)
        print(
            f"{name} over the {CEILING}, geometric means of {len(own)} models: rate "
            f"{statistics.geometric_mean(rates):.3f} (lowest {min(rates):.3f}), memory {memory:.2f}, set-up {setup:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="NAME[:BATCH[:PIXELS]]")
    parser.add_argument("-S", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--also", action="append", default=[], metavar="'KEY=VALUE ...'", help="one more contender")
    parser.add_argument("--no-ceiling", action="store_true", help="leave out the ceiling, which compiles for minutes")
    parser.add_argument("--tutorial", action="store_true", help="add a tutorial's loop in plain PyTorch")
    parser.add_argument("--kernels", type=at_least(0), default=0, metavar="N", help="print the N longest GPU kernels")
    parser.add_argument("--rounds", type=at_least(1), default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of a contender's turn")
    parser.add_argument("--at-once", type=at_least(1), default=4, metavar="N", help="models set up side by side")
    parser.add_argument("--out", type=Path, metavar="FILE", help="append each result to it, as a line of JSON")
    options = parser.parse_args()
    need_gpu()
    machine = probe()
    print(f"{machine.gpus[0].name}, torch {machine.libraries['torch']}: median (range) of the rounds", flush=True)
    everyone, results, writing = Contenders(), list[Result](), threading.Lock()

    def run(model: str, configs: dict[str, Config], may_wait: bool = True) -> tuple[str, dict[str, Config]] | None:
        """Return the arguments if the GPU's memory ran out beside other models, so that it can be run again alone."""
        found = measure(model, configs, everyone, options)
        if everyone.closed:
            return None
        if may_wait and options.at_once > 1 and any("out of memory" in (result.error or "") for result in found):
            return model, configs
        with writing:
            results.extend(found)
            print("\n".join(describe(result, found) for result in found), flush=True)
            if options.out:
                with options.out.open("a") as file:
                    file.writelines(json.dumps(asdict(result)) + "\n" for result in found)
        return None

    with ThreadPoolExecutor(options.at_once) as pool:
        try:
            planned: Iterable[tuple[str, dict[str, Config]]] = ((m, configs_of(m, options)) for m in options.models)
            if not any(key in options.overrides for key in ("train.compile=true", "train.compile=false")):
                planned = list(planned)  # `auto` measures, and must have the machine to itself
            pending = [pool.submit(run, model, configs) for model, configs in planned]
            for model, configs in list(filter(None, (future.result() for future in as_completed(pending)))):
                run(model, configs, may_wait=False)
        finally:
            everyone.close()
    print_means(results)
    if failed := [f"{result.model} ({result.contender})" for result in results if result.error]:
        raise WindtunnelError(f"These failed, for the reasons above: {', '.join(failed)}.")


if __name__ == "__main__":
    with plain_errors():
        main()
