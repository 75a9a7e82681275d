"""What benchmarks/models.py reuses and what its contenders find cached, with made-up launches."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from builders import make_machine

from windtunnel.system.errors import BadInput

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]
UNMEASURED = "-Strain.compile=false"


@pytest.fixture
def run(benchmark, made_up_gpu, planning_project, tmp_path, monkeypatch):
    """Returns each contender that the command timed, with the names of the files in its caches."""
    models, timed = benchmark("models"), []
    shutil.rmtree(planning_project.state / "benchmarks", ignore_errors=True)

    def measure(entries, *_):
        for entry in entries:
            folders = map(Path, entry.caches(tmp_path / "empty").values())
            timed.append((entry.result, {file.name for one in folders for file in one.rglob("*") if file.is_file()}))
        return [replace(entry.result, rates=[100.0], gpu_mib=1.0, setup_seconds=10.0) for entry in entries]

    def command(*words):
        timed.clear()
        usual = ["resnet18:8:32", *words, "-Sdata.name=digits", f"--out={tmp_path / 'out.jsonl'}"]
        monkeypatch.setattr(sys, "argv", ["models.py", *usual])
        models.main()
        return timed.copy()

    monkeypatch.setattr(models, "probe", lambda: made_up_gpu.machine)
    monkeypatch.setattr(models, "measure", measure)
    return command


@pytest.mark.parametrize("change", ["-Strain.amp=fp16", "--also=train.amp=fp16", "--tutorial", "--at-once=4", "GPU"])
def test_a_stored_result_counts_only_for_the_same_measurement(run, made_up_gpu, capsys, change):
    assert run(UNMEASURED)
    assert not run(UNMEASURED)
    if change == "GPU":
        made_up_gpu.machine = make_machine((9, 0), name="NVIDIA H200")
    capsys.readouterr()
    assert run(UNMEASURED, *[change] * (change != "GPU"))
    assert capsys.readouterr().out.count("resnet18:8:32, stock ceiling") == 1


def test_a_file_that_holds_something_else_is_refused(run, tmp_path):
    (tmp_path / "out.jsonl").write_text('{"model": "resn')
    with pytest.raises(BadInput, match="not a result"):
        run(UNMEASURED)


def test_the_cold_set_up_of_each_model_compiles_our_kernels_once(run, made_up_gpu, capsys):
    timed = run("resnet18:008:32", "--at-once=1")
    (first, ours), (_, ceilings), (second, _), _ = timed
    assert "compile" in first.switches
    assert (ours, ceilings) == ({"norm.cubin", "conv"}, set())
    assert first.measuring_seconds == second.measuring_seconds
    assert f"mean cold set-up {(first.measuring_seconds + 10) / 10:.2f}," in capsys.readouterr().out

    launches = made_up_gpu.launches
    assert run("--rounds=2")[0][0].measuring_seconds == first.measuring_seconds
    assert made_up_gpu.launches == launches


def test_without_measuring_our_caches_are_empty(run):
    assert [(result.measuring_seconds, files) for result, files in run(UNMEASURED)] == [(0, set())] * 2
