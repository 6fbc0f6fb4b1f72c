"""An attack of your own: fedasr audit --attack my_attack:RowNorms ..."""

import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from fedasr import TensorUpdate


class RowNorms:
    def featurize(self, tensor: TensorUpdate) -> torch.Tensor | None:
        """Called for each tensor of each update."""
        if not tensor.front_end:
            return None
        norms = tensor.delta.transpose(0, 1).flatten(1).norm(dim=1)
        return norms / norms.sum().clamp(min=1e-30)

    def classifier(self) -> Pipeline:
        """Or `None` for the built-in ridge, which runs the permutations far faster."""
        return make_pipeline(StandardScaler(), RidgeClassifier(class_weight="balanced"))
