"""Any torchvision or timm models: Windtunnel's rate, GPU memory and cold set-up, against stock PyTorch's ceiling.

    python benchmarks/models.py                       # twelve common models
    python benchmarks/models.py swin_t:64 timm/regnety_016 resnet18:512:32 --also train.compile=true

A model is NAME, NAME:BATCH or NAME:BATCH:PIXELS, by default with 128 images of 224 px. Its run is planned for 20 epochs
of synthetic images in CIFAR-10's shape, which ours augments and enlarges. Every contender starts from empty caches.

First `auto` chooses each model's switches by measurement, as before a trial, with the machine to itself. Our cold
set-up is what a user's first trial waits for: that measuring, and then a set-up with the caches that it has filled.
-S train.compile=false skips the measuring. It is remembered in .windtunnel/benchmarks; delete that to repeat it.

Then each model is set up and timed. Its contenders take turns, and each ratio is taken within a round. --at-once N
saves time by setting up N models side by side, and stops the others while one is timed. That is less exact: sharing the
machine can mislead autotuning, and lengthens every set-up but not `auto`'s measuring.

With --out, repeating a command that was stopped measures only the models that the file lacks. A result in the file
counts only for the same settings, contenders, options, training code and machine.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import psutil
from timing import at_least, chosen, empty_caches, model_settings, need_gpu, plan_of, share_data, spread

from windtunnel.cli.console import plain_errors
from windtunnel.config.resolved import Config
from windtunnel.launch.torchrun import cache_environment
from windtunnel.measure.probe import probe
from windtunnel.study.planning.plan import Plan
from windtunnel.system.environment import bytecode_environment, child_environment
from windtunnel.system.errors import BadInput, WindtunnelError
from windtunnel.system.hashing import hash_json
from windtunnel.system.project import Project
from windtunnel.workloads.classifier import kernel_cache
from windtunnel.workloads.classifier.data.catalog import prepare
from windtunnel.workloads.classifier.job import warm_compile_cache

# The slowest to set up come first.
MODELS = (
    *("efficientnet_b0:96", "timm/efficientnet_b0:96", "densenet121:64", "convnext_tiny:64", "resnet152:128:32"),
    *("resnet50:128", "vit_b_16:70", "vgg16_bn:64", "vgg19:64", "squeezenet1_0:128", "alexnet:128", "resnet18:128:32"),
)
OURS, CEILING, TUTORIAL = "Windtunnel", "stock ceiling", "tutorial loop"
SHOWN_SWITCHES = ("fused_kernels", "compile", "cudnn_benchmark")
LEAST_RATE, MEAN_RATE, MEAN_SETUP = 1.0, 1.15, 0.5  # the targets, as ratios to the ceiling


@dataclass
class Result:
    model: str
    contender: str
    key: str = ""  # of all that decides the figures of this model's contenders
    switches: str = ""  # those of SHOWN_SWITCHES that were on
    rates: list[float] = field(default_factory=list)  # images a second, in each round
    gpu_mib: float = 0.0  # that PyTorch keeps reserved, ours with its data
    data_mib: float = 0.0  # of the images that it keeps on the GPU
    setup_seconds: float = 0.0  # from the process's start to its first timed step
    measuring_seconds: float = 0.0  # that `auto` took before that, also if it remembers them from an earlier command
    kernels: list[tuple[str, float, float]] = field(default_factory=list)  # name, calls and milliseconds in a step
    error: str | None = None


class Entry(NamedTuple):
    """A contender, before it has run."""

    result: Result
    config: Config
    measured_in: Project | None = None  # has the caches that `auto`'s measuring filled
    record: Path | None = None  # of the warm-up, among those caches

    def caches(self, empty: Path) -> dict[str, str]:
        """Return the variables for its caches, which hold what a first trial finds in them."""
        found, train, project = empty_caches(empty), self.config.train, self.measured_in
        if project is None:
            return found
        found |= cuda_cache(project)
        if train.compile_cache == "warm":
            found |= cache_environment(warm_compile_cache(project))
        elif train.has_own_kernels:
            kernel_cache.remove_torch_compiles(project)
            found["TRITON_CACHE_DIR"] = str(kernel_cache.folder(project))
        return found


Entries = list[Entry]  # of one model


class Contender:
    """A process of contender.py."""

    def __init__(self, entry: Entry, caches: Path) -> None:
        self.result, self._log = replace(entry.result, rates=[]), caches / "log.txt"
        own = entry.caches(caches) | bytecode_environment(Project.here())
        program = Path(__file__).with_name("contender.py")
        self._began, self.stopped_seconds = time.monotonic(), 0.0
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, program, self.result.contender, entry.config.model_dump_json(), entry.record or ""],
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
    def started(self, entry: Entry) -> Iterator[Contender]:
        with TemporaryDirectory(ignore_cleanup_errors=True) as caches:
            with self._lock:
                if self.closed:
                    raise KeyboardInterrupt
                self._running.append(contender := Contender(entry, Path(caches)))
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


def plans_of(model: str, options: argparse.Namespace) -> dict[str, Plan]:
    """Plan each of our contenders."""
    extras = {OURS: ""} | {f"{OURS}, {extra}": extra for extra in options.also}
    usual = [*model_settings(model), "train.epochs=20", *options.overrides]
    return {name: plan_of([*usual, *extra.split()]) for name, extra in extras.items()}


def _identity(plan: Plan) -> list[object]:
    (variant,) = plan.variants
    machine = plan.machine.model_dump(mode="json")
    return [variant.config.key_fields(), variant.measured, variant.code_digest, plan.copies, machine]


def key_of(model: str, plans: dict[str, Plan], options: argparse.Namespace) -> str:
    """A model's contenders share one key, because their ratios are taken within a round."""
    how = {name: value for name, value in vars(options).items() if name not in ("models", "out", "overrides")}
    return hash_json([model, {name: _identity(plan) for name, plan in plans.items()}, how])[:20]


