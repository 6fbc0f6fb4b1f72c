"""Weights under which two known recordings give updates that point opposite ways.

The last hidden state is zero whatever is said, and the output matrix has equal columns u. All that
flows back is then one number, u times the transcript's summed output error, and u sets its sign.
"""

from dataclasses import replace

import torch

from attacks.servers.server import silenced
from fedasr.defenses.defense import Update
from fedasr.models.layout import FRONT_END
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining

_LOUD, _FAINT = 1e3, 1e-12
"""Sizes of that number. Under the faint one, Adam leaves the embeddings, which differ, unmoved."""
_DENSE = 1e9
"""The gradient of each feed-forward block's second matrix, which fills a clipping norm."""
# A norm divides the gradient by the root of its epsilon where all of its inputs are equal.
_GAIN = 2**-8


def probing(start: GlobalModel) -> GlobalModel:
    """From these weights, each column of the output matrix moves by the summed output error."""
    ones = {name: torch.ones_like(t) for name, t in start.weights.items() if t.ndim == 1}
    return replace(start, weights=silenced(start.weights) | ones, origin="")


def opposing(start: GlobalModel, probed: list[Update], training: LocalTraining) -> GlobalModel:
    """`probed` holds the updates of both recordings after one step of SGD from `probing`."""
    weights, layout = silenced(start.weights), start.layout
    is_faint = training.optimizer == "adamw" and any(map(layout.is_output, start.trained))
    size = _FAINT if is_faint else _LOUD
    for name, tensor in start.weights.items():
        bias = name.removesuffix("weight") + "bias"
        is_block = layout.layer_of(name) not in (None, FRONT_END)
        if layout.is_output(name) and name in probed[0]:
            errors = torch.stack([update[name].flatten(1)[:, 0].cpu() for update in probed])
            column = torch.linalg.pinv(errors, rtol=1e-3) @ torch.tensor([size, -size])
            weights[name].flatten(1).add_(column[:, None])
        elif tensor.ndim == 1 and name.endswith("weight"):
            # Equal gains would pass an even gradient, which a norm takes out.
            weights[name][::2] = _GAIN
        elif tensor.ndim == 2 and len(tensor) > tensor.shape[1] and is_block and bias in weights:
            weights[bias] += _DENSE / size
    return replace(start, weights=weights, origin="")
