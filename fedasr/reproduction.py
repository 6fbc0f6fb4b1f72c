"""The outcome of the paper's experiments: the schema of their `result.json`."""

from typing import Literal

from pydantic import BaseModel

from fedasr.result import AttackResult, Result

PAPERS_ATTACK = "centroid"


class WerChange(BaseModel):
    before: float
    after: float
    change_ci95: tuple[float, float]
    words: int
    speakers: int


class Cell(BaseModel):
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


class Reproduction(BaseModel):
    schema_version: Literal[1] = 1
    kind: Literal["reproduction"] = "reproduction"
    cells: list[Cell]
    commands: list[str]
    machine: str
