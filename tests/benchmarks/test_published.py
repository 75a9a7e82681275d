"""benchmarks/published.py: which trials and profiles it runs."""

import re
import shutil

import pytest
from builders import make_machine
from published_runs import OFF, ON, RESNET

from windtunnel.study.claims.claim import SCORES, TIMED_IN_TRIALS
from windtunnel.study.claims.evidence import FEWEST_BATCHES
from windtunnel.system.errors import BadInput, WindtunnelError
from windtunnel.workloads.classifier.workload import ClassifierWorkload

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]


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


def test_the_table_gives_the_interval_of_the_one_case_that_leaves_a_claim_unresolved(bench):
    def seconds(variant, seed):
        return (5, 20, 5, 20, 10)[seed] if variant.endswith("=32") else 10 if variant.endswith("=128") else 20

    bench.seconds = seconds
    bench.run("nicka-batch-size")
    assert re.search(
        r"in 3 cases; 1 unresolved, at 1\.00× \(0\.\d+× to .+?×\) \| \*unresolved\* \| brief, 3 to 5 rounds", bench.page
    )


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


def test_a_variant_that_is_run_again_on_a_new_machine_brings_its_partners(bench):
    bench.run("nicka-batch-size", "--only=batch_size=128", "--only=batch_size=256", "-Srepeats=1")
    bench.replace_machine()
    assert len(bench.run("nicka-batch-size", "-Srepeats=1")) == 4
    assert "in 3 cases | *unresolved*" in bench.page


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["speedups"], "not a published study"),
        ([RESNET, "--only=tuned"], "leaves no variant"),
        ([RESNET, "--dry", "--minutes=-1"], "must be above 0"),
    ],
)
def test_a_wrong_choice_is_refused_before_anything_runs(bench, words, why):
    with pytest.raises(BadInput, match=why):
        bench.run(*words)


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
