"""`fedasr finetune`, `reproduce`, `bench` and `doctor`."""

from typing import Annotated

import typer

from experiments.cli.framework import FAILED, Flags, console, progress_bar, show, takes
from experiments.studies.paper.protocols import EXPERIMENTS
from fedasr.options.audit import AuditConfig
from fedasr.options.base import command_line
from fedasr.options.studies import PASSED_ON, ReproduceConfig

_FINETUNE_OPTIONS = (
    *("corpus", "attribute", "out", "classes", "where", "columns", "max_per_class"),
    *("max_per_speaker", "model", "language", "optimizer", "lr", "mode", "precision", "device"),
    *("threads", "seed"),
)


@takes(AuditConfig, _FINETUNE_OPTIONS)
def finetune(
    options: Flags,
    epochs: Annotated[int, typer.Option(min=1, max=1000, help="Passes over the speech.")] = 1,
) -> None:
    """Fine-tune a model on speakers of every class. Audits then keep those speakers out."""
    from experiments.studies import finetuning
    from fedasr.hardware.machine import keep_freed_memory

    keep_freed_memory()
    config = AuditConfig(**options)
    with progress_bar("steps") as bar:
        provenance, skipped = finetuning.finetune(config, epochs, bar)
    console().print_skipped(skipped)
    typer.echo(
        f"The model was trained on {len(provenance.speakers)} speakers. Use --model {config.out}"
    )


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
    from experiments.studies.paper.reproduce import Forecast, Study, run_study
    from fedasr.hardware.machine import keep_freed_memory

    config = ReproduceConfig(**{k: v for k, v in options.items() if k not in PASSED_ON})
    names = [name.lower() for name in experiments or ()]
    shared = {key: value for key, value in options.items() if key in PASSED_ON}
    study = Study(config, names or EXPERIMENTS, shared)
    study.check()
    for note in study.notes():
        typer.echo(f"Note: {note}", err=True)
    if dry_run:
        console().print_table(Forecast(study).table())
        return
    if options.get("engine") == "local":
        keep_freed_memory()
    command = command_line(["fedasr", "reproduce", *names], options.items())
    with progress_bar() as bar:
        reproduction = run_study(study, command, bar, bar.say)
    show(reproduction, config.out)
    if not any(cell.audit for cell in reproduction.cells):
        raise typer.Exit(FAILED)


@takes(
    AuditConfig,
    ["corpus", "out", "columns", "model", "language", "precision", "device", "threads"],
    optional=["corpus", "out"],
)
def bench(
    options: Flags,
    clips: Annotated[int, typer.Option(min=4, max=200, help="Clips for each contender.")] = 6,
    passes: Annotated[int, typer.Option(min=1, max=20, help="Turns for each contender.")] = 2,
) -> None:
    """Time an update and its peak memory: the limit, a plain script, stock Flower, and ours."""
    from experiments.bench.benchmark import benchmark

    with progress_bar("runs") as bar:
        tables, conditions = benchmark(options, clips, passes, bar)
    for table in tables:
        console().print_table(table)
    typer.echo(conditions)


@takes(AuditConfig, ["device", "precision", "threads"])
def doctor(options: Flags) -> None:
    """Check this installation: versions, the device against the CPU, and updates a second."""
    from experiments.doctor import examine
    from fedasr.hardware.machine import detect_hardware, keep_freed_memory, prepare_process

    config = AuditConfig(corpus="demo", out=".", **options)
    keep_freed_memory()
    prepare_process(config.threads)
    faults = 0
    for finding in examine(detect_hardware(config.precision, config.device)):
        typer.echo(f"{finding.subject:<14} {'FAULT: ' if finding.is_fault else ''}{finding.text}")
        faults += finding.is_fault
    if faults:
        typer.echo("Do not trust audits from this installation. Try --device cpu --precision fp32.")
        raise typer.Exit(FAILED)
    typer.echo("Training works here.")
