"""Which tensor each array of a plain list is, where the list has gaps."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import torch

from fedasr.errors import InputError
from fedasr.models.model import Model
from fedasr.models.weights import weights_of

Likeness = Callable[[str, torch.Tensor], float]
"""From 0 to 1: how much an array's values resemble those of the model's tensor of this name."""

_VALUES_COMPARED = 4096
# Lists mostly hold whole layers, so a gap has to be borne out by the values.
_GAP = 0.05
# Models are frozen from the audio upward, so where nothing else decides, later is better.
_LATER = 1e-9


def align(
    part: Sequence[object], whole: Sequence[object], likeness: Callable[[int, int], float]
) -> list[int] | None:
    """The positions at which `part` occurs in `whole`, in order, with the most likeness."""
    if part == whole:
        return list(range(len(whole)))
    # For each position, the best way to end there, and its worth.
    ways: dict[int, tuple[float, list[int]]] = {-1: (0.0, [])}
    for index, shape in enumerate(part):
        ends, ways = ways, {}
        for position in (p for p, other in enumerate(whole) if other == shape):
            options = [
                (worth - _GAP * (0 <= end < position - 1), path)
                for end, (worth, path) in ends.items()
                if end < position
            ]
            if options:
                worth, path = max(options)
                worth += likeness(index, position) + _LATER * position
                ways[position] = worth, [*path, position]
    return max(ways.values())[1] if ways else None


def head(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten()[:_VALUES_COMPARED].to(torch.float32, copy=True)


def resemblance(one: torch.Tensor, other: torch.Tensor) -> float:
    """Of two heads."""
    return 1 - float(one.dist(other) / (one.norm() + other.norm()).clamp(min=1e-30))


def no_likeness(name: str, tensor: torch.Tensor) -> float:
    return 0.0


def likeness_to(model: Model) -> Likeness:
    """The checkpoint's weights are read only once a list with gaps turns up."""

    @cache
    def heads() -> dict[str, torch.Tensor]:
        with suppress(InputError):
            return {name: head(tensor) for name, tensor in weights_of(model.load(0)).items()}
        return {}

    def likeness(name: str, tensor: torch.Tensor) -> float:
        return resemblance(head(tensor), heads()[name]) if name in heads() else 0.0

    return likeness
