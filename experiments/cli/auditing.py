"""`fedasr audit` and `fedasr compare`."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from experiments.cli.framework import LEAK, Options, takes
from experiments.comparison.config import CompareConfig
from fedasr.config import AuditConfig

if TYPE_CHECKING:
    from fedasr.result import Result

LAUNCH = "_launch"
_SET_BY_DEFENSES = ("defense", "cohort", "stale_model")
FailOnLeak = Annotated[
    bool, typer.Option("--fail-on-leak", help="Exit with 3 if the verdict is leaks.")
]


@takes(AuditConfig.model_fields)
def audit(options: Options, fail_on_leak: FailOnLeak = False) -> None:
    """Find out what a server could infer from the updates of a corpus's speakers."""
    from experiments.api import from_store, prepare_options, run_prepared
    from experiments.cli.progress import Meter
    from experiments.flower.federation import federation_for
    from fedasr.training.hardware import keep_freed_memory

    (config, audits), meter, results = prepare_options(options), Meter(), []
    for prepared in audits:
        plan = prepared.plan
        voices = f"{len(set(plan.design.speakers))} {'synthetic ' * plan.synthetic}speakers"
        meter.say(f"Auditing {prepared.config.attribute} on {config.model}: {voices}.")
        if config.engine == "local":
            keep_freed_memory()
            results.append(run_prepared(prepared, meter))
        elif result := from_store(prepared):
            results.append(result)
        else:
            # This process now holds PyTorch, over half a gigabyte that waiting has no use for.
            order = json.dumps([config.model_dump(mode="json"), vars(federation_for(config))])
            command = [sys.executable, "-P", "-m", "fedasr", LAUNCH, order]
            os.execv(sys.executable, command + ["--fail-on-leak"] * fail_on_leak)
    conclude(results, fail_on_leak)


def launch(order: str, fail_on_leak: FailOnLeak = False) -> None:
    """The second half of `audit`, in a light process."""
    from experiments.cli.progress import Meter
    from experiments.flower.launcher import Federation, run_audits

    options, federation = json.loads(order)
    meter = Meter()
    meter.say("Starting Flower.")
    conclude(run_audits(AuditConfig(**options), Federation(**federation), meter), fail_on_leak)


def conclude(results: "list[Result]", fail_on_leak: bool) -> None:
    from fedasr.report.terminal import plain_console, print_result

    for result in results:
        print_result(result, Path(result.config["out"]), plain_console())
    if fail_on_leak and any(result.verdict == "leaks" for result in results):
        raise typer.Exit(LEAK)


@takes([name for name in AuditConfig.model_fields if name not in _SET_BY_DEFENSES], CompareConfig)
def compare(
    options: Options,
    defense: Annotated[
        list[str],
        typer.Option(help="Once for each defense. Numbers can sweep: local-dp:epsilon=1|8|64."),
    ],
) -> None:
    """Price defenses: what still leaks under each, and what it costs in word error rate."""
    from experiments.cli.progress import Meter
    from experiments.comparison.run import compare_defenses
    from fedasr.report.comparison_page import comparison_page
    from fedasr.report.terminal import plain_console, print_page
    from fedasr.training.hardware import keep_freed_memory

    keep_freed_memory()
    config, meter = CompareConfig(**options), Meter("steps")
    comparison = compare_defenses(config, defense, meter, meter.say)
    print_page(comparison_page(comparison), config.out, plain_console())
