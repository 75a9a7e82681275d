"""Fixtures that run benchmarks/published.py with made-up launches."""

import logging
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
from builders import make_machine, make_trial
from programs import ROOT
from report.samples import profile_of

from windtunnel.pipeline import stages
from windtunnel.study.store.records import Measurement, ProfileMeasurement
from windtunnel.system.project import Project
from windtunnel.workloads.classifier.workload import ClassifierWorkload

H100 = make_machine((9, 0))
RESNET = "nokhwal-resnet50-cifar10"
OFF, ON = "amp=off accumulation=1 pin_memory=false", "amp=fp16 accumulation=2 pin_memory=true"


@pytest.fixture(scope="module")
def parts():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        names = ("catalog", "keeping", "kept", "page", "remarks", "untested", "verdicts", "work")
        modules = {name: import_module(f"replication.{name}") for name in names}
        return SimpleNamespace(script=import_module("published"), **modules)


class Bench:
    """Runs the script with the real planner, store and results folders, but made-up launches and a made-up clock."""

    def __init__(self, parts, folder, patch):
        self.parts, self.folder, self.patch = parts, folder, patch
        self.launches, self.clock = [], 0.0
        self.seconds = lambda variant, seed: 13.0
        self.replace_machine()

    def replace_machine(self):
        """No stored trial is reused after this."""
        self.label = f"{self.folder.name}-{len(self.launches)}"

    def train(self, request):
        variant, seconds = request.variant, self.seconds(request.variant.name, request.seed)
        self.launches.append((variant.name, request.seed, request.first_epochs))
        trial = make_trial(variant, request.seed, seconds or 1, 0.931, status="ok" if seconds else "failed")
        epochs = trial.epochs[: request.first_epochs]
        self.clock += epochs[-1].elapsed
        return Measurement(**{key: getattr(trial, key) for key in Measurement.model_fields} | {"epochs": epochs})

    def profile(self, request):
        self.launches.append((request.variant.name, "profile", None))
        profile = profile_of(make_trial(request.variant), request.variant, 1, 0, 9, 0, 0)
        return ProfileMeasurement(status="ok", step=profile.step, diagnosis=profile.diagnosis)

    def run(self, *words):
        """Return the launches of this command."""
        before = len(self.launches)
        common = [
            "--docs",
            self.folder,
            "--out",
            self.folder / "out",
            "--no-report",
            "-S",
            f"measure.fresh={self.label}",
        ]
        self.patch.setattr(sys, "argv", ["published.py", "run", *words, *map(str, common)])
        self.parts.script.main()
        return self.launches[before:]

    @property
    def page(self):
        return " ".join(self.parts.page.page(self.folder)[0].split())


@pytest.fixture
def bench(parts, planning_project, tmp_path, monkeypatch):
    bench = Bench(parts, tmp_path, monkeypatch)
    monkeypatch.setenv("WINDTUNNEL_DEFER_TRACKING", "1")
    monkeypatch.setattr(Project, "here", lambda: planning_project)
    monkeypatch.setattr(parts.script, "probe", lambda: H100)
    monkeypatch.setattr("replication.measuring.time", SimpleNamespace(monotonic=lambda: bench.clock))
    monkeypatch.setattr(stages, "download", lambda *_: None)
    monkeypatch.setattr(ClassifierWorkload, "data_digest", lambda *_: "da7a")
    monkeypatch.setattr(ClassifierWorkload, "run", lambda _, request: bench.train(request))
    monkeypatch.setattr(ClassifierWorkload, "profile", lambda _, request: bench.profile(request))
    return bench


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("windtunnel"), "propagate", True)
    return caplog
