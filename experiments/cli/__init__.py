"""The command line. Each command imports its work when it runs, so that `--help` is quick."""

import io
import sys

import typer

from experiments.cli import auditing, housekeeping, own_system, studies
from experiments.cli.framework import application


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class name that the terminal cannot show must not cost the verdict.
        sys.stdout.reconfigure(errors="backslashreplace")
    commands()(prog_name="fedasr")


def commands() -> typer.Typer:
    return application(
        {
            "audit": auditing.audit,
            "compare": auditing.compare,
            "evaluate": own_system.evaluate,
            "fit": own_system.fit,
            "infer": own_system.infer,
            "finetune": studies.finetune,
            "reproduce": studies.reproduce,
            "bench": studies.bench,
            "data": housekeeping.data,
            "report": housekeeping.report,
            "cache": housekeeping.cache,
            auditing.LAUNCH: auditing.launch,
        }
    )
