"""How many devices hold shares of one device's secrets, and how many of them recover those."""

from collections.abc import Iterator

from scipy.stats import hypergeom

SMALLEST = 101
"""Shamir's scheme costs the square of this. Flower wants an odd number."""
_HALTED = 0.01


def neighborhoods(devices: int, lost: int) -> Iterator[tuple[int, int]]:
    """Yields sizes, the cheapest first, each with the highest threshold that outlasts the loss.

    If `lost` devices drop out at random, all neighborhoods keep the threshold in 99% of rounds, by
    a union bound. A threshold is a majority, so that no two disjoint groups both reach it. The
    last size is the whole round, which always keeps its threshold.
    """
    for size in range(SMALLEST, devices, 20):
        threshold = size - int(hypergeom.isf(_HALTED / devices, devices, lost, size) if lost else 0)
        if 2 * threshold > size:
            yield size, threshold
    yield devices, devices - lost
