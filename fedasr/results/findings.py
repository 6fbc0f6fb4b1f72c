"""The sentences that every question's result says of its figures, and the frame of its page."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, Self

from fedasr.defenses.guarantee import Guarantee
from fedasr.errors import counted
from fedasr.report import figures
from fedasr.report.page import Page, Section
from fedasr.report.render import described
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import SYNTHETIC
from fedasr.results.circumstances import Circumstances
from fedasr.results.rounds import rounds_section
from fedasr.results.scored import AnyScore, Scored
from fedasr.skips import by_cause
from fedasr.statistics.scores import ADAPTIVE
from fedasr.statistics.verdict import MARGIN

BASELINES = {
    "duration": "duration alone",
    "transcript": "transcript alone",
    "loss": "loss alone",
    "audio": "audio itself",
}
_AS_WELL_WITHIN = 0.02
DISTINGUISHABLE = 0.95
"""The ceiling from which two speakers' updates count as easy to tell apart."""
_NO_BOUND = 0.995


class Findings(Scored[AnyScore], Generic[AnyScore]):
    """Findings are the answer to one question. Each kind adds its own figures and sentences."""

    @classmethod
    def of(
        cls, circumstances: Circumstances, by_kind: Mapping[str, Mapping[str, AnyScore]], **own: Any
    ) -> Self:
        """Builds the result from the attacks' scores, and writes its headline."""
        return described(super().of(circumstances, by_kind, **own))

    # What a question says of itself.

    @property
    @abstractmethod
    def leak(self) -> str:
        """Says what the server can do if the verdict is `leaks`, such as "read what was said"."""

    @property
    @abstractmethod
    def figure(self) -> str:
        """Returns the main figure in a few words, for the overview."""

    @abstractmethod
    def evidence(self) -> str:
        """Returns the main figures in a sentence or two, for the headline."""

    @abstractmethod
    def sections(self) -> list[Section]:
        """Returns this question's own parts of the page. The first is shown above the limits."""

    @property
    def subject(self) -> str:
        """Names what may leak, such as "the text"."""
        return f"the {self.attribute}"

    @property
    def example(self) -> str:
        """Returns something that the server learned of one person. It is personal data."""
        return ""

    @property
    def claim(self) -> str:
        """Returns the verdict as one plain sentence."""
        server = "The server" if self.server == "honest" else "A server that cheats"
        if lacking := self.speakers_lacking:
            return f"Too few speakers to tell whether {self.subject} leaks: add about {lacking}."
        but = f", but {self.proviso}" if self.proviso else ""
        return {
            "leaks": f"{server} can {self.leak}{but}.",
            "not detected": f"No leak of {self.subject} was detected.",
            "inconclusive": f"This audit cannot tell whether {self.subject} leaks.",
        }[self.verdict]

    @property
    def advice(self) -> str:
        """Returns what to do about the verdict, as one plain sentence."""
        if self.is_proven():
            return (
                f"Rely on the proof that no attack exceeds {self.bound:.0%}, and check with "
                "`fedasr verify` that your app adds the noise."
            )
        if self.speakers_lacking:
            return "Until then, treat it as if it leaks."
        if self.verdict == "inconclusive" and self.guarantee:
            return "Treat it as if it leaks, or lower epsilon until the proof rules that out."
        noise = "differential privacy" if self.server == "honest" else "local DP"
        remedy = "lower epsilon" if self.guarantee else f"turn on {noise}"
        return {
            "leaks": f"To stop that, {remedy}: `fedasr recommend` finds a recipe for your devices.",
            "not detected": f"For a guarantee against better attacks, {remedy}.",
            "inconclusive": "Treat it as if it leaks, until the cause below is removed.",
        }[self.verdict]

    # What follows from that.

    def page(self) -> Page:
        title = f"fedasr audit: {self.attribute}, {self.config['model']}"
        title += f", against the server {self.server}" if self.server != "honest" else ""
        title += ", synthetic voices" if self.synthetic else ""
        scores, *details = self.sections()
        sections = [scores, *self._limits(), *self._by_round(), *details, self._data()]
        lead, grounds = f"{self.claim} {self.advice}", " ".join(self._grounds())
        return Page(title, lead, [*sections, self._rerun()], self.verdict, grounds)

    def estimates(
        self, measure: Callable[[AnyScore], tuple[float, tuple[float, float]]]
    ) -> list[figures.Estimate]:
        """Returns an estimate to plot for every attack and baseline.

        `measure` picks a figure and its interval from a score.
        """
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
        is_luck = self.best.balanced_accuracy > (self.bound or 1)
        if self.verdict == "not detected":
            caveat = "" if self.is_proven() else "; a stronger one may still succeed"
            yield f"That puts these attacks below {self.chance + MARGIN:.0%}{caveat}."
        elif self.speakers_lacking:
            yield "Luck could give that score, and so could a real leak."
        elif self.verdict == "inconclusive" and not is_luck:
            name = next(n for n in [self.best_attack, *self.attacks] if self.attacks[n].causes)
            yield f"The attack {name} is inconclusive: {'; '.join(self.attacks[name].causes)}."
        if self.guarantee and self.bound:
            yield self._proof(self.guarantee, self.bound)
            if is_luck:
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

    def other_explanations(self) -> Iterator[str]:
        """Yields a sentence on the baselines that do about as well as the best attack, if any."""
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
