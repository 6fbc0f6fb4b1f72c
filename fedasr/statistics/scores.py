"""How well one attack did, and what kind of shadows it learned from."""

from pydantic import BaseModel

from fedasr.reasons import Reason
from fedasr.statistics.verdict import Verdict

ADAPTIVE, NOISE_FREE, STALE = "adaptive", "noise-free", "stale"
"""The kinds of shadows: through the targets' whole channel, its fixed part, or none of it."""


class Score(BaseModel):
    """A score says how one attack did.

    For the speaker, the text and the audio, it is on a choice between two.
    """

    balanced_accuracy: float
    auc: float
    ci95: tuple[float, float]
    """This is the 95% interval of the balanced accuracy."""
    p_value: float
    """The p-value is corrected over the attacks of the audit."""
    verdict: Verdict
    reasons: list[Reason] = []
    """The reasons say why the verdict is inconclusive. Results of 0.3.0 and before have none."""
    causes: list[str] = []
    """The causes say the same in words."""
    more_speakers: int = 0
    """About this many more target speakers would settle it, where nothing else is in doubt."""
    shadows: str = ADAPTIVE
    """This is the kind of shadows that the attack learned from."""

    @property
    def rank(self) -> tuple[float, float]:
        """Returns the key by which the best attack is picked: balanced accuracy, then AUC."""
        return self.balanced_accuracy, self.auc

    @property
    def figures(self) -> dict[str, float | None]:
        """Returns the score's rates, as the rows of a result give them."""
        return self.model_dump(include={"balanced_accuracy", "auc", "top1", "eer"})


class AttackResult(Score):
    """This score says how well one attack inferred the classes of an attribute."""

    accuracy: float
    confusion: list[list[int]]
    """The matrix has a row for each true class, and a column for each predicted one."""
    fold_accuracies: list[float]
    roc: dict[str, list[tuple[float, float]]]
    """Each curve lists the false and true positive rates of a class against the rest."""
    tpr_at_fpr: dict[str, float]
    """This gives the share of the second of two classes that is found, by false-positive rate.

    It has only the rates that the number of speakers can resolve.
    """
    brier: float | None
    """The Brier score is class-balanced. Only an attack whose scores are log odds has one."""
    by_layer: dict[str, float] = {}
    """This gives the balanced accuracy from each layer's tensors alone."""
    by_shadows: dict[int, float] = {}
    """This gives the balanced accuracy by the number of shadow speakers a class."""


class PickResult(Score):
    """This score says how well one attack picked the right candidate out of a list."""

    top1: float
    """This is how often the right candidate ranks first."""
    top1_ci95: tuple[float, float]

    @property
    def rank(self) -> tuple[float, float]:
        """Returns the key by which the best attack is picked.

        The AUC comes first, as the p-value follows it.
        """
        return self.auc, self.balanced_accuracy


class LinkResult(PickResult):
    """This score says how well one attack told whether two updates are one speaker's."""

    eer: float
    """This is the equal error rate. Guessing gives 0.5, and a lower one leaks more."""
    eer_ci95: tuple[float, float]
    linked: float
    """This is the share of same-speaker pairs that is linked at 1% false links."""
    linked_ci95: tuple[float, float]
