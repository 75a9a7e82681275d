"""The `windtunnel` program."""

import sys

import typer

from windtunnel.cli import commands, judge, mlflow_commands, tune
from windtunnel.cli.console import plain_errors

app = typer.Typer(
    help="Which training speed-ups pay for your model on your GPUs, and what do they cost in accuracy?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    commands.run,
    commands.train,
    commands.data,
    commands.show,
    judge.judge,
    tune.tune,
    mlflow_commands.ui,
    mlflow_commands.sync,
):
    app.command()(command)


def main() -> None:
    with plain_errors():
        try:
            app(prog_name="windtunnel")
        except SystemExit as ending:
            if ending.code == 130:  # typer has swallowed the interrupt
                raise KeyboardInterrupt from None
            sys.exit(ending.code)
