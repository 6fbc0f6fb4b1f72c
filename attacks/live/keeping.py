"""What a capture keeps of one update: the attacks' features, and its size in each array."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.linalg import vector_norm

from attacks.activations import looks_like_noise
from attacks.catalog import ATTACKS, LINEAR, choose_attacks
from attacks.featurizer import BadUpdate, extract_features, tensor_update
from attacks.live.attack_file import FittedAttack
from attacks.live.folder import RunRecord, Size
from attacks.live.replies import ReplyReader
from fedasr.capture import Entry
from fedasr.models.weights import LazyWeights, Sends, Weights
from fedasr.plugins import Choice
from fedasr.storage.store import UpdateFeatures


class Keeper:
    """A keeper extracts the features that a capture keeps.

    Each update is read by the tensors that it changed itself, so no reply decides for the others.
    """

    def __init__(
        self, names: Sequence[Choice], fitted: FittedAttack | None, record: RunRecord
    ) -> None:
        """It notes in the `record` which attacks have read which tensors."""
        self._attacks, self._is_default, self._record = choose_attacks(names), not names, record
        self._more = fitted.attacks.featurizers if fitted else {}
        record.attacks = dict(self._attacks.members)

    def features(
        self, after: Weights, reader: ReplyReader, common: ReplyReader, entry: Entry
    ) -> UpdateFeatures:
        """`reader` has what this node was sent, and `common` has W_g. `entry` is filled in."""
        after = dict(after)
        changed = reader.changed(after)
        layout = reader.layout.following(changed) if changed else reader.layout
        matrices = [
            tensor_update(name, layout, reader.before, after).delta
            for name in layout.front_end & set(after)
        ]
        entry.noisy = any(map(looks_like_noise, matrices))
        # A whole update in the clear holds the transcript. Without matrices, noise cannot be
        # told, but then `vectors` keeps the whole update anyway.
        is_clear = not (entry.noisy or entry.is_sum) and any(delta.any() for delta in matrices)
        attacks = self._attacks
        if self._is_default and is_clear:
            attacks = choose_attacks([name for name in ATTACKS if name != LINEAR])
        featurizers = {**attacks.featurizers, **self._more}
        update = extract_features(featurizers, layout, reader.before, after)
        # The paper's attack reads W_s itself, and a user's own may.
        papers = ATTACKS["centroid"]
        of_weights = {i: f for i, f in featurizers.items() if i in papers or not f.is_built_in}
        if reader is not common and of_weights:
            again = extract_features(of_weights, layout, *_moved(after, reader, common))
            update = replace(update, features={**update.features, **again.features})
        self._attacks, entry.moved, record = attacks, update.moved, self._record
        record.attacks = dict(attacks.members)
        if changed:
            deep = {name for name, shape in layout.shapes.items() if layout.is_deep(name, shape)}
            record.front_end = sorted(layout.front_end.union(record.front_end))
            record.deep = sorted(deep.union(record.deep))
            layers = layout.layers
            record.layers = None if layers is None else {**(record.layers or {}), **layers}
        return update


def sizes_of(reply: Weights, sent: Weights, sends: Sends) -> dict[str, Size]:
    """Of each array that the server sent too, under the name that it travels by."""
    sizes = {}
    for name, array in reply.items():
        if name in sent and sent[name].shape == array.shape:
            change = array.double()
            if sends == "weights":
                change = change - sent[name].to(array.dtype).double()
            magnitudes, length = (float(vector_norm(change, order)) for order in (1, 2))
            if not length < torch.inf:
                raise BadUpdate(f"{name} is not finite")
            # Whole numbers that come back as they were sent, such as a counter, need no noise.
            values = array.numel() if array.is_floating_point() or length else 0
            sizes[name] = Size(values, magnitudes, length**2)
    return sizes


def _moved(after: Weights, reader: ReplyReader, common: ReplyReader) -> tuple[Weights, Weights]:
    """W_g and W_g plus the node's update, so that its own weights do not pass for a leak."""
    shapes = reader.layout.shapes
    shared = [name for name in shapes if common.layout.shapes.get(name) == shapes[name]]

    def start(name: str) -> torch.Tensor:
        return common.before[name].to(after.get(name, common.before[name]).dtype)

    def moved(name: str) -> torch.Tensor:
        return start(name) + tensor_update(name, reader.layout, reader.before, after).delta

    return LazyWeights(shared, start), LazyWeights(shared, moved)
