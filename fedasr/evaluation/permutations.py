"""Other ways in which the labels could have fallen, if the updates had nothing to do with them."""

import numpy as np

from fedasr.planning.splits import Design


def labelings(design: Design, permutations: int, seed: int) -> np.ndarray:
    """One row for each labeling of the samples. Row 0 is the true one.

    A speaker with one label swaps it with others of its block: swaps across folds that were
    stratified on the true labels raise false alarms. One with several labels shuffles its own.
    """
    generator = np.random.default_rng(seed)
    rows = np.tile(design.labels, (permutations + 1, 1))
    for block in np.unique(design.blocks):
        members = np.flatnonzero(design.blocks == block)
        # In order of first appearance, so that renaming the speakers changes nothing.
        speakers = dict.fromkeys(design.speakers[members].tolist())
        constant = []
        for samples in (members[design.speakers[members] == speaker] for speaker in speakers):
            if len(set(design.labels[samples])) == 1:
                constant.append(samples)
            else:
                rows[1:, samples] = generator.permuted(rows[1:, samples], axis=1)
        swapped = generator.permuted(rows[1:, [samples[0] for samples in constant]], axis=1)
        for column, samples in enumerate(constant):
            rows[1:, samples] = swapped[:, [column]]
    return rows


def p_value(observed: float, statistics: np.ndarray) -> float:
    """The share of labelings, the true one among them, that do at least as well."""
    return float(np.mean(statistics >= observed - 1e-9))
