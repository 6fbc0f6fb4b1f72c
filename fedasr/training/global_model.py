"""W_g, as the server holds it."""

from dataclasses import dataclass, replace
from functools import cached_property

from fedasr.defenses.channel import Channel
from fedasr.models.layout import Layout
from fedasr.models.model import Model
from fedasr.models.weights import LazyWeights, Weights, hash_weights, shapes_of, weights_of


@dataclass(frozen=True)
class GlobalModel:
    weights: Weights
    layout: Layout
    trained: frozenset[str]
    """The tensors that clients send back."""

    @classmethod
    def build(cls, model: Model, channel: Channel, seed: int) -> "GlobalModel":
        """After the channel's defenses have frozen or added tensors."""
        network = model.load(seed)
        channel.alter_model(network, seed)
        weights = weights_of(network)
        trained = frozenset(name for name, p in network.named_parameters() if p.requires_grad)
        layout = replace(model.layout, shapes=shapes_of(weights)).following(trained)
        return cls(weights, layout, trained)

    @cached_property
    def hash(self) -> str:
        return hash_weights(self.weights)

    def hash_after(self, aggregate: Weights) -> str:
        """That of `moved_to(aggregate)`, without a second model in memory."""
        return hash_weights(LazyWeights(self.weights, lambda n: aggregate.get(n, self.weights[n])))

    def moved_to(self, aggregate: Weights) -> "GlobalModel":
        return replace(self, weights={**self.weights, **aggregate})
