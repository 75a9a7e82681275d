"""Metrics other than accuracy, and times alone: in `windtunnel judge`, and in a study's results."""

import json
import re

import pytest
import typer
from builders import make_plan, make_toy_study, make_trial, make_variant
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from typer.testing import CliRunner

from windtunnel.cli.judge import judge
from windtunnel.config.metric import Metric
from windtunnel.report import claims
from windtunnel.report.conclusion import conclusion
from windtunnel.report.content.verdicts import chart
from windtunnel.study.claims.claim import Claim
from windtunnel.study.results.folder import read_results, write_results
from windtunnel.study.verdicts.compare import judge_runs
from windtunnel.study.verdicts.decide import Run, by_variant
from windtunnel.study.verdicts.printed_bounds import metric_bounds_text
from windtunnel.study.verdicts.rounds import next_round
from windtunnel.study.verdicts.summary import Comparison, Rules, Summary
from windtunnel.system.errors import BadInput

LOSSES = """variant,seed,seconds,val_loss
plain,0,100.5,1.470
plain,1,101,1.472
plain,2,99,1.468
amp,0,70,1.471
amp,1,71,1.474
amp,2,69.5,1.468
fp8,0,50,2.30
fp8,1,51,2.31
fp8,2,49,2.29
"""
TIMES = re.sub(r",[^,]+\n", "\n", LOSSES)
MINIMIZE = "--minimize", "val_loss"
TOY = {"slow": {}, "fast": {"train.epochs": 5}, "sloppy": {"train.epochs": 1}, "wild": {"optim.lr": 2}}


def invoke(*arguments):
    app = typer.Typer()
    app.command()(judge)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def command(tmp_path):
    def command(table, *options):
        (tmp_path / "table.csv").write_text(table)
        return invoke(tmp_path / "table.csv", "--reference", "plain", *options)

    return command


@pytest.fixture
def judged(command):
    return lambda table, *options: Summary.model_validate_json(command(table, "--json", *options).stdout)


def verdicts(summary):
    return [variant.metric_verdict for variant in summary.variants[1:]]


def test_a_loss_that_worsens_is_lost_and_is_never_called_accuracy(command):
    summary = json.loads(command(LOSSES, *MINIMIZE, "--json").stdout)
    assert summary["metric"].items() >= {"name": "val_loss", "goal": "minimize", "tolerance": 0.01}.items()
    _, amp, fp8 = summary["variants"]
    assert (amp["metric_verdict"], fp8["metric_verdict"], summary["best"]) == ("kept", "lost", "amp")
    interval = stats.ttest_rel([2.30, 2.31, 2.29], [1.470, 1.472, 1.468]).confidence_interval()
    assert fp8["metric_change"] == pytest.approx({"estimate": 0.83, "low": interval.low, "high": interval.high})
    assert fp8["means"]["metric"] == pytest.approx(2.30)
    as_accuracy = fp8["accuracy_verdict"], fp8["means"]["accuracy"], *fp8["accuracy_change"].values()
    assert {*as_accuracy, summary["rules"]["accuracy_loss"]} == {None}
    text = command(LOSSES, *MINIMIZE).stdout
    assert "+0.830 lost" in text
    assert not re.search("accuracy|points", text, re.IGNORECASE)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--maximize", "VAL LOSS"], ["kept", "kept"]),
        ([*MINIMIZE, "--tolerance", "0.6"], ["kept", "lost"]),
        ([*MINIMIZE, "--tolerance", "60%"], ["kept", "kept"]),
        ([*MINIMIZE, "--tolerance", "0"], ["unresolved", "lost"]),
    ],
)
def test_the_goal_and_the_tolerance_decide(judged, options, expected):
    assert verdicts(judged(LOSSES, *options)) == expected


