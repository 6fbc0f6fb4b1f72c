"""What an attack is: a featurizer that reads an update tensor by tensor, and a classifier."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import torch

from fedasr.models.layout import Layout


@dataclass(frozen=True)
class TensorUpdate:
    """One tensor of one reply. Its values are shared with the other attacks: do not change them.

    They are on the GPU where an audit has one, so call `.cpu()` before handing them to NumPy.
    """

    name: str
    before: torch.Tensor
    """In W_g, as the server sent it."""
    after: torch.Tensor
    """In W_s, as the client returned it."""
    front_end: bool
    """Whether it is one of the weights nearest the audio."""
    layout: Layout = field(default_factory=Layout, repr=False)
    """Of the whole model: `layout.layer_of(name)` says which layer the tensor is in."""

    @cached_property
    def delta(self) -> torch.Tensor:
        return self.after - self.before


@runtime_checkable
class Attack(Protocol):
    def featurize(self, tensor: TensorUpdate) -> torch.Tensor | None:
        """This tensor's features, equally many for every update, or `None` to pass it over."""

    def classifier(self) -> Any:
        """A new scikit-learn classifier, or `None` for the built-in attacks' ridge."""
