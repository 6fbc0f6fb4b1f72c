"""The command line. Each command imports its work when it runs, so that `--help` is quick."""

import io
import sys

import typer

from experiments.cli import auditing, housekeeping, studies
from experiments.cli.framework import application


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class name that the terminal cannot show must not cost the verdict.
        sys.stdout.reconfigure(errors="backslashreplace")
    commands()(prog_name="fedasr")


def commands() -> typer.Typer:
    return application(
        *(auditing.audit, auditing.train, auditing.compare, auditing.recommend),
        *(auditing.evaluate, auditing.verify, auditing.fit, auditing.infer),
        *(studies.finetune, studies.reproduce, studies.bench, studies.doctor),
        *(housekeeping.data, housekeeping.report, housekeeping.cache),
    )
