"""What the result of every question holds: each attack's score, and the verdict on them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, Field, computed_field

from fedasr.defenses.guarantee import Guarantee
from fedasr.errors import Skipped
from fedasr.reasons import Reason, because
from fedasr.results.base import Details, Measurement, Report, ends
from fedasr.skips import by_cause, total
from fedasr.statistics.verdict import ADAPTIVE, MARGIN, SIGNIFICANCE, STALE, Score, Verdict, overall
from fedasr.version import versions


class Run(BaseModel):
    """A run record holds what may differ between two runs with the same outcome."""

    trained: int = 0
    stored: int = 0
    failed: int = 0
    """These three count the updates. The `stored` came from the store."""
    aggregate_hash: str | None = None
    """This is the hash of the last W_g that was averaged. An audit of one round averages none."""


class Notes(BaseModel):
    """The notes on an audit go wherever its figure goes."""

    reasons: list[Reason] = []
    """The reasons are the codes of the `doubts`."""
    doubts: list[str] = []
    caveats: list[Reason] = []
    warnings: list[str] = []
    """The warnings have the caveats in words, after what the corpus and the options remarked."""
    incidents: dict[str, dict[str, int]] = {}


class Circumstances(Notes):
    server: str = "honest"
    bound: float | None = None
    guarantee: Guarantee | None = None
    ceiling: float | None = None
    skipped: list[Skipped] = []
    synthetic: bool = False
    config: dict[str, Any]
    command: str
    given: list[str] = []
    model_hash: str
    device: str | None = None
    precision: str | None = None
    hardly_trained: bool = False
    """If true, many updates were zero, or mostly lost to rounding."""
    versions: dict[str, str] = Field(default_factory=versions)
    run: Run = Run()


NOT_THE_VOICE = ("duration", "transcript", "loss")
DISTINGUISHABLE = 0.95
"""The ceiling from which two speakers' updates count as easy to tell apart."""
_NEARLY_WITHIN = 0.1

AnyScore = TypeVar("AnyScore", bound=Score)


class RoundResult(BaseModel):
    round: int
    wer: float | None = None
    """This is the word error rate on held-out speakers. A capture has none."""
    leakage: dict[str, float]
    verdicts: dict[str, Verdict]
    confounders: dict[str, list[str]] = {}
    """These baselines may explain a question's leak. The `provisos` say the same in words."""
    provisos: dict[str, str] = {}
    notes: dict[str, Notes] = {}
    failures: dict[str, str] = {}


