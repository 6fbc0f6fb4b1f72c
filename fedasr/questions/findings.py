"""What the result of every question holds, and the frame of its page."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

from pydantic import computed_field

from fedasr.defenses.guarantee import Guarantee
from fedasr.errors import counted, listing
from fedasr.questions.evidence import Circumstances
from fedasr.questions.rounds import RoundResult, rounds_section
from fedasr.report import figures
from fedasr.report.page import Page, Section
from fedasr.report.report import Details, Measurement, Report, ends
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import SYNTHETIC
from fedasr.skips import by_cause
from fedasr.statistics.scores import ADAPTIVE, STALE, Score
from fedasr.statistics.verdict import MARGIN, SIGNIFICANCE, Verdict, overall

BASELINES = {
    "duration": "duration alone",
    "transcript": "transcript alone",
    "loss": "loss alone",
    "audio": "audio itself",
}
NOT_THE_VOICE = ("duration", "transcript", "loss")
_AS_WELL_WITHIN, _NEARLY_WITHIN = 0.02, 0.1
DISTINGUISHABLE = 0.95
"""The ceiling from which two speakers' updates count as easy to tell apart."""
_NO_BOUND = 0.995

_Score = TypeVar("_Score", bound=Score)


class Findings(Circumstances, Report, Generic[_Score]):
    """The answer to one question. Each kind of question adds its own figures and sentences."""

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
    baselines: dict[str, _Score] = {}
    """Classifiers that see no update. Their p-values are not corrected."""
    rounds: list[RoundResult] = []
    """For a capture of several rounds, the leakage of each by itself."""

    @classmethod
    def of(
        cls, circumstances: Circumstances, by_kind: Mapping[str, Mapping[str, _Score]], **own: Any
    ) -> Self:
        """From each attack's score with each kind of shadows, and the question's `own` fields."""
        attacks = {
            name: _with_best_shadows({kind: scores[name] for kind, scores in by_kind.items()})
            for name in by_kind[ADAPTIVE]
        }
        result = cls(
            verdict=overall([attack.verdict for attack in attacks.values()]),
            headline="",
            best_attack=max(attacks, key=lambda name: attacks[name].rank),
            attacks=attacks,
            stale_attacks={name: _as_stale(each) for name, each in by_kind.get(STALE, {}).items()},
            adaptive_attacks=dict(by_kind[ADAPTIVE]) if len(by_kind) > 1 else {},
            **dict(circumstances) | own,
        )
        result.headline = " ".join([result.claim, result.advice, *result._grounds()])
        return result

    @computed_field  # type: ignore[prop-decorator]
    @property
    def skipped_counts(self) -> dict[str, int]:
        """How many utterances were skipped, by cause."""
        return {cause.reason: cause.count for cause in by_cause(self.skipped)}

    @property
    def best(self) -> _Score:
        return self.attacks[self.best_attack]

    @property
    def shows_speech(self) -> bool:
        """What real people said stays in the owner's files, unless it is asked for."""
        return self.synthetic or bool(self.config.get("show_speech"))

    def is_proven(self, limit: float = MARGIN) -> bool:
        """Whether the bound keeps every attack within this limit of chance."""
        return self.bound is not None and self.bound <= self.chance + limit

    @property
    def passes(self) -> bool:
        """A gate passes only on `not detected`, or on a proof."""
        return self.verdict == "not detected" or self.is_proven()

    # What a question says of itself.

    @property
    @abstractmethod
    def leak(self) -> str:
        """What the server can do if the verdict is `leaks`, such as "read what was said"."""

    @property
    @abstractmethod
    def figure(self) -> str:
        """Its main figure in a few words, for the overview."""

    @abstractmethod
    def evidence(self) -> str:
        """Its main figures in a sentence or two, for the headline."""

    @abstractmethod
    def sections(self) -> list[Section]:
        """Its own parts of the page. The first is shown above the limits."""

    @property
    def title(self) -> str:
        return self.attribute.capitalize()

    @property
    def subject(self) -> str:
        return f"the {self.attribute}"

    @property
    def example(self) -> str:
        """Something that the server learned of one person. It is personal data."""
        return ""

    @property
    def claim(self) -> str:
        """The verdict as one plain sentence."""
        server = "The server" if self.server == "honest" else "A server that cheats"
        if lacking := self.speakers_lacking:
            return f"Too few speakers to tell whether {self.subject} leaks: add about {lacking}."
        return {
            "leaks": f"{server} can {self.leak}.",
            "not detected": f"No leak of {self.subject} was detected.",
            "inconclusive": f"This audit cannot tell whether {self.subject} leaks.",
        }[self.verdict]

    @property
    def advice(self) -> str:
        """What to do about the verdict, as one plain sentence."""
        if self.is_proven():
            return (
                f"Rely on the proof that no attack exceeds {self.bound:.0%}, and check with "
                "`fedasr verify` that your app adds the noise."
            )
        if self.speakers_lacking:
            return "Until then, treat it as if it leaks."
        noise = "differential privacy" if self.server == "honest" else "local DP"
        remedy = "lower epsilon" if self.guarantee else f"turn on {noise}"
        return {
            "leaks": f"To stop that, {remedy}: `fedasr recommend` finds a recipe for your devices.",
            "not detected": f"For a guarantee against better attacks, {remedy}.",
            "inconclusive": "Treat it as if it leaks, until the cause below is removed.",
        }[self.verdict]

    @property
    def speakers_lacking(self) -> int:
        """About so many more would settle the verdict, where nothing else is in doubt."""
        return self.best.more_speakers if self.verdict == "inconclusive" else 0

    def figures_of(self, score: Score) -> dict[str, float | None]:
        return score.figures

    # What follows from that.

    def page(self) -> Page:
        title = f"fedasr audit: {self.attribute}, {self.config['model']}"
        title += f", against the server {self.server}" if self.server != "honest" else ""
        title += ", synthetic voices" if self.synthetic else ""
        scores, *details = self.sections()
        sections = [scores, *self._limits(), *self._by_round(), *details, self._data()]
        lead, grounds = f"{self.claim} {self.advice}", " ".join(self._grounds())
        return Page(title, lead, [*sections, self._rerun()], self.verdict, grounds)

    def measurements(self) -> Iterator[Measurement]:
        roles = {"attack": self.attacks, "stale": self.stale_attacks, "baseline": self.baselines}
        for role, scores in roles.items():
            for name, score in scores.items():
                names = {"attribute": self.attribute, "attack": name, "role": role}
                # A baseline sees no update, so nothing can leak to it.
                details = details_of(score) | ({"verdict": None} if role == "baseline" else {})
                yield Measurement(names, self.figures_of(score), details)

    def cautions(self) -> list[str]:
        """All that a reader should know before trusting the headline."""
        lines = list(self.warnings)
        for kind, counts in self.incidents.items():
            by_class = ", ".join(f"{label} ({count})" for label, count in counts.items())
            lines.append(f"{kind.capitalize()}: {by_class}.")
        return lines

    def causes(self) -> list[str]:
        """Why attacks are inconclusive. Each cause is given once."""
        attacks = defaultdict(list)
        for name, attack in self.attacks.items():
            for cause in attack.causes:
                attacks[cause].append(name)
        everyone = [*self.attacks]
        whom = {c: listing(n) if n != everyone else "every attack" for c, n in attacks.items()}
        return [f"Inconclusive for {names}: {cause}." for cause, names in whom.items()]

    def estimates(
        self, measure: Callable[[_Score], tuple[float, tuple[float, float]]]
    ) -> list[figures.Estimate]:
        """Of every attack and baseline. `measure` picks a figure and its interval from a score."""
        groups = {
            "attack, with its best shadows": self.attacks,
            "with stale shadows": self.stale_attacks,
            "baseline, sees no update": {BASELINES[n]: b for n, b in self.baselines.items()},
        }
        return [
            figures.Estimate(name, value, *interval, group)
            for group, scores in groups.items()
            for name, (value, interval) in zip(scores, map(measure, scores.values()), strict=True)
        ]

    @property
    def _the_best_attack(self) -> str:
        shadows = "" if self.best.shadows == ADAPTIVE else f", with {self.best.shadows} shadows"
        return f"The best attack ({self.best_attack}{shadows})"

    def _grounds(self) -> Iterator[str]:
        yield self.evidence()
        if self.verdict == "not detected":
            caveat = "" if self.is_proven() else "; a stronger one may still succeed"
            yield f"That puts these attacks below {self.chance + MARGIN:.0%}{caveat}."
        elif self.speakers_lacking:
            yield "Luck could give that score, and so could a real leak."
        elif self.verdict == "inconclusive":
            name = next(n for n in [self.best_attack, *self.attacks] if self.attacks[n].causes)
            yield f"The attack {name} is inconclusive: {'; '.join(self.attacks[name].causes)}."
        if self.guarantee and self.bound:
            yield self._proof(self.guarantee, self.bound)
            if self.best.balanced_accuracy > self.bound:
                yield "The score above that is luck: the measured ceiling found the noise intact."
        if self.verdict != "leaks" and (self.ceiling or 0) >= DISTINGUISHABLE:
            yield (
                "The update still gives the speech away, and only these attacks failed: a server "
                f"tells two known recordings apart {self.ceiling:.0%} of the time."
            )
        if not self.is_proven():
            yield from self.other_explanations()
        if self.hardly_trained:
            yield "Many updates hardly moved. Check that the learning rate trains the model."
        if self.synthetic:
            yield SYNTHETIC

    def _proof(self, terms: Guarantee, bound: float) -> str:
        level = f"epsilon {terms.epsilon:.3g} and delta {terms.delta:g}"
        scope = f"{terms.unit} with {counted(terms.updates, 'update')}"
        if bound >= _NO_BOUND:
            return f"The guarantee of {level}, for {scope}, is too weak to rule out any attack."
        task = " on a choice between two" * (self.chance == 0.5)
        return f"No attack can exceed {bound:.0%}{task}: that is proven at {level}, for {scope}."

    def rivals(self) -> list[str]:
        """The dull explanations that beat chance, and come near the best attack."""
        least = min(self.best.balanced_accuracy - _NEARLY_WITHIN, self.best.ci95[0])
        dull = {name: self.baselines[name] for name in NOT_THE_VOICE if name in self.baselines}
        return [
            n for n, b in dull.items() if b.p_value < SIGNIFICANCE and b.balanced_accuracy >= least
        ]

    def other_explanations(self) -> Iterator[str]:
        best = self.best.balanced_accuracy
        scores = {name: self.baselines[name].balanced_accuracy for name in self.rivals()}
        rivals = [
            f"the {BASELINES[name]} does {'nearly ' * (score < best - _AS_WELL_WITHIN)}as well "
            f"({score:.0%})"
            for name, score in scores.items()
        ]
        so = ", so the attacks may be reading that and not the voice" * (self.verdict == "leaks")
        if rivals:
            yield f"Note that {' and '.join(rivals)}{so}."

    def _limits(self) -> Iterator[Section]:
        lines = []
        if (terms := self.guarantee) and self.bound:
            lines.append(
                f"{self._proof(terms, self.bound)} It assumes that {'; '.join(terms.assumes)}."
            )
        elif self.ceiling is not None:
            lines.append(
                "No differential privacy is proven here, so nothing limits what a better attack "
                "could learn."
            )
        if self.ceiling is not None:
            lines.append(
                "The measured ceiling is an easier test: a server that is given two recordings "
                f"tells which of them a device trained on {self.ceiling:.0%} of the time."
            )
            yield Section("What any attack could do", points=lines, in_terminal=True)

    def _by_round(self) -> Iterator[Section]:
        if self.rounds:
            yield rounds_section(self.rounds)

    def _data(self) -> Section:
        rows: list[list[Cell]] = []
        for cause in by_cause(self.skipped):
            examples = (
                skip.path if skip.reason == cause.reason else f"{skip.path} ({skip.reason})"
                for skip in cause.examples
            )
            rows.append([cause.reason, cause.count, "; ".join(examples)])
        return Section(
            "Data and warnings",
            "" if self.cautions() or rows else "There are no warnings, and nothing was skipped.",
            tables={"skipped": Table(["Cause", "Skipped", "Examples"], rows)} if rows else {},
            points=self.cautions(),
            in_terminal=True,
        )

    def _rerun(self) -> Section:
        versions = ", ".join(f"{name} {number}" for name, number in self.versions.items())
        hardware = f"Trained on {self.device} in {self.precision}. " if self.device else ""
        text = f"{hardware}{versions}. The global model's SHA-256 is {self.model_hash}."
        return Section("Reproduce it", text, code=self.command)


