"""An attack's score on targets that are alike in a dull explanation, such as their duration."""

from collections.abc import Iterable, Iterator
from itertools import chain, combinations

import numpy as np
from pydantic import BaseModel

from fedasr.statistics.metrics import interval

_MOST_A_CLASS = 300
_CALIPER = 0.2
"""How far apart a pair may be, in deviations of the explanation."""

_Pair = tuple[int, int]


class Matched(BaseModel):
    """A matched score says how an attack did on pairs of targets that are alike in a baseline."""

    pairs: int
    """Each of these pairs has two targets of different classes. No speaker is in two pairs."""
    accuracy: float | None
    """This is how often the attack says rightly which of a pair is which. Guessing gives 0.5."""
    ci95: tuple[float, float]

    @property
    def holds(self) -> bool:
        """Returns whether the whole interval lies above guessing."""
        return self.ci95[0] > 0.5


def on_matched(
    scores: np.ndarray, explained: np.ndarray, truth: np.ndarray, speakers: np.ndarray
) -> Matched:
    """Scores an attack on pairs of targets that are alike in an explanation.

    `scores` are the attack's, by target and class. `explained` are such scores, or one column. The
    explanation leans each way in equally many pairs, so that reading it closely earns nothing.
    """
    used: set[str] = set()
    wins = []
    for one, other in combinations(np.unique(truth), 2):
        is_column = explained.shape[1] == 1
        values = explained[:, 0] if is_column else explained[:, other] - explained[:, one]
        sides = _some(np.flatnonzero(truth == one)), _some(np.flatnonzero(truth == other))
        ours, theirs = (grid.flatten() for grid in np.meshgrid(*sides))
        gaps = ((values[theirs] - values[ours]) / (values.std() + 1e-12)).round(9)
        close = np.flatnonzero(abs(gaps) <= _CALIPER)
        close = close[abs(gaps[close]).argsort(kind="stable")]
        equal, above, below = (
            _apart(zip(ours[rows], theirs[rows], strict=True), speakers, used)
            for rows in (close[np.sign(gaps[close]) == sign] for sign in (0, 1, -1))
        )
        leans = scores[:, other] - scores[:, one]
        for first, second in chain(equal, chain.from_iterable(zip(above, below, strict=False))):
            wins.append((1 + np.sign(leans[second] - leans[first])) / 2)
    if not wins:
        return Matched(pairs=0, accuracy=None, ci95=(0, 1))
    accuracy = float(np.mean(wins))
    return Matched(pairs=len(wins), accuracy=accuracy, ci95=interval(accuracy, len(wins)))


def _apart(pairs: Iterable[_Pair], speakers: np.ndarray, used: set[str]) -> Iterator[_Pair]:
    """Those whose speakers are not yet used, as they then are."""
    for pair in pairs:
        if used.isdisjoint(own := speakers[list(pair)].tolist()):
            used.update(own)
            yield pair


def _some(targets: np.ndarray) -> np.ndarray:
    return targets[:: -(-len(targets) // _MOST_A_CLASS)]