def test_an_absolute_tolerance_is_in_the_units_that_the_column_is_written_in(judged):
    errors = re.sub(r"(\d)\n", r"\1%\n", LOSSES)
    assert verdicts(judged(errors, *MINIMIZE, "--tolerance", "0.5")) == ["kept", "lost"]
    assert verdicts(judged(errors, *MINIMIZE, "--tolerance", "0.9")) == ["kept", "kept"]
    accuracies = LOSSES.replace("val_loss", "accuracy").replace(",1.4", ",91.4").replace(",2.", ",90.")
    assert verdicts(judged(accuracies, "--tolerance", "0.5")) == ["kept", "lost"]
    assert verdicts(judged(accuracies, "--tolerance", "2%")) == ["kept", "kept"]
    assert judged(accuracies, "--maximize", "accuracy") == judged(accuracies)


@given(
    st.lists(st.tuples(st.integers(900, 1100), st.integers(-30, 30)), min_size=2, max_size=5),
    st.sampled_from([1e-15, 1e-4, 7.0, 1e12]),
)
def test_a_verdict_depends_on_neither_the_metrics_unit_nor_its_sign_and_follows_from_the_bounds_shown(pairs, unit):
    def against_reference(goal, factor):
        runs = [Run("a", seed, 1.0, factor * base) for seed, (base, _) in enumerate(pairs)]
        runs += [Run("b", seed, 1.0, factor * (base + change)) for seed, (base, change) in enumerate(pairs)]
        metric = Metric(name="m", goal=goal, tolerance=0.0123456)
        found = judge_runs(by_variant(runs), "a", Rules(metric=metric)).variant("b")
        text = metric_bounds_text(found.metric_bounds, metric, found.metric_base)
        worst, best = sorted(metric.sign * float(end.replace(",", "")) for end in text.split(" to "))
        limit = -metric.tolerance * abs(found.metric_base)
        assert (worst >= limit, best < limit) == (found.metric_verdict == "kept", found.metric_verdict == "lost")
        return found.metric_verdict

    expected = against_reference("minimize", 1.0)
    assert against_reference("minimize", unit) == against_reference("maximize", -unit) == expected


def test_with_times_alone_the_fastest_variant_is_the_answer_unless_it_diverges(judged, command):
    summary = judged(TIMES)
    assert (summary.metric, summary.best, verdicts(summary)) == (None, "fp8", [None, None])
    assert conclusion(summary).startswith("fp8 is 2.00× as fast as plain")
    assert "accuracy" not in (command(TIMES).stdout + conclusion(summary)).lower()
    diverging = judged(TIMES.replace("seconds", "seconds,status") + "fp8,3,,diverged\n")
    assert diverging.best == "amp"
    assert "fp8 reaches 2.00×, but diverges" in conclusion(diverging)


def test_a_column_that_is_not_judged_is_pointed_out(judged, caplog):
    assert judged(LOSSES).metric is None
    assert "'val_loss'" in caplog.text


