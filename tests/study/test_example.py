"""docs/example is a real GPU run in format 1, which every later release must open."""

from pathlib import Path

import pytest

from windtunnel.report.write import write_report
from windtunnel.study.results import read_results
from windtunnel.study.verdicts.summarise import summarise

EXAMPLE = Path(__file__).parents[2] / "docs" / "example"


def test_it_opens_and_gives_its_verdicts_again(tmp_path):
    results = read_results(EXAMPLE)
    assert (len(results.trials), len(results.profiles)) == (9, 3)
    again = summarise(results.plan, results.trials)
    for stored, judged in zip(results.summary.variants, again.variants, strict=True):
        assert (judged.time_verdict, judged.accuracy_verdict) == (stored.time_verdict, stored.accuracy_verdict)
        assert judged.speedup.model_dump() == pytest.approx(stored.speedup.model_dump())
    write_report(results, tmp_path)
    assert "NVIDIA H200" in (tmp_path / "report.html").read_text()
