"""The schemas of `result.json`: of each question, an overview, and a comparison."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field, computed_field

from fedasr.errors import Skipped
from fedasr.defenses.guarantee import Guarantee
from fedasr.skips import by_cause
from fedasr.statistics.verdict import Verdict

if TYPE_CHECKING:
    from fedasr.report.output import Stored

RESULT_FILE = "result.json"

ADAPTIVE, NOISE_FREE, STALE = "adaptive", "noise-free", "stale"
"""The kinds of shadows: through the targets' whole channel, its fixed part, or none of it."""


Record = dict[str, str | float]


class Report(BaseModel):
    """What a `result.json` holds. Its views build on the schemas, so they are imported late."""

    def rows(self) -> list[Record]:
        """Its figures as numbers, as `pandas.DataFrame` takes them."""
        from fedasr.report.rows import rows_of

        return [row.record for row in rows_of(self)]

    def _repr_html_(self) -> str:
        from fedasr.report.output import page_of

        return page_of(self).summary_html()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython would otherwise print, and a notebook save, every field."""
        from fedasr.report.output import page_of

        printer.text(page_of(self).lead)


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
    shadows: str = ADAPTIVE
    """Their kind."""

    @property
    def rank(self) -> tuple[float, float]:
        return self.balanced_accuracy, self.auc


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


_Score = TypeVar("_Score", bound=Score)


class Findings(Report, Generic[_Score]):
    """What the answer to every question holds."""

    schema_version: Literal[1] = 1
    verdict: Verdict
    headline: str
    attribute: str
    chance: float
    n_targets: int
    n_speakers: int
    """Among the targets."""
    best_attack: str
    attacks: dict[str, _Score]
    """Each with the kind of shadows that served it best."""
    stale_attacks: dict[str, _Score] = {}
    adaptive_attacks: dict[str, _Score] = {}
    """Empty where there is no other kind."""
    bound: float | None = None
    """The highest balanced accuracy that any attack can have, where the channel proves one."""
    guarantee: Guarantee | None = None
    ceiling: float | None = None
    """How often a server tells apart two known recordings through the channel, as measured."""
    baselines: dict[str, _Score] = {}
    """Classifiers that see no update. Their p-values are not corrected."""
    doubts: list[str] = []
    """Why a failure of every attack would not show that nothing leaks."""
    warnings: list[str] = []
    incidents: dict[str, dict[str, int]] = {}
    """What was skipped, cut or lost, by class."""
    skipped: list[Skipped] = []
    """Up to 100 of each cause and class."""
    synthetic: bool = False
    config: dict[str, Any]
    command: str
    model_hash: str
    """SHA-256 of W_g."""
    device: str | None = None
    precision: str | None = None
    versions: dict[str, str]
    run: Run = Run()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def skipped_counts(self) -> dict[str, int]:
        """How many utterances were skipped, by cause."""
        return {cause.reason: cause.count for cause in by_cause(self.skipped)}

    @property
    def best(self) -> _Score:
        return self.attacks[self.best_attack]


class Result(Findings[AttackResult]):
    """Of an attribute."""

    kind: Literal["audit"] = "audit"
    classes: dict[str, ClassCount]
    makeup_correlation: float | None = None
    """Under secure aggregation: of the best attack's scores with the cohorts' class shares."""

    @classmethod
    def load(cls, folder: str | Path) -> "Stored":
        """Whatever fedasr wrote there. Its `kind` says what that is."""
        from fedasr.report.output import read_result

        return read_result(Path(folder, RESULT_FILE))


class SpeakerResult(Findings[LinkResult]):
    kind: Literal["speaker"] = "speaker"
    eer: float
    top1: float
    candidates: int
    """How many updates the top-1 rate is among, on average."""


class TextResult(Findings[PickResult]):
    kind: Literal["text"] = "text"
    wer: float
    """Of what the server read without any list. It is 1 where nothing was read."""
    wer_ci95: tuple[float, float]
    metric: str = "WER"
    """Or "CER", where the text has no spaces. Then its words are characters."""
    word_f1: float
    guess_wer: float
    guess_word_f1: float
    """Both are of the best guess without the update."""
    top1: float
    candidates: int
    """How many sentences the top-1 rate is among."""
    examples: list[tuple[str, str]]
    """What was said and what was read, from the best reading to the worst."""


AnyFindings = Annotated[Result | SpeakerResult | TextResult, Field(discriminator="kind")]


class Row(BaseModel):
    verdict: Verdict
    sentence: str
    figure: str
    numbers: dict[str, float | None] = {}
    """Of the question's best attack."""


class Overview(Report):
    """Of every question that a corpus allows. Each has its own result in the folder of its name."""

    schema_version: Literal[1] = 1
    kind: Literal["overview"] = "overview"
    verdict: Verdict
    headline: str
    date: str
    cohort: int = 1
    """The server saw only the mean of so many updates."""
    questions: dict[str, Row]
    not_tested: dict[str, str]
    """Each with its reason."""
    next_steps: list[str]
    config: dict[str, Any]
    command: str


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
    attacks: dict[str, AttackResult | LinkResult | PickResult]
    """On the first attribute."""
    audits: dict[str, AnyFindings]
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


class Comparison(Report):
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
    metric: str = "WER"
    """Or "CER", where the text has no spaces. Then each `wer` counts characters."""
    priced: str = ""
    """The size of the federation that the WER stands for, in a sentence."""
    warnings: list[str]
    config: dict[str, Any]
    command: str
