"""Results that sum up audits: of all questions, seeds or rounds, and of the paper's experiments."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Generic, Literal, TypeVar, get_args

from pydantic import BaseModel, Field

from fedasr.defenses.guarantee import Guarantee
from fedasr.results.base import Measurement, Nested, Priced, Record, Report
from fedasr.results.findings import RoundResult, Stopped
from fedasr.results.questions import AudioResult, Result
from fedasr.statistics.membership import MembershipScore
from fedasr.statistics.verdict import AttackResult, Verdict, overall
from fedasr.storage.files import folder_name

PAPERS_ATTACK = "centroid"
_Run = TypeVar("_Run", bound=Report)


class OverviewRow(BaseModel):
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
    questions: dict[str, OverviewRow]
    not_tested: dict[str, str]
    next_steps: list[str]
    config: dict[str, Any]
    command: str
    synthetic: bool = False
    of_own_app: bool = False
    """If true, the updates come from a user's app, whose defense is not known."""
    cheating: AudioResult | Stopped | None = None
    """This says what a server hears that alters the model. It has no part in the verdict."""

    @property
    def passes(self) -> bool:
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

    def summary(self) -> list[Record]:
        return [spread.record for spread in self.spreads()]

    def rows(self) -> list[Record]:
        return [row | {"seed": seed} for seed, run in self.runs.items() for row in run.rows()]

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

    @staticmethod
    def folder_of(model: str, task: str) -> str:
        return f"audits/{folder_name(f'{Path(model).name} {task}')}"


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


class Membership(MembershipScore):
    """This says whether the final model gives away which utterances and speakers trained it.

    Its own figures are for utterances. Its verdict is for utterances and speakers together.
    """

    utterance: MembershipScore
    speaker: MembershipScore

    @classmethod
    def of(cls, utterance: MembershipScore, speaker: MembershipScore) -> "Membership":
        verdict = overall([utterance.verdict, speaker.verdict])
        reasons = []
        if verdict == "inconclusive":
            reasons = utterance.reasons + [r for r in speaker.reasons if r not in utterance.reasons]
        whole = dict(utterance) | {"verdict": verdict, "reasons": reasons}
        return cls(**whole, utterance=utterance, speaker=speaker)


class TrainingResult(Priced):
    """A training result says how the word error rate changed, and what leaked along the way.

        result = fedasr.train(corpus="clips.csv", rounds=50, per_round=4, out="results/trained")
        print(result.wer_untrained, result.wer, result.gain_ci95, result.membership.verdict)

    The model itself is in the folder `model` of `out`.
    """

    kind: Literal["training"] = "training"
    wer_untrained: float
    wer: float
    gain_ci95: tuple[float, float]
    """This is the 95% interval of how far the WER fell, paired by speaker."""
    rounds: list[RoundResult]
    """These are the rounds that were measured. Round 0 is before any training."""
    membership: Membership
    guarantee: Guarantee | None
    bound: float | None
    """It holds on a choice between two, for all of a device's updates and the final model."""
    synthetic: bool
    model_hash: str
    inputs: str
    """This is a digest of all that decided the training."""
    model_digest: str = ""

    @property
    def leaks(self) -> dict[str, RoundResult]:
        """Returns each question that leaks, with the round that shows it.

        Only its latest sound audit speaks for a question, as the best of several would lean high.
        """
        latest = {}
        for each in self.rounds:
            for question, verdict in each.verdicts.items():
                notes = each.notes.get(question)
                if verdict == "leaks" or not (notes and (notes.reasons or notes.doubts)):
                    latest[question] = each
        return {name: each for name, each in latest.items() if each.verdicts[name] == "leaks"}

    def measurements(self) -> Iterator[Measurement]:
        for each in self.rounds:
            yield Measurement({"round": str(each.round)}, {"wer": each.wer, **each.leakage})
