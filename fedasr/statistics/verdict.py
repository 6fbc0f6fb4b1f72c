"""The one rule for a verdict, and the scores that carry one. There is no verdict "safe"."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pydantic import BaseModel

from fedasr.errors import listing
from fedasr.reasons import Reason, because
from fedasr.statistics.metrics import interval

Verdict = Literal["leaks", "not detected", "inconclusive"]

SIGNIFICANCE = 0.05
MARGIN = 0.15
"""How far above chance an attack may still be when it is `not detected`."""
MOST_LOST = 0.1
"""The share of lost updates past which the rest no longer stand for the corpus."""


@dataclass(frozen=True)
class Evidence:
    """Evidence says how complete the data behind a score was.

    No field has a default, so that nobody earns `not detected` by forgetting one.
    """

    failed: float
    """The share of the updates that were due, and cannot be used."""
    unmoved: float
    """The share of the others that were zero, or mostly lost to rounding."""
    unread: Collection[str]
    """The names of what reached the server, and no attack."""
    doubts: Sequence[Reason]
    """Whatever else makes the attacks weaker than a real server's."""

    def doubting(self, *more: Reason) -> "Evidence":
        return replace(self, doubts=[*self.doubts, *more])

    @property
    def reasons(self) -> list[Reason]:
        reasons = []
        if self.failed > MOST_LOST:
            reasons.append(because("failed", share=self.failed))
        if self.unmoved > MOST_LOST:
            reasons.append(because("unmoved", share=self.unmoved))
        if self.unread:
            reasons.append(because("unread", names=listing(sorted(self.unread))))
        return [*reasons, *self.doubts]


@dataclass(frozen=True)
class Statistics:
    score: float
    """A balanced accuracy, or another rate that is `chance` where nothing leaks."""
    chance: float
    p_value: float
    """Of its score, or of the bound where that is lower."""
    auc: float
    auc_p_value: float
    effective_size: float
    """How many independent trials the targets are worth."""
    speakers: int
    is_finite: bool
    varies: bool
    is_one_class: bool = False
    bound: float = 1.0


class Judgment(NamedTuple):
    verdict: Verdict
    reasons: list[Reason]
    more_speakers: int = 0


def judge(statistics: Statistics, evidence: Evidence) -> Judgment:
    """A doubt never hides a leak, and `not detected` takes complete evidence."""
    reasons, lacking = evidence.reasons, 0
    if not statistics.is_finite:
        return Judgment("inconclusive", [because("not-finite"), *reasons])
    if statistics.p_value < SIGNIFICANCE:
        return Judgment("leaks", [])
    if not statistics.varies:
        reasons.insert(0, because("constant"))
    is_doubted = bool(reasons)
    if statistics.is_one_class:
        reasons.append(because("one-class"))
    if abs(statistics.auc - 0.5) >= MARGIN or statistics.auc_p_value < SIGNIFICANCE:
        reasons.append(because("ranks"))
    if interval(statistics.score, statistics.effective_size)[1] >= statistics.chance + MARGIN:
        if statistics.score > statistics.bound:
            reasons.append(because("luck"))
        elif statistics.bound < statistics.chance + MARGIN:
            reasons.append(because("proven"))
        else:
            reasons.append(because("few-speakers"))
            lacking = 0 if is_doubted else _more_speakers(statistics)
    return Judgment("inconclusive" if reasons else "not detected", reasons, lacking)


def overall(verdicts: Sequence[Verdict]) -> Verdict:
    if "leaks" in verdicts:
        return "leaks"
    return "not detected" if set(verdicts) == {"not detected"} else "inconclusive"


def _more_speakers(statistics: Statistics) -> int:
    """Until the interval clears chance or the margin, at this accuracy or else at chance."""
    accuracy, growth = max(statistics.score, statistics.chance), 1.1
    while True:
        size = statistics.effective_size * growth
        ruled_out = interval(accuracy, size)[1] < statistics.chance + MARGIN
        # The stricter level stands in for the correction over attacks.
        if ruled_out or interval(accuracy, size, level=0.99)[0] > statistics.chance:
            return math.ceil(statistics.speakers * (growth - 1))
        growth *= 1.1


ADAPTIVE, NOISE_FREE, STALE = "adaptive", "noise-free", "stale"
"""The kinds of shadows: through all of the targets' defenses, the fixed ones, or none."""


class Score(BaseModel):
    """A score says how one attack did.

    For the speaker, the text and the audio, it is on a choice between two.
    """

    balanced_accuracy: float
    auc: float
    ci95: tuple[float, float]
    p_value: float
    """The p-value is corrected over the attacks of the audit."""
    verdict: Verdict
    reasons: list[Reason] = []
    """The reasons say why the verdict is inconclusive. Results of 0.3.0 and before have none."""
    causes: list[str] = []
    more_speakers: int = 0
    """About this many more target speakers would settle it, where nothing else is in doubt."""
    shadows: str = ADAPTIVE

    @property
    def rank(self) -> tuple[float, float]:
        return self.balanced_accuracy, self.auc

    @property
    def figures(self) -> dict[str, float | None]:
        return self.model_dump(include={"balanced_accuracy", "auc", "top1", "eer"})


class AttackResult(Score):
    accuracy: float
    confusion: list[list[int]]
    """The matrix has a row for each true class, and a column for each predicted one."""
    fold_accuracies: list[float]
    roc: dict[str, list[tuple[float, float]]]
    """Each curve lists the false and true positive rates of a class against the rest."""
    tpr_at_fpr: dict[str, float]
    """This gives the share of the second of two classes that is found, by false-positive rate.

    It has only the rates that the number of speakers can resolve.
    """
    brier: float | None
    """The Brier score is class-balanced. Only an attack whose scores are log odds has one."""
    by_layer: dict[str, float] = {}
    by_shadows: dict[int, float] = {}


class PickResult(Score):
    top1: float
    """This is how often the right candidate ranks first."""
    top1_ci95: tuple[float, float]

    @property
    def rank(self) -> tuple[float, float]:
        """Returns the key by which the best attack is picked.

        The AUC comes first, as the p-value follows it.
        """
        return self.auc, self.balanced_accuracy


class LinkResult(PickResult):
    eer: float
    """This is the equal error rate. Guessing gives 0.5, and a lower one leaks more."""
    eer_ci95: tuple[float, float]
    linked: float
    """This is the share of same-speaker pairs that is linked at 1% false links."""
    linked_ci95: tuple[float, float]
