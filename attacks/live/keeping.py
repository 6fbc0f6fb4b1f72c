"""What a capture keeps of one update: the attacks' features, and its size in each array."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch.linalg import vector_norm

from attacks.activations import looks_like_noise
from attacks.catalog import ATTACKS, LINEAR, choose_attacks
from attacks.extraction import BadUpdate, extract_features, tensor_update
from attacks.featurizer import Featurizer
from attacks.live.capture import CapturedReply, Size
from attacks.live.replies import ReadReply, ReplyReader
from fedasr.models.layout import Layout
from fedasr.models.sends import Sends
from fedasr.models.weights import LazyWeights, Weights
from fedasr.plugins.objects import Choice
from fedasr.storage.features import UpdateFeatures


class Keeper:
    """A keeper extracts the features that a capture keeps, alike for all updates of a run."""

    def __init__(self, names: Sequence[Choice], more: Mapping[str, Featurizer]) -> None:
        """`names` are the attacks that the user chose. `more` are those of an attack file."""
        self._attacks, self._more, self._is_default = choose_attacks(names), more, not names
        self.settled: Layout | None = None

    @property
    def members(self) -> dict[str, tuple[str, ...]]:
        return dict(self._attacks.members)

    def features(
        self, read: ReadReply, reader: ReplyReader, common: ReplyReader, entry: CapturedReply
    ) -> UpdateFeatures:
        """`reader` has what this node was sent, and `common` has W_g. `entry` is filled in."""
        # Every update needs the same columns, so the first one settles which tensors are read.
        if self.settled is None:
            if not (changed := reader.changed(read.after)):
                raise BadUpdate("the update is zero")
            self.settled = reader.layout.following(changed)
        layout, after = reader.layout.reading_as(self.settled), dict(read.after)
        matrices = [
            tensor_update(name, layout, reader.before, after).delta
            for name in layout.front_end & set(after)
        ]
        entry.noisy, entry.unread = any(map(looks_like_noise, matrices)), len(read.unread)
        # A whole update in the clear holds the transcript. Without matrices, noise cannot be
        # told, but then `vectors` keeps the whole update anyway.
        is_clear = not (entry.noisy or entry.cohort) and any(delta.any() for delta in matrices)
        attacks = self._attacks
        if self._is_default and is_clear:
            attacks = choose_attacks([name for name in ATTACKS if name != LINEAR])
        featurizers = {**attacks.featurizers, **self._more}
        update = extract_features(featurizers, layout, reader.before, read.after)
        if reader is not common and (of_weights := _reading_weights(featurizers)):
            again = extract_features(of_weights, layout, *_moved(after, reader, common))
            update = replace(update, features={**update.features, **again.features})
        self._attacks, entry.moved = attacks, update.moved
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
            sizes[name] = Size(array.numel(), magnitudes, length**2)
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
