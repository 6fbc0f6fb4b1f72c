"""`fedasr audit`, `train`, `compare` and `recommend`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from experiments.cli.framework import LEAK, Flags, console, progress_bar, show, takes
from fedasr.options.audit import FOR_SHADOWS, AuditConfig
from fedasr.options.base import Options
from fedasr.options.studies import CompareConfig, RecommendConfig, TrainConfig

_OF_SHADOWS = (*FOR_SHADOWS, "shadow_corpus", "shadow_only", "shadows_per_class")

FailOnLeak = Annotated[
    bool,
    typer.Option(
        "--fail-on-leak",
        help="Exit with 3 unless each verdict is `not detected`, or a proven bound keeps every "
        "attack within 0.15 of chance.",
    ),
]


@takes(AuditConfig)
def audit(options: Flags, fail_on_leak: FailOnLeak = False) -> None:
    """Find out what a server could infer from the updates of a corpus's speakers."""
    show_results(_run(AuditConfig, options), fail_on_leak)


@takes(TrainConfig, without=(*_OF_SHADOWS, "cohort", "show_speech"))
def train(options: Flags) -> None:
    """Train a model with speakers as devices, and watch its error rate and its leakage."""
    (result,) = _run(TrainConfig, options)
    show_results([result])
    typer.echo(f"Model: {Path(result.config['out'], 'model')}")


@takes(CompareConfig, without=("defense", "candidates", "cohort", "stale_model"))
def compare(
    options: Flags,
    defense: Annotated[
        list[str],
        typer.Option(help="Once for each defense. Numbers can sweep: local-dp:epsilon=1|8|64."),
    ],
) -> None:
    """Price defenses: what still leaks under each, and what it costs in word error rate."""
    show_results(_run(CompareConfig, options | {"candidates": defense}))


@takes(RecommendConfig)
def recommend(
    options: Flags,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be proven and trained.")
    ] = False,
) -> None:
    """Find the cheapest recipe that provably keeps a deployment's speakers within a limit."""
    if not dry_run:
        show_results(_run(RecommendConfig, options))
        return
    from experiments.studies.recommend.dry_run import forecast
    from experiments.studies.recommend.study import prepare_study

    sentences, work = forecast(prepare_study(RecommendConfig(**options)))
    console().print_table(work)
    for sentence in sentences:
        console().print(sentence, soft_wrap="\n" in sentence)


def show_results(results: Sequence[Any], fail_on_leak: bool = False) -> None:

    for result in results:
        show(result, Path(result.config["out"]))
    if fail_on_leak and not all(result.passes for result in results):
        typer.echo("The gate fails: it passes only on `not detected`, or on a proof.", err=True)
        raise typer.Exit(LEAK)


def _run(kind: type[Options], options: Flags) -> Sequence[Any]:
    from experiments.api import run_command
    from fedasr.hardware.machine import keep_freed_memory

    keep_freed_memory()
    with progress_bar("steps") as bar:
        return run_command(kind, options, bar, bar.say)
