"""A defense is something that a client does to its audio, its model or its update."""

from typing import Any

import numpy as np
import torch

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
