"""A defense is something that a client does to its audio, its model or its update."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from fedasr.defenses.grammar import Step
from fedasr.models.layout import Layout

Update = dict[str, torch.Tensor]
"""W_s - W_g in float32, for the tensors that are sent. They are on a GPU if training was."""


class Defense:
    """A defense is something that a device does to protect its owner.

    Subclass it, override the steps that yours acts on, and draw all randomness from `rng`. This
    one sends only the sign of each value:

        class Signs(fedasr.Defense):
            def alter_update(self, update, rng):
                return {name: 1e-5 * delta.sign() for name, delta in update.items()}
    """

    def alter_audio(self, samples: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
        """Returns the mono float32 samples to train on, at the same rate."""
        return samples

    def alter_model(self, network: Any) -> None:
        """Changes a freshly loaded network in place. Only trainable tensors are sent.

        The network may move to a GPU afterwards, so keep new tensors as parameters or buffers.
        """

    def alter_update(self, update: Update, rng: np.random.Generator) -> Update:
        """Returns what to send, with the same names and shapes. It leaves `update` as it is.

        Its tensors may be on a GPU. Make new ones on their device, as `delta.new_tensor` does.
        """
        return update


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Encoding:
    fraction: float = 1.0
    """The share of its values that is sent."""
    bits: int = 32

    def size(self, values: int) -> int:
        """Returns the bytes. A sparse update needs a 32-bit index for each value, or a mask."""
        positions = min(32 * self.fraction, 1) if self.fraction < 1 else 0
        return round(values * (self.fraction * self.bits + positions) / 8)


class BuiltIn(BaseModel, Defense):
    """This is the base of the built-in defenses. A subclass's fields are the keys of its spec."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    _layout: Layout = PrivateAttr()

    def model_post_init(self, layout: Layout | None, /) -> None:
        self._layout = layout or Layout()

    def spelled(self, name: str) -> str:
        """Returns its spec under this name, with every option."""
        return str(Step.of(name, **self.model_dump(exclude_none=True)))

    def encoding(self, before: Encoding) -> Encoding:
        return before


class Guarding(BuiltIn):
    """A simulated device's guard checks W_g. It is `Defenses.guard`, and not a stage."""

    drift: Positive = 0.5
    """How far one unit's weights may move from the shipped ones, as a share of their size."""
    corpus: str = "demo-pairs"
    """Public speech that the model must still recognize, or `none`."""
