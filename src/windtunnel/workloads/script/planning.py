"""Plans one variant of a script: checks its parameters, decides each `auto`, and digests its code and inputs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from windtunnel.config.load import CONFIG_KEYS, dotted, require_command_secrets, require_secrets
from windtunnel.config.machine import Machine
from windtunnel.config.metric import Metric
from windtunnel.config.params import Params
from windtunnel.config.resolved import FlatConfig, LaunchConfig, format_value
from windtunnel.config.switches import best_amp, best_workers
from windtunnel.study.planning.plan import Plan, Variant
from windtunnel.study.verdicts.options import read_tolerance
from windtunnel.study.workload import VariantRequest
from windtunnel.system import secrets
from windtunnel.system.command_line import REFERENCE, reveal_references
from windtunnel.system.environment import PACKAGE
from windtunnel.system.errors import BadInput
from windtunnel.system.hashing import hash_file, hash_json
from windtunnel.system.project import Project
from windtunnel.workloads.script.command import TRIAL_PLACEHOLDERS, command_notices, placeholders_in
from windtunnel.workloads.script.digest import code_digest, inputs_digest
from windtunnel.workloads.script.launcher import Launcher
from windtunnel.workloads.script.metric_source import goal_and_source
from windtunnel.workloads.script.revisions import resolve_revision
from windtunnel.workloads.script.settings import Script
from windtunnel.workloads.script.switch_table import (
    SCRIPT_SWITCH_BY_KEY,
    SCRIPT_SWITCHES,
    keeps_arithmetic,
    switches_from,
)

# They decide a command's speed without its code naming them, and the classifier sets them itself.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_SCRIPT_KEYS = {*SCRIPT_SWITCH_BY_KEY, "train.compile_cache"}
_CLASSIFIER_KEYS = sorted(key for key in CONFIG_KEYS if key not in _SCRIPT_KEYS and not key.startswith("script."))


def metric_of(params: Params) -> Metric | None:
    chosen = goal_and_source(params.script)
    if chosen is None:
        return None
    goal, source = chosen
    amount, relative = read_tolerance(params.script.tolerance, "The tolerance")
    return Metric(name=source.name, goal=goal, tolerance=amount, relative=relative)


def plan_script(request: VariantRequest) -> Variant:
    params, machine = request.params, request.machine
    _require_no_classifier_overrides(request)
    if params.script.command is None:
        raise BadInput("script.command is null, but a study can't mix a script with the built-in classifier.")
    script = Script.from_params(params.script)
    if script.revision is not None:
        script = replace(script, revision=resolve_revision(script.revision, request.project.home))
    _require_usable_placeholders(script, request)
    switches = _switches(params, machine)
    values = script.settings() | {f"train.{name}": value for name, value in switches.items()}
    values["train.compile_cache"] = params.train.compile_cache
    # The source belongs to a trial's key, because a stored trial holds only the number that it gave.
    values |= {f"script.{goal}": text for goal in ("minimize", "maximize") if (text := getattr(params.script, goal))}
    launch = LaunchConfig(device="cuda" if machine.gpus else "cpu", processes=1, nodes=1)
    with Launcher(request.project) as launcher:
        digest = script_digest(script, launcher, with_switches=bool(switches))
    return Variant(
        name=request.name,
        config=FlatConfig(values=values, launch=launch),
        code_digest=digest,
        notices=(
            *command_notices(script.command, {*TRIAL_PLACEHOLDERS, *script.placeholders}),
            *_switch_notices(params, machine),
            *_classifier_key_notices(params),
        ),
    )


def study_notices(plan: Plan) -> Iterator[str]:
    crossed = {key for variant in plan.variants for key, level in variant.cell.items() if level == "auto"}
    if crossed & SCRIPT_SWITCH_BY_KEY.keys() and not any("script.tuned" in one.changes for one in plan.variants):
        yield "For a script, auto is off unless script.tuned is true. Set that, or give the grid other values."
    if plan.metric is None and plan.params.script.tolerance != Params().script.tolerance:
        yield "The tolerance has no effect, because there is no metric. Name one to minimize or maximize."
    if (plan.params.verdict.metric, plan.params.verdict.tolerance) != ("accuracy", None):
        yield (
            "verdict.metric and verdict.tolerance serve only the built-in classifier. "
            "For a script, set script.minimize or script.maximize, and script.tolerance."
        )


def usual_switches(machine: Machine) -> dict[str, Any]:
    """Return the switches that most often pay on this machine. Each is checked in the script, and may be dropped."""
    if not machine.gpus:
        return {"fused_optimizer": True}
    capability = min(gpu.capability for gpu in machine.gpus)
    usual = {
        "amp": best_amp(capability, stock_batch_norm=False),
        "channels_last": capability >= (7, 0),
        "num_workers": best_workers(machine, len(machine.gpus)),
        **dict.fromkeys(("cudnn_benchmark", "fused_optimizer", "pin_memory", "cuda_graph"), True),
    }
    return switches_from({f"train.{name}": value for name, value in usual.items()})


def script_digest(script: Script, launcher: Launcher, with_switches: bool) -> str:
    """Digest the user's code, and ours that runs inside the script. The classifier's code is no part of it."""
    argv, folder, environment = launcher.prepare(script)
    threads = {name: environment.get(name) for name in _THREAD_VARIABLES}
    return hash_json([code_digest(argv, folder, environment), threads, _injected_digest(with_switches)])


@cache
def _injected_digest(with_switches: bool) -> str:
    injected = Path(__file__).with_name("injected")
    files = {*injected.glob("*.py"), *injected.glob("boot/*.py"), PACKAGE / "speedups" / "outside_dynamo.py"}
    if with_switches:
        files |= {*injected.glob("switches/**/*.py"), *PACKAGE.glob("speedups/**/*.py")}
    return hash_json(sorted(map(hash_file, files)))


def data_digest(script: Script, project: Project) -> str:
    """Digest the declared inputs, and the values of the variables that the command refers to."""
    require_command_secrets(script.command, project)  # a later DVC stage has only the plan, which holds no secret
    require_secrets(dict(script.placeholders), project)
    references = [found[0] for found in REFERENCE.finditer(script.command)]
    references += [f"{{env:{name}}}" for name in secrets.variables_in(dict(script.placeholders))]
    values = [secrets.fingerprint(reveal_references(reference)) for reference in references]
    if not (script.inputs or values):
        return ""
    return hash_json([inputs_digest(script.input_paths(project)), values])


def _switches(params: Params, machine: Machine) -> dict[str, Any]:
    """`auto` leaves a script as written unless script.tuned is true, and keeps its arithmetic if it has no metric."""
    automatic = usual_switches(machine) if params.script.tuned else {}
    if metric_of(params) is None:
        automatic = {name: value for name, value in automatic.items() if keeps_arithmetic({name: value})}
    asked = {row.key: getattr(params.train, row.name) for row in SCRIPT_SWITCHES}
    for row in SCRIPT_SWITCHES:
        if asked[row.key] == "auto":
            asked[row.key] = automatic.get(row.name, row.off)
    return switches_from(asked)


def _switch_notices(params: Params, machine: Machine) -> Iterator[str]:
    for row in SCRIPT_SWITCHES:
        if row.needs_gpu and not machine.gpus and getattr(params.train, row.name) not in ("auto", row.off):
            yield f"{row.key} has no effect without a GPU. Run on one, or set it to auto."
    if params.script.tuned and params.train.amp == "auto" and machine.gpus and metric_of(params) is None:
        yield "AMP stays off, because no metric could show what it costs. Set script.minimize or script.maximize."


def _require_usable_placeholders(script: Script, request: VariantRequest) -> None:
    used = placeholders_in(" ".join([script.command, *script.inputs]))
    for name, value in script.placeholders.items():
        if name in TRIAL_PLACEHOLDERS:
            raise BadInput(f"Each trial fills {{{name}}} itself. Remove script.placeholders.{name}, or rename it.")
        # One of params.yaml may be meant for another variant's command.
        is_shared = request.own_params.script.placeholders.get(name) == value
        if name not in used and not (is_shared and script.command != request.own_params.script.command):
            raise BadInput(
                f"script.placeholders.{name} is set, but the command has no {{{name}}}, so it would change nothing. "
                "Put it in script.command."
            )


def _require_no_classifier_overrides(request: VariantRequest) -> None:
    """Such a variant would run the same command as the others, under a name that says otherwise."""
    asked, own = dotted(request.params), dotted(request.own_params)
    for key in _CLASSIFIER_KEYS:
        if asked[key] != own[key]:
            name = key.rpartition(".")[2]
            raise BadInput(
                f"{key} serves only the built-in classifier. To vary it in a script, write {{{name}}} in "
                f"script.command, and set script.placeholders.{name} in the study."
            )
    if request.params.launch.nodes > 1:
        raise BadInput("A script runs on one node. Set launch.nodes=1, and start its processes with torchrun.")


def _classifier_key_notices(params: Params) -> Iterator[str]:
    asked, defaults = dotted(params), dotted(Params())
    changed = [f"{key}={format_value(asked[key])}" for key in _CLASSIFIER_KEYS if asked[key] != defaults[key]]
    if changed:
        yield f"These serve only the built-in classifier, and have no effect on a script: {', '.join(changed)}."
