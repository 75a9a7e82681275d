"""Images made with uv, or with PYTHONDONTWRITEBYTECODE set, often hold PyTorch as source alone."""

import os
import py_compile
import sys
from importlib import import_module
from importlib.util import spec_from_file_location
from pathlib import Path

import pytest
from harness import Harness

from windtunnel.config.resolved import ModelConfig
from windtunnel.system import environment
from windtunnel.workloads.classifier.models.facts import model_facts
from windtunnel.workloads.classifier.models.inspection_client import stop_shared_process


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Stands for PyTorch's first file."""
    (file := tmp_path / "torch.py").touch()
    monkeypatch.setattr(environment, "find_spec", lambda name: spec_from_file_location(name, file))
    monkeypatch.setattr(sys, "pycache_prefix", None)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return file


def lend_other_bytecode(cache):
    """Link the libraries' bytecode into the cache, but for the file that the test watches. Compiling it takes long."""
    import_module("torch._dynamo")
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if spec and spec.cached and name != "torch._tensor" and not name.startswith("windtunnel"):
            link = cache / Path(spec.origin).parent.relative_to("/") / Path(spec.cached).name
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.is_symlink():
                link.symlink_to(spec.cached)


@pytest.mark.slow
def test_a_trial_uses_the_bytecode_that_planning_made(project, source):
    def kept(pattern):
        return [file.stat().st_mtime_ns for file in (project.state / "cache" / "bytecode").rglob(pattern)]

    lend_other_bytecode(project.state / "cache" / "bytecode")
    stop_shared_process()
    model_facts(ModelConfig(name="tiny"), 10, 8, project, "1")
    stop_shared_process()
    planned = kept("torch/_tensor.*.pyc")
    assert (len(planned), kept("classifier/training/trainer.*.pyc")) == (1, [])
    Harness(project).torchrun()
    assert (kept("torch/_tensor.*.pyc"), len(kept("classifier/training/trainer.*.pyc"))) == (planned, 1)


def test_bytecode_that_came_with_pytorch_is_used(project, source):
    py_compile.compile(source)
    assert environment.bytecode_environment(project) == {}


def test_a_folder_of_the_users_choice_stays(project, source, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path / "elsewhere"))
    assert environment.bytecode_environment(project) == {}


@pytest.mark.parametrize("writable", [True, False])
def test_python_keeps_its_own_where_it_can(project, source, monkeypatch, writable):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(os, "access", lambda *_: writable)  # root may write anywhere
    assert (environment.bytecode_environment(project) == {}) == writable


@pytest.mark.slow
def test_several_cores_fill_an_empty_cache_before_the_first_import(project, source):
    cache = project.state / "cache" / "bytecode"
    environment.fill_bytecode_cache(project, cores=2)
    assert not cache.exists()
    environment.fill_bytecode_cache(project, cores=4)
    (kept,) = cache.rglob("torch.*.pyc")
    assert not (source.parent / "__pycache__").exists()
    kept.unlink()
    environment.fill_bytecode_cache(project, cores=4)
    assert not kept.exists()
