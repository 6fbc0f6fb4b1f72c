"""From features to how alike two updates are, for who spoke."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls

from attacks.catalog import AttackSuite
from attacks.ridge import cosines_by_part, normalized
from fedasr.capture import Loader
from fedasr.models.layout import Layout
from fedasr.statistics.splits import Fold, Observations
from fedasr.storage.store import Features

_SHRINKAGE = 0.3


def link_updates(
    attacks: AttackSuite,
    rounds: Sequence[Observations],
    load: Loader,
    layout: Layout,
    folds: Sequence[tuple[Fold, np.ndarray]],
) -> dict[str, list[np.ndarray]]:
    """For each attack and fold, (form, target, target), summed over the rounds.

    Each fold comes with the speakers of its shadows. Those of the targets are never seen here.
    """
    totals = {name: [np.zeros(1) for _ in folds] for name in attacks.members}
    for observed in rounds:
        # Single updates teach the most, and they come last.
        as_shadow = {sample: observed.row_of[key] for sample, key in observed.shadows[-1]}
        as_target = {sample: observed.row_of[key] for sample, key in observed.targets}
        parts: dict[str, list[list[np.ndarray]]] = {}
        for id_ in attacks.featurizers:
            features = load(observed.keys, id_)
            parts[id_] = [
                cosines_by_part(
                    features.rows([as_shadow[sample] for sample in fold.shadows]),
                    features.rows([as_target[sample] for sample in fold.targets]),
                    layout,
                    standardize=attacks.featurizers[id_].classifier().standardizes,
                )
                for fold, _ in folds
            ]
        for name, members in attacks.members.items():
            for number, (fold, speakers) in enumerate(folds):
                kernels = [kernel for id_ in members for kernel in parts[id_][number]]
                likeness = _likeness(kernels, speakers, len(fold.targets))
                totals[name][number] = totals[name][number] + likeness
    return totals


def link_plain(values: np.ndarray, folds: Sequence[tuple[Fold, np.ndarray]]) -> list[np.ndarray]:
    """On a row for each sample. For one number, it is how near the two are."""
    if values.shape[1] == 1:
        return [-abs(values[f.targets] - values[f.targets].T)[None] for f, _ in folds]
    features, linked = Features(values, {"all": values.shape[1]}), []
    for fold, speakers in folds:
        sides = features.rows(fold.shadows), features.rows(fold.targets)
        kernels = cosines_by_part(*sides, Layout(), standardize=True)
        linked.append(_likeness(kernels, speakers, len(fold.targets)))
    return linked


def _likeness(kernels: Sequence[np.ndarray], speakers: np.ndarray, targets: int) -> np.ndarray:
    """Two forms. What speakers have in common hides a clean voice, but finds one in noise."""
    if not kernels:
        return np.zeros((2, targets, targets))
    known, weights = len(speakers), _weights(kernels, speakers)
    kernel = np.tensordot(weights, np.array(kernels), 1)
    inverse = np.linalg.inv(kernel[:known, :known] + _SHRINKAGE * np.eye(known))
    to_shadows = kernel[known:, :known]
    apart_from_shadows = kernel[known:, known:] - to_shadows @ inverse @ to_shadows.T
    to_shadows = to_shadows - to_shadows.mean(1, keepdims=True)
    along_shadows = to_shadows @ inverse @ to_shadows.T
    return np.stack([normalized(apart_from_shadows), normalized(along_shadows)])


def _weights(kernels: Sequence[np.ndarray], speakers: np.ndarray) -> np.ndarray:
    """For each part of the model, by a linear discriminant on the shadows that is kept positive."""
    one, other = np.triu_indices(len(speakers), 1)
    cosines = np.stack([kernel[one, other] for kernel in kernels], axis=1)
    same = speakers[one] == speakers[other]
    balance = np.where(same, 1 / same.sum(), 1 / max((~same).sum(), 1)) / 2
    centered = (cosines - balance @ cosines) * np.sqrt(balance)[:, None]
    weights = nnls(centered, (same - 0.5) * np.sqrt(balance))[0]
    return weights / weights.sum() if weights.any() else np.full(len(kernels), 1 / len(kernels))
