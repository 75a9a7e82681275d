"""benchmarks/published.py: what it keeps of a run, and when that replaces earlier data."""

import shutil
import tarfile

import pytest
from builders import make_machine, make_trial
from programs import ROOT
from published_runs import H100, RESNET

from windtunnel.study.results.folder import write_results
from windtunnel.system.errors import BadInput

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]


def test_the_data_that_the_first_release_kept_opens_whole(parts, tmp_path):
    with tarfile.open(ROOT / "tests/formats/format-1-published.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    kept = list(parts.kept.read_kept(tmp_path))
    assert len(kept) == len(list((tmp_path / "published").iterdir())) == 19
    assert "0.97× | *unresolved* | brief, 1 round, 2,940 images, earlier size |" in parts.page.page(tmp_path)[0]
    assert parts.script.Costs(kept).of(parts.catalog.study(RESNET, "brief").entries[0]).trial > 0


@pytest.fixture(scope="module")
def jpegs(parts, tmp_path_factory):
    parts.script.write_jpegs(folder := tmp_path_factory.mktemp("jpegs") / "images", 250)
    return folder


def kept_accuracies(parts, plan, docs):
    write_results(docs / "out", plan, [make_trial(variant, 0, 10, 0.931) for variant in plan.variants], [])
    parts.keeping.keep(docs / "out", docs)
    (kept,) = parts.kept.read_kept(docs)
    return kept, [row.accuracy for row in kept.trials]


@pytest.mark.parametrize("made_up", [False, True])
def test_made_up_images_are_kept_as_timing_only(parts, plan_for, tmp_path, jpegs, made_up):
    folder = tmp_path / (parts.catalog.MADE_UP if made_up else "photos")
    shutil.copytree(jpegs, folder)
    plan = plan_for("study=nicka-imagenet-amp", f"data.path={folder}", machine=H100)
    kept, accuracies = kept_accuracies(parts, plan, tmp_path)
    assert (kept.made_up, kept.timing_only, accuracies) == (made_up, made_up, [None if made_up else 0.931] * 2)


def test_a_variant_with_random_weights_keeps_no_accuracy(parts, plan_for, tmp_path):
    plan = plan_for("study=nicka-pretrained-cifar10", "measure.timing_only=true", machine=H100)
    assert kept_accuracies(parts, plan, tmp_path)[1] == [0.931, None]  # nothing was replaced in the first


def test_results_of_another_gpu_do_not_count_as_this_ones(bench, parts, monkeypatch, said):
    bench.run(RESNET, "-Srepeats=1")
    monkeypatch.setattr(parts.script, "probe", lambda: make_machine((9, 0), name="NVIDIA H200"))
    assert len(bench.run(RESNET, "-Srepeats=1")) == 2
    assert "NVIDIA H200" in bench.page
    assert "from another machine. This run has replaced them." in said.text


@pytest.mark.parametrize(
    ("study", "only", "why"),
    [
        ("nicka-batch-size", ["batch_size=128", "batch_size=256"], "tests less of 1 claim"),
        ("nicka-optimizer", ["optim.name=sgd"], "has no trial of `optim.name=adam lr=0.001`"),
    ],
)
def test_a_narrower_run_leaves_the_kept_file_and_says_so(bench, parts, said, study, only, why):
    bench.run(study, "-Srepeats=1")
    before = (file := parts.kept.kept_file(bench.folder, study, "brief")).read_bytes()
    bench.replace_machine()
    assert bench.run(study, "-Srepeats=1", "--again", *(f"--only={words}" for words in only))
    assert file.read_bytes() == before
    assert why in said.text and f"The new results are in {bench.folder / 'out' / study}-brief." in said.text


@pytest.mark.parametrize("why", ["was on a CPU", "had only a slice"])
def test_keep_refuses_a_run_that_stands_for_less(bench, parts, plan_for, tmp_path, why):
    bench.run(RESNET, "-Srepeats=1")
    before = (file := parts.kept.kept_file(tmp_path, RESNET, "brief")).read_bytes()
    plan = plan_for(f"study={RESNET}", machine=make_machine() if "CPU" in why else H100)
    variants = tuple(variant.model_copy(update={"sliced": "slice" in why}) for variant in plan.variants)
    plan = plan.model_copy(update={"variants": variants})
    write_results(tmp_path / "new", plan, [make_trial(variant, 0, 10, 0.9) for variant in variants], [])
    with pytest.raises(BadInput, match=why):
        parts.keeping.keep(tmp_path / "new", tmp_path)
    assert file.read_bytes() == before


def test_a_further_round_may_take_back_a_refutation_by_some_cases(bench):
    words = "nicka-batch-size", "--only=batch_size=128", "--only=batch_size=256"
    bench.seconds = lambda variant, seed: (5 + seed / 100, 20)[seed > 2] if variant == "batch_size=256" else 10
    bench.run(*words, "-Srepeats=3")
    assert "*does not hold here*" in bench.page
    bench.run(*words, "-Srepeats=4")
    assert "*does not hold here*" not in bench.page
