"""From statistics to a verdict. There is no verdict "safe": a stronger attack may exist."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fedasr.statistics.metrics import interval

Verdict = Literal["leaks", "not detected", "inconclusive"]

SIGNIFICANCE = 0.05
MARGIN = 0.15
"""How far above chance an attack may still be when it is `not detected`."""

_RANKS = "the AUC shows that the scores may still partly separate the classes"
_LUCK = "the score is above the proven bound, so it owes that to chance"
_PROVEN = "the proven bound says more than so few speakers can"
_FEW = "more target speakers are needed to tell"
OF_THE_MARGIN = frozenset({_RANKS, _LUCK, _PROVEN, _FEW})
"""These causes doubt only that a score is within the margin. Any other doubts the score itself."""


@dataclass(frozen=True)
class AttackStatistics:
    balanced_accuracy: float
    chance: float
    p_value: float
    """Of its balanced accuracy, or of the bound where that is lower."""
    auc: float
    auc_p_value: float
    effective_size: float
    speakers: int
    is_blind: bool
    """It put every target in one class."""
    bound: float = 1.0


class Judgment(NamedTuple):
    verdict: Verdict
    causes: list[str]
    """Why it is inconclusive."""
    more_speakers: int = 0
    """About so many more targets would settle it, where nothing else is in doubt."""


def judge(statistics: AttackStatistics, doubts: Sequence[str]) -> Judgment:
    """A doubt never hides a leak."""
    if statistics.p_value < SIGNIFICANCE:
        return Judgment("leaks", [])
    causes, lacking = list(doubts), 0
    if statistics.is_blind:
        causes.append("it put every target in one class")
    if abs(statistics.auc - 0.5) >= MARGIN or statistics.auc_p_value < SIGNIFICANCE:
        causes.append(_RANKS)
    high = interval(statistics.balanced_accuracy, statistics.effective_size)[1]
    if high >= statistics.chance + MARGIN:
        if statistics.balanced_accuracy > statistics.bound:
            causes.append(_LUCK)
        elif statistics.bound < statistics.chance + MARGIN:
            causes.append(_PROVEN)
        else:
            causes.append(_FEW)
            lacking = 0 if doubts else _more_speakers(statistics)
    return Judgment("inconclusive" if causes else "not detected", causes, lacking)


def overall(verdicts: Sequence[Verdict]) -> Verdict:
    if "leaks" in verdicts:
        return "leaks"
    return "not detected" if set(verdicts) == {"not detected"} else "inconclusive"


def _more_speakers(statistics: AttackStatistics) -> int:
    """Until the interval clears chance or the margin, at this accuracy or else at chance."""
    accuracy, growth = max(statistics.balanced_accuracy, statistics.chance), 1.1
    while True:
        size = statistics.effective_size * growth
        ruled_out = interval(accuracy, size)[1] < statistics.chance + MARGIN
        # The stricter level stands in for the correction over attacks.
        if ruled_out or interval(accuracy, size, level=0.99)[0] > statistics.chance:
            return math.ceil(statistics.speakers * (growth - 1))
        growth *= 1.1
