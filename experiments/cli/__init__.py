"""The command line. Each command imports its work when it runs, so that `--help` is quick."""

from experiments.cli import auditing, housekeeping, own_system, studies
from experiments.cli.framework import application


def main() -> None:
    application(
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
    )(prog_name="fedasr")
