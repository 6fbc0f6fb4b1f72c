"""From figures to a verdict. There is no verdict "safe": a stronger attack may exist."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fedasr.evaluation.interval import interval

Verdict = Literal["leaks", "not detected", "inconclusive"]

SIGNIFICANCE = 0.05
MARGIN = 0.15
"""How far above chance an attack may still be when it is `not detected`."""


@dataclass(frozen=True)
class Figures:
    balanced_accuracy: float
    chance: float
    p_value: float
    auc: float
    auc_p_value: float
    effective_size: float
    speakers: int
    classes_predicted: int


def judge(figures: Figures, doubts: Sequence[str]) -> tuple[Verdict, list[str]]:
    """The verdict, and the causes if it is inconclusive. A doubt never hides a leak."""
    if figures.p_value < SIGNIFICANCE:
        return "leaks", []
    causes = list(doubts)
    if figures.classes_predicted < 2:
        causes.append("it put every target in one class")
    if abs(figures.auc - 0.5) >= MARGIN or figures.auc_p_value < SIGNIFICANCE:
        causes.append(f"its scores may still rank the targets (AUC {figures.auc:.2f})")
    high = interval(figures.balanced_accuracy, figures.effective_size)[1]
    if high >= figures.chance + MARGIN:
        causes.append(
            f"its balanced accuracy could be as high as {high:.0%}, and about "
            f"{_more_speakers(figures)} more target speakers are needed to tell"
        )
    return ("inconclusive" if causes else "not detected"), causes


def overall(verdicts: Sequence[Verdict]) -> Verdict:
    if "leaks" in verdicts:
        return "leaks"
    return "not detected" if set(verdicts) == {"not detected"} else "inconclusive"


def _more_speakers(figures: Figures) -> int:
    """Until the interval clears chance or the margin, at this accuracy or else at chance."""
    accuracy, growth = max(figures.balanced_accuracy, figures.chance), 1.1
    while True:
        size = figures.effective_size * growth
        ruled_out = interval(accuracy, size)[1] < figures.chance + MARGIN
        # The stricter level stands in for the correction over attacks.
        if ruled_out or interval(accuracy, size, level=0.99)[0] > figures.chance:
            return math.ceil(figures.speakers * (growth - 1))
        growth *= 1.1
