"""Running a study, and storing its result after each audit."""

from collections.abc import Callable
from contextlib import suppress

from experiments.api import run_prepared
from experiments.finetuning import finetune
from experiments.paper import protocols
from experiments.paper.study import Step, Study
from experiments.paper.trap import loading_trap
from experiments.paper.wer_change import wer_change
from fedasr.errors import InputError, counted
from fedasr.files import write_private
from fedasr.machine import describe_machine
from fedasr.report.output import load_result, write_result
from fedasr.report.reproduction_page import reproduction_page
from fedasr.reproduction import Cell, Reproduction
from fedasr.result import RESULT_FILE, Result
from server.preparation import Prepared
from server.status import Progress


def reproduce(
    study: Study, command: str, progress: Progress, say: Callable[[str], None]
) -> Reproduction:
    """Cells of an earlier reproduction in the same folder stay, unless they are run again."""
    out = study.config.out
    reproduction = _earlier(study)
    reproduction.commands = list(dict.fromkeys([*reproduction.commands, command]))
    cells = {(cell.experiment, cell.model, cell.task): cell for cell in reproduction.cells}
    done: dict[str, tuple[Prepared, Result]] = {}
    for step in study.steps():
        say(f"{step.experiment}: {step.protocol.task} on {step.model}")
        cell = _cell(study, step, done, progress)
        key = (cell.experiment, cell.model, cell.task)
        if cell.audit or key not in cells or not cells[key].audit:
            cells[key] = cell
        reproduction.cells = list(cells.values())
        write_private(out / RESULT_FILE, reproduction.model_dump_json(indent=2) + "\n")
    reproduction_page(reproduction).write(out)
    return reproduction


def shortfall(protocol: protocols.Protocol, prepared: Prepared, failed: int = 0) -> str:
    """The counts, where they are not the paper's."""
    design, classes = prepared.plan.design, prepared.plan.classes
    counts = {name: len(set(design.speakers[design.labels == i])) for i, name in enumerate(classes)}
    if not failed and all(counts.get(name, 0) >= n for name, n in protocol.speakers.items()):
        return ""
    shadows = prepared.config.shadows_per_class
    return (
        ", ".join(f"{name} ({count})" for name, count in counts.items())
        + (f"; {counted(shadows, 'shadow')} each" if shadows else "")
        + (f"; {counted(failed, 'client')} failed" if failed else "")
    )


def _earlier(study: Study) -> Reproduction:
    with suppress(InputError):
        if isinstance(earlier := load_result(study.config.out), Reproduction):
            return earlier
    fresh = Reproduction(cells=[], commands=[], machine=describe_machine())
    write_result(study.config.out, fresh)
    return fresh


def _cell(
    study: Study, step: Step, done: dict[str, tuple[Prepared, Result]], progress: Progress
) -> Cell:
    protocol = step.protocol
    paper = protocol.paper.get(step.model, "")
    cell = Cell(
        experiment=step.experiment,
        task=protocol.task,
        model=step.model,
        status="not run",
        paper=paper,
    )
    key = f"{step.model} {protocol.task}"
    try:
        if key not in done:
            study.prepare(step)
            if step.is_finetuned:
                finetune(study.finetuning(step.model), study.config.epochs, progress)
            prepared = study.prepare(step, step.is_finetuned)
            done[key] = prepared, run_prepared(prepared, progress)
    except InputError as error:
        cell.note = error.problems[0]
        return cell
    prepared, cell.audit = done[key]
    cell.note = shortfall(protocol, prepared, cell.audit.run.failed)
    cell.status = "reduced" if cell.note else "full"
    if step.experiment == "diverse-finetuning" and study.config.wer_corpus:
        cell.wer = wer_change(prepared, study.config.wer_corpus, study.config.wer_utterances)
    if protocol.task == protocols.OTHER_SEED:
        cell.demonstration = loading_trap(
            done[f"{step.model} {protocols.BASE_RECIPE}"][0], prepared
        )
    return cell
