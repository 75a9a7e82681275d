"""What the GPU benchmarks say when they can't run."""

import sys

import pytest
from programs import ROOT, call

pytestmark = pytest.mark.preloaded


def refusal(folder, command):
    name, *words = command.split()
    return call(folder, sys.executable, ROOT / "benchmarks" / f"{name}.py", *words, status=2)


@pytest.mark.parametrize(
    "command", ["records sprint94", "models", "auto", "startup", "recipes", "jpegs photos", "overhead", "bottlenecks"]
)
def test_without_a_gpu_nothing_is_downloaded_or_written(tmp_path, command):
    assert "needs an NVIDIA GPU" in refusal(tmp_path, command)
    assert list(tmp_path.iterdir()) == []


def test_an_empty_folder_of_jpegs_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "photos").mkdir()
    assert "one that does not exist yet" in refusal(tmp_path, "jpegs photos --rounds 0")


def test_one_run_is_refused_since_it_has_no_deviation(tmp_path):
    assert "--runs: must be at least 2" in refusal(tmp_path, "records sprint94 --runs 1")
