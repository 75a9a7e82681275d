"""benchmarks/published.py: what it measures, and the page that it writes."""

import logging
import shlex
import shutil
import sys
import tarfile
from importlib import import_module
from types import SimpleNamespace

import pytest
from builders import make_machine, make_trial
from programs import ROOT
from report.samples import profile_of

from windtunnel.pipeline import stages
from windtunnel.study.claims.claim import SCORES, TIMED_IN_TRIALS
from windtunnel.study.claims.evidence import FEWEST_BATCHES
from windtunnel.study.results.folder import write_results
from windtunnel.study.store.records import Measurement, ProfileMeasurement
from windtunnel.system.errors import BadInput, WindtunnelError
from windtunnel.system.project import Project
from windtunnel.workloads.classifier.workload import ClassifierWorkload

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]
H100 = make_machine((9, 0))
RESNET = "nokhwal-resnet50-cifar10"
OFF, ON = "amp=off accumulation=1 pin_memory=false", "amp=fp16 accumulation=2 pin_memory=true"


@pytest.fixture(scope="module")
def parts():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        names = ("catalog", "keeping", "kept", "page", "untested", "verdicts", "work")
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


def test_the_page_is_what_the_committed_data_generates(parts):
    text, charts = parts.page.page(ROOT / "docs")
    assert (ROOT / "docs" / "published.md").read_text() == text
    names = {f"{name}.{scale}.json" for name in parts.catalog.published() for scale in ("brief", "full")}
    assert {path.name for path in (ROOT / "docs" / "published").glob("*")} - names == {f"{c.name}.png" for c in charts}


