"""Who is most at risk: how often an attack is right in each class, and in each other group."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fedasr.corpora.values import as_number
from fedasr.planning.labels import MAX_CLASSES, read_rows
from fedasr.planning.plan import Plan, Truth
from fedasr.results.questions import GroupScore
from fedasr.statistics.metrics import interval

_MOST_NUMBERS, _BANDS = 8, 4
_OTHERS = "(all others)"


def columns_of(truth: Truth, sender: str) -> dict[str, str]:
    """Returns the labels that all of a sender's speech shares."""
    known = dict(truth.attributes.get(sender, {}))
    if isinstance(truth, Plan) and truth.samples:
        first, *others = (u.attributes for u in truth.samples[int(sender)].utterances)
        known = {n: v for n, v in first.items() if all(own.get(n) == v for own in others)} | known
    if truth.labeling and (label := truth.labels.get(sender)):
        known[truth.labeling.attribute] = label
    return known


def speakers_columns(table: Path, columns: Sequence[str]) -> dict[str, dict[str, str]]:
    """Returns the labels on which all of a speaker's rows in a user's table agree."""
    known: dict[str, dict[str, str]] = {}
    for row in read_rows(table, columns):
        own = row.attributes
        known[row.speaker] = dict(known.get(row.speaker, own).items() & own.items())
    return known


def by_group(
    attribute: str, columns: Sequence[Mapping[str, str]], speakers: np.ndarray, correct: np.ndarray
) -> dict[str, dict[str, GroupScore]]:
    """The other arguments have an item for each target. The attribute's classes come first."""
    scores = {}
    for name in dict.fromkeys([attribute, *sorted(set[str]().union(*columns))]):
        values, groups = [each.get(name) for each in columns], defaultdict(list)
        if name != attribute:
            values = _pooled(_banded(values), speakers)
        for target, value in enumerate(values):
            if value is not None:
                groups[value].append(target)
        if 1 < len(groups) <= MAX_CLASSES:
            scores[name] = {g: _score(speakers[t], correct[t]) for g, t in sorted(groups.items())}
    return scores


def by_speaker(speakers: np.ndarray, correct: np.ndarray) -> dict[str, float]:
    names, places, counts = np.unique(speakers, return_inverse=True, return_counts=True)
    return dict(zip(names.tolist(), np.bincount(places, correct) / counts, strict=True))


def _banded(values: list[str | None]) -> list[str | None]:
    """Many different numbers, such as ages, are put into bands."""
    numbers = {v: number for v in values if v and (number := as_number(v)) is not None}
    if len(numbers) <= _MOST_NUMBERS:
        return values
    bands = np.array_split(sorted(numbers, key=numbers.__getitem__), _BANDS)
    names = {str(value): f"{band[0]} to {band[-1]}" for band in bands for value in band}
    return [names.get(value or "", value) for value in values]


def _pooled(values: list[str | None], speakers: np.ndarray) -> list[str | None]:
    """A group of one speaker says nothing of groups, and would put a person on the page."""
    members = defaultdict(set)
    for value, speaker in zip(values, speakers, strict=True):
        members[value].add(speaker)
    return [value if value is None or len(members[value]) > 1 else _OTHERS for value in values]


def _score(speakers: np.ndarray, correct: np.ndarray) -> GroupScore:
    """A speaker counts as one trial at most, by Kish's formula."""
    updates = np.unique(speakers, return_counts=True)[1]
    accuracy, trials = float(correct.mean()), updates.sum() ** 2 / (updates**2).sum()
    return GroupScore(speakers=len(updates), accuracy=accuracy, ci95=interval(accuracy, trials))
