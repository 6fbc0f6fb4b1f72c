"""From features to each class's score, fold by fold."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from attacks.catalog import AttackSuite
from attacks.centroid import NearestCentroid
from attacks.classifier import Classifier, ShadowRows, SklearnClassifier
from attacks.ridge import BalancedRidge, combine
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


class _FoldOfRound:
    """This knows which rows of one round's features are a fold's shadows and targets."""

    def __init__(
        self, observed: Observations, split: Split, number: int, unmixing: np.ndarray | None
    ) -> None:
        self.number, self._unmixing, fold = number, unmixing, split.folds[number]
        positions, self.targets = _target_rows(observed, fold)
        count, shape = len(positions), (len(fold.targets), len(positions))
        self._gather = csr_array((np.ones(count), (positions, np.arange(count))), shape)
        by_defenses = [_within(rows, fold.shadows) for rows in observed.shadows]
        self._rows = [observed.row_of[key] for some in by_defenses for _, key in some]
        self._samples = np.array([sample for some in by_defenses for sample, _ in some], int)
        self._groups = split.speakers[self._samples]
        if len(by_defenses) > 1:
            # A cohort's mean and its members' own updates are held out together.
            first_key = dict(by_defenses[0])
            self._groups = np.array([first_key[sample] for sample in self._samples])
        self._defended = np.repeat(np.arange(len(by_defenses)), list(map(len, by_defenses)))
        self._like_targets = observed.like_targets

    def shadows(self, features: Features) -> ShadowRows:
        own = features.rows(self._rows)
        return ShadowRows(own, self._groups, self._defended, self._like_targets)

    def labeled(self, split: Split) -> np.ndarray:
        """Returns the rows of `shadows` that this split keeps."""
        return np.flatnonzero(np.isin(self._samples, split.folds[self.number].shadows))

    def add_to(self, tally: Tally, scorer: Scorer) -> None:
        """The scorer takes and gives rows, where the tally counts samples."""
        samples = self._samples[self.labeled(tally.split)]
        shadow_of_row = np.searchsorted(tally.split.folds[self.number].shadows, samples)

        def score(one_hot: np.ndarray) -> np.ndarray:
            by_row = scorer(one_hot.T.take(shadow_of_row, 1).T).T
            scores = np.stack([self._gather @ of_class for of_class in by_row])
            return (scores if self._unmixing is None else self._unmixing @ scores).T

        tally.add(self.number, score)


class _Fitter:
    """A fitter fits attacks that share features, and studies each by layer and on fewer shadows."""

    def __init__(
        self, attacks: AttackSuite, names: Sequence[str], layout: Layout, test: PermutationTest
    ) -> None:
        self._members, self._layout = attacks.members, layout
        smaller, self._for_layers = test.with_fewer_shadows(), test.for_layers()
        self._splits = {None: test.split} | smaller
        self._tallies = {
            name: {None: test.tally()} | {n: test.tally(s) for n, s in smaller.items()}
            for name in names
        }
        ids = dict.fromkeys(id_ for name in names for id_ in self._members[name])
        self._classifiers = {id_: attacks.featurizers[id_].classifier() for id_ in ids}
        self._by_layer: dict[str, dict[str, Tally]] = {
            id_: defaultdict(partial(test.tally, self._for_layers)) for id_ in ids
        }
        self._varies = dict.fromkeys(ids, True)

    def add(
        self,
        observed: Observations,
        load: Loader,
        unmixing: Sequence[np.ndarray | None],
        progress: Progress,
    ) -> None:
        features = {id_: load(observed.keys, id_) for id_ in self._classifiers}
        uploads = len({key for _, key in observed.targets})
        for id_, each in features.items():
            # The targets' rows come first.
            self._varies[id_] &= any(
                (row != each.values[0]).any() for row in each.values[1:uploads]
            )
        for number, matrix in enumerate(unmixing):
            fold = _FoldOfRound(observed, self._splits[None], number, matrix)
            # A strategy may have picked none of them in this round.
            if len(fold.targets):
                stage = staged(progress, f"fold {number + 1} of {len(unmixing)}")
                self._add_fold(fold, features, stage)
            if sum(each.values.nbytes for each in features.values()) > _TRIMMED_FROM:
                trim_freed_memory()

    def attackers(self) -> Iterator[tuple[str, Attacker]]:
        for name, tallies in self._tallies.items():
            ids = self._members[name]
            by_layer = self._by_layer[ids[0]] if len(ids) == 1 else {}
            attacker = replace(
                tallies[None].attacker(),
                varies=any(self._varies[id_] for id_ in ids),
                gives_log_odds=isinstance(self._classifiers[ids[0]], BalancedRidge),
                by_layer={layer: tally.accuracy() for layer, tally in by_layer.items()},
                by_shadows={n: tally.accuracy() for n, tally in tallies.items() if n},
            )
            yield name, attacker

    def _add_fold(
        self, fold: _FoldOfRound, features: Mapping[str, Features], progress: Progress
    ) -> None:
        scorers = {id_: self._fit(id_, fold, each, progress) for id_, each in features.items()}
        for name, tallies in self._tallies.items():
            for count, tally in tallies.items():
                fold.add_to(tally, combine([scorers[id_][count] for id_ in self._members[name]]))

    def _fit(
        self, id_: str, fold: _FoldOfRound, features: Features, progress: Progress
    ) -> dict[int | None, Scorer]:
        """Studies the layers, and returns a scorer for each count of shadows. `None` has all."""
        shadows, targets = fold.shadows(features), features.rows(fold.targets)
        classifier, studied = self._classifiers[id_], fold.labeled(self._for_layers)
        layers = list(dict.fromkeys(filter(None, map(self._layout.layer_of, targets.widths))))
        if isinstance(classifier, SklearnClassifier):
            # It is fitted anew for each labeling, which takes long enough without a study.
            layers, classifier.progress = [], progress
        scorer_of = classifier.variants(shadows.rows(studied), targets, self._layout)
        for layer in layers:
            fold.add_to(self._by_layer[id_][layer], scorer_of(layer, np.arange(len(studied))))
        if len(studied) < len(shadows.groups):
            scorer_of = classifier.variants(shadows, targets, None)
        return {n: scorer_of(None, fold.labeled(split)) for n, split in self._splits.items()}


def fit_attacks(
    attacks: AttackSuite,
    rounds: Sequence[Observations],
    load: Loader,
    layout: Layout,
    test: PermutationTest,
    progress: Progress = silent,
) -> dict[str, Attacker]:
    """Holds one round's features of the attacks that share some, and one fold's classifiers."""
    unmixing = [_unmixing(rounds, fold) for fold in test.split.folds]
    attackers: dict[str, Attacker] = {}
    for names in sharing_features(attacks):
        progress(len(attackers), len(attacks.members), "fitting attacks")
        fitter = _Fitter(attacks, names, layout, test)
        for observed in rounds:
            fitter.add(observed, load, unmixing, progress)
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
    tally = test.tally()
    for number, fold in enumerate(test.split.folds):
        shadows = ShadowRows.of(features.rows(fold.shadows), speakers[fold.shadows])
        tally.add(number, classifier.prepare(shadows, features.rows(fold.targets)))
    return tally.attacker()


def _target_rows(observed: Observations, fold: Fold) -> tuple[np.ndarray, np.ndarray]:
    """Each one's position in the fold, and its row. A cohort's members share their row."""
    rows = _within(observed.targets, fold.targets)
    positions = np.searchsorted(fold.targets, [sample for sample, _ in rows])
    return positions, np.array([observed.row_of[key] for _, key in rows], int)


def _unmixing(rounds: Sequence[Observations], fold: Fold) -> np.ndarray | None:
    """From the summed scores of a target's cohorts to its own. `None` without cohorts.

    A cohort's score is about the mean of its members', and the server knows who was in it. So each
    round adds equations, and this solves them by ridge regression.
    """
    by_round = [_target_rows(observed, fold) for observed in rounds]
    if all(len(set(uploads)) == len(uploads) for _, uploads in by_round):
        return None
    mixing = _SCORE_NOISE * np.eye(len(fold.targets))
    for targets, uploads in by_round:
        for upload in set(uploads):
            members = targets[uploads == upload]
            mixing[np.ix_(members, members)] += 1 / len(members)
    return np.linalg.inv(mixing)


def _within(rows: Rows, samples: np.ndarray) -> list[tuple[int, str]]:
    wanted = set(samples.tolist())
    return [row for row in rows if row[0] in wanted]
