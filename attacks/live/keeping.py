"""What a capture keeps of one update: the attacks' features, and its size in each array."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch.linalg import vector_norm

from attacks.activations import looks_like_noise
from attacks.catalog import ATTACKS, LINEAR, choose_attacks
from attacks.featurizer import BadUpdate, Featurizer, extract_features, tensor_update
from attacks.live.folder import Size
from attacks.live.replies import ReplyReader
from fedasr.capture import Entry
from fedasr.models.layout import Layout
from fedasr.models.weights import LazyWeights, Sends, Weights
from fedasr.plugins import Choice
from fedasr.storage.store import UpdateFeatures


class Keeper:
    """A keeper extracts the features that a capture keeps.

    Each update is read by the tensors that it changed itself, so no reply decides for the others.
    """

    def __init__(self, names: Sequence[Choice], more: Mapping[str, Featurizer]) -> None:
        self.attacks, self._more, self._is_default = choose_attacks(names), more, not names
        self.read = Layout()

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
        attacks = self.attacks
        if self._is_default and is_clear:
            attacks = choose_attacks([name for name in ATTACKS if name != LINEAR])
        featurizers = {**attacks.featurizers, **self._more}
        update = extract_features(featurizers, layout, reader.before, after)
        if reader is not common and (of_weights := _reading_weights(featurizers)):
            again = extract_features(of_weights, layout, *_moved(after, reader, common))
            update = replace(update, features={**update.features, **again.features})
        self.attacks, entry.moved = attacks, update.moved
        if changed:
            deep = {name for name, shape in layout.shapes.items() if layout.is_deep(name, shape)}
            self.read = Layout(
                front_end=self.read.front_end | layout.front_end,
                deep=self.read.deep | deep,
                layers=layout.layers and {**(self.read.layers or {}), **layout.layers},
            )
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


def _reading_weights(featurizers: Mapping[str, Featurizer]) -> dict[str, Featurizer]:
    """Those that may read W_s itself: the paper's attack, and a user's own."""
    return {
        id_: featurizer
        for id_, featurizer in featurizers.items()
        if id_ in ATTACKS["centroid"] or not featurizers[id_].is_built_in
    }


def _moved(after: Weights, reader: ReplyReader, common: ReplyReader) -> tuple[Weights, Weights]:
    """W_g and W_g plus the node's update, so that its own weights do not pass for a leak."""
    shapes = reader.layout.shapes
    shared = [name for name in shapes if common.layout.shapes.get(name) == shapes[name]]

    def start(name: str) -> torch.Tensor:
        return common.before[name].to(after.get(name, common.before[name]).dtype)

    def moved(name: str) -> torch.Tensor:
        return start(name) + tensor_update(name, reader.layout, reader.before, after).delta

    return LazyWeights(shared, start), LazyWeights(shared, moved)
