"""What the planner does for any workload. The classifier's own planning is tested in workloads/classifier/planning."""

import pytest
from study.toys import plan_toy
from toy_workload import Toy

from windtunnel.study.planning.plan import NotRun, Plan
from windtunnel.system.errors import BadInput

SCALED = """
grid: {optim.lr: [0.1, 0.2, 0.3]}
scales:
  brief: {base: {train.epochs: 1}, only: [{optim.lr: 0.2}], run: {repeats: 1, measure.profile: false}}
"""


def test_a_plan_names_its_workload_and_metric_and_can_be_read_back(project):
    plan = plan_toy(project, study="variants: {short: {train.epochs: 1}, spelled_out: {optim.lr: 0.25}}")
    assert (plan.workload, plan.metric.name, plan.own) == ("toy", "loss", "spelled_out")
    assert [(v.apply, "optim.lr" in v.automatic) for v in plan.variants] == [
        ({"train.epochs": "1"}, True),
        ({"optim.lr": "0.25"}, False),
    ]
    assert Plan.model_validate_json(plan.model_dump_json()) == plan


def test_a_scale_says_what_it_sets_and_yields_to_the_user(project):
    brief = plan_toy(project, study=SCALED)
    assert [(v.name, v.settings["train.epochs"]) for v in brief.variants] == [("lr=0.2", 1)]
    assert (brief.scale, brief.params.repeats, brief.params.measure.profile) == ("brief", 1, False)
    assert "sets train.epochs=1 repeats=1 measure.profile=false and leaves out 2 of 3 variants" in brief.notices[0]
    own = plan_toy(project, "repeats=5", "measure.profile=true", study=SCALED).params
    assert (own.repeats, own.measure.profile) == (5, True)
    full = plan_toy(project, "scale=full", study=SCALED)
    assert (len(full.variants), full.variants[0].settings["train.epochs"], full.notices) == (3, 10, ())
    assert "scale=full has no effect" in plan_toy(project, "scale=full").notices[0]


def test_a_scale_can_size_some_variants_differently(project):
    study = "grid: {optim.lr: [0.1, 0.2]}\nscales:\n  brief:\n    base: {train.epochs: 1}\n"
    study += "    exceptions: [{of: {optim.lr: 0.2}, train: {epochs: 3}}]"
    brief, full = plan_toy(project, study=study), plan_toy(project, "scale=full", study=study)
    assert [v.settings["train.epochs"] for v in (*brief.variants, *full.variants)] == [1, 3, 10, 10]
    assert "gives some variants values of their own" in brief.notices[0]


def test_a_variant_that_the_workload_cannot_run_here_is_left_out(project):
    class Limited(Toy):
        def plan_variant(self, request):
            if request.params.train.epochs > 10:
                return NotRun(name=request.name, reason="needs more time")
            return super().plan_variant(request)

    plan = plan_toy(project, study="grid: {train.epochs: [20, 5]}", workload=Limited())
    assert (plan.reference, [one.cell for one in plan.not_run]) == ("epochs=5", [{"train.epochs": "20"}])
    with pytest.raises(BadInput, match="a needs more time"):
        plan_toy(project, "train.epochs=20", workload=Limited())
