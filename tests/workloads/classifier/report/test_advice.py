"""A suggestion is withdrawn where the study's trials speak against it."""

import pytest
from builders import make_plan, make_variant
from report.samples import TUNED, profile_of, results_of, rounds_of

from windtunnel.pipeline.report import describe
from windtunnel.report.render.markdown import to_markdown
from windtunnel.study.results.folder import read_results
from windtunnel.workloads.classifier.report.advice import withdrawn


def page_with(changes, accuracy):
    """A launch-bound reference, whose next switch is a batch of 256, and one rival."""
    own, rival = make_variant("own", TUNED), make_variant("rival", TUNED | changes)
    trials = rounds_of(own, 50, 0.91) + rounds_of(rival, 25, accuracy)
    profile = profile_of(trials[0], own, 0, 0, 1, 0, 4)
    assert profile.diagnosis.try_next == "train.batch_size=256"
    return to_markdown(describe(results_of(make_plan([own, rival]), trials, [profile])))


@pytest.mark.parametrize("changes", [{"train.batch_size": 256}, {"train.batch_size": 192}, {"train.accumulation": 2}])
def test_a_batch_as_large_as_one_that_lost_accuracy_is_not_suggested(changes):
    page = page_with(changes, 0.85)
    assert "A larger batch is not suggested, as rival lost accuracy" in page
    assert "`train.batch_size=256` | 100%" not in page


@pytest.mark.parametrize(
    ("changes", "accuracy"),
    [
        ({"train.batch_size": 256}, 0.91),
        ({"train.batch_size": 512}, 0.85),
        ({"optim.lr": 1.0}, 0.85),
        ({"train.batch_size": 256, "model.name": "resnet34"}, 0.85),
    ],
    ids=["kept", "larger still", "the same batch", "another model"],
)
def test_no_other_result_withdraws_it(changes, accuracy):
    page = page_with(changes, accuracy)
    assert "not suggested" not in page
    assert "`train.batch_size=256` | 100%" in page


def test_a_loss_at_another_image_size_does_not_count():
    own, other = make_variant("own", TUNED), make_variant("other", TUNED | {"data.image_size": 64})
    rival = make_variant("rival", TUNED | {"train.batch_size": 256})
    trials = rounds_of(own, 50, 0.91) + rounds_of(other, 90, 0.91) + rounds_of(rival, 25, 0.85)
    profiles = [profile_of(trials[0], variant, 0, 0, 1, 0, 4) for variant in (own, other)]
    profiles[1] = profiles[1].model_copy(update={"variant": "other"})
    assert {profile.diagnosis.try_next for profile in profiles} == {"train.batch_size=256"}
    assert set(withdrawn(results_of(make_plan([own, other, rival]), trials, profiles))) == {"own"}


def test_a_real_run_that_lost_accuracy_at_1024_suggests_no_such_batch(tune_results):
    reasons = withdrawn(read_results(tune_results))
    assert set(reasons) == {"batch-512", "batch-1024"}
    assert all(reason.endswith("an effective batch of 1,024.") for reason in reasons.values())