@pytest.mark.parametrize(
    "table",
    [
        LOSSES.replace(",", ";").replace(".", ","),
        LOSSES.replace("val_loss", "Val loss").replace(",", "\t"),
        LOSSES.replace("1.470", "1470e-3") + "amp,mean,70.17,1.471\nfp8,gwyriad,1.0,0.01\n",
    ],
)
def test_a_metric_reads_the_same_however_it_was_saved(judged, table):
    assert judged(table, *MINIMIZE) == judged(LOSSES, *MINIMIZE)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (LOSSES, ["--minimize", "val_los"], "no column named val_los. Did you mean val_loss?"),
        (LOSSES, ["--minimize", "seconds"], "can't be seconds"),
        (LOSSES, ["--minimize", ""], "write the heading of a column"),
        (LOSSES, [*MINIMIZE, "--maximize", "val_loss"], "not both"),
        (LOSSES, [*MINIMIZE, "--accuracy-loss", "1%"], "Use --tolerance"),
        (LOSSES, [*MINIMIZE, "--tolerance", "-1"], "--tolerance is '-1'"),
        (LOSSES, [*MINIMIZE, "--tolerance", "nan"], "--tolerance is 'nan'"),
        (LOSSES, [*MINIMIZE, "--tolerance", "1,000"], "may be 1.000 or 1000"),
        (LOSSES, ["--fail-on", "faster"], "one or more of slower,lost,unresolved"),
        (LOSSES, ["--fail-on", "slower,lost"], "--fail-on lost needs a metric"),
        (TIMES, ["--tolerance", "1%"], "--tolerance needs a metric"),
        (TIMES.replace("seconds", "seconds,val_acc"), [], "but it has 'val_acc'"),
        (TIMES.replace("seconds", "seconds,Acuracy"), [], "but it has 'Acuracy'"),
        (TIMES.replace("seconds", "seconds,note").replace("99\n", '99,"hm\n'), [], "a quote is not closed"),
        (LOSSES.replace("2.30", "nan"), MINIMIZE, "line 8: val_loss is 'nan'"),
        (LOSSES.replace("2.30", "1e308"), MINIMIZE, "line 8: val_loss is '1e308'"),
        (LOSSES.replace("2.30", ""), MINIMIZE, "line 8: val_loss is empty"),
        (LOSSES.replace("2.30", "2.3%"), MINIMIZE, "Give every value a % sign, or none"),
        ("variant;seed;seconds;val_loss\nplain;0;9;1,470\n", MINIMIZE, "may be 1.470 or 1470"),
        ("variant,seed,seconds,accuracy\nplain,0,9,0.9\n", ["--tolerance", "1"], "For one point write 0.01"),
    ],
)
def test_bad_input_is_refused(command, table, options, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        command(table, *options)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ([*MINIMIZE, "--fail-on", "slower,lost"], 3),
        ([*MINIMIZE, "--fail-on", "slower, unresolved"], 0),
        ([*MINIMIZE, "--fail-on", "unresolved", "--tolerance", "0"], 3),
        (["--fail-on", "slower,unresolved"], 0),
        (["--fail-on", "slower", "--reference", "fp8"], 3),
    ],
)
def test_fail_on_sets_the_exit_status_after_printing(command, options, status):
    result = command(LOSSES, "--json", *options)
    assert (result.exit_code, len(json.loads(result.stdout)["variants"])) == (status, 3)


def test_a_gate_that_passes_for_lack_of_a_verdict_says_so(command):
    noisy = "variant,seed,seconds\nplain,0,4.7\nplain,1,5.2\nplain,2,8.4\nnew,0,11.4\nnew,1,11.2\nnew,2,10.2\n"
    result = command(noisy, "--fail-on", "slower")
    assert result.exit_code == 0 and "Passing without a verdict: new (time unresolved)." in result.stderr
    assert "Passing" not in command(LOSSES, "--fail-on", "slower").stderr


def test_a_gate_has_no_doubt_about_an_unresolved_time_that_rules_out_a_slowdown(command):
    close = "variant,seed,seconds\nplain,0,100\nplain,1,100\nplain,2,100\nnew,0,97.5\nnew,1,98\nnew,2,98.5\n"
    result = command(close, "--fail-on", "slower", "--json")
    assert json.loads(result.stdout)["variants"][1]["time_verdict"] == "unresolved"
    assert result.exit_code == 0 and "Passing" not in result.stderr
    assert command(close, "--fail-on", "slower,unresolved").exit_code == 3


def written(folder, plan, trials):
    write_results(folder, plan, trials, [])
    return read_results(folder)


