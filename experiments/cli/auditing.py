"""`fedasr audit`, `compare` and `recommend`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from experiments.cli.framework import LEAK, Options, takes
from experiments.studies.options import CompareConfig, RecommendConfig
from fedasr.options.audit import AuditConfig

if TYPE_CHECKING:
    from fedasr.results.findings import Findings, Overview

_SET_BY_DEFENSES = ("defense", "cohort", "stale_model")
FailOnLeak = Annotated[
    bool, typer.Option("--fail-on-leak", help="Exit with 3 if the verdict is leaks.")
]


@takes(AuditConfig.model_fields)
def audit(options: Options, fail_on_leak: FailOnLeak = False) -> None:
    """Find out what a server could infer from the updates of a corpus's speakers."""
    from experiments.cli.display import ProgressBar
    from experiments.unchanged import unless_unchanged

    results = unless_unchanged(options, lambda: _run_audit(options), ProgressBar().say)
    show_results(results, fail_on_leak)


def _run_audit(options: Options) -> list[Any]:
    from experiments.api import prepare_options, run_request
    from experiments.cli.display import ProgressBar
    from fedasr.hardware.machine import keep_freed_memory

    request = prepare_options(options)
    config, audits = request.config, request.audits
    if config.engine == "local":
        keep_freed_memory()
    with ProgressBar() as bar:
        for each in audits:
            kind = "synthetic speakers" if each.plan.synthetic else "speakers"
            speakers = f"{len(set(each.plan.split.speakers))} {kind}"
            bar.say(f"Auditing {each.config.attribute} on {config.model}: {speakers}.")
        return run_request(request, bar, bar.say)


def show_results(results: "Sequence[Findings | Overview]", fail_on_leak: bool) -> None:
    from fedasr.report.terminal import plain_console, print_overview, print_result
    from fedasr.results.findings import Overview

    for result in results:
        if isinstance(result, Overview):
            print_overview(result, Path(result.config["out"]), plain_console())
        else:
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
    from experiments.cli.display import ProgressBar
    from experiments.studies.compare.compare import compare_defenses
    from fedasr.hardware.machine import keep_freed_memory
    from fedasr.report.comparison_page import comparison_page
    from fedasr.report.terminal import plain_console, print_page

    keep_freed_memory()
    config = CompareConfig(**options)
    with ProgressBar("steps") as bar:
        comparison = compare_defenses(config, defense, bar, bar.say)
    print_page(comparison_page(comparison), config.out, plain_console())


@takes([], RecommendConfig)
def recommend(
    options: Options,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be proven and trained.")
    ] = False,
) -> None:
    """Find the cheapest recipe that provably keeps a deployment's speakers within a limit."""
    from experiments.cli.display import ProgressBar
    from experiments.studies.recommend.dry_run import forecast
    from experiments.studies.recommend.recommend import prepare_study, recommend_recipe
    from fedasr.hardware.machine import keep_freed_memory
    from fedasr.report.recommendation_page import recommendation_page
    from fedasr.report.terminal import plain_console, print_page, print_table

    config, console = RecommendConfig(**options), plain_console()
    if dry_run:
        sentences, work = forecast(prepare_study(config))
        print_table(work, console)
        console.print(*sentences, sep="\n")
        return
    keep_freed_memory()
    with ProgressBar("steps") as bar:
        recommendation = recommend_recipe(config, bar, bar.say)
    print_page(recommendation_page(recommendation), config.out, console)
