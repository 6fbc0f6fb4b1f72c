"""What the result of every question holds: each attack's score, and the verdict on them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

from pydantic import computed_field

from fedasr.errors import listing
from fedasr.reasons import because
from fedasr.report.report import Details, Measurement, Report, ends
from fedasr.results.circumstances import Circumstances
from fedasr.results.rounds import RoundResult
from fedasr.skips import by_cause
from fedasr.statistics.scores import ADAPTIVE, STALE, Score
from fedasr.statistics.verdict import MARGIN, SIGNIFICANCE, Verdict, overall

NOT_THE_VOICE = ("duration", "transcript", "loss")
_NEARLY_WITHIN = 0.1

AnyScore = TypeVar("AnyScore", bound=Score)


class Scored(Circumstances, Report, Generic[AnyScore]):
    """A scored result holds the figures of one question. `Findings` puts them into words."""

    verdict: Verdict
    headline: str
    attribute: str
    chance: float
    n_targets: int
    n_speakers: int
    """This counts the speakers among the targets."""
    best_attack: str
    attacks: dict[str, AnyScore]
    """This has each attack's score by name, with the kind of shadows that served it best."""
    stale_attacks: dict[str, AnyScore] = {}
    """These are the scores with stale shadows, made without the defense or on an earlier model."""
    adaptive_attacks: dict[str, AnyScore] = {}
    """These are the scores with adaptive shadows. It is empty where there is no other kind."""
    baselines: dict[str, AnyScore] = {}
    """The baselines are classifiers that see no update. Their p-values are not corrected."""
    rounds: list[RoundResult] = []
    """For a capture of several rounds, this has the leakage of some of them, each by itself."""

    @classmethod
    def of(
        cls, circumstances: Circumstances, by_kind: Mapping[str, Mapping[str, AnyScore]], **own: Any
    ) -> Self:
        """Builds the result from each kind of shadows' scores, and the question's `own` fields."""
        attacks = {
            name: _with_best_shadows({kind: scores[name] for kind, scores in by_kind.items()})
            for name in by_kind[ADAPTIVE]
        }
        return cls(
            verdict=overall([attack.verdict for attack in attacks.values()]),
            headline="",
            best_attack=max(attacks, key=lambda name: attacks[name].rank),
            attacks=attacks,
            stale_attacks={name: _as_stale(each) for name, each in by_kind.get(STALE, {}).items()},
            adaptive_attacks=dict(by_kind[ADAPTIVE]) if len(by_kind) > 1 else {},
            **dict(circumstances) | own,
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def skipped_counts(self) -> dict[str, int]:
        """Returns how many utterances were skipped, by cause."""
        return {cause.reason: cause.count for cause in by_cause(self.skipped)}

    @property
    def best(self) -> AnyScore:
        """Returns the score of the best attack."""
        return self.attacks[self.best_attack]

    @property
    def shows_speech(self) -> bool:
        """Returns whether the page may show what was said.

        What real people said stays in the owner's files, unless it is asked for.
        """
        return self.synthetic or bool(self.config.get("show_speech"))

    def is_proven(self, limit: float = MARGIN) -> bool:
        """Returns whether the bound keeps every attack within this limit of chance."""
        return self.bound is not None and self.bound <= self.chance + limit

    @property
    def passes(self) -> bool:
        """Returns whether a gate passes, which it does only on `not detected` or on a proof."""
        return self.verdict == "not detected" or self.is_proven()

    @property
    def speakers_lacking(self) -> int:
        """Returns about how many more speakers would settle the verdict.

        It is 0 where the verdict is settled, or something else is in doubt.
        """
        return self.best.more_speakers if self.verdict == "inconclusive" else 0

    def figures_of(self, score: Score) -> dict[str, float | None]:
        """Returns the rates that the row of this score shows."""
        return score.figures

    def measurements(self) -> Iterator[Measurement]:
        """Yields a row for each attack, stale attack and baseline."""
        roles = {"attack": self.attacks, "stale": self.stale_attacks, "baseline": self.baselines}
        for role, scores in roles.items():
            for name, score in scores.items():
                names = {"attribute": self.attribute, "attack": name, "role": role}
                # A baseline sees no update, so nothing can leak to it.
                details = details_of(score) | ({"verdict": None} if role == "baseline" else {})
                yield Measurement(names, self.figures_of(score), details)

    def cautions(self) -> list[str]:
        """Returns all that a reader should know before trusting the headline."""
        lines = list(self.warnings)
        for kind, counts in self.incidents.items():
            by_class = ", ".join(f"{label} ({count})" for label, count in counts.items())
            lines.append(f"{kind.capitalize()}: {by_class}.")
        return lines

    def causes(self) -> list[str]:
        """Returns why attacks are inconclusive. Each cause is given once."""
        attacks = defaultdict(list)
        for name, attack in self.attacks.items():
            for cause in attack.causes:
                attacks[cause].append(name)
        everyone = [*self.attacks]
        whom = {c: listing(n) if n != everyone else "every attack" for c, n in attacks.items()}
        return [f"Inconclusive for {names}: {cause}." for cause, names in whom.items()]

    def rivals(self) -> list[str]:
        """Returns the baselines that could explain a leak without the voice.

        They beat chance, and come near the best attack.
        """
        least = min(self.best.balanced_accuracy - _NEARLY_WITHIN, self.best.ci95[0])
        dull = {name: self.baselines[name] for name in NOT_THE_VOICE if name in self.baselines}
        return [
            n for n, b in dull.items() if b.p_value < SIGNIFICANCE and b.balanced_accuracy >= least
        ]

    @property
    def proviso(self) -> str:
        """Returns the words to add wherever a leak is named that the `rivals` may explain."""
        rivals = self.rivals() if self.verdict == "leaks" else []
        return f"perhaps only by the {' or the '.join(rivals)}" if rivals else ""


def details_of(score: Score) -> Details:
    return ends("ci95", score.ci95) | {"p_value": score.p_value, "verdict": score.verdict}


def round_result(number: int, results: Sequence[Scored], wer: float | None = None) -> RoundResult:
    leakage = {each.attribute: each.best.balanced_accuracy for each in results}
    verdicts = {each.attribute: each.verdict for each in results}
    provisos = {each.attribute: each.proviso for each in results if each.proviso}
    return RoundResult(round=number, wer=wer, leakage=leakage, verdicts=verdicts, provisos=provisos)


def _with_best_shadows(by_kind: Mapping[str, AnyScore]) -> AnyScore:
    """A server makes its own shadows, so an attack is cleared only if it is with every kind."""
    kinds = sorted(by_kind, key=lambda kind: by_kind[kind].rank, reverse=True)
    best, verdict = by_kind[kinds[0]], overall([each.verdict for each in by_kind.values()])
    best = best.model_copy(update={"shadows": kinds[0], "verdict": verdict})
    if verdict == "inconclusive" and not (best.reasons or best.causes):
        kind = next(kind for kind in kinds if by_kind[kind].verdict == "inconclusive")
        best.reasons = [r.model_copy(update={"shadows": kind}) for r in by_kind[kind].reasons]
        best.causes = [f"with {kind} shadows, {cause}" for cause in by_kind[kind].causes]
    return best


def _as_stale(attack: AnyScore) -> AnyScore:
    """By itself, a stale attacker can show a leak, but its failure shows nothing."""
    attack = attack.model_copy(update={"shadows": STALE})
    if attack.verdict != "leaks":
        attack.verdict, attack.reasons = "inconclusive", [because("stale"), *attack.reasons]
    return attack