class Findings(Circumstances, Report, Generic[AnyScore]):
    """Findings are the answer to one question. Each kind of question adds its own figures."""

    verdict: Verdict
    headline: str = ""
    attribute: str
    chance: float
    n_targets: int
    n_speakers: int
    best_attack: str
    attacks: dict[str, AnyScore]
    stale_attacks: dict[str, AnyScore] = {}
    adaptive_attacks: dict[str, AnyScore] = {}
    baselines: dict[str, AnyScore] = {}
    """The baselines are classifiers that see no update. Their p-values are not corrected."""
    rounds: list[RoundResult] = []

    @classmethod
    def of(
        cls, circumstances: Circumstances, by_kind: Mapping[str, Mapping[str, AnyScore]], **own: Any
    ) -> Self:
        attacks = {
            name: _with_best_shadows({kind: scores[name] for kind, scores in by_kind.items()})
            for name in by_kind[ADAPTIVE]
        }
        return cls(
            verdict=overall([attack.verdict for attack in attacks.values()]),
            best_attack=max(attacks, key=lambda name: attacks[name].rank),
            attacks=attacks,
            stale_attacks={name: _as_stale(each) for name, each in by_kind.get(STALE, {}).items()},
            adaptive_attacks=dict(by_kind[ADAPTIVE]) if len(by_kind) > 1 else {},
            **dict(circumstances) | own,
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def skipped_counts(self) -> dict[str, int]:
        return {cause: total(alike) for cause, alike in by_cause(self.skipped).items()}

    @property
    def best(self) -> AnyScore:
        return self.attacks[self.best_attack]

    @property
    def by_shadows(self) -> dict[str, dict[str, AnyScore]]:
        return {ADAPTIVE: self.adaptive_attacks or self.attacks, STALE: self.stale_attacks}

    @property
    def is_distinguishable(self) -> bool:
        """Returns whether an update gives the speech away, whatever these attacks found."""
        return (self.ceiling or 0) >= DISTINGUISHABLE

    def is_proven(self, limit: float = MARGIN) -> bool:
        return self.bound is not None and self.bound <= self.chance + limit

    @property
    def passes(self) -> bool:
        return self.verdict == "not detected" or self.is_proven()

    @property
    def speakers_lacking(self) -> int:
        """Returns about how many more would settle the verdict, if nothing else is in doubt."""
        return self.best.more_speakers if self.verdict == "inconclusive" else 0

    def figures_of(self, score: Score) -> dict[str, float | None]:
        return score.figures

    def measurements(self) -> Iterator[Measurement]:
        roles = {"attack": self.attacks, "stale": self.stale_attacks, "baseline": self.baselines}
        for role, scores in roles.items():
            for name, score in scores.items():
                names = {"attribute": self.attribute, "attack": name, "role": role}
                # A baseline sees no update, so nothing can leak to it.
                details = details_of(score) | ({"verdict": None} if role == "baseline" else {})
                yield Measurement(names, self.figures_of(score), details)

    def rivals(self) -> list[str]:
        """Returns the baselines that beat chance without the voice, and near the best attack."""
        least = min(self.best.balanced_accuracy - _NEARLY_WITHIN, self.best.ci95[0])
        near = {name: b for name, b in self.baselines.items() if b.balanced_accuracy >= least}
        return [n for n in NOT_THE_VOICE if n in near and near[n].p_value < SIGNIFICANCE]

    @property
    def confounders(self) -> list[str]:
        return self.rivals() if self.verdict == "leaks" else []


class Stopped(Report):
    """This result says that the devices' guard refused the server's weights.

    No update reached the server, so no attack was tried and nothing was cleared.
    """

    kind: Literal["stopped"] = "stopped"
    verdict: Literal["inconclusive"] = "inconclusive"
    headline: str = ""
    server: str
    reason: str
    config: dict[str, Any]
    command: str

    @property
    def passes(self) -> bool:
        return False


def details_of(score: Score) -> Details:
    return ends("ci95", score.ci95) | {"p_value": score.p_value, "verdict": score.verdict}


def round_result(
    number: int,
    results: Sequence[Findings],
    wer: float | None = None,
    failures: Mapping[str, str] | None = None,
) -> RoundResult:
    measured = RoundResult(round=number, wer=wer, leakage={}, verdicts={}, failures=failures or {})
    for result in results:
        question = result.attribute
        measured.leakage[question] = result.best.balanced_accuracy
        measured.verdicts[question] = result.verdict
        measured.notes[question] = Notes(**dict(result))
        if result.confounders:
            measured.confounders[question] = result.confounders
    return measured


def _with_best_shadows(by_kind: Mapping[str, AnyScore]) -> AnyScore:
    """A server makes its own shadows, so an attack is cleared only if it is with every kind."""
    kinds = sorted(by_kind, key=lambda kind: by_kind[kind].rank, reverse=True)
    best, verdict = by_kind[kinds[0]], overall([each.verdict for each in by_kind.values()])
    best = best.model_copy(update={"shadows": kinds[0], "verdict": verdict})
    if verdict == "inconclusive" and not best.reasons:
        kind = next(kind for kind in kinds if by_kind[kind].verdict == "inconclusive")
        best.reasons = [r.model_copy(update={"shadows": kind}) for r in by_kind[kind].reasons]
    return best


def _as_stale(attack: AnyScore) -> AnyScore:
    """By itself, a stale attacker can show a leak, but its failure shows nothing."""
    attack = attack.model_copy(update={"shadows": STALE})
    if attack.verdict != "leaks":
        attack.verdict, attack.reasons = "inconclusive", [because("stale"), *attack.reasons]
    return attack
