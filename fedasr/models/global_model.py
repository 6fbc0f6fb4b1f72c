"""W_g, as the server holds it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fedasr.models.layout import Layout
from fedasr.models.weights import (
    LazyWeights,
    Weights,
    hash_weights,
    shapes_of,
    trainable_weights,
    weights_of,
)


@dataclass(frozen=True)
class GlobalModel:
    weights: Weights
    layout: Layout
    trained: frozenset[str]
    """The tensors that clients send back."""

    @classmethod
    def of(cls, network: Any, stock: Layout) -> "GlobalModel":
        """`stock` is the checkpoint's layout, before a defense froze or added tensors."""
        weights, trained = weights_of(network), frozenset(trainable_weights(network))
        return cls(weights, replace(stock, shapes=shapes_of(weights)).following(trained), trained)

    @cached_property
    def hash(self) -> str:
        return hash_weights(self.weights)

    def hash_after(self, aggregate: Weights) -> str:
        """That of `moved_to(aggregate)`, without a second model in memory."""
        return hash_weights(LazyWeights(self.weights, lambda n: aggregate.get(n, self.weights[n])))

    def moved_to(self, aggregate: Weights) -> "GlobalModel":
        return replace(self, weights={**self.weights, **aggregate})
