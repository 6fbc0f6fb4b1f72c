"""From stored features to attacks that are ready for a trial."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from attacks.catalog import Arsenal
from attacks.classifier import Classifier, Refit, Shadows
from attacks.ridge import RidgeRefit, combine
from fedasr.evaluation.trial import Contender, FoldScorer, point_estimate
from fedasr.features import Features
from fedasr.models.layout import layer_of
from fedasr.planning.selection import speaker_order
from fedasr.planning.splits import Design, Fold
from fedasr.training.hardware import trim_freed_memory

Pairs = Sequence[tuple[int, str]]
"""Samples, each with the key of an update that stands for it."""
Loader = Callable[[Sequence[str], str], Features]
"""From keys and a featurizer's id to one row for each key."""

_SHADOW_COUNTS = (2, 4, 8, 16, 32)
_EMPTY = "its features are empty: they are the same for every update"


@dataclass(frozen=True)
class Evidence:
    """Updates from one global model. A target's scores add up over all of its updates."""

    targets: Pairs
    shadows: Pairs
    single_shadows: Pairs = ()
    """Where `shadows` are cohorts, their members' own updates."""

    @property
    def keys(self) -> list[str]:
        pairs = [*self.targets, *self.shadows, *self.single_shadows]
        return list(dict.fromkeys(key for _, key in pairs))


@dataclass(frozen=True)
class Studies:
    by_layer: dict[str, float]
    by_shadows: dict[int, float]


@dataclass(frozen=True)
class _Fit:
    """One classifier on one fold's share of some evidence."""

    refit: Refit
    shadow_of_row: np.ndarray
    target_of_row: np.ndarray
    """Both are positions within the fold."""


_Fits = list[list[_Fit]]
"""By fold, then by evidence."""


@dataclass(frozen=True)
class _Variant:
    """The attack itself, or a study of it: on one layer, or with fewer labeled shadows."""

    layer: str | None = None
    shadows: int | None = None


def build_contenders(
    design: Design, evidence: Sequence[Evidence], arsenal: Arsenal, load: Loader, seed: int
) -> tuple[dict[str, Contender], dict[str, Studies]]:
    """Holds one featurizer's features at a time."""
    designs = {None: design} | _with_fewer_shadows(design, seed)
    keys = list(dict.fromkeys(key for part in evidence for key in part.keys))
    rows = {key: row for row, key in enumerate(keys)}
    fits, by_layer, varies = {}, {}, {}
    for id_ in arsenal.featurizers:
        features = load(keys, id_)
        varies[id_] = all(_varies(features, [rows[k] for _, k in e.targets]) for e in evidence)
        layers = list(dict.fromkeys(filter(None, map(layer_of, features.widths))))
        variants = [*(_Variant(shadows=count) for count in designs), *map(_Variant, layers)]
        fits[id_] = _fit(arsenal.classifier(id_), evidence, rows, features, designs, variants)
        by_layer[id_] = {
            layer: point_estimate(design, _scorers([fits[id_].pop(_Variant(layer))], design))
            for layer in layers
        }
        del features

    contenders, studies = {}, {}
    for name, members in arsenal.members.items():
        scorers = {
            count: _scorers([fits[id_][_Variant(shadows=count)] for id_ in members], variant)
            for count, variant in designs.items()
        }
        contenders[name] = Contender(
            scorers[None],
            doubts=() if any(varies[id_] for id_ in members) else (_EMPTY,),
            gives_log_odds=isinstance(fits[members[0]][_Variant()][0][0].refit, RidgeRefit),
        )
        studies[name] = Studies(
            by_layer[members[0]] if len(members) == 1 else {},
            {count: point_estimate(designs[count], scorers[count]) for count in designs if count},
        )
    return contenders, studies


