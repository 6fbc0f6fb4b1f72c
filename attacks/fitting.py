"""From stored features to attackers that lack only their shadows' labels."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
from scipy.spatial.distance import cdist

from attacks.catalog import AttackSuite
from attacks.centroid import NearestCentroid
from attacks.classifier import Classifier, Shadows
from attacks.ridge import BalancedRidge, RidgeScorer, combine
from fedasr.features import Features
from fedasr.models.layout import Layout
from fedasr.statistics.permutations import Attacker, Scorer
from fedasr.statistics.splits import Split
from fedasr.training.hardware import trim_freed_memory

Rows = Sequence[tuple[int, str]]
"""Samples, each with the key of an update that stands for it."""
Loader = Callable[[Sequence[str], str], Features]
"""From keys and a featurizer's id to one row for each key."""

# The variance of a speaker's score from round to round, over that between speakers.
_SCORE_NOISE = 0.25
_EMPTY = "its features are empty: they are the same for every update"


class Examiner(Protocol):
    """What an attacker may ask of a question. It gets accuracies back, and never a label."""

    @property
    def split(self) -> Split: ...

    def with_fewer_shadows(self) -> dict[int, Split]: ...

    def accuracy(self, split: Split, scorers: Sequence[Scorer]) -> float: ...


@dataclass(frozen=True)
class Observations:
    """What the server has of one round. A target's scores add up over all of its updates."""

    targets: Rows
    shadows: Sequence[Rows]
    """For each channel that they went through, the one nearest the targets' first."""
    like_targets: bool = True
    """Whether that is the targets' own channel."""

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for rows in (self.targets, *self.shadows) for _, key in rows))


@dataclass(frozen=True)
class _Fit:
    """One classifier on one fold's share of a round."""

    scorer: Scorer
    shadow_of_row: np.ndarray
    target_of_row: np.ndarray
    """Both are positions within the fold."""
    upload_of_row: np.ndarray
    """Targets' rows that stand for the same cohort's mean share a number."""


_Fits = list[list[_Fit]]
"""By fold, then by round."""


@dataclass(frozen=True)
class _Variant:
    """The attack itself, or a study of it: on one layer, or with fewer labeled shadows."""

    layer: str | None = None
    shadows: int | None = None


def fit_attacks(
    attacks: AttackSuite,
    rounds: Sequence[Observations],
    load: Loader,
    layout: Layout,
    examiner: Examiner,
) -> dict[str, Attacker]:
    """Holds one featurizer's features of one round at a time."""
    split = examiner.split
    splits = {None: split} | examiner.with_fewer_shadows()
    fits: dict[str, dict[_Variant, _Fits]] = {}
    by_layer, varies = {}, dict.fromkeys(attacks.featurizers, True)
    for id_ in attacks.featurizers:
        fits[id_] = defaultdict(lambda: [[] for _ in split.folds])
        for observed in rounds:
            features = load(observed.keys, id_)
            varies[id_] &= _varies(features, len({key for _, key in observed.targets}))
            _fit(attacks.classifier(id_), observed, features, layout, splits, fits[id_])
            del features
        by_layer[id_] = {
            variant.layer: examiner.accuracy(split, _scorers([fits[id_].pop(variant)], split))
            for variant in list(fits[id_])
            if variant.layer
        }

    attackers = {}
    for name, members in attacks.members.items():
        scorers = {
            count: _scorers([fits[id_][_Variant(shadows=count)] for id_ in members], smaller)
            for count, smaller in splits.items()
        }
        attackers[name] = Attacker(
            scorers[None],
            doubts=() if any(varies[id_] for id_ in members) else (_EMPTY,),
            gives_log_odds=isinstance(fits[members[0]][_Variant()][0][0].scorer, RidgeScorer),
            by_layer=by_layer[members[0]] if len(members) == 1 else {},
            by_shadows={n: examiner.accuracy(splits[n], scorers[n]) for n in splits if n},
        )
    return attackers


def fit_plain(split: Split, values: np.ndarray, classifier: Classifier | None = None) -> Attacker:
    """On a row for each sample. By default a ridge, or for one number the nearest class mean."""
    features = Features(values, {"all": values.shape[1]})
    classifier = classifier or (BalancedRidge() if values.shape[1] > 1 else NearestCentroid(cdist))
    return Attacker(
        [
            classifier.prepare(
                Shadows.of(features.rows(fold.shadows), split.speakers[fold.shadows]),
                features.rows(fold.targets),
            )
            for fold in split.folds
        ]
    )


