import gc
import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings
from preloading import server as fork_server
from programs import PRELOADING

from windtunnel.system.project import Project

ROOT = Path(__file__).parents[1]
SHEETS = Path(os.environ.get("WINDTUNNEL_TEST_CIFAR", ROOT.parent / "shared" / "cifar"))
SLOWEST_FILES = (
    "pipeline/test_dvc.py",
    "cli/test_commands.py",
    "workloads/classifier/models/test_training.py",
    "workloads/classifier/training/test_trainer.py",
    "workloads/script/frameworks/test_frameworks.py",
    "workloads/script/test_workload.py",
    "workloads/script/injected/test_observer.py",
    "workloads/script/graphs/test_compile.py",
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# A user's own server or experiment must not receive the tests' runs.
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "DVC_ROOT", "DVC_EXP_NAME"):
    os.environ.pop(name, None)
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DVC_NO_ANALYTICS": "1"}
# The tests may themselves run in a Slurm job.
for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
    del os.environ[name]
# Tests run side by side, and threads that spin while they wait would starve each other.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OMP_NUM_THREADS": "1"}
# A suite started in the background ignores Ctrl-C, and so would the programs that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


def missing(what):
    """CI must have everything; elsewhere the test is skipped."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_configure(config):
    config.pluginmanager.import_plugin("taking_turns")
    # Before anything imports Triton: without a GPU, the kernels run in its interpreter.
    if not Path("/dev/nvidiactl").exists() or not has_gpu():
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests marked slow, preloaded or browser")
    parser.addoption("--no-preload", action="store_true", help="start every process afresh, without the fork server")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from scanning the libraries' objects, while they are imported and ever after."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def is_slow(item):
    """Starting the fork server or Chromium takes seconds, so the tests that need one count as slow."""
    return any(mark.name in ("slow", "preloaded", "browser") for mark in item.iter_markers())


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if is_slow(item)])
        items[:] = [item for item in items if not is_slow(item)]
    # The slowest files come first, so that no worker is left alone with them at the end.
    places = {ROOT / "tests" / name: place for place, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@cache
def start_fork_server(config):
    stack = ExitStack()
    config.add_cleanup(stack.close)
    return stack.enter_context(fork_server.running())


def is_preloaded(item):
    """Tests on a GPU and of the whole system start their processes as users do."""
    marks = {mark.name for mark in item.iter_markers()}
    is_possible = sys.platform == "linux" and not item.config.getoption("--no-preload")
    return is_possible and "preloaded" in marks and not marks & {"gpu", "system"}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A hook and not a fixture, because it must also cover the fixtures of a wider scope that the test sets up."""
    with pytest.MonkeyPatch.context() as patch:
        if is_preloaded(item):
            patch.setenv("WINDTUNNEL_TEST_FORK_SERVER", start_fork_server(item.config))
            patch.setenv("PYTHONPATH", PRELOADING, prepend=os.pathsep)
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def default_torch_flags():
    """A trainer sets these for its whole process, where they would change what later tests find."""
    yield
    if torch := sys.modules.get("torch"):
        backends = torch.backends
        backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32 = False, True
        backends.cuda.matmul.fp32_precision = backends.fp32_precision = "none"
        backends.cudnn.benchmark = backends.cudnn.deterministic = False
        if torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(False)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, tmp_path)


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """For the kernels. A process either compiles or interprets them, so each machine runs one of the two."""
    import torch

    torch.manual_seed(0)
    if request.param == "gpu":
        return torch.device("cuda")
    if has_gpu():
        pytest.skip("the kernels are compiled here")
    import triton_interpreter

    triton_interpreter.speed_up(monkeypatch)
    return torch.device("cpu")


@pytest.fixture
def quick_imports(monkeypatch):
    """For a script that must start afresh: its Python imports torch with the garbage collector all but off."""
    monkeypatch.setenv("PYTHONPATH", PRELOADING, prepend=os.pathsep)


@pytest.fixture
def narrow_heads(monkeypatch):
    """VGG and AlexNet get hidden layers of 256 units. With 4,096 those have most of the weights, and take seconds."""
    from torch import nn

    def narrow(layer, *features, build=nn.Linear.__init__, **options):
        build(layer, *(256 if count == 4096 else count for count in features), **options)

    monkeypatch.setattr(nn.Linear, "__init__", narrow)


@pytest.fixture
def plain_host(monkeypatch):
    """Hides that the tests may run in the container, and the user's git settings."""
    for name in [
        name for name in os.environ if name.startswith(("APPTAINER_", "SINGULARITY_", "GIT_AUTHOR", "GIT_COMM"))
    ]:
        monkeypatch.delenv(name)
    for name in ("IN_CONTAINER", "IMAGE", "CUDA", "MOUNTS", "DEFER_TRACKING"):
        monkeypatch.delenv(f"WINDTUNNEL_{name}", raising=False)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)


@pytest.fixture(scope="session")
def commit():
    """Returns a function that commits all of a folder, in a new repository if need be, and gives the commit."""

    def everything(folder):
        git = ["git", "-c", "user.name=tests", "-c", "user.email=tests", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], ["commit", "--allow-empty", "-m", "All"], ["rev-parse", "HEAD"]):
            done = subprocess.run([*git, *words], cwd=folder, check=True, capture_output=True, text=True)
        return done.stdout.strip()

    return everything


@pytest.fixture(scope="session")
def real_cifar(tmp_path_factory):
    """Returns a function that unpacks a slice of real CIFAR in a layout, once, and gives its folder."""
    if not (SHEETS / "sheets.py").exists():
        missing("real CIFAR sheets: see WINDTUNNEL_TEST_CIFAR in docs/development.md")

    @cache
    def unpack(sheets="cifar10", layout="python", train=500, test=100):
        out = tmp_path_factory.mktemp("cifar")
        options = ["--layout", layout, "--train", str(train), "--test", str(test)]
        subprocess.run([sys.executable, SHEETS / "sheets.py", "unpack", SHEETS / sheets, out, *options], check=True)
        return out

    return unpack


@pytest.fixture
def tune_results(tmp_path_factory):
    """The folder of a real `tune` of the classifier on a GPU, without its report. It compares three batch sizes."""
    folder = tmp_path_factory.mktemp("tune")
    with tarfile.open(ROOT / "tests" / "formats" / "gpu-tune-results.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        missing("Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        yield chromium
        chromium.close()


@pytest.fixture(scope="session")
def harness(tmp_path_factory):
    from harness import Harness

    folder = tmp_path_factory.mktemp("harness")
    return Harness(Project(folder, folder))


@pytest.fixture(autouse=True)
def offline(monkeypatch, request):
    """Every source is a port of ours that refuses, so that no test can reach the real hosts."""
    if request.node.get_closest_marker("hub") or request.node.get_closest_marker("system"):
        yield None
        return
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("WINDTUNNEL_CIFAR_URL", address)
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("WINDTUNNEL_TORCHVISION_URL", address)
        yield address
