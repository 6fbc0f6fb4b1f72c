"""What an attack said of updates, without their labels."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedasr.report.tables import Cell, Table


def inference_table(
    columns: Sequence[str],
    updates: Sequence[Sequence[Cell]],
    classes: Sequence[str],
    scores: Mapping[str, np.ndarray],
) -> Table:
    """A row for each attack and update. Scores that are all zero predict nothing."""
    return Table(
        [*columns, "attack", "predicted", *(f"score:{name}" for name in classes)],
        [
            [
                *update,
                attack,
                classes[row.argmax()] if row.any() else "",
                *(float(f"{score:.4g}") for score in row),
            ]
            for attack, rows in scores.items()
            for update, row in zip(updates, rows, strict=True)
        ],
    )