def test_the_data_that_the_first_release_kept_opens_whole(parts, tmp_path):
    with tarfile.open(ROOT / "tests/formats/format-1-published.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    kept = list(parts.kept.read_kept(tmp_path))
    assert len(kept) == len(list((tmp_path / "published").iterdir())) == 19
    assert "0.97× | *unresolved* | brief, 1 round, 2,940 images, earlier size |" in parts.page.page(tmp_path)[0]
    assert parts.script.Costs(kept).of(parts.catalog.study(RESNET, "brief").entries[0]).trial > 0


def test_the_brief_scale_can_test_every_ratio_that_one_gpu_can(parts):
    catalog = parts.catalog
    for name, full in catalog.published().items():
        brief = {entry.name: entry for entry in catalog.study(catalog.sized_for_made_up(name), "brief").entries}
        one_gpu = {entry.name for entry in full.entries if catalog.gpus_for(entry) == 1}
        for claim in full.claims:
            if claim.compares and claim.figure not in SCORES and one_gpu.issuperset(claim.variants):
                assert brief.keys() >= set(claim.variants), claim.text
                for entry in map(brief.get, claim.variants if claim.figure in TIMED_IN_TRIALS else ()):
                    batches, left = divmod(catalog.images_for(entry), entry.overrides["train.batch_size"])
                    assert batches >= FEWEST_BATCHES and left == 0, (name, entry.name)
                    assert batches % entry.overrides["train.accumulation"] == 0, (name, entry.name)


def test_a_study_is_measured_in_pieces_on_two_machines_without_a_repeated_launch(bench, capsys):
    bench.seconds = lambda variant, seed: (15 if variant == OFF else 10) + seed / 100
    assert bench.run(RESNET, "--dry") == []
    assert "6 trials in 3 rounds, about" in capsys.readouterr().out
    assert bench.run(RESNET, "--minutes", "0.75") == [(OFF, 0, None), (ON, 0, None)]
    assert f"Still to do: {RESNET}." in capsys.readouterr().out
    assert "too few rounds yet to say whether it pays to turn all three on for ResNet-50" in bench.page
    bench.replace_machine()
    assert [launch[:2] for launch in bench.run(RESNET)] == [(ON, 1), (OFF, 1), (ON, 2), (OFF, 2)]
    assert "It **pays** to turn all three on for ResNet-50 on CIFAR-10 (1.50×)." in bench.page
    assert "*does not hold here* | brief, 3 rounds, 12,800 images |" in bench.page
    shutil.rmtree(bench.folder / "out")
    assert bench.run(RESNET) == []


@pytest.mark.parametrize(
    ("ratios", "rounds", "words"),
    [
        ((3.0, 3.25, 2.9, 3.0, 3.0), 4, "*does not hold here* | brief, 4 rounds"),
        # Intervals that made no allowance for the repeated looks would decide this one after four rounds.
        ((3.0, 3.5, 2.75, 3.0, 3.0), 5, "| brief, 5 rounds"),
        ((1.0, 3.0, 1.0, 3.0, 1.0), 5, "The intervals are too wide"),
    ],
)
def test_an_unresolved_claim_gets_up_to_five_rounds(bench, ratios, rounds, words):
    bench.seconds = lambda variant, seed: 10 * ratios[seed] if variant == OFF else 10
    assert len(bench.run(RESNET)) == 2 * rounds
    assert words in bench.page


@pytest.mark.parametrize(("ratios", "rounds"), [((1.0, 1.002, 0.998), 3), ((1.0, 1.01, 0.99, 1.0), 4)])
def test_a_refuted_claim_gets_further_rounds_until_it_is_clear_whether_its_advice_pays(bench, ratios, rounds):
    bench.seconds = lambda variant, seed: 10 * ratios[seed] if variant == OFF else 10
    assert len(bench.run(RESNET)) == 2 * rounds  # either case refutes the published 1.87 in three
    assert "It **does not pay** to turn all three on for ResNet-50 on CIFAR-10 (1.00×)." in bench.page


def test_a_round_longer_than_a_command_is_split_and_then_timed_together(bench):
    bench.seconds = lambda variant, seed: 420 if variant == OFF else 420 / 1.87
    words = RESNET, "--scale=full", "--minutes=9", "--only", OFF, "--only", ON, "-Srepeats=1"
    words += "-Smeasure.profile=false", "-Smeasure.warm_up=false"
    assert bench.run(*words) == [(OFF, 0, None)]
    assert not (bench.folder / "published").exists()
    bench.replace_machine()
    assert bench.run(*words) == [(OFF, 0, None)]
    assert bench.run(*words) == [(OFF, 0, 2), (ON, 0, None)]
    assert "| ResNet-50, on | 1 | 93.00% | 93.10% | 0.46 h | 225 s |" in bench.page
    assert "steady images/s 1.87× | *unresolved* | full, 1 round" in bench.page


def test_a_failed_trial_is_not_kept_and_is_tried_again(bench):
    bench.seconds = lambda variant, seed: 10 * (variant == OFF)
    with pytest.raises(WindtunnelError, match=f"did not finish: {RESNET}"):
        bench.run(RESNET, "-Srepeats=1")
    assert not (bench.folder / "published").exists()
    bench.seconds = lambda variant, seed: 10
    assert bench.run(RESNET, "-Srepeats=1")[-1] == (ON, 0, None)


def test_results_of_other_code_are_moved_aside_and_not_pooled(bench, monkeypatch):
    bench.run(RESNET, "-Srepeats=1")
    monkeypatch.setattr(ClassifierWorkload, "data_digest", lambda *_: "0the4")
    assert [seed for _, seed, _ in bench.run(RESNET, "-Srepeats=2")] == [0, 0, 1, 1]
    assert (bench.folder / "out" / "earlier" / f"{RESNET}-brief-1" / "plan.json").exists()


def test_only_the_share_of_the_ceiling_is_profiled_in_every_round(parts):
    def launches(name, **options):
        work = parts.work.Work(parts.catalog.study(name, "brief"), gpus=1, **options)
        return [(len(one.trials), len(one.profiles)) for one in work.remaining(parts.work.Progress())]

    assert launches("watkins-resnet50-cifar10") == [(4, 4), (3, 4), (3, 4)]
    assert launches("watkins-resnet50-cifar10", may_profile=False) == [(3, 0)] * 3
    assert launches("iwano-resnet152") == [(6, 6)]
    assert launches("rodriguez-vgg19") == [(2, 0)] * 3


def test_the_full_scale_decides_unless_only_the_brief_one_has_a_verdict(parts, plan_for, tmp_path):
    def page(scale, on_seconds, rounds):
        plan = plan_for(f"study={RESNET}", f"scale={scale}", machine=H100)
        seconds = {OFF: 100, ON: on_seconds}
        trials = [
            make_trial(plan.variant(name), seed, seconds[name] + seed / 10, 0.931)
            for name in seconds
            for seed in range(rounds)
        ]
        write_results(out := tmp_path / f"{scale}{rounds}", plan, trials, [])
        parts.keeping.keep(out, tmp_path)
        return " ".join(parts.page.page(tmp_path)[0].split())

    said = page("brief", 99, 3)
    assert "It **does not pay** to turn all three on for ResNet-50 on CIFAR-10 (1.01×)." in said
    assert "93.10%" not in said
    assert "*does not hold here* | brief, 3 rounds" in page("full", 53, 1)
    said = page("full", 53, 3)
    assert "(1.89×)." in said and "*holds* | full, 3 rounds" in said and "does not hold here" not in said

    plan = plan_for()
    write_results(tmp_path / "other", plan, [make_trial(plan.variants[0])], [])
    with pytest.raises(BadInput, match="not of a published study"):
        parts.keeping.keep(tmp_path / "other", tmp_path)


def test_a_run_of_another_size_is_labelled_and_measured_again(bench, parts):
    bench.run(RESNET, "-Srepeats=1")
    assert "earlier size" not in bench.page
    file = parts.kept.kept_file(bench.folder, RESNET, "brief")
    file.write_text(file.read_text().replace("12800", "12500"))
    assert "12,500 images, earlier size" in bench.page
    shutil.rmtree(bench.folder / "out")
    bench.replace_machine()
    assert len(bench.run(RESNET, "-Srepeats=1")) == 2
    assert "12,800 images |" in bench.page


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


def test_a_variant_that_is_run_again_on_a_new_machine_brings_its_partners(bench):
    bench.run("nicka-batch-size", "--only=batch_size=128", "--only=batch_size=256", "-Srepeats=1")
    bench.replace_machine()
    assert len(bench.run("nicka-batch-size", "-Srepeats=1")) == 4
    assert "in 3 cases | *unresolved*" in bench.page


@pytest.mark.parametrize(
    ("words", "why"), [(["speedups"], "not a published study"), ([RESNET, "--only=tuned"], "leaves no variant")]
)
def test_a_wrong_choice_is_refused_before_anything_runs(bench, words, why):
    with pytest.raises(BadInput, match=why):
        bench.run(*words)


def test_two_rounds_that_decide_nothing_show_no_interval_in_the_findings(bench):
    bench.seconds = lambda variant, seed: 10 + seed * (variant == OFF)
    bench.run(RESNET, "-Srepeats=2")
    assert "too few rounds yet to say whether it pays to turn all three on for ResNet-50 on CIFAR-10." in bench.page


def test_the_variants_of_one_model_run_one_after_another_and_reverse_in_the_next_round(bench):
    names = [name for name, _, _ in bench.run("nicka-loader", "-Srepeats=2")]
    threes = [names[start : start + 3] for start in range(0, 36, 3)]
    assert all(len({name.rpartition("=")[2] for name in three}) == 1 for three in threes)
    assert threes[6:] == [three[::-1] for three in threes[:6]]


def test_a_study_without_a_claim_to_test_runs_only_if_it_is_named(bench, capsys):
    bench.run("--dry")
    listed = capsys.readouterr().out
    assert f"{RESNET}: 6 trials" in listed and "nicka-optimizer" not in listed
    bench.run("nicka-optimizer", "--dry")
    assert "nicka-optimizer: 12 trials" in capsys.readouterr().out


def test_each_command_for_an_untested_claim_trains_all_its_variants(bench, parts, monkeypatch, capsys):
    monkeypatch.setattr(parts.script, "probe", lambda: make_machine(*[(9, 0)] * 8))
    for verdict in parts.verdicts.verdicts([]):
        if not verdict.claim.untestable:
            ((_, _, command),) = parts.untested.rows([verdict])
            bench.run(*shlex.split(command.strip("`")), "--dry")
            assert f"  {verdict.claim.text}" in capsys.readouterr().out.splitlines(), command


def test_one_untested_claim_in_two_studies_counts_twice(parts):
    twins = [one for one in parts.verdicts.verdicts([]) if one.claim.text.startswith("The newer of two clusters")]
    ((claims, _, _),) = parts.untested.rows(twins)
    assert claims.startswith("Nicka: 2 claims, such as")


def test_iwanos_memory_figure_stands_beside_the_peak(parts):
    (kept,) = (one for one in parts.kept.read_kept(ROOT / "docs") if one.study == "iwano-resnet152")
    small, large = (row.peak_gpu_bytes / 2**30 for row in kept.trials if row.variant.startswith("fraction=1.0"))
    page = " ".join(parts.page.page(ROOT / "docs")[0].split())
    assert f"peak GPU memory was {large:.1f} GiB against {small:.2f} GiB" in page


@pytest.mark.parametrize(("one_worker", "is_said"), [(200.0, True), (400.0, False)])
def test_the_page_blames_watkins_workers_only_if_eight_are_slower_than_the_gpu(parts, one_worker, is_said):
    def with_rate(row):
        return row.model_copy(update={"images_per_second": one_worker}) if "num_workers=1" in row.variant else row

    runs = [
        kept.model_copy(update={"trials": tuple(map(with_rate, kept.trials))})
        for kept in parts.kept.read_kept(ROOT / "docs")
    ]
    said = " ".join(import_module("replication.remarks").on_slow_workers(runs))
    assert (f"one worker gave {one_worker:.0f} images/s" in said) == is_said


@pytest.mark.parametrize(("percent", "is_said"), [(50.0, True), (95.0, False), (None, False)])
def test_the_page_blames_the_host_for_resnets_rate_only_if_the_gpu_was_idle(parts, percent, is_said):
    def with_utilization(row):
        return row.model_copy(update={"gpu_utilization_percent": percent if row.variant == ON else 99.0})

    runs = [
        kept.model_copy(update={"trials": tuple(map(with_utilization, kept.trials))})
        for kept in parts.kept.read_kept(ROOT / "docs")
    ]
    said = " ".join(import_module("replication.remarks").on_full_training(runs))
    assert ("GPU utilization was 50% with them on, and 99% with them off." in said) == is_said
    assert ("waits for the host" in said) == is_said


def test_the_full_scale_has_its_own_accuracies_and_the_range_of_its_times(bench):
    bench.seconds = lambda variant, seed: 200 + 50 * seed
    bench.run(RESNET, "-Srepeats=1")
    assert "At full scale" not in bench.page
    bench.run(RESNET, "--scale=full", "--only", OFF, "--only", ON, "-Smeasure.profile=false", "-Smeasure.warm_up=false")
    assert "scored 93.10% with all three on and 93.10% with them off" in bench.page
    assert "In trials of one short epoch, the gain was 1.00×." in bench.page
    assert "| 0.46 h | 250 s (200 s to 300 s) |" in bench.page


def test_a_setting_that_the_study_overrides_is_pointed_out(bench, said):
    bench.run(RESNET, "-Srepeats=1", "-Smodel.name=tiny")
    assert f"You set model.name=tiny, but the study {RESNET} overrides it" in said.text


def test_without_a_gpu_only_the_listing_runs(bench, parts, monkeypatch, capsys):
    bench.run(RESNET, "-Srepeats=1")
    monkeypatch.setattr(parts.script, "probe", make_machine)
    with pytest.raises(BadInput, match="need an NVIDIA GPU"):
        bench.run(RESNET, "--again")
    assert len(bench.launches) == 2
    bench.run(RESNET, "-Srepeats=1", "--dry")
    assert "nothing left to measure" in capsys.readouterr().out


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
