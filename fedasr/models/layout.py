"""The names and shapes of a model's tensors: all that an adversary needs to know of it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

Shapes = Mapping[str, tuple[int, ...]]

FRONT_END = "front end"
_BLOCK = re.compile(r"\b(encoder|decoder)\.layers\.(\d+)\.")
_CONVOLUTIONS = re.compile(r"\b(feature_extractor|feature_projection|encoder\.conv\d)\.")
# Attacks on the front end keep a number for each pair of its input channels.
_MOST_CHANNELS, _ENOUGH_PAIRS = 1280, 400_000


@dataclass(frozen=True)
class Layout:
    shapes: Shapes
    """In the order of `named_parameters()`."""
    front_end: frozenset[str]
    state_shapes: Shapes
    """Of `state_dict()`, which also has buffers and tied tensors."""

    def following(self, trained: Collection[str]) -> "Layout":
        """Where the front end is frozen, the earliest matrices that are trained take its place."""
        if self.front_end & set(trained):
            return self
        earliest, pairs = set(), 0
        for name, shape in self.shapes.items():
            is_matrix = len(shape) == 2 and max(shape) <= _MOST_CHANNELS and "embed_" not in name
            if is_matrix and name in trained and pairs < _ENOUGH_PAIRS:
                earliest.add(name)
                pairs += shape[1] ** 2
        return replace(self, front_end=frozenset(earliest))


def layer_of(tensor_name: str) -> str | None:
    """The layer that a tensor counts for in a per-layer study. Embeddings and heads have none."""
    if block := _BLOCK.search(tensor_name):
        return f"{block[1]} {int(block[2]) + 1}"
    return FRONT_END if _CONVOLUTIONS.search(tensor_name) else None


def is_adapter(tensor_name: str) -> bool:
    return "lora_" in tensor_name
