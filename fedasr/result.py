"""The outcome of an audit: the schema of `result.json`."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from fedasr.corpora.records import Skipped
from fedasr.evaluation.verdict import Verdict

RESULT_FILE = "result.json"


class AttackResult(BaseModel):
    accuracy: float
    balanced_accuracy: float
    auc: float
    ci95: tuple[float, float]
    """Of the balanced accuracy."""
    p_value: float
    """Corrected over the attacks of the audit."""
    verdict: Verdict
    causes: list[str]
    """Why it is inconclusive."""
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

    @property
    def rank(self) -> tuple[float, float]:
        return self.balanced_accuracy, self.auc


class ClassCount(BaseModel):
    target_speakers: int
    shadow_speakers: int
    targets: int


class Run(BaseModel):
    """What may differ between two runs with the same outcome."""

    trained: int = 0
    stored: int = 0
    failed: int = 0
    aggregate_hash: str | None = None
    """Of the last round's FedAvg. Stored updates skip their clients, and then there is none."""


class Result(BaseModel):
    schema_version: Literal[1] = 1
    kind: Literal["audit"] = "audit"
    verdict: Verdict
    headline: str
    attribute: str
    chance: float
    n_targets: int
    n_speakers: int
    """Among the targets."""
    classes: dict[str, ClassCount]
    best_attack: str
    attacks: dict[str, AttackResult]
    stale_attacks: dict[str, AttackResult] = {}
    baselines: dict[str, AttackResult] = {}
    """Classifiers that see no update. Their p-values are not corrected."""
    makeup_correlation: float | None = None
    """Under secure aggregation: of the best attack's scores with the cohorts' class shares."""
    doubts: list[str] = []
    """Why a failure of every attack would not show that nothing leaks."""
    warnings: list[str] = []
    incidents: dict[str, dict[str, int]] = {}
    """What was skipped, cut or lost, by class."""
    skipped: list[Skipped] = []
    synthetic: bool = False
    config: dict[str, Any]
    command: str
    model_hash: str
    """SHA-256 of W_g."""
    device: str | None = None
    precision: str | None = None
    versions: dict[str, str]
    run: Run = Run()

    @property
    def best(self) -> AttackResult:
        return self.attacks[self.best_attack]

    @classmethod
    def load(cls, folder: str | Path) -> "Result":
        return cls.model_validate_json(Path(folder, RESULT_FILE).read_bytes())
