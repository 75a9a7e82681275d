"""Writes down what decides a timing on this machine."""

import checkout  # noqa: F401

from windtunnel.cli.build_files import MACHINE
from windtunnel.cli.console import plain_errors
from windtunnel.measure.probe import probe

with plain_errors():
    MACHINE.write(probe())
