"""From features to each class's score, fold by fold."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from attacks.catalog import AttackSuite
from attacks.centroid import NearestCentroid
from attacks.classifier import Classifier, ShadowRows, SklearnClassifier
from attacks.ridge import BalancedRidge, RidgeScorer, combine
from fedasr.capture import Loader
from fedasr.hardware.machine import trim_freed_memory
from fedasr.models.layout import Layout
from fedasr.progress import Progress, silent, staged
from fedasr.statistics.permutations import Attacker, PermutationTest, Scorer, Tally
from fedasr.statistics.splits import Fold, Observations, Rows, Split
from fedasr.storage.store import Features

# The variance of a speaker's score from round to round, over that between speakers.
_SCORE_NOISE = 0.25
_TRIMMED_FROM = 2**24


class _Round:
    """This knows which rows of one round's features each fold holds."""

    def __init__(self, observed: Observations, split: Split) -> None:
        self.observed, self._split, self.keys = observed, split, observed.keys
        self._row_of = {key: row for row, key in enumerate(self.keys)}

    def shadows(self, number: int, features: Features) -> tuple[ShadowRows, np.ndarray]:
        fold, observed = self._split.folds[number], self.observed
        by_defenses = [_within(rows, fold.shadows) for rows in observed.shadows]
        rows = [row for some in by_defenses for row in some]
        samples, first_key = np.array([sample for sample, _ in rows]), dict(by_defenses[0])
        # A cohort's mean and its members' own updates are held out together.
        is_mixed = len(by_defenses) > 1
        groups = [first_key[s] for s in samples] if is_mixed else self._split.speakers[samples]
        shadows = ShadowRows(
            features.rows([self._row_of[key] for _, key in rows]),
            np.asarray(groups),
            np.repeat(np.arange(len(by_defenses)), list(map(len, by_defenses))),
            observed.like_targets,
        )
        return shadows, samples

    def targets(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Each one's position in the fold, and its row. A cohort's members share their row."""
        samples = self._split.folds[number].targets
        rows = _within(self.observed.targets, samples)
        positions = np.searchsorted(samples, [sample for sample, _ in rows])
        return positions, np.array([self._row_of[key] for _, key in rows], int)


@dataclass(frozen=True)
class _Fit:
    scorer: Scorer
    shadow_of_row: np.ndarray


class _Fitter:
    """A fitter fits attacks that share features, and studies each by layer and on fewer shadows."""

    def __init__(
        self,
        attacks: AttackSuite,
        names: Sequence[str],
        layout: Layout,
        test: PermutationTest,
        progress: Progress,
    ) -> None:
        self._progress, smaller = progress, test.with_fewer_shadows()
        self._attacks, self._layout, self._members = attacks, layout, attacks.members
        self._splits: dict[int | None, Split] = {None: test.split}
        self._splits.update(smaller.items())
        self._for_layers = test.for_layers()
        self._tallies = {
            name: {None: test.tally()} | {n: test.tally(s) for n, s in smaller.items()}
            for name in names
        }
        self.ids = list(dict.fromkeys(id_ for name in names for id_ in self._members[name]))
        self._by_layer: dict[str, dict[str, Tally]] = {
            id_: defaultdict(partial(test.tally, self._for_layers)) for id_ in self.ids
        }
        self._varies, self._is_ridge = dict.fromkeys(self.ids, True), dict.fromkeys(self.ids, False)

    def add(self, round_: _Round, load: Loader, unmixing: Sequence[np.ndarray | None]) -> None:
        features = {id_: load(round_.keys, id_) for id_ in self.ids}
        uploads = len({key for _, key in round_.observed.targets})
        for id_ in self.ids:
            self._varies[id_] &= _varies(features[id_], uploads)
        for number, matrix in enumerate(unmixing):
            self._add_fold(round_, number, features, matrix)
            if sum(each.values.nbytes for each in features.values()) > _TRIMMED_FROM:
                trim_freed_memory()

    def attackers(self) -> Iterator[tuple[str, Attacker]]:
        for name, tallies in self._tallies.items():
            ids = self._members[name]
            by_layer = self._by_layer[ids[0]] if len(ids) == 1 else {}
            attacker = replace(
                tallies[None].attacker(),
                varies=any(self._varies[id_] for id_ in ids),
                gives_log_odds=self._is_ridge[ids[0]],
                by_layer={layer: tally.accuracy() for layer, tally in by_layer.items()},
                by_shadows={n: tally.accuracy() for n, tally in tallies.items() if n},
            )
            yield name, attacker

    def _add_fold(
        self,
        round_: _Round,
        number: int,
        features: Mapping[str, Features],
        unmixing: np.ndarray | None,
    ) -> None:
        positions, rows = round_.targets(number)
        # A strategy may have picked none of them in this round.
        if not len(rows):
            return
        shape = len(self._splits[None].folds[number].targets), len(rows)
        gather = csr_array((np.ones(len(rows)), (positions, np.arange(len(rows)))), shape)
        fits: dict[str, dict[int | None, _Fit]] = {}
        for id_ in self.ids:
            shadows, samples = round_.shadows(number, features[id_])
            fits[id_] = {}
            for variant, fit in self._fit(id_, number, shadows, samples, features[id_].rows(rows)):
                if isinstance(variant, str):
                    self._by_layer[id_][variant].add(number, partial(_score, fit, gather, unmixing))
                else:
                    fits[id_][variant] = fit
            self._is_ridge[id_] = isinstance(fits[id_][None].scorer, RidgeScorer)
        for name, tallies in self._tallies.items():
            for count, tally in tallies.items():
                parts = [fits[id_][count] for id_ in self._members[name]]
                joint = _Fit(combine([part.scorer for part in parts]), parts[0].shadow_of_row)
                tally.add(number, partial(_score, joint, gather, unmixing))

    def _fit(
        self, id_: str, number: int, shadows: ShadowRows, samples: np.ndarray, targets: Features
    ) -> Iterator[tuple[str | int | None, _Fit]]:
        """On each layer, on each smaller count of shadows, and under `None` on everything."""

        def labeled(split: Split) -> tuple[np.ndarray, np.ndarray]:
            theirs = split.folds[number].shadows
            rows = np.flatnonzero(np.isin(samples, theirs))
            return rows, np.searchsorted(theirs, samples[rows])

        classifier = self._attacks.featurizers[id_].classifier()
        layers = list(dict.fromkeys(filter(None, map(self._layout.layer_of, targets.widths))))
        if isinstance(classifier, SklearnClassifier):
            # It is fitted anew for each labeling, which takes long enough without a study.
            layers, folds = [], len(self._for_layers.folds)
            classifier.progress = staged(self._progress, f"fold {number + 1} of {folds}")
        rows, positions = labeled(self._for_layers)
        scorer_of = classifier.variants(shadows.rows(rows), targets, self._layout)
        for layer in layers:
            yield layer, _Fit(scorer_of(layer, np.arange(len(rows))), positions)
        if len(rows) < len(samples):
            scorer_of = classifier.variants(shadows, targets, None)
        for count, split in self._splits.items():
            rows, positions = labeled(split)
            yield count, _Fit(scorer_of(None, rows), positions)


def fit_attacks(
    attacks: AttackSuite,
    rounds: Sequence[Observations],
    load: Loader,
    layout: Layout,
    test: PermutationTest,
    progress: Progress = silent,
) -> dict[str, Attacker]:
    """Holds one round's features of the attacks that share some, and one fold's classifiers."""
    indexed = [_Round(observed, test.split) for observed in rounds]
    unmixing = [
        _unmixing([each.targets(number) for each in indexed], len(fold.targets))
        for number, fold in enumerate(test.split.folds)
    ]
    attackers: dict[str, Attacker] = {}
    for names in sharing_features(attacks):
        progress(len(attackers), len(attacks.members), "fitting attacks")
        fitter = _Fitter(attacks, names, layout, test, progress)
        for round_ in indexed:
            fitter.add(round_, load, unmixing)
        attackers.update(fitter.attackers())
    progress(len(attackers), len(attacks.members), "fitting attacks")
    return {name: attackers[name] for name in attacks.members}


def sharing_features(attacks: AttackSuite) -> list[list[str]]:
    groups: list[list[str]] = []
    for name, ids in attacks.members.items():
        linked = [g for g in groups if any(set(ids) & set(attacks.members[n]) for n in g)]
        groups = [group for group in groups if group not in linked]
        groups.append([*(other for group in linked for other in group), name])
    return groups


def fit_plain(
    test: PermutationTest, values: np.ndarray, classifier: Classifier | None = None
) -> Attacker:
    """On a row for each sample. By default a ridge, or for one number the nearest class mean."""
    features, speakers = Features(values, {"all": values.shape[1]}), test.split.speakers
    classifier = classifier or (BalancedRidge() if values.shape[1] > 1 else NearestCentroid(cdist))

    def scorer(fold: Fold) -> Scorer:
        shadows = ShadowRows.of(features.rows(fold.shadows), speakers[fold.shadows])
        return classifier.prepare(shadows, features.rows(fold.targets))

    return test.attacker(map(scorer, test.split.folds))


def _score(
    fit: _Fit, gather: csr_array, unmixing: np.ndarray | None, one_hot: np.ndarray
) -> np.ndarray:
    by_row = fit.scorer(one_hot.T.take(fit.shadow_of_row, 1).T).T
    scores = np.stack([gather @ of_class for of_class in by_row])
    return (scores if unmixing is None else unmixing @ scores).T


def _unmixing(rounds: Sequence[tuple[np.ndarray, np.ndarray]], n_targets: int) -> np.ndarray | None:
    """From the summed scores of a target's cohorts to its own. `None` without cohorts.

    A cohort's score is about the mean of its members', and the server knows who was in it. So each
    round adds equations, and this solves them by ridge regression.
    """
    if all(len(set(uploads)) == len(uploads) for _, uploads in rounds):
        return None
    mixing = _SCORE_NOISE * np.eye(n_targets)
    for targets, uploads in rounds:
        for upload in set(uploads):
            members = targets[uploads == upload]
            mixing[np.ix_(members, members)] += 1 / len(members)
    return np.linalg.inv(mixing)


def _within(rows: Rows, samples: np.ndarray) -> list[tuple[int, str]]:
    wanted = set(samples.tolist())
    return [row for row in rows if row[0] in wanted]


def _varies(features: Features, targets: int) -> bool:
    """The targets' rows come first."""
    return any((row != features.values[0]).any() for row in features.values[1:targets])
