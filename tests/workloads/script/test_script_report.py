from builders import make_plan, make_trial, make_variant

from windtunnel.study.results.folder import Results
from windtunnel.study.verdicts.summarise import summarise
from windtunnel.workloads.script.report import ScriptReport


def test_a_scripts_peak_memory_is_explained_as_allocated_and_with_its_warm_up():
    variant = make_variant("a")
    plan, trials = make_plan([variant]), [make_trial(variant)]
    section = str(
        ScriptReport().measurements(Results(plan, trials, [], summarise(plan, trials)))["Memory, energy and cost"]
    )
    assert "allocated to tensors at any time, warm-up included" in section and "reserved" not in section
