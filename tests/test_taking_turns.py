import os
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import pytest

SUITE = """
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from taking_turns import alone


@pytest.mark.parametrize("number", range(30))
def test_work(number, pytestconfig):
    with alone(pytestconfig) if number % 5 == 2 else nullcontext():
        began = time.monotonic()
        time.sleep(0.03)
        Path(f"{number}.span").write_text(f"{began} {time.monotonic()}")
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 3])
def test_no_test_runs_beside_one_that_asks_to_be_alone(tmp_path, workers):
    (tmp_path / "test_work.py").write_text(SUITE)
    options = ["-p", "xdist.plugin", "-p", "taking_turns", "-n", str(workers), "--basetemp", tmp_path / "temporary"]
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([sys.executable, "-m", "pytest", *options], cwd=tmp_path, env=variables, check=True)
    spans = {int(file.stem): [float(word) for word in file.read_text().split()] for file in tmp_path.glob("*.span")}
    assert len(spans) == 30
    for (one, (began, ended)), (other, (other_began, other_ended)) in combinations(spans.items(), 2):
        if 2 in (one % 5, other % 5):
            assert ended <= other_began or other_ended <= began
