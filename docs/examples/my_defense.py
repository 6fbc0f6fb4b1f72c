"""A defense of your own: fedasr audit --defense my_defense:Drop:share=0.9 ..."""

import numpy as np
import torch

from fedasr import Defense


class Drop(Defense):
    """Sets a random share of the update to zero."""

    def __init__(self, share: float = 0.5) -> None:
        self.share = share

    def alter_update(
        self, update: dict[str, torch.Tensor], rng: np.random.Generator
    ) -> dict[str, torch.Tensor]:
        return {
            name: delta * delta.new_tensor(rng.random(delta.shape) >= self.share)
            for name, delta in update.items()
        }
