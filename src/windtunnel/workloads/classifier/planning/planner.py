"""The classifier's part of planning: one variant from its parameters, and what the plan must say about the data.

The study's planner, in `study.planning`, calls these through `ClassifierWorkload`.
"""

from collections.abc import Iterable, Iterator

from windtunnel.config.machine import Machine
from windtunnel.config.params import Params
from windtunnel.config.resolved import Config, DataSource
from windtunnel.study.planning.plan import NotRun, Plan, Variant, copy_key
from windtunnel.study.workload import VariantRequest
from windtunnel.system.errors import BadInput
from windtunnel.system.project import Project
from windtunnel.workloads.classifier.data.catalog import expected, prepare
from windtunnel.workloads.classifier.data.cifar.facts import CIFARS
from windtunnel.workloads.classifier.data.subset import subset_sizes
from windtunnel.workloads.classifier.planning.checks import machine_refusals, notices, refusals
from windtunnel.workloads.classifier.planning.resolve import (
    Setting,
    measured_switches,
    resolve,
    resolve_launch,
    setting_for,
)
from windtunnel.workloads.classifier.planning.same_as_auto import same_as_auto
from windtunnel.workloads.classifier.planning.timing_only import stand_in_notices, with_stand_ins


class VariantPlanner:
    """Examines each pair of model and data once, however many variants share it."""

    def __init__(self) -> None:
        self._settings: dict[str, Setting] = {}

    def plan(self, request: VariantRequest) -> Variant | NotRun:
        machine, project = request.machine, request.project
        _refuse(machine_refusals(machine))
        if reason := _missing_hardware(request):
            return NotRun(name=request.name, reason=reason)
        params, replaced = with_stand_ins(request.params, machine, project)
        setting = self._setting(params, machine, project)
        config = resolve(params, setting)
        _refuse(refusals(config, setting), request.error_prefix)
        data, facts = config.data, setting.facts
        return Variant(
            name=request.name,
            config=config,
            code_digest=setting.code_digest,
            notices=(*notices(params, config, setting), *facts.notices),
            measured=measured_switches(params.train, config, setting),
            train_samples=setting.train_samples,
            steps=config.train.epochs * -(-setting.train_samples // config.effective_batch),
            has_batch_norm=facts.has_batch_norm,
            flops_per_image=facts.flops_per_image,
            layers=facts.layers,
            eval_samples=subset_sizes(setting.shape.train, data, setting.shape.group_ends)[1] or setting.shape.test,
            stand_ins=replaced,
            same_as_auto=same_as_auto(params, setting, project),
            sliced=data.name in CIFARS and setting.shape != expected(DataSource(data.name), project),
        )

    def _setting(self, params: Params, machine: Machine, project: Project) -> Setting:
        key = (
            params.model_dump_json(include={"data": True, "model": True, "optim": {"loss"}}) + machine.model_dump_json()
        )
        if key not in self._settings:
            self._settings[key] = setting_for(params, machine, project)
        return self._settings[key]


def _refuse(reasons: Iterable[str], prefix: str = "") -> None:
    if lines := [prefix + reason for reason in reasons]:
        raise BadInput("\n".join(lines))


def _missing_hardware(request: VariantRequest) -> str | None:
    """Say what the study asks for that this machine lacks. If the user asks for too much, `refusals` says so."""
    launch = resolve_launch(request.params.launch, request.machine)
    own = resolve_launch(request.own_params.launch, request.machine)
    gpus = len(request.machine.gpus)
    if launch.nodes > own.nodes:
        return f"needs {launch.nodes} nodes, and launch.nodes is {own.nodes}"
    if (launch.processes, launch.data_parallel) == (own.processes, own.data_parallel):
        return None
    # On a CPU, processes share the cores, unless the study is about what they do on GPUs.
    runs_on_cpu = not gpus and not launch.data_parallel and (launch.processes == 1 or not request.about_gpus)
    if runs_on_cpu or launch.devices <= gpus:
        return None
    needed = "1 GPU" if launch.devices == 1 else f"{launch.devices} GPUs"
    return f"needs {needed}, and this machine has {gpus or 'none'}"


def with_data_facts(plan: Plan, project: Project) -> Plan:
    """Add the digests of the data that is read from data.path, and notices on data or weights that are not as usual."""
    sources = dict.fromkeys(variant.config_as(Config).data.source for variant in plan.variants)
    copies = {source: prepare(source, project).info for source in sources if source.path is not None}
    own_notices = (
        *_cpu_defaults_notice(plan),
        *stand_in_notices(plan.variants, plan.params.measure.timing_only),
        *_partial_copy_notices(plan, project),
        *dict.fromkeys(notice for info in copies.values() for notice in info.notices),
    )
    digests = {copy_key(source): info.digest for source, info in copies.items()}
    return plan.model_copy(update={"copies": digests, "notices": (*own_notices, *plan.notices)})


def _cpu_defaults_notice(plan: Plan) -> Iterator[str]:
    configs, chosen = [variant.config_as(Config) for variant in plan.variants], []
    given = {key for variant in plan.variants for key in variant.changes}  # in params.yaml, with -S or by the study
    if "data.name" not in given and all(config.data.name == "digits" for config in configs):
        chosen.append("scikit-learn's digits (not CIFAR)")
    if "model.name" not in given and all(config.model.name == "tiny" for config in configs):
        chosen.append("a tiny CNN (not ResNet-18)")
    if chosen and not plan.machine.gpus:
        yield f"No GPU was found, so auto means {' and '.join(chosen)}. Set data.name and model.name to choose."


def _partial_copy_notices(plan: Plan, project: Project) -> Iterator[str]:
    for source in dict.fromkeys(variant.config_as(Config).data.source for variant in plan.variants if variant.sliced):
        shape = expected(source, project)
        yield (
            f"The copy in data.path is not all of {source.name}: it has {shape.train:,} training and {shape.test:,} "
            "test images. Accuracies do not compare with published ones."
        )
