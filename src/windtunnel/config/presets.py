"""The presets of study files, made from the table of switches."""

from typing import Any

from windtunnel.config.switch_row import FROM_PARAMS
from windtunnel.config.switches import SWITCHES

# What `preset: NAME` stands for among a study file's overrides.
PRESETS: dict[str, dict[str, Any]] = {
    # PyTorch as its tutorials use it. The batch and the process count are fixed, so that sweeps reuse its trials.
    "tutorial": {
        "launch.processes": 1,
        "train.batch_size": "${baseline.batch_size}",
        "train.batch_scope": "process",
        "train.accumulation": 1,
        **{switch.key: switch.tutorial for switch in SWITCHES if switch.tutorial is not FROM_PARAMS},
    },
    "switches_off": {switch.key: switch.off for switch in SWITCHES},
    "switches_auto": {switch.key: "auto" for switch in SWITCHES if switch.auto is not None},
    "switches_from_params": {switch.key: f"${{{switch.key}}}" for switch in SWITCHES},
}
