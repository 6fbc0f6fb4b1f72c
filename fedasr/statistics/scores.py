"""How well one attack did, and what kind of shadows it learned from."""

from pydantic import BaseModel

from fedasr.statistics.verdict import Verdict

ADAPTIVE, NOISE_FREE, STALE = "adaptive", "noise-free", "stale"
"""The kinds of shadows: through the targets' whole channel, its fixed part, or none of it."""


class Score(BaseModel):
    """How one attack did. For the speaker and the text, it is on a choice between two."""

    balanced_accuracy: float
    auc: float
    ci95: tuple[float, float]
    """Of the balanced accuracy."""
    p_value: float
    """Corrected over the attacks of the audit."""
    verdict: Verdict
    causes: list[str]
    """Why it is inconclusive."""
    more_speakers: int = 0
    """About so many more targets would settle it, where nothing else is in doubt."""
    shadows: str = ADAPTIVE
    """Their kind."""

    @property
    def rank(self) -> tuple[float, float]:
        return self.balanced_accuracy, self.auc

    @property
    def figures(self) -> dict[str, float | None]:
        """Its rates, as the rows of a result give them."""
        return self.model_dump(include={"balanced_accuracy", "auc", "top1", "eer"})


class AttackResult(Score):
    accuracy: float
    confusion: list[list[int]]
    """A row for each true class, a column for each predicted one."""
    fold_accuracies: list[float]
    roc: dict[str, list[tuple[float, float]]]
    """False and true positive rates of a class against the rest."""
    tpr_at_fpr: dict[str, float]
    """For the second of two classes, at the rates that the number of speakers can resolve."""
    brier: float | None
    """Class-balanced, for attacks whose scores are log odds."""
    by_layer: dict[str, float] = {}
    """Balanced accuracy from each layer's tensors alone."""
    by_shadows: dict[int, float] = {}
    """Balanced accuracy with so many shadow speakers a class."""


class PickResult(Score):
    """Of an attack that picks the right one out of a list."""

    top1: float
    top1_ci95: tuple[float, float]

    @property
    def rank(self) -> tuple[float, float]:
        """Its p-value follows the AUC."""
        return self.auc, self.balanced_accuracy


class LinkResult(PickResult):
    eer: float
    eer_ci95: tuple[float, float]
    linked: float
    """The share of one speaker's pairs that is linked at 1% false links."""
    linked_ci95: tuple[float, float]