def cuda_cache(project: Project) -> dict[str, str]:
    return {"CUDA_CACHE_PATH": str(project.state / "cache" / "cuda")}


def chosen_from_cold(plan: Plan, name: str) -> tuple[Plan, Project]:
    """Let `auto` measure in a state of its own, where no other model or earlier run has compiled anything."""
    here = Project.here()
    project = Project(here.folder, here.state / "benchmarks" / hash_json([name, _identity(plan)])[:20])
    if not (finished := project.home / "finished").exists():
        shutil.rmtree(project.home, ignore_errors=True)  # a launch that was stopped has filled caches in no one's time
        share_data(here, project)
        (project.state / "cache").mkdir()
        if (bytecode := here.state / "cache" / "bytecode").exists():  # which the peers have too
            (project.state / "cache" / "bytecode").symlink_to(bytecode)
    with patch.dict(os.environ, cuda_cache(project)):
        plan = chosen(plan, project)
    if plan.variants[0].choice:
        finished.touch()
    return plan, project


def entries_of(model: str, plans: dict[str, Plan], options: argparse.Namespace) -> Entries:
    """The peers take the model, the batch size and the resolution from our config."""
    entries, key = [], key_of(model, plans, options)
    for name, plan in plans.items():
        plan, project = chosen_from_cold(plan, f"{model}, {name}") if plan.variants[0].measured else (plan, None)
        (variant,) = plan.variants
        config, result = variant.config_as(Config), Result(model, name, key)
        info = prepare(config.data.source, Project.here()).info
        result.switches = " ".join(switch for switch in SHOWN_SWITCHES if getattr(config.train, switch)) or "none"
        if config.train.data_on_device:
            result.data_mib = (info.train + info.test) * info.size**2 * 3 / 2**20
        if variant.choice and project:
            result.measuring_seconds = variant.choice.seconds
            record = kernel_cache.warm_up_record(project, config, variant.code_digest, info.digest, plan.machine)
            entries.append(Entry(result, config, project, record))
        else:
            entries.append(Entry(result, config))
    peers = {CEILING: not options.no_ceiling, TUTORIAL: options.tutorial}
    return entries + [Entry(Result(model, peer, key), entries[0].config) for peer, wanted in peers.items() if wanted]


def measure(entries: Entries, everyone: Contenders, options: argparse.Namespace) -> list[Result]:
    with ExitStack() as stack:
        contenders = [stack.enter_context(everyone.started(entry)) for entry in entries]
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
    return [contender.result for contender in contenders]


def peer_of(result: Result, name: str, results: list[Result]) -> Result | None:
    """Return the peer's result on the same model, if `result` is one of ours and neither has failed."""
    if result.error or not result.contender.startswith(OURS):
        return None
    return next((one for one in results if (one.model, one.contender, one.error) == (result.model, name, None)), None)


