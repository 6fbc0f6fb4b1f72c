"""What each attack said of each target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedasr.planning.splits import Design
from fedasr.report.inferences import inference_table
from fedasr.report.tables import Cell, Table


@dataclass(frozen=True)
class Predictions:
    design: Design
    classes: Sequence[str]
    sources: Sequence[str]
    scores: Mapping[str, np.ndarray]
    """By attack, in the order of `Design.targets`."""

    def table(self) -> Table:
        design, classes = self.design, self.classes
        targets: list[list[Cell]] = [
            [self.sources[i], str(design.speakers[i]), number, classes[design.labels[i]]]
            for number, fold in enumerate(design.folds, start=1)
            for i in fold.targets
        ]
        return inference_table(["path", "speaker", "fold", "label"], targets, classes, self.scores)
