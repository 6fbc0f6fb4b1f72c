"""Flower's SecAgg+ under `distributed-dp`: settings that fit the noise, and a client's check."""

import math
from collections.abc import Mapping
from typing import Any

from fedasr.defenses.privacy import DistributedDp
from fedasr.defenses.specs import parse_channel
from fedasr.errors import InputError, UnusableUtterance

_MODULUS, _MOST_LEVELS = 2**32, 2**22
# A Gaussian value lies further out once in 10^15.
_DEVIATIONS_KEPT = 8
# Each client shares its keys with at most so many. Flower wants an odd number.
_MOST_SHARES = 101
_COARSEST_STEP = 0.5
"""Of the rounding, in deviations of one client's noise."""


def secagg_settings(
    spec: str, *, per_round: int | None = None, dropouts: float = 0.0
) -> dict[str, Any]:
    """The arguments of Flower's `SecAggPlusWorkflow` for clients that send differences.

    Flower's defaults round in steps that are hundreds of times an update.

    Args:
        spec: The clients' defense, with `distributed-dp` in it.
        per_round: How many clients each round starts with. Default: the spec's `cohort`.
        dropouts: The share of them that may be lost before the sum can no longer be opened.
    """
    privacy = parse_channel(spec).privacy
    if not isinstance(privacy, DistributedDp):
        raise InputError(f"{spec!r} has no distributed-dp to take the settings from.")
    clients = per_round or privacy.cohort
    if not 0 <= dropouts < 1 or clients * (1 - dropouts) < max(privacy.cohort, 2) - 1e-9:
        raise InputError(
            f"A sum needs {max(privacy.cohort, 2)} clients, and {clients} a round with a share of "
            f"{dropouts:g} lost are too few."
        )
    shares = min(clients, _MOST_SHARES)
    return {
        # As a float it is a share of all, and 1.0 is the only way to say two.
        "num_shares": 1.0 if shares == clients else shares,
        "reconstruction_threshold": math.ceil(shares * (1 - dropouts) - 1e-9) / shares,
        "max_weight": 1.0,
        "clipping_range": float(f"{privacy.norm + _DEVIATIONS_KEPT * privacy.deviation:.3g}"),
        "quantization_range": min(_MOST_LEVELS, _MODULUS >> clients.bit_length()),
        "modulus_range": _MODULUS,
    }


def check_round(privacy: DistributedDp, terms: Mapping[str, Any], largest: float) -> None:
    """Raises if the round that the server has set up would not add up the noise.

    `terms` is the state of `secaggplus_mod`, and `largest` the largest value that is to be sent.
    """
    if terms["sample_num"] < privacy.cohort:
        raise UnusableUtterance(
            f"the round has {terms['sample_num']} clients, and the noise needs {privacy.cohort}"
        )
    # Each client weighs 1, and Flower divides that by `max_weight` before it rounds.
    reach = terms["clipping_range"] * terms["max_weight"]
    if 2 * reach / terms["target_range"] > _COARSEST_STEP * privacy.deviation or largest > reach:
        raise UnusableUtterance(
            "SecAgg+ would round or cut its share of the noise away. Send differences, and set "
            "the workflow with fedasr.secagg_settings"
        )