def describe(result: Result, results: list[Result]) -> str:
    title = f"{result.model}, {result.contender}" + (f" [{result.switches}]" if result.switches else "")
    if result.error:
        return f"{title} failed:\n{result.error}"
    lines = [
        f"{title}: {spread(result.rates, ',.0f')} images/s, {result.gpu_mib:,.0f} MiB, "
        f"{result.setup_seconds:.1f} s of set-up"
    ]
    if result.measuring_seconds:
        lines[0] += f", after {result.measuring_seconds:.1f} s of `auto`'s measuring, which filled its caches"
    for name in (CEILING, TUTORIAL):
        if peer := peer_of(result, name, results):
            lines.append(f"    {spread(np.divide(result.rates, peer.rates).tolist(), '.3f')} x the {name}")
    lines += [f"    {ms:8.3f} ms {calls:5.0f} x {name[:150]}" for name, calls, ms in result.kernels]
    return "\n".join(lines)


def print_targets(name: str, results: list[Result]) -> None:
    """Over the models for which both this contender and the ceiling have a result."""
    pairs = [(one, peer) for one in results if one.contender == name and (peer := peer_of(one, CEILING, results))]
    if not pairs:
        return
    rates = {one.model: float(np.median(np.divide(one.rates, peer.rates))) for one, peer in pairs}
    memory = {one.model: one.gpu_mib / (peer.gpu_mib + one.data_mib) for one, peer in pairs}
    slowest, largest = min(rates, key=rates.__getitem__), max(memory, key=memory.__getitem__)
    mean = statistics.geometric_mean
    setup = mean((one.measuring_seconds + one.setup_seconds) / peer.setup_seconds for one, peer in pairs)
    print(
        f"{name} over the {CEILING}, on {len(pairs)} models, with geometric means:",
        f"    lowest rate {rates[slowest]:.3f} ({slowest}); the target is at least {LEAST_RATE}",
        f"    mean rate {mean(rates.values()):.3f}; the target is at least {MEAN_RATE}",
        f"    most memory {memory[largest]:.3f} ({largest}), with our data added to theirs; the target is at most 1",
        f"    mean cold set-up {setup:.2f}, with any measuring by `auto`; the target is at most {MEAN_SETUP}",
        sep="\n",
    )


def read_finished(file: Path | None, keys: Collection[str]) -> list[Result]:
    try:
        lines = file.read_text().splitlines() if file and file.exists() else []
        stored = [Result(**json.loads(line)) for line in lines if line.strip()]
    except (ValueError, TypeError) as error:
        raise BadInput(f"--out: {file} has a line that is not a result. Remove it, or name another file.") from error
    if others := [result for result in stored if result.key not in keys]:
        print(f"Results in {file} that are of other models, settings, code or machines, and not used: {len(others)}.")
    return [result for result in stored if result.key in keys]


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
    parser.add_argument("--at-once", type=at_least(1), default=1, metavar="N", help="models set up side by side")
    parser.add_argument("--out", type=Path, metavar="FILE", help="keeps each result, as a line of JSON")
    options = parser.parse_args()
    need_gpu()
    machine = probe()
    print(f"{machine.gpus[0].name}, torch {machine.libraries['torch']}: median (range) of the rounds", flush=True)
    plans = {model: plans_of(model, options) for model in options.models}
    keys = {model: key_of(model, own, options) for model, own in plans.items()}
    everyone, results, writing = Contenders(), read_finished(options.out, keys.values()), threading.Lock()
    for result in results:
        print(describe(result, results))
    finished = {result.model for result in results}
    planned = [entries_of(model, own, options) for model, own in plans.items() if model not in finished]

    def run(entries: Entries, may_wait: bool = True) -> Entries | None:
        """Return the entries if the GPU's memory ran out beside other models, so that they can run again alone."""
        found = measure(entries, everyone, options)
        if everyone.closed:
            return None
        if may_wait and options.at_once > 1 and any("out of memory" in (result.error or "") for result in found):
            return entries
        with writing:
            results.extend(found)
            print("\n".join(describe(result, found) for result in found), flush=True)
            if options.out and not any(result.error for result in found):
                with options.out.open("a") as file:
                    file.writelines(json.dumps(asdict(result)) + "\n" for result in found)
        return None

    with ThreadPoolExecutor(options.at_once) as pool:
        try:
            pending = [pool.submit(run, entries) for entries in planned]
            for entries in list(filter(None, (future.result() for future in as_completed(pending)))):
                run(entries, may_wait=False)
        finally:
            everyone.close()
    for name in dict.fromkeys(result.contender for result in results):
        print_targets(name, results)
    if failed := [f"{result.model} ({result.contender})" for result in results if result.error]:
        raise WindtunnelError(f"These failed, for the reasons above: {', '.join(failed)}.")


if __name__ == "__main__":
    with plain_errors():
        main()
