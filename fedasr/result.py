"""The schemas of `result.json`: of an audit, a comparison, and the paper's experiments."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from fedasr.errors import Skipped
from fedasr.guarantee import Guarantee
from fedasr.statistics.verdict import Verdict

RESULT_FILE = "result.json"

ADAPTIVE, NOISE_FREE, STALE = "adaptive", "noise-free", "stale"
"""The kinds of shadows: through the targets' whole channel, its fixed part, or none of it."""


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
    shadows: str = ADAPTIVE
    """Their kind."""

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
    """Each with the kind of shadows that served it best."""
    stale_attacks: dict[str, AttackResult] = {}
    adaptive_attacks: dict[str, AttackResult] = {}
    """Empty where there is no other kind."""
    bound: float | None = None
    """The highest balanced accuracy that any attack can have, where the channel proves one."""
    guarantee: Guarantee | None = None
    ceiling: float | None = None
    """How often a server tells apart two known recordings through the channel, as measured."""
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


def pareto_front(points: Sequence[tuple[float, float]]) -> list[bool]:
    """For each point, whether no other is at least as low on both axes and lower on one."""
    return [not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points) for p in points]


class Wer(BaseModel):
    value: float
    ci95: tuple[float, float]
    change_ci95: tuple[float, float]
    """Of its difference from undefended training, paired by speaker."""


class DefenseResult(BaseModel):
    spec: str
    verdict: Verdict
    """Over all attributes."""
    attacks: dict[str, AttackResult]
    """On the first attribute."""
    audits: dict[str, Result]
    wer: float
    wer_detail: Wer
    wer_by_class: dict[str, Wer]
    server_rate: float
    validation_wer: dict[float, float]
    """At each server rate that was tried."""
    failed_updates: int
    bytes_sent: int
    """For one update, if it were encoded compactly."""
    epsilon: float | None
    delta: float | None
    ideal: bool
    """It rests on secure aggregation, which is simulated as ideal."""
    meets_limit: bool
    on_front: bool = False

    @property
    def leakage(self) -> float:
        """How far the best attack is above chance, on the worst attribute."""
        return max(audit.best.balanced_accuracy - audit.chance for audit in self.audits.values())


class Comparison(BaseModel):
    schema_version: Literal[1] = 1
    kind: Literal["comparison"] = "comparison"
    headline: str
    limit: float
    cheapest: list[str]
    """Of the defenses that meet the limit: the lowest WER, and all that cannot be told from it."""
    defenses: list[DefenseResult]
    undefended: DefenseResult
    untrained: Wer
    untrained_by_class: dict[str, Wer]
    test_speakers: int
    test_words: int
    warnings: list[str]
    config: dict[str, Any]
    command: str


PAPERS_ATTACK = "centroid"


class WerChange(BaseModel):
    before: float
    after: float
    change_ci95: tuple[float, float]
    words: int
    speakers: int


class PaperCell(BaseModel):
    """One protocol on one model."""

    experiment: str
    task: str
    model: str
    status: Literal["full", "reduced", "not run"]
    note: str = ""
    """The counts of a reduced cell, or why it was not run."""
    paper: str = ""
    """What the paper reports."""
    audit: Result | None = None
    wer: WerChange | None = None
    demonstration: dict[str, AttackResult] = {}
    """The paper's attack on random labels."""


class Reproduction(BaseModel):
    schema_version: Literal[1] = 1
    kind: Literal["reproduction"] = "reproduction"
    cells: list[PaperCell]
    commands: list[str]
    machine: str
