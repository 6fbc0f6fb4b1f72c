"""Why a failure of every attack would not show that nothing leaks, in a simulation or a capture."""

from attacks.catalog import LINEAR

LEAST_MOVED = 0.1
"""An update in which a smaller share of the trained weights changed counts as lost to rounding."""
LOST_TO_ROUNDING = "update zero, or mostly lost to rounding"
FAILED = "of the clients failed"
UNMOVED = "of the updates were zero, or mostly lost to rounding"
OTHER_CORPUS = "its shadows come from another corpus than the targets"
WITHOUT_LINEAR = f"the updates are noisy or averaged, and the attack {LINEAR} was not run"
_MOST_LOST = 0.1
"""The share of lost updates past which the rest no longer stand for the corpus."""


def loss_doubts(lost: int, asked: int, how: str) -> list[str]:
    return [f"{lost / asked:.0%} {how}"] if lost > _MOST_LOST * asked else []
