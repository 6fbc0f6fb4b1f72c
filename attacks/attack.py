"""What an attack is: a featurizer that reads an update tensor by tensor, and a classifier."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import torch

from fedasr.models.layout import Layout


@dataclass(frozen=True)
class TensorUpdate:
    """A tensor update holds one tensor of a device's reply, as an attack is shown it.

    Do not change its values, which the other attacks share. They are on the GPU where an audit
    has one, so call `.cpu()` before handing them to NumPy.
    """

    name: str
    before: torch.Tensor
    after: torch.Tensor
    front_end: bool
    """This says whether the tensor is one of the weights nearest the audio."""
    layout: Layout = field(default_factory=Layout, repr=False)
    """The layout describes the whole model. `layout.layer_of(name)` names a tensor's layer."""

    @cached_property
    def delta(self) -> torch.Tensor:
        return self.after - self.before


@runtime_checkable
class Attack(Protocol):
    """An attack is any object with these two methods.

    This one reads how far each tensor moved:

        class Lengths:
            def featurize(self, tensor):
                return tensor.delta.norm()[None]

            def classifier(self):
                return None
    """

    def featurize(self, tensor: TensorUpdate) -> torch.Tensor | None:
        """Returns this tensor's features, equally many for every update, or `None` to skip it."""

    def classifier(self) -> Any:
        """Returns a new scikit-learn classifier, or `None` for the built-in attacks' ridge."""
