"""What a defense is: something a client does to its audio, its model or its update."""

from typing import Any

import numpy as np
import torch

Update = dict[str, torch.Tensor]
"""W_s - W_g in float32, for the tensors that are sent. They are on a GPU if training was."""


class Defense:
    """Override the steps that the defense acts on. Draw all randomness from `rng`."""

    def alter_audio(self, samples: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
        """The mono float32 samples to train on, at the same rate."""
        return samples

    def alter_model(self, network: Any) -> None:
        """Change a freshly loaded network in place. Only trainable tensors are sent.

        The network may move to a GPU afterwards, so keep new tensors as parameters or buffers.
        """

    def alter_update(self, update: Update, rng: np.random.Generator) -> Update:
        """What to send: the same names and shapes. The argument must be left as it is.

        Its tensors may be on a GPU. Make new ones on their device, as `delta.new_tensor` does.
        """
        return update
