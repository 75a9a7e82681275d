"""NVML is faked at its own functions, with its units and errors."""

import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest

from windtunnel.measure import nvml, sensors
from windtunnel.measure.probe import probe
from windtunnel.measure.sensors import Sensors
from windtunnel.system.environment import child_environment


def card(uuid, name, **readings):
    memory = SimpleNamespace(total=8 * 2**30, used=2**30)
    return {"UUID": f"GPU-{uuid}", "Name": name, "MemoryInfo": memory, "CudaComputeCapability": (8, 0)} | readings


@pytest.fixture
def cards(monkeypatch):
    old = card("aaaa-1", "Old")
    new = card("bbbb-2", "New", PowerUsage=250_000, TotalEnergyConsumption=5_000_000, ComputeRunningProcesses=[])
    new |= {"UtilizationRates": SimpleNamespace(gpu=0), "CurrentClocksThrottleReasons": 0x4}  # the power cap

    def query(field):
        def answer(handle, *_):
            if field not in handle:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return handle[field]

        return answer

    for field in new:
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{field}", query(field))
    library = {"Init": None, "Shutdown": None, "DeviceGetCount": 2, "SystemGetDriverVersion": "580.1"}
    for name, value in library.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda value=value: value)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", [old, new].__getitem__)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return old, new


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=100.0)

    def sleep(seconds):
        now.seconds += seconds

    monkeypatch.setattr(sensors, "time", SimpleNamespace(monotonic=lambda: now.seconds, sleep=sleep))
    return now


@pytest.mark.parametrize(
    ("visible", "names"),
    [("1", ["New"]), ("1, 0", ["New", "Old"]), ("GPU-bb", ["New"]), ("0,7,1", ["Old"]), ("", []), ("-1", [])],
)
def test_nvml_sees_the_gpus_that_cuda_will(cards, monkeypatch, visible, names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with nvml.visible_gpus() as handles:
        assert [nvml.describe(handle).name for handle in handles] == names


@pytest.mark.parametrize(
    ("name", "counts"), [("CUDA_LAUNCH_BLOCKING", True), ("NCCL_P2P_DISABLE", True), ("NCCL_DEBUG", False)]
)
def test_a_variable_that_changes_timings_makes_it_another_machine(monkeypatch, name, counts):
    before = probe()
    monkeypatch.setenv(name, "1")
    assert (probe() != before) == counts


def test_the_probe_is_stable_and_imports_no_torch():
    program = "import sys, windtunnel.measure.probe as p; print(p.probe().model_dump_json(), 'torch' in sys.modules)"
    said = subprocess.check_output([sys.executable, "-c", program], env=child_environment(), text=True)
    assert said == f"{probe().model_dump_json()} False\n"


def test_a_query_that_the_gpu_lacks_is_none_and_a_zero_is_zero(cards):
    old, new = map(nvml.read, cards)
    assert (old.power_watts, old.energy_joules, old.utilization_percent, old.processes, old.too_hot) == (None,) * 5
    assert (new.power_watts, new.energy_joules, new.utilization_percent, new.too_hot) == (250, 5000, 0, False)


def test_only_the_ranks_gpu_is_read_and_its_energy_interpolated(cards, clock):
    reading = Sensors(list(cards))
    reading.restrict_to(["bbbb-2"])  # PyTorch's spelling
    clock.seconds += 2
    cards[1].update(TotalEnergyConsumption=5_600_000, ComputeRunningProcesses=["ours"])
    reading.read()
    assert (reading.energy_until(0.5), reading.energy_until(9)) == (150, 600)
    assert reading.mean("power_watts", sum, 0, 9) == 250
    assert not reading.shared_a_gpu()
    assert not reading.too_hot()


def test_energy_is_unknown_if_one_gpu_cannot_tell(cards, clock):
    reading = Sensors(list(cards))
    clock.seconds += 2
    reading.read()
    assert (reading.energy_until(1), reading.mean("power_watts", sum, 0, 9)) == (None, None)


@pytest.mark.parametrize(("before", "waited"), [(["theirs"], 0), ([], sensors.RELEASE_SECONDS)])
def test_the_wait_for_a_gpus_release_ends_although_another_program_stays(cards, clock, before, waited):
    cards[1]["ComputeRunningProcesses"] = before
    reading = Sensors(list(cards))
    cards[1]["ComputeRunningProcesses"] = ["theirs"]
    reading.wait_until_released()
    assert clock.seconds - reading.began == pytest.approx(waited, abs=0.05)
    assert Sensors(list(cards)).shared_a_gpu()


@pytest.mark.parametrize(("before", "during"), [(["theirs"], []), ([], ["ours", "theirs"])])
def test_another_process_and_heat_are_noticed(cards, before, during):
    cards[1]["ComputeRunningProcesses"] = before
    reading = Sensors(list(cards))
    reading.restrict_to(["bbbb-2"])
    cards[1].update(
        ComputeRunningProcesses=during, CurrentClocksThrottleReasons=pynvml.nvmlClocksThrottleReasonSwThermalSlowdown
    )
    reading.read()
    assert reading.shared_a_gpu()
    assert reading.too_hot()
