"""Judges the trials and writes the result tables."""

import checkout  # noqa: F401

from windtunnel.cli.build_files import PLAN, PROFILES, RESULTS, TRIALS
from windtunnel.cli.console import plain_errors
from windtunnel.cli.pipeline import aggregate

with plain_errors():
    aggregate(PLAN.read(), TRIALS.read(), PROFILES.read(), RESULTS)
