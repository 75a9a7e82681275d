"""The `windtunnel` program."""

import sys

import typer

from windtunnel.cli import clean, cluster, commands, doctor, init, judge, largest_batch, mlflow_commands, studies, tune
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
    studies.studies,
    judge.judge,
    tune.tune,
    largest_batch.largest_batch,
    mlflow_commands.ui,
    mlflow_commands.sync,
    clean.clean,
    cluster.submit,
    cluster.join,
    init.init,
    doctor.doctor,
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
