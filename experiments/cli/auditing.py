"""The commands that give a verdict: on simulated devices, or on a user's own system."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from experiments.cli.framework import LEAK, Flags, console, progress_bar, show, takes
from fedasr.errors import InputError, counted, printable
from fedasr.options.audit import EVALUATED, FOR_OWN_SHADOWS, FOR_SHADOWS, AuditConfig
from fedasr.options.base import Options
from fedasr.options.lists import split_commas
from fedasr.options.studies import CompareConfig, RecommendConfig, TrainConfig
from fedasr.storage.files import check_replaceable, write_private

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
    from experiments.studies.recommend.recommend import forecast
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


CaptureFolder = Annotated[Path, typer.Argument(help="The `out` of a PassiveAdversary.")]
Trainer = Annotated[
    str | None, typer.Option(help="MODULE:FUNCTION that trains a shadow with your own code.")
]
_GLOBAL_HELP = "W_g: a .safetensors or .npz file, or a model folder."
_PREDICTIONS_START = "update,attack,predicted,score:"
_SENDS = "weights, or differences (W_s - W_g)."


@takes(AuditConfig, EVALUATED, optional=["attribute", "out"])
def evaluate(
    options: Flags,
    capture: CaptureFolder,
    labels: Annotated[
        Path | None, typer.Option(help="A table with the columns speaker and ATTRIBUTE.")
    ] = None,
    trainer: Trainer = None,
    fail_on_leak: FailOnLeak = False,
) -> None:
    """Give the verdict on what a PassiveAdversary captured. The results go beside it."""
    from server.captures.evaluation import evaluate_capture

    with progress_bar() as bar:
        result = evaluate_capture(capture, labels, trainer, options, bar)
    show_results([result], fail_on_leak)


@takes(AuditConfig, ["corpus", *FOR_OWN_SHADOWS])
def fit(
    options: Flags,
    global_file: Annotated[Path | None, typer.Option("--global", help=_GLOBAL_HELP)] = None,
    trainer: Trainer = None,
    sends: Annotated[str, typer.Option(help=f"What --trainer returns: {_SENDS}")] = "weights",
) -> None:
    """Train shadows and save the fitted attack, auto by default, to the file --out."""
    from experiments.studies.offline import fit_attack
    from fedasr.models.weights import parse_sends

    config = AuditConfig(**options)
    with progress_bar() as bar:
        fitted, unused = fit_attack(config, global_file, trainer, bar, parse_sends(sends))
    header = fitted.header
    typer.echo(f"Fitted {', '.join(header.attacks)} on {len(header.labels)} shadows: {config.out}")
    if unused:
        typer.echo(
            f"{counted(unused, 'utterance')} could not be used. "
            "`fedasr data CORPUS` lists the unreadable."
        )


def infer(
    updates: Annotated[list[Path], typer.Argument(help="What clients sent, saved like W_g.")],
    attack_file: Annotated[Path, typer.Option(help="From `fedasr fit`.")],
    global_file: Annotated[Path, typer.Option("--global", help=_GLOBAL_HELP)],
    attack: Annotated[str, typer.Option(help="Which of the file's attacks. Name your own.")] = "",
    out: Annotated[Path | None, typer.Option(help="A CSV file for the predictions.")] = None,
    sends: Annotated[str, typer.Option(help=f"What the updates hold: {_SENDS}")] = "weights",
) -> None:
    """Score saved updates with a fitted attack."""
    from attacks.live.attack_file import FittedAttack
    from experiments.studies import offline
    from fedasr.models.weights import parse_sends

    if out and out.suffix.lower() != ".csv":
        raise InputError(f"--out must end in .csv, and {out} does not.")
    if out:
        check_replaceable(out := out.expanduser().absolute(), _PREDICTIONS_START)
    fitted = FittedAttack.load(attack_file, split_commas(attack))
    table, warnings = offline.infer(fitted, global_file, updates, parse_sends(sends))
    for warning in warnings:
        typer.echo(f"Warning: {printable(warning)}", err=True)
    console().print_table(table)
    if out:
        write_private(out, table.to_csv())


def verify(
    capture: CaptureFolder,
    defense: Annotated[str, typer.Option(help="The spec that the devices were given.")],
    out: Annotated[
        Path | None, typer.Option(help="A folder for the report.  [default: CAPTURE/verification]")
    ] = None,
) -> None:
    """Check a capture for the sums, the noise and the budget of a spec. Exits 3 if it fails."""
    from server.captures.verification import verify_capture

    out = (out or capture / "verification").expanduser()
    result = verify_capture(capture.expanduser(), defense, out)
    show(result, out)
    if not result.passed:
        raise typer.Exit(LEAK)
