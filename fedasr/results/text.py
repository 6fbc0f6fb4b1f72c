"""The result of an audit of what was said, and its part of the page."""

from typing import Literal

from pydantic import Field

from fedasr.report.page import Section
from fedasr.report.tables import Table
from fedasr.report.wording import rate, unit, with_interval, within
from fedasr.results.findings import Findings
from fedasr.statistics.scores import PickResult, Score

_TERMS = (
    "Each attack ranks the corpus's sentences for each update. Between two is how often the true "
    "one beats another; guessing gives 0.50. Top-1 is how often it beats all. p is how often luck "
    "does as well."
)
_READABLE = 0.5
"""The WER up to which the text counts as read, and not just as recognized."""


class TextResult(Findings[PickResult]):
    """A text result says whether a server can read what was said, or pick it out of a list."""

    kind: Literal["text"] = "text"
    wer: float
    """This is the word error rate of what was read without any list, or 1 if nothing was."""
    wer_ci95: tuple[float, float]
    metric: str = "WER"
    """The metric is "CER" where the text has no spaces. Then its words are characters."""
    word_f1: float
    guess_wer: float
    guess_word_f1: float
    """`guess_wer` and `guess_word_f1` score the best guess without the update."""
    top1: float
    candidates: int
    """The top-1 rate is among this many sentences."""
    examples: list[tuple[str, str]] = Field(repr=False)
    """Each example pairs what was said with what was read, from the best reading to the worst."""

    @property
    def is_read(self) -> bool:
        """Returns whether so much of the text leaks that it is read, and not just recognized."""
        return self.verdict == "leaks" and self.wer <= min(_READABLE, self.guess_wer)

    @property
    def leak(self) -> str:
        return (
            "read what was said"
            if self.is_read
            else "pick what was said out of a list of sentences"
        )

    @property
    def figure(self) -> str:
        if self.verdict == "leaks" and not self.is_read:
            return f"{self.top1:.0%} right, among {self.candidates}"
        return f"{self.wer:.0%} {unit(self.metric)} error rate"

    @property
    def example(self) -> str:
        return self.examples[len(self.examples) // 2][1] if self.is_read and self.examples else ""

    def figures_of(self, score: Score) -> dict[str, float | None]:
        return score.figures | {"wer": self.wer, "word_f1": self.word_f1}

    def evidence(self) -> str:
        reading = "No words could be read off the updates."
        if self.examples:
            reading = (
                f"What was read off the updates of {self.n_speakers} speakers has a "
                f"{unit(self.metric)} error rate of {self.wer:.0%} {within(self.wer_ci95)}, "
                f"against {self.guess_wer:.0%} for the best guess without them."
            )
        picking = (
            f" {self._the_best_attack} picks the right one of {self.candidates} sentences "
            f"{self.top1:.0%} of the time {within(self.best.top1_ci95)}."
        )
        return reading + picking if self.candidates > 1 else reading

    def sections(self) -> list[Section]:
        word = unit(self.metric)
        rates: list[list[str | float]] = [
            ["read off the update", self.wer, self.word_f1],
            ["best guess without it", self.guess_wer, self.guess_word_f1],
        ]
        header = ["Text", f"{word.capitalize()} error rate", f"F1 of its {word}s"]
        tables = {"reading": Table(header, rates)}
        text = (
            f"The error rate counts wrong, missing and extra {word}s against those that were said."
        )
        if self.examples and self.shows_speech:
            tables["examples"] = Table(["Said", "Read"], self.examples, "Examples")
            text += " The examples run from the best reading to the worst."
        elif self.examples:
            text += " The sentences are in predictions.csv, and --show-speech puts some here."
        picks = Table(
            ["Attack", "Between two", f"Top-1 of {self.candidates}", "p", "Verdict"],
            [
                [name, with_interval(a), rate(a.top1, a.top1_ci95), f"{a.p_value:.3f}", a.verdict]
                for name, a in self.attacks.items()
            ],
        )
        title = "Picking the sentence from a list"
        return [
            Section("What was read", text, tables=tables, in_terminal=True),
            Section(title, _TERMS, [], {"attacks": picks}, self.causes(), in_terminal=True),
        ]
