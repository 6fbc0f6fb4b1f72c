"""Classifiers that can be refitted to a thousand labelings at once, as a permutation test needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from fedasr.errors import AuditError
from fedasr.models.layout import Layout
from fedasr.progress import Progress, silent
from fedasr.statistics.permutations import Scorer
from fedasr.storage.store import Features

Variants = Callable[[str | None, np.ndarray], Scorer]
"""A scorer on one layer's tensors (`None`: on all), and with only these shadows labeled."""


@dataclass(frozen=True)
class ShadowRows:
    features: Features
    groups: np.ndarray
    """Rows that are not independent of each other, such as one speaker's, share a value."""
    defended: np.ndarray
    """Numbers the defenses that each row went through. The first are nearest the targets'."""
    like_targets: bool = False
    """Whether those first defenses are known to be the targets' own."""

    @classmethod
    def of(cls, features: Features, groups: np.ndarray) -> Self:
        return cls(features, groups, np.zeros(len(groups), int))

    def rows(self, indices: np.ndarray) -> "ShadowRows":
        features = self.features.rows(indices)
        return ShadowRows(features, self.groups[indices], self.defended[indices], self.like_targets)


class Classifier(ABC):
    """A classifier scores the targets' features for each class, from the labeled shadows.

    It does the work which needs no labels only once.
    """

    standardizes = True

    @abstractmethod
    def prepare(self, shadows: ShadowRows, targets: Features) -> Scorer: ...

    def variants(self, shadows: ShadowRows, targets: Features, layout: Layout | None) -> Variants:
        """Without a layout, no single layer will be asked for."""

        def variant(layer: str | None, rows: np.ndarray) -> Scorer:
            widths = targets.widths
            if layer and layout:
                widths = {name: n for name, n in widths.items() if layout.layer_of(name) == layer}
            chosen = replace(shadows, features=shadows.features.tensors(widths)).rows(rows)
            return self.prepare(chosen, targets.tensors(widths))

        return variant


class SklearnClassifier(Classifier):
    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator
        self.progress: Progress = silent

    def prepare(self, shadows: ShadowRows, targets: Features) -> Scorer:
        def refit(one_hot: np.ndarray) -> np.ndarray:
            if not targets.values.size:
                return np.zeros((len(one_hot), len(targets.values), one_hot.shape[2]))
            scores, name = [], type(self.estimator).__name__
            try:
                for labels in one_hot.argmax(2):
                    scores.append(score(labels))
                    if len(one_hot) > 1:
                        self.progress(len(scores), len(one_hot), f"fitting {name}")
                return np.stack(scores)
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
