"""The names and shapes of a model's tensors: all that an adversary needs to know of it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

_BLOCK = re.compile(r"\b(encoder|decoder)\.layers\.(\d+)\.")
_CONVOLUTIONS = re.compile(r"\b(feature_extractor|feature_projection|encoder\.conv\d)\.")


@dataclass(frozen=True)
class Layout:
    shapes: Mapping[str, tuple[int, ...]]
    """In the order of `named_parameters()`."""
    front_end: frozenset[str]
    state_names: tuple[str, ...]
    """The keys of `state_dict()`, which also has buffers and tied tensors."""


def layer_of(tensor_name: str) -> str | None:
    """The layer that a tensor counts for in a per-layer study. Embeddings and heads have none."""
    if block := _BLOCK.search(tensor_name):
        return f"{block[1]} {int(block[2]) + 1}"
    return "front end" if _CONVOLUTIONS.search(tensor_name) else None
