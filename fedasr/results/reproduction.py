"""The result of the paper's experiments."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from fedasr.results.base import Measurement, Report
from fedasr.results.questions import Result
from fedasr.statistics.verdict import AttackResult
from fedasr.storage.files import folder_name

PAPERS_ATTACK = "centroid"


class WerChange(BaseModel):
    """This gives the word error rate before and after the paper's fine-tuning."""

    before: float
    after: float
    change_ci95: tuple[float, float]
    words: int
    speakers: int


class PaperCell(BaseModel):
    """A cell holds the outcome of one of the paper's protocols on one model."""

    experiment: str
    task: str
    model: str
    status: Literal["full", "reduced", "not run"]
    note: str = ""
    """The note gives the counts of a reduced cell, or says why the cell was not run."""
    paper: str = ""
    """This is what the paper reports."""
    audit: Result | None = None
    wer: WerChange | None = None
    demonstration: dict[str, AttackResult] = {}
    """These are the scores of the paper's attack on random labels."""


class Reproduction(Report):
    """A reproduction sets the results of the paper's experiments beside the published figures."""

    kind: Literal["reproduction"] = "reproduction"
    cells: list[PaperCell]
    commands: list[str]
    machine: str

    def measurements(self) -> Iterator[Measurement]:
        for cell in self.cells:
            names = {"experiment": cell.experiment, "task": cell.task, "model": cell.model}
            for row in cell.audit.measurements() if cell.audit else [Measurement({}, {})]:
                yield Measurement(
                    {**names, **row.names}, row.figures, {**row.details, "status": cell.status}
                )


def audit_folder(model: str, task: str) -> str:
    """From the reproduction's own folder."""
    return f"audits/{folder_name(f'{Path(model).name} {task}')}"
