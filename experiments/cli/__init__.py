"""The command line. Each command imports its work when it runs, so that `--help` is quick."""

import io
import re
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from experiments.cli import framework
from experiments.cli.devices import enroll, ledger
from experiments.cli.framework import FAILED, LEAK, Flags, console, progress_bar, show, takes
from experiments.studies.paper.protocols import EXPERIMENTS
from fedasr.corpora.reading import absolute_spec, check_columns, read_corpus
from fedasr.errors import InputError, counted, printable
from fedasr.options.audit import EVALUATED, FOR_OWN_SHADOWS, FOR_SHADOWS, PASSED_ON, AuditConfig
from fedasr.options.base import command_line
from fedasr.options.lists import split_commas
from fedasr.options.studies import CompareConfig, RecommendConfig, ReproduceConfig, TrainConfig
from fedasr.storage.files import cache_dir, check_replaceable, write_private

_OF_SHADOWS = (*FOR_SHADOWS, "shadow_corpus", "shadow_only", "shadows_per_class")
_FINETUNE_OPTIONS = (
    *("corpus", "attribute", "out", "classes", "where", "columns", "max_per_class"),
    *("max_per_speaker", "model", "language", "optimizer", "lr", "mode", "precision", "device"),
    *("threads", "seed"),
)
_BENCH_OPTIONS = ("corpus", "out", "columns", "model", "language", "precision", "device", "threads")
_GLOBAL_HELP = "W_g: a .safetensors or .npz file, or a model folder."
_PREDICTIONS_START = "update,attack,predicted,score:"
_SENDS = "weights, or differences (W_s - W_g)."
_GATE_HELP = (
    "Exit with 3 unless each verdict is `not detected`, or a proven bound keeps every attack "
    "within 0.15 of chance."
)

CaptureFolder = Annotated[
    Path,
    typer.Argument(help="The `out` of a PassiveAdversary, or OUT/capture of an audit with --keep."),
]
Trainer = Annotated[
    str | None, typer.Option(help="MODULE:FUNCTION that trains a shadow with your own code.")
]
FailOnLeak = Annotated[bool, typer.Option("--fail-on-leak", help=_GATE_HELP)]


@takes(AuditConfig)
def audit(options: Flags, fail_on_leak: FailOnLeak = False) -> None:
    """Measure what a server can infer from model updates."""
    framework.gate(framework.run(AuditConfig, options), fail_on_leak)


@takes(TrainConfig, without=(*_OF_SHADOWS, "cohort", "show_speech", "keep"))
def train(options: Flags) -> None:
    """Run federated training, and track WER and leakage. Each speaker is one device."""
    (result,) = framework.run(TrainConfig, options)
    typer.echo(f"Model: {Path(result.config['out'], 'model')}")


@takes(
    CompareConfig, without=("defense", "candidates", "cohort", "stale_model", "keep", "strategy")
)
def compare(
    options: Flags,
    defense: Annotated[
        list[str],
        typer.Option(help="Give it once for each defense, or sweep: local-dp:epsilon=1|8|64."),
    ],
) -> None:
    """Compare defenses by leakage and word error rate."""
    framework.run(CompareConfig, options | {"candidates": defense})


@takes(RecommendConfig)
def recommend(
    options: Flags,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be proven and trained.")
    ] = False,
) -> None:
    """Find the differential privacy recipe that costs least. It is proven for your deployment."""
    if not dry_run:
        framework.run(RecommendConfig, options)
        return
    from experiments.studies.recommend.recommend import forecast
    from experiments.studies.recommend.study import prepare_study

    sentences, tables = forecast(prepare_study(RecommendConfig(**options)))
    for table in tables:
        console().print_table(table)
    for sentence in sentences:
        console().print(sentence, soft_wrap="\n" in sentence)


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
    """Audit the updates of a capture. Without --attribute, it asks every question that it can."""
    from server.captures.evaluation import evaluate_capture

    with progress_bar() as bar:
        result = evaluate_capture(capture, labels, trainer, options, bar)
    show(result, Path(result.config["out"]))
    framework.gate([result], fail_on_leak)