def _fit(
    classifier: Classifier,
    observed: Observations,
    features: Features,
    layout: Layout,
    splits: Mapping[int | None, Split],
    fits: Mapping[_Variant, _Fits],
) -> None:
    """Adds one round to `fits`."""
    split, row_of = splits[None], {key: row for row, key in enumerate(observed.keys)}
    layers = dict.fromkeys(filter(None, map(layout.layer_of, features.widths)))
    variants = [*(_Variant(shadows=count) for count in splits), *map(_Variant, layers)]
    for number, fold in enumerate(split.folds):
        targets = _within(observed.targets, fold.targets)
        by_channel = [_within(rows, fold.shadows) for rows in observed.shadows]
        rows = [row for some in by_channel for row in some]
        samples, first_key = np.array([sample for sample, _ in rows]), dict(by_channel[0])
        # A cohort's mean and its members' own updates are held out together.
        groups = [first_key[s] for s in samples] if len(by_channel) > 1 else split.speakers[samples]
        shadows = Shadows(
            features.rows([row_of[key] for _, key in rows]),
            np.asarray(groups),
            np.repeat(np.arange(len(by_channel)), list(map(len, by_channel))),
            observed.like_targets,
        )
        seen = features.rows([row_of[key] for _, key in targets])
        scorer_of = classifier.variants(shadows, seen, layout)
        target_of_row = np.searchsorted(fold.targets, [sample for sample, _ in targets])
        upload_of_row = np.array([row_of[key] for _, key in targets])
        for variant in variants:
            labeled = splits[variant.shadows].folds[number].shadows
            chosen = np.flatnonzero(np.isin(samples, labeled))
            shadow_of_row = np.searchsorted(labeled, samples[chosen])
            fit = _Fit(
                scorer_of(variant.layer, chosen), shadow_of_row, target_of_row, upload_of_row
            )
            fits[variant][number].append(fit)
        del shadows, seen, scorer_of
        trim_freed_memory()


def _scorers(members: Sequence[_Fits], split: Split) -> list[Scorer]:
    def summed(
        fits: Sequence[_Fit], n_targets: int, unmixing: np.ndarray | None, one_hot: np.ndarray
    ) -> np.ndarray:
        total = np.zeros((one_hot.shape[2], n_targets, len(one_hot)))
        for fit in fits:
            rows_of_target = fit.target_of_row == np.arange(n_targets)[:, None]
            total += rows_of_target @ fit.scorer(one_hot.T[:, fit.shadow_of_row].T).T
        return (total if unmixing is None else unmixing @ total).T

    scorers: list[Scorer] = []
    for fold, *by_member in zip(split.folds, *members, strict=True):
        joint = [
            replace(fits[0], scorer=combine([fit.scorer for fit in fits]))
            for fits in zip(*by_member, strict=True)
        ]
        scorers.append(
            partial(summed, joint, len(fold.targets), _unmixing(joint, len(fold.targets)))
        )
    return scorers


def _unmixing(fits: Sequence[_Fit], n_targets: int) -> np.ndarray | None:
    """From the summed scores of a target's cohorts to its own. `None` without cohorts.

    A cohort's score is about the mean of its members', and the server knows who was in it. So each
    round adds equations, and this solves them by ridge regression.
    """
    if all(len(set(fit.upload_of_row)) == len(fit.upload_of_row) for fit in fits):
        return None
    mixing = _SCORE_NOISE * np.eye(n_targets)
    for fit in fits:
        for upload in set(fit.upload_of_row):
            members = fit.target_of_row[fit.upload_of_row == upload]
            mixing[np.ix_(members, members)] += 1 / len(members)
    return np.linalg.inv(mixing)


def _within(rows: Rows, samples: np.ndarray) -> list[tuple[int, str]]:
    wanted = set(samples.tolist())
    return [row for row in rows if row[0] in wanted]


def _varies(features: Features, targets: int) -> bool:
    """The targets' rows come first."""
    return any((row != features.values[0]).any() for row in features.values[1:targets])
