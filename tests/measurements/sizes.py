"""The time and memory of fitting many updates. Their features are made up, and none is trained.

python -m tests.measurements.sizes 10000 kfold [ATTACK ...]
"""

import resource
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from attacks.catalog import choose_attacks
from attacks.featurizer import TensorUpdate
from attacks.linear import Linear, embed
from fedasr.capture import Entry
from fedasr.planning.plan import Plan
from fedasr.statistics.splits import hold_out, k_fold, leave_one_speaker_out
from fedasr.statistics.verdict import ADAPTIVE, AttackResult
from fedasr.storage.digests import derive_seed
from fedasr.storage.store import Features
from tests import made_up

# About what each attack reads of a tiny model.
_WIDTHS = {f"encoder.layers.{layer}.weight": 160 for layer in range(2)}
_FOLDS, _LEANING = 6, 0.25


def fit_made_up(
    updates: int, split: str, names: Sequence[str], permutations: int = 999
) -> dict[str, AttackResult]:
    """One update for each speaker, in two classes. `holdout` is the size of one fold of `kfold`."""
    labels, speakers = np.arange(updates) % 2, np.arange(updates).astype(str)
    folds = {
        "kfold": lambda: k_fold(labels, speakers, _FOLDS, 0),
        "holdout": lambda: hold_out(labels, speakers, 1 / _FOLDS, 0),
        "loso": lambda: leave_one_speaker_out(speakers),
    }[split]()
    attacks, width = choose_attacks(names), sum(_WIDTHS.values())

    def load(keys: Sequence[str], featurizer: str) -> Features:
        rng = np.random.default_rng(derive_seed(featurizer))
        values = rng.standard_normal((updates, width), np.float32)
        values += _LEANING * np.outer(labels, rng.choice([-1, 1], width))
        values = values[list(map(int, keys))]
        if not isinstance(attacks.featurizers[featurizer], Linear):
            return Features(values, _WIDTHS)
        # A row is one block, so all of them are packed at once.
        whole = torch.from_numpy(values)
        packed = Linear().featurize(TensorUpdate("", 0 * whole, whole, False))
        return embed([packed.numpy().reshape(updates, -1)], updates)

    ids = speakers.tolist()
    entries = [Entry(key=id_, round=1, senders=[id_]) for id_ in np.array(ids)[folds.targets]]
    shadows = [Entry(key=id_, round=1, senders=[id_]) for id_ in ids]
    genders = {id_: made_up.GENDER.classes[n % 2] for n, id_ in enumerate(ids)}
    plan = Plan(labels=genders, labeling=made_up.GENDER, samples=(), split=folds)
    capture = replace(made_up.capture_of(entries, {}, shadows={ADAPTIVE: [shadows]}), load=load)
    return made_up.answer(
        capture, plan, "gender", list(attacks.members), permutations
    ).result.attacks


def main(updates: int, split: str, names: Sequence[str]) -> None:
    start = time.process_time()
    fit_made_up(updates, split, names)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{time.process_time() - start:.0f} s of CPU time, and {peak / 1e9:.1f} GB at the peak")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