@takes(AuditConfig, ["corpus", *FOR_OWN_SHADOWS])
def fit(
    options: Flags,
    global_file: Annotated[Path | None, typer.Option("--global", help=_GLOBAL_HELP)] = None,
    trainer: Trainer = None,
    sends: Annotated[str, typer.Option(help=f"What --trainer returns: {_SENDS}")] = "weights",
) -> None:
    """Fit an attack on shadow models. It is saved to the file --out, and is auto by default."""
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
    attack: Annotated[str, typer.Option(help="Attacks to run. Yours runs only if named.")] = "",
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
    """Check a capture's secure aggregation, noise and budget. Exits with 3 unless it passes."""
    from server.captures.verification import verify_capture

    out = (out or capture / "verification").expanduser()
    result = verify_capture(capture.expanduser(), defense, out)
    show(result, out)
    if not result.passed:
        raise typer.Exit(LEAK)


@takes(AuditConfig, _FINETUNE_OPTIONS)
def finetune(
    options: Flags,
    epochs: Annotated[int, typer.Option(min=1, max=1000, help="Passes over the speech.")] = 1,
) -> None:
    """Fine-tune a model on speakers of every class. Audits then keep those speakers out."""
    from experiments.studies import finetuning

    config = AuditConfig(**options)
    with progress_bar("steps") as bar:
        provenance, skipped = finetuning.finetune(config, epochs, bar)
    console().print_skipped(skipped)
    speakers = len(provenance.speakers)
    typer.echo(f"The model was trained on {speakers} speakers. Use --model {config.out}")


@takes(ReproduceConfig, of_audits=PASSED_ON)
def reproduce(
    options: Flags,
    experiments: Annotated[
        list[str] | None, typer.Argument(help=f"Of {', '.join(EXPERIMENTS)}. Default: all.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the updates needed and the time to expect.")
    ] = False,
) -> None:
    """Run the paper's experiments. The same command resumes."""
    from experiments.studies.paper.forecast import Forecast
    from experiments.studies.paper.reproduce import PaperStudy, run_study

    config = ReproduceConfig(**{k: v for k, v in options.items() if k not in PASSED_ON})
    names = [name.lower() for name in experiments or ()]
    shared = {key: value for key, value in options.items() if key in PASSED_ON}
    study = PaperStudy(config, names or EXPERIMENTS, shared)
    study.check()
    for note in study.notes():
        typer.echo(f"Note: {note}", err=True)
    if dry_run:
        console().print_table(Forecast(study).table())
        return
    command = command_line(["fedasr", "reproduce", *names], options.items())
    with progress_bar() as bar:
        reproduction = run_study(study, command, bar, bar.say)
    show(reproduction, config.out)
    if not any(cell.audit for cell in reproduction.cells):
        raise typer.Exit(FAILED)


@takes(AuditConfig, _BENCH_OPTIONS, optional=["corpus", "out"])
def bench(
    options: Flags,
    clips: Annotated[int, typer.Option(min=4, max=200, help="Clips in each measurement.")] = 6,
    passes: Annotated[int, typer.Option(min=1, max=20, help="Repeats of each measurement.")] = 2,
) -> None:
    """Measure the time and memory of an update. The baselines are a script and stock Flower."""
    from experiments.bench.benchmark import benchmark

    with progress_bar("runs") as bar:
        table, conditions = benchmark(options, clips, passes, bar)
    console().print_table(table)
    typer.echo(conditions)


