"""Results that sum up others: of all questions, of several seeds, and of the paper's audits."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Generic, Literal, TypeVar, get_args

from pydantic import BaseModel, Field

from fedasr.results.base import Measurement, Nested, Record, Report
from fedasr.results.findings import Stopped
from fedasr.results.questions import AudioResult, Result
from fedasr.statistics.verdict import AttackResult, Verdict
from fedasr.storage.files import folder_name

PAPERS_ATTACK = "centroid"
_Run = TypeVar("_Run", bound=Report)


class Row(BaseModel):
    verdict: Verdict
    sentence: str
    figure: str
    example: str = Field("", repr=False)
    """This was learned of one person. Pages show a real one's only under `show_speech`."""
    passes: bool = False
    numbers: dict[str, float | None] = {}
    """The numbers are the rates of the question's best attack, its bound and its ceiling."""


class Overview(Report):
    """An overview sums up an audit of every question that a corpus allows.

        overview = fedasr.audit(corpus="demo", out="results/all")
        print(overview.verdict, list(overview.questions), overview.not_tested)

    Each question has its own result in the folder of its name.
    """

    kind: Literal["overview"] = "overview"
    verdict: Verdict
    headline: str
    date: str
    cohort: int = 1
    """The server saw only the mean of this many updates."""
    questions: dict[str, Row]
    not_tested: dict[str, str]
    next_steps: list[str]
    config: dict[str, Any]
    command: str
    synthetic: bool = False
    cheating: AudioResult | Stopped | None = None
    """This says what a server hears that alters the model. It has no part in the verdict."""

    @property
    def passes(self) -> bool:
        """Returns whether every question that was asked passes a gate."""
        return all(row.passes for row in self.questions.values())

    def measurements(self) -> Iterator[Measurement]:
        for name, row in self.questions.items():
            yield Measurement({"attribute": name}, row.numbers, {"verdict": row.verdict})


class Spread:
    """A spread has one row's `values` of each figure, under the seeds that gave one."""

    def __init__(self, rows: Sequence[Measurement]) -> None:
        self.names, self.seeds = rows[0].names, len(rows)
        names = dict.fromkeys(name for row in rows for name in row.figures)
        self.values = {n: [v for r in rows if (v := r.figures.get(n)) is not None] for n in names}
        self.verdicts = Counter(str(r.details["verdict"]) for r in rows if r.details.get("verdict"))

    def mean(self, figure: str) -> float:
        return fmean(values) if (values := self.values[figure]) else math.nan

    def deviation(self, figure: str) -> float:
        return stdev(values) if len(values := self.values[figure]) > 1 else math.nan

    @property
    def record(self) -> Record:
        numbers: dict[str, float | None] = {}
        for name in self.values:
            numbers |= {f"{name}_mean": self.mean(name), f"{name}_std": self.deviation(name)}
        numbers["seeds"] = self.seeds
        for verdict in get_args(Verdict):
            numbers[verdict.replace(" ", "_")] = self.verdicts[verdict] if self.verdicts else None
        return Measurement(self.names, numbers).record


class Repeats(Report, Generic[_Run]):
    """Repeats hold the results of one call under several seeds.

    They have no verdict of their own: the best of several seeds would overstate what leaks.
    """

    kind: Literal["repeats"] = "repeats"
    runs: dict[int, Nested[_Run]]
    """This has each seed's result, which is also in the folder `seed-N`."""

    def summary(self) -> list[Record]:
        """Returns rows that have each figure's mean and standard deviation over the seeds."""
        return [spread.record for spread in self.spreads()]

    def measurements(self) -> Iterator[Measurement]:
        for seed, run in self.runs.items():
            yield from (replace(m, details={**m.details, "seed": seed}) for m in run.measurements())

    def spreads(self) -> list[Spread]:
        alike = defaultdict(list)
        for row in (row for run in self.runs.values() for row in run.measurements()):
            alike[tuple(row.names.items())].append(row)
        return list(map(Spread, alike.values()))


class WerChange(BaseModel):
    before: float
    after: float
    change_ci95: tuple[float, float]
    words: int
    speakers: int


class PaperCell(BaseModel):
    experiment: str
    task: str
    model: str
    status: Literal["full", "reduced", "not run"]
    note: str = ""
    """The note gives the counts of a reduced cell, or says why the cell was not run."""
    paper: str = ""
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
                details = {**row.details, "status": cell.status}
                yield Measurement({**names, **row.names}, row.figures, details)


def audit_folder(model: str, task: str) -> str:
    return f"audits/{folder_name(f'{Path(model).name} {task}')}"
