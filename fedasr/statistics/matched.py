"""An attack's score on targets that are alike in a dull explanation, such as their duration."""

from collections import defaultdict
from itertools import combinations

import numpy as np
from pydantic import BaseModel

from fedasr.statistics.metrics import interval

_MOST_A_CLASS = 300
_CALIPER = 0.2
"""How far apart a pair may be, in deviations of the explanation (Austin, 2011)."""


class Matched(BaseModel):
    pairs: int
    """Of two targets of different classes. No speaker is in two pairs."""
    accuracy: float | None
    """How often the attack says rightly which of a pair is which. Guessing gives 0.5."""
    ci95: tuple[float, float]

    @property
    def holds(self) -> bool:
        return self.ci95[0] > 0.5


def on_matched(
    scores: np.ndarray, explained: np.ndarray, truth: np.ndarray, speakers: np.ndarray
) -> Matched:
    """`scores` are the attack's, by target and class. `explained` are such scores, or one column.

    The explanation leans each way in equally many pairs, so that reading it closely earns nothing.
    """
    candidates = []
    for one, other in combinations(np.unique(truth), 2):
        values = (
            explained[:, other] - explained[:, one] if explained[0, 1:].size else explained[:, 0]
        )
        ours, theirs = (_some(np.flatnonzero(truth == label)) for label in (one, other))
        gaps = (values[theirs] - values[ours, None]) / (values.std() + 1e-12)
        for row, column in zip(*np.nonzero(abs(gaps) <= _CALIPER), strict=True):
            candidates.append((gaps[row, column], ours[row], theirs[column]))
    used, wins = set(), defaultdict(list)
    for gap, first, second in sorted(candidates, key=lambda each: abs(each[0])):
        if not used & (both := {speakers[first], speakers[second]}):
            used |= both
            one, other = truth[first], truth[second]
            leans = scores[[first, second], other] - scores[[first, second], one]
            wins[one, other, np.sign(round(gap, 9))].append((1 + np.sign(leans[1] - leans[0])) / 2)
    kept = [
        win
        for (one, other, side), own in list(wins.items())
        for win in own[: len(wins[one, other, -side])]
    ]
    if not kept:
        return Matched(pairs=0, accuracy=None, ci95=(0, 1))
    return Matched(pairs=len(kept), accuracy=np.mean(kept), ci95=interval(np.mean(kept), len(kept)))


def _some(targets: np.ndarray) -> np.ndarray:
    return targets[:: -(-len(targets) // _MOST_A_CLASS)]