@takes(AuditConfig, ["device", "precision", "threads"])
def doctor(options: Flags) -> None:
    """Check this installation and its GPU. It compares an update with the CPU's, and times it."""
    from experiments.doctor import examine
    from fedasr.hardware.machine import detect_hardware, prepare_process

    config = AuditConfig(corpus="demo", out=".", **options)
    prepare_process(config.threads)
    faults = 0
    for finding in examine(detect_hardware(config.precision, config.device)):
        typer.echo(f"{finding.subject:<14} {'FAULT: ' if finding.is_fault else ''}{finding.text}")
        faults += finding.is_fault
    if faults:
        typer.echo("Do not trust audits from this installation. Try --device cpu --precision fp32.")
        raise typer.Exit(FAILED)
    typer.echo("Training works here.")


def data(
    corpus: Annotated[str | None, typer.Argument(help="A corpus to summarize.")] = None,
    download: Annotated[Path | None, typer.Option(help="Fetch ravdess into this folder.")] = None,
    url: Annotated[str | None, typer.Option(help="A mirror. The checksum still holds.")] = None,
    columns: Annotated[str, typer.Option(help="A manifest's own names: text=sentence.")] = "",
) -> None:
    """Summarize a corpus, or get one of the paper's."""
    from experiments.cli import datasets
    from fedasr.corpora.demo import demo_manifest

    name = (corpus or "").strip().lower()
    if download and name != "ravdess":
        raise InputError("Only ravdess can be downloaded. For the others, see `fedasr data`.")
    if url and not download:
        raise InputError("--url is where to download from, so it needs --download.")
    explains = corpus is None or name in ("ravdess", "saa", "torgo")
    check_columns(split_commas(columns), [None if explains else absolute_spec(str(corpus))])
    if corpus is None or (explains and not download):
        typer.echo(datasets.HOW_TO_GET)
        return
    if download:
        count = datasets.download(url or datasets.RAVDESS_URL, download.expanduser().absolute())
        typer.echo(f"{count} files, under CC BY-NC-SA 4.0. Use --corpus ravdess:{download}")
        return
    found = read_corpus(absolute_spec(corpus), split_commas(columns))
    table, skipped = datasets.summarize(found)
    console().print_table(table)
    for note in found.notes:
        console().print(f"Note: {note}")
    if found.synthetic:
        console().print(f"Synthetic voices. Their manifest: {demo_manifest(found)}", soft_wrap=True)
    console().print_skipped(skipped, most=20)


def report(
    folder: Annotated[Path, typer.Argument(help="A folder with a result.json.")],
    show_speech: Annotated[
        bool, typer.Option("--show-speech", help="Show what people said.")
    ] = False,
) -> None:
    """Write a stored result's report again."""
    from fedasr.report.output import redraw

    redraw(folder, show_speech)
    typer.echo(f"Report: {folder / 'report.html'}")


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete the stored features.")] = False,
) -> None:
    """Show or clear the store. Its features are personal data."""
    store = cache_dir() / "store"
    # FEDASR_CACHE may name a folder that has a store/ of the user's own.
    versions = [part for part in store.glob("*") if re.fullmatch(r"v\d+", part.name)]
    files = [path for part in versions for path in part.rglob("*") if path.is_file()]
    size = sum(path.stat().st_size for path in files)
    updates = sum(1 for part in versions for _ in part.glob("updates/*/receipt.json"))
    # The store may be a link to another disk, and stays one.
    for part in versions if clear else ():
        if part.is_symlink():
            part.unlink()
        else:
            shutil.rmtree(part)
    contents = f"{store}: {counted(updates, 'update')}, {size / 1e6:,.1f} MB"
    typer.echo(f"Cleared {contents}" if clear else contents)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class name that the terminal cannot show must not cost the verdict.
        sys.stdout.reconfigure(errors="backslashreplace")
    commands()(prog_name="fedasr")


def commands() -> typer.Typer:
    return framework.application(
        *(audit, train, compare, recommend, evaluate, verify, ledger, enroll, fit, infer),
        *(finetune, reproduce, bench, doctor, data, report, cache),
    )
