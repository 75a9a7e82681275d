import ast
import json
from pathlib import Path

import pytest
from observed_runs import observe, write

from windtunnel.workloads.script import injected
from windtunnel.workloads.script.injection import BOOT

STATE = "import sys; print([sorted(sys.modules), sys.path])"


def test_a_python_without_torch_sees_nothing_of_ours_and_runs_its_own_sitecustomize(tmp_path):
    (tmp_path / "site").mkdir()
    write(tmp_path / "site", sitecustomize="print('theirs ran'); OWNER = 'they'")
    code = f"import sitecustomize; print(sitecustomize.OWNER); {STATE}"
    run = observe(tmp_path, "python", "-c", code, variables={"PYTHONPATH": str(tmp_path / "site")})
    first, second, state = run.output.splitlines()
    modules, path = ast.literal_eval(state)
    assert (first, second, run.observations) == ("theirs ran", "they", [])
    assert not {"windtunnel", "torch"} & set(modules)
    assert str(BOOT) not in path


@pytest.mark.slow
def test_observing_needs_only_torch_and_survives_a_broken_sitecustomize(tmp_path):
    """The script's environment has none of our dependencies, Windtunnel included: importing one fails."""
    theirs = """
        import sys

        class Missing:
            def find_spec(self, name, path=None, target=None):
                if name in ("windtunnel", "numpy", "pydantic", "psutil", "pynvml", "typer", "rich", "mlflow", "dvc"):
                    raise ModuleNotFoundError(f"No module named {name!r}", name=name)

        sys.meta_path.insert(0, Missing())
        import a_module_that_is_missing
    """
    script = """
        import importlib.util, json, sys

        assert importlib.util.find_spec("torch")  # as libraries ask before they import it
        import sibling, torch

        torch.ones(1, requires_grad=True).sum().backward()
        ours = {name for name in sys.modules if name.startswith("windtunnel.") and "workloads" not in name}
        print(json.dumps([sorted(ours), type(torch.__loader__).__name__, "torch._dynamo" in sys.modules]))
        sys.exit(7)
    """
    (tmp_path / "site").mkdir()
    write(tmp_path / "site", sitecustomize=theirs)
    write(tmp_path, train=script, sibling="")
    run = observe(tmp_path, "python", "train.py", status=7, seed=1, variables={"PYTHONPATH": str(tmp_path / "site")})
    assert "a_module_that_is_missing" in run.output  # as Python reports it without us
    shared = ["windtunnel.speedups", "windtunnel.speedups.outside_dynamo"]
    assert json.loads(run.output.splitlines()[-1]) == [shared, "SourceFileLoader", False]
    assert [(one.steps, one.problems) for one in run.observations] == [(1, ())]


def test_a_torch_that_cannot_be_observed_is_reported_and_the_script_runs(tmp_path):
    write(tmp_path, torch="__version__ = '0.4'", train="import torch; print('trained')")
    run = observe(tmp_path, "python", "train.py")
    assert run.output.startswith("Windtunnel can't observe this process, which runs as written")
    assert run.output.endswith("trained\n")


@pytest.mark.parametrize("file", sorted(Path(injected.__file__).parent.rglob("*.py")), ids=lambda file: file.name)
def test_older_pythons_can_parse_the_injected_code(file):
    assert ast.parse(file.read_text(), feature_version=(3, 7) if file.parent == BOOT else (3, 10))