def plain_contender(design: Design, features: Features, classifier: Classifier) -> Contender:
    """For features with one row for each sample, which the shadows and targets share."""
    return Contender(
        [
            classifier.prepare(
                Shadows.of(features.rows(fold.shadows), design.speakers[fold.shadows]),
                features.rows(fold.targets),
            )
            for fold in design.folds
        ]
    )


def _fit(
    classifier: Classifier,
    evidence: Sequence[Evidence],
    rows: Mapping[str, int],
    features: Features,
    designs: Mapping[int | None, Design],
    variants: Sequence[_Variant],
) -> dict[_Variant, _Fits]:
    design = designs[None]
    fits: dict[_Variant, _Fits] = {variant: [[] for _ in design.folds] for variant in variants}
    for (number, fold), part in product(enumerate(design.folds), evidence):
        targets = _within(part.targets, fold.targets)
        alike = _within(part.shadows, fold.shadows)
        pairs = alike + _within(part.single_shadows, fold.shadows)
        samples, cohort_of = np.array([sample for sample, _ in pairs]), dict(alike)
        groups = (
            [cohort_of[s] for s in samples] if part.single_shadows else design.speakers[samples]
        )
        shadows = Shadows(
            features.rows([rows[key] for _, key in pairs]),
            np.asarray(groups),
            np.arange(len(pairs)) < len(alike),
        )
        refit = classifier.variants(shadows, features.rows([rows[key] for _, key in targets]))
        target_of_row = np.searchsorted(fold.targets, [sample for sample, _ in targets])
        for variant in variants:
            labeled = designs[variant.shadows].folds[number].shadows
            chosen = np.flatnonzero(np.isin(samples, labeled))
            shadow_of_row = np.searchsorted(labeled, samples[chosen])
            fit = _Fit(refit(variant.layer, chosen), shadow_of_row, target_of_row)
            fits[variant][number].append(fit)
        del shadows, refit
        trim_freed_memory()
    return fits


def _scorers(members: Sequence[_Fits], design: Design) -> list[FoldScorer]:
    def scorer(fits: Sequence[_Fit], n_targets: int, one_hot: np.ndarray) -> np.ndarray:
        total = np.zeros((one_hot.shape[2], n_targets, len(one_hot)))
        for fit in fits:
            rows_of_target = fit.target_of_row == np.arange(n_targets)[:, None]
            total += rows_of_target @ fit.refit(one_hot.T[:, fit.shadow_of_row].T).T
        return total.T

    scorers: list[FoldScorer] = []
    for fold, *by_member in zip(design.folds, *members, strict=True):
        joint = [
            replace(fits[0], refit=combine([fit.refit for fit in fits]))
            for fits in zip(*by_member, strict=True)
        ]
        scorers.append(partial(scorer, joint, len(fold.targets)))
    return scorers


def _within(pairs: Pairs, samples: np.ndarray) -> list[tuple[int, str]]:
    wanted = set(samples.tolist())
    return [pair for pair in pairs if pair[0] in wanted]


def _varies(features: Features, rows: Sequence[int]) -> bool:
    return any((features.values[row] != features.values[rows[0]]).any() for row in rows[1:])


def _with_fewer_shadows(design: Design, seed: int) -> dict[int, Design]:
    """The same folds with so many shadow speakers a class, as far as there are that many."""
    queues = [
        [
            speaker_order(design.speakers[fold.shadows[design.labels[fold.shadows] == c]], seed)
            for c in range(design.n_classes)
        ]
        for fold in design.folds
    ]
    designs = {}
    for count in _SHADOW_COUNTS:
        if count < min(len(queue) for by_class in queues for queue in by_class):
            kept = [[s for queue in by_class for s in queue[:count]] for by_class in queues]
            folds = tuple(
                Fold(fold.shadows[np.isin(design.speakers[fold.shadows], speakers)], fold.targets)
                for fold, speakers in zip(design.folds, kept, strict=True)
            )
            designs[count] = replace(design, folds=folds)
    return designs
