"""Whether a reply holds weights, W_s, or differences, W_s - W_g."""

import math
from typing import Literal, get_args

import torch

from fedasr.errors import InputError
from fedasr.models.weights import Weights

Sends = Literal["weights", "differences"]

_VALUES_READ = 2**22
_DEVIATIONS = 6
_NEAR = 0.1


def parse_sends(text: str) -> Sends:
    for choice in get_args(Sends):
        if str(text).strip().lower() == choice:
            return choice
    raise InputError(f"sends is {text!r}. Choose weights or differences.")


def contradiction(sends: Sends, before: Weights, reply: Weights) -> str | None:
    """Weights hold W_g once, and differences not at all. Under heavy noise it may not show."""
    pairs, count = [], 0
    for name in reply:
        if count < _VALUES_READ and (start := before[name]).shape == (sent := reply[name]).shape:
            pairs.append(torch.stack([t.flatten()[:_VALUES_READ].double() for t in (start, sent)]))
            count += pairs[-1].shape[1]
    if not pairs or not (both := torch.hstack(pairs))[0].any():
        return None
    start, sent = both
    share = float(start @ sent / (start @ start))
    error = float((sent - share * start).norm() / start.norm()) / math.sqrt(count)
    expected, other = (1, "differences") if sends == "weights" else (0, "weights")
    # Where W_g is itself a sum of updates, a true difference may hold any share of it.
    is_other = sends == "weights" or abs(share - 1) <= max(_NEAR, _DEVIATIONS * error)
    if is_other and abs(share - expected) > max(abs(share - (1 - expected)), _DEVIATIONS * error):
        return f'it holds {other}, not {sends}. Say so with sends="{other}" or --sends {other}'
    return None
