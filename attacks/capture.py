"""One pass over an update that serves every attack."""

from collections.abc import Mapping

import numpy as np
import torch

from fedasr.attack import Attack, TensorUpdate
from fedasr.errors import AuditError
from fedasr.features import Capture, Features
from fedasr.models.layout import Layout
from fedasr.models.weights import Weights


class BadUpdate(ValueError):
    """A reply that no honest training produces."""


@torch.no_grad()
def capture_update(
    featurizers: Mapping[str, Attack], layout: Layout, before: Weights, after: Weights
) -> Capture:
    """Read W_s against W_g. A tensor that the client did not send counts as unchanged."""
    parts: dict[str, dict[str, torch.Tensor]] = {name: {} for name in featurizers}
    tallies = []
    for name in filter(before.__contains__, layout.shapes):
        old = before[name]
        new = after.get(name, old)
        if new.shape != old.shape:
            raise BadUpdate(f"{name} has shape {tuple(new.shape)}, not {tuple(old.shape)}")
        # A client in half precision rounded W_g before it trained. That is not part of its update.
        old = old.to(new.device, new.dtype).float()
        tensor = TensorUpdate(name, old, new.float(), name in layout.front_end)
        if not tensor.delta.sum().isfinite():
            raise BadUpdate(f"{name} is not finite")
        tallies.append((int(tensor.delta.count_nonzero()), old.numel()))
        for id_, featurizer in featurizers.items():
            if (values := _featurize(featurizer, tensor)) is not None:
                parts[id_][name] = values.flatten()
    moved = sum(count for count, _ in tallies) / max(sum(n for count, n in tallies if count), 1)
    return Capture({id_: _join(tensors) for id_, tensors in parts.items()}, moved)


def _featurize(featurizer: Attack, tensor: TensorUpdate) -> torch.Tensor | None:
    try:
        values = featurizer.featurize(tensor)
        return None if values is None else torch.as_tensor(values)
    except Exception as error:
        raise AuditError(
            f"The attack {type(featurizer).__name__} failed on {tensor.name}: {error!r}"
        ) from error


def _join(tensors: Mapping[str, torch.Tensor]) -> Features:
    values = torch.cat(list(tensors.values())).cpu().numpy() if tensors else np.zeros(0)
    if not np.isfinite(values).all():
        raise BadUpdate("its features are not finite")
    return Features(values[None], {name: len(tensor) for name, tensor in tensors.items()})
