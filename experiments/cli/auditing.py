"""`fedasr audit` and `fedasr compare`."""

from typing import Annotated

import typer

from experiments.cli.framework import LEAK, Options, takes
from experiments.comparison.config import CompareConfig
from fedasr.config import AuditConfig

_SET_BY_DEFENSES = ("defense", "cohort", "stale_model")
FailOnLeak = Annotated[
    bool, typer.Option("--fail-on-leak", help="Exit with 3 if the verdict is leaks.")
]


@takes(AuditConfig.model_fields)
def audit(options: Options, fail_on_leak: FailOnLeak = False) -> None:
    """Find out what a server could infer from the updates of a corpus's speakers."""
    from experiments.api import prepare_options, run_prepared
    from experiments.cli.progress import Meter
    from fedasr.report.terminal import plain_console, print_result
    from fedasr.training.hardware import keep_freed_memory

    meter, verdicts = Meter(), []
    for prepared in prepare_options(options):
        config, plan = prepared.config, prepared.plan
        if config.engine == "local":
            keep_freed_memory()
        voices = f"{len(set(plan.design.speakers))} {'synthetic ' * plan.synthetic}speakers"
        meter.say(f"Auditing {config.attribute} on {config.model}: {voices}.")
        result = run_prepared(prepared, meter)
        print_result(result, config.out, plain_console())
        verdicts.append(result.verdict)
    if fail_on_leak and "leaks" in verdicts:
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
