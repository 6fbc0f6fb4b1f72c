"""Leakage round by round, in a training or a capture."""

from pydantic import BaseModel

from fedasr.report import figures
from fedasr.report.page import Section
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import with_proviso
from fedasr.statistics.verdict import Verdict


class RoundResult(BaseModel):
    """A round result holds what was measured at one round of a training or a capture."""

    round: int
    wer: float | None = None
    """This is the word error rate on held-out speakers. A capture has none."""
    leakage: dict[str, float]
    """This gives each question's best balanced accuracy on that round's updates."""
    verdicts: dict[str, Verdict]
    provisos: dict[str, str] = {}
    """A leak that may not be the voice's has a proviso, such as "perhaps only by the duration"."""

    def cell(self, question: str) -> str:
        if question not in self.leakage:
            return ""
        found = f"{self.leakage[question]:.0%}, {self.verdicts[question]}"
        return with_proviso(found, self.provisos.get(question, ""))


def rounds_section(rounds: list[RoundResult], metric: str = "WER") -> Section:
    wer = {each.round: each.wer for each in rounds if each.wer is not None}
    questions = list(dict.fromkeys(name for each in rounds for name in each.leakage))
    leakage = {q: {r.round: r.leakage[q] for r in rounds if q in r.leakage} for q in questions}
    rows: list[list[Cell]] = [
        [each.round, *([f"{each.wer:.1%}"] if wer else []), *map(each.cell, questions)]
        for each in rounds
    ]
    return Section(
        "Round by round",
        "Leakage is the balanced accuracy of the best attack on the updates of that round alone. "
        "The best of several attacks leans high, so go by the verdict beside it."
        if questions
        else "What the updates leak was not measured.",
        [figures.by_round(wer, leakage, metric)],
        {"rounds": Table(["Round", *[metric] * bool(wer), *questions], rows)},
        in_terminal=True,
    )
