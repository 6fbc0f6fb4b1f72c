"""The result of an audit of every question that a corpus allows."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field

from fedasr.results.base import Measurement, Report
from fedasr.results.findings import Stopped
from fedasr.results.questions import AudioResult
from fedasr.statistics.verdict import Verdict


class Row(BaseModel):
    """A row sums up one question's result in a line."""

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
    """This names each question that was not asked, with the reason."""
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