@pytest.mark.parametrize(
    "metric",
    [
        Metric(name="loss", goal="minimize", tolerance=0.05),
        Metric(name="=seconds, [b]odd", goal="maximize", tolerance=0.125, relative=False),
        Metric(name="error", goal="minimize", tolerance=0.5, percent=True),
        Metric(name="accuracy", goal="minimize", tolerance=1.125, relative=False),
        None,
    ],
)
def test_a_runs_own_table_gives_its_verdicts(tmp_path, metric):
    results = written(tmp_path, *make_toy_study(TOY, metric=metric))
    again = Summary.model_validate_json(invoke(tmp_path, "--json").stdout)
    assert (again.metric, again.rules, again.best) == (metric, results.summary.rules, results.summary.best)
    fields = set(Comparison.model_fields)
    for ours, theirs in zip(results.summary.variants, again.variants, strict=True):
        assert ours.model_dump(include=fields) == theirs.model_dump(include=fields)
    assert metric is None or metric.name in invoke(tmp_path).stdout


def test_a_study_of_a_loss_speaks_of_the_loss(tmp_path):
    results = written(tmp_path, *make_toy_study(TOY))
    assert verdicts(results.summary) == ["kept", "lost", "lost"]
    assert "keeps loss (a rise above 5% is ruled out); sloppy reaches" in conclusion(results.summary)
    row = json.loads((tmp_path / "metrics.json").read_text())
    assert (row["metric_name"], row["metric"]) == ("loss", results.summary.variant(row["variant"]).means.metric)
    for name in ("metrics.json", "trials.csv", "curves.csv"):
        assert "accuracy" not in (tmp_path / name).read_text()
    panel = chart(results, "").panels[1]
    assert panel.band == (pytest.approx(0.05, abs=1e-3), panel.axis.high)
    assert verdicts(Summary.model_validate_json(invoke(tmp_path, "--json", "--minimize", "loss").stdout))[1] == "lost"
    written(tmp_path / "again", results.plan, [trial.model_copy(update={"id": "0-2"}) for trial in results.trials])
    assert "loss kept" in invoke(tmp_path, tmp_path / "again").stdout


def test_a_study_of_times_alone_stops_once_the_times_are_settled(tmp_path):
    plan, trials = make_toy_study({"slow": {}, "sloppy": {"train.epochs": 1}}, metric=None)
    assert next_round(plan, trials) == []
    results = written(tmp_path, plan, trials)
    assert (results.summary.best, len(chart(results, "").panels)) == ("sloppy", 1)


def test_folders_with_different_metrics_are_not_compared(tmp_path):
    variant = make_variant("slow")
    written(tmp_path / "accuracy", make_plan([variant]), [make_trial(variant)])
    written(tmp_path / "loss", *make_toy_study(TOY))
    with pytest.raises(BadInput, match="Run both with the same metric"):
        invoke(tmp_path / "accuracy", tmp_path / "loss")


def test_a_claim_about_the_metric_is_in_its_own_units(tmp_path):
    words = {"text": "It holds.", "published": "-", "figure": "metric"}
    level = Claim(**words, cells=(("sloppy", None),), at_least=1.2, at_most=1.3)
    change = Claim(**words, cells=(("sloppy", "slow"),), at_most=0.1)
    findings = written(tmp_path, *make_toy_study(TOY, claims=(level, change))).findings
    assert [finding.outcome for finding in findings] == ["holds", "does not hold here"]
    assert claims.measured(findings[1]).startswith("loss +0.25")


def test_a_summary_from_before_metrics_opens_with_them_filled_from_accuracy(tmp_path):
    def without_metric(value):
        if isinstance(value, dict):
            return {key: without_metric(item) for key, item in value.items() if not key.startswith("metric")}
        return [without_metric(item) for item in value] if isinstance(value, list) else value

    variants = [make_variant("a"), make_variant("b")]
    trials = [make_trial(v, s, 10 + s, 0.9 - s * n / 50) for n, v in enumerate(variants) for s in range(3)]
    summary = written(tmp_path, make_plan(variants, metric=Metric.accuracy(0.03)), trials).summary
    old = Summary.model_validate(without_metric(summary.model_dump(mode="json")))
    assert old.metric == Metric.accuracy(0.03)
    new_fact = {"variants": {"__all__": {"metric_base"}}}
    assert old.model_dump(exclude=new_fact) == summary.model_dump(exclude=new_fact)