def details_of(score: Score) -> Details:
    return ends("ci95", score.ci95) | {"p_value": score.p_value, "verdict": score.verdict}


def round_result(number: int, results: Sequence[Findings], wer: float | None = None) -> RoundResult:
    leakage = {each.attribute: each.best.balanced_accuracy for each in results}
    verdicts = {each.attribute: each.verdict for each in results}
    return RoundResult(round=number, wer=wer, leakage=leakage, verdicts=verdicts)


def _with_best_shadows(by_kind: Mapping[str, _Score]) -> _Score:
    """A server makes its own shadows, so an attack is cleared only if it is with every kind."""
    kinds = sorted(by_kind, key=lambda kind: by_kind[kind].rank, reverse=True)
    best, verdict = by_kind[kinds[0]], overall([each.verdict for each in by_kind.values()])
    causes = best.causes
    if verdict == "inconclusive" and not causes:
        doubtful = next(kind for kind in kinds if by_kind[kind].causes)
        causes = [f"with {doubtful} shadows, {cause}" for cause in by_kind[doubtful].causes]
    return best.model_copy(update={"shadows": kinds[0], "verdict": verdict, "causes": causes})


def _as_stale(attack: _Score) -> _Score:
    """By itself, a stale attacker can show a leak, but its failure shows nothing."""
    changes: dict[str, Any] = {"shadows": STALE}
    if attack.verdict != "leaks":
        causes = ["its shadows come from an earlier model", *attack.causes]
        changes |= {"verdict": "inconclusive", "causes": causes}
    return attack.model_copy(update=changes)
