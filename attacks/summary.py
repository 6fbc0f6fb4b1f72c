"""The paper's attack: four statistics of each tensor, and the nearest class centroid."""

import torch

from attacks.centroid import NearestCentroid
from fedasr.attack import TensorUpdate

# Values are widened in pieces that stay in a CPU's cache.
_PIECE = 2**16


def summarize(tensor: torch.Tensor) -> torch.Tensor:
    """Mean, standard deviation, minimum and maximum. In float64: one step hardly moves them."""
    flat = tensor.flatten()
    pieces = (piece.double() for piece in flat.split(len(flat) if flat.is_cuda else _PIECE))
    sums = torch.stack([total for piece in pieces for total in (piece.sum(), piece @ piece)])
    mean, mean_square = sums.view(-1, 2).sum(0) / len(flat)
    return torch.stack([mean, (mean_square - mean**2).clamp(min=0).sqrt(), *flat.aminmax()])


class Centroid:
    """Of W_s itself, as section 2.2 of the paper has it."""

    def featurize(self, tensor: TensorUpdate) -> torch.Tensor:
        return summarize(tensor.after)

    def classifier(self) -> NearestCentroid:
        return NearestCentroid()


class CentroidDelta(Centroid):
    """Of W_s - W_g, the "weight differentials" of the paper's abstract."""

    def featurize(self, tensor: TensorUpdate) -> torch.Tensor:
        return summarize(tensor.delta)
