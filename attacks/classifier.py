"""Classifiers that can be refitted to a thousand labelings at once, as a permutation test needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone

from fedasr.errors import AuditError
from fedasr.features import Features
from fedasr.models.layout import layer_of

Refit = Callable[[np.ndarray], np.ndarray]
"""From one-hot labels (labeling, shadow, class) to scores (labeling, target, class)."""
Variants = Callable[[str | None, np.ndarray], Refit]
"""The same on one layer's tensors (`None`: on all), and with only these shadows labeled."""


@dataclass(frozen=True)
class Shadows:
    features: Features
    groups: np.ndarray
    """Rows that are not independent of each other, such as one speaker's, share a value."""
    like_targets: np.ndarray
    """Marks the rows that were made the way the targets were. The others only add examples."""

    @classmethod
    def of(cls, features: Features, groups: np.ndarray) -> Self:
        return cls(features, groups, np.ones(len(groups), bool))

    def rows(self, indices: np.ndarray) -> "Shadows":
        return Shadows(
            self.features.rows(indices), self.groups[indices], self.like_targets[indices]
        )


class Classifier(ClassifierMixin, BaseEstimator, ABC):
    """A scikit-learn classifier that does the work which needs no labels only once."""

    @abstractmethod
    def prepare(self, shadows: Shadows, targets: Features) -> Refit: ...

    def variants(self, shadows: Shadows, targets: Features) -> Variants:
        def variant(layer: str | None, rows: np.ndarray) -> Refit:
            names = [n for n in targets.widths if layer is None or layer_of(n) == layer]
            chosen = replace(shadows, features=shadows.features.tensors(names)).rows(rows)
            return self.prepare(chosen, targets.tensors(names))

        return variant

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        self.classes_, labels = np.unique(y, return_inverse=True)
        self.one_hot_ = np.eye(len(self.classes_))[labels]
        groups = np.arange(len(labels)) if groups is None else np.asarray(groups)
        self.shadows_ = Shadows.of(_as_features(X), groups)
        return self

    def predict(self, X: Any) -> np.ndarray:
        scores = self.prepare(self.shadows_, _as_features(X))(self.one_hot_[None])[0]
        return self.classes_[scores.argmax(1)]


class Foreign(Classifier):
    """Any scikit-learn classifier, fitted anew for each labeling."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def prepare(self, shadows: Shadows, targets: Features) -> Refit:
        def refit(one_hot: np.ndarray) -> np.ndarray:
            if not targets.values.size:
                return np.zeros((len(one_hot), len(targets.values), one_hot.shape[2]))
            try:
                return np.stack([score(labels) for labels in one_hot.argmax(2)])
            except Exception as error:
                raise AuditError(f"The classifier {self.estimator!r} failed: {error!r}") from error

        def score(labels: np.ndarray) -> np.ndarray:
            fitted = clone(self.estimator).fit(shadows.features.values, labels)
            if hasattr(fitted, "decision_function"):
                scores = fitted.decision_function(targets.values)
                return scores if scores.ndim == 2 else np.stack([-scores, scores], axis=1)
            if hasattr(fitted, "predict_proba"):
                return fitted.predict_proba(targets.values)
            return np.eye(labels.max() + 1)[fitted.predict(targets.values)]

        return refit


def _as_features(X: Any) -> Features:
    values = np.asarray(X, dtype=float)
    return Features(values, {"all": values.shape[1]})
