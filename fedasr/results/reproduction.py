"""The schema of `result.json` for the paper's experiments."""

from typing import Literal

from pydantic import BaseModel

from fedasr.results.findings import AttackResult, Report, Result

PAPERS_ATTACK = "centroid"


class WerChange(BaseModel):
    before: float
    after: float
    change_ci95: tuple[float, float]
    words: int
    speakers: int


class PaperCell(BaseModel):
    """One protocol on one model."""

    experiment: str
    task: str
    model: str
    status: Literal["full", "reduced", "not run"]
    note: str = ""
    """The counts of a reduced cell, or why it was not run."""
    paper: str = ""
    """What the paper reports."""
    audit: Result | None = None
    wer: WerChange | None = None
    demonstration: dict[str, AttackResult] = {}
    """The paper's attack on random labels."""


class Reproduction(Report):
    schema_version: Literal[1] = 1
    kind: Literal["reproduction"] = "reproduction"
    cells: list[PaperCell]
    commands: list[str]
    machine: str
