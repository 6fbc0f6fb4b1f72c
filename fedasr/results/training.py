"""The result of `fedasr train`, and its page."""

from collections.abc import Iterator
from typing import Any, Literal

from fedasr.defenses.guarantee import Guarantee
from fedasr.errors import listing
from fedasr.report.page import Page, Section
from fedasr.report.report import Measurement, Report
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import SYNTHETIC, rate, title_of, unit, with_proviso
from fedasr.results.rounds import RoundResult, rounds_section
from fedasr.statistics.membership import MembershipScore
from fedasr.statistics.verdict import MARGIN, overall

_OF_THE_MODEL = {
    "leaks": "the final model gives away whose speech trained it",
    "not detected": "no sign was found in the final model of whose speech trained it",
    "inconclusive": "it is open whether the final model gives away whose speech trained it",
}


class Membership(MembershipScore):
    """This says whether the final model gives away which utterances and speakers trained it.

    Its own figures are for utterances. Its verdict is for utterances and speakers together.
    """

    utterance: MembershipScore
    speaker: MembershipScore

    @classmethod
    def of(cls, utterance: MembershipScore, speaker: MembershipScore) -> "Membership":
        verdict = {"verdict": overall([utterance.verdict, speaker.verdict])}
        return cls(**dict(utterance) | verdict, utterance=utterance, speaker=speaker)


class Training(Report):
    """A training result says how the word error rate changed, and what leaked along the way.

        result = fedasr.train(corpus="clips.csv", rounds=50, per_round=4, out="results/trained")
        print(result.wer_untrained, result.wer, result.gain_ci95, result.membership.verdict)

    The model itself is in the folder `model` of `out`.
    """

    kind: Literal["training"] = "training"
    wer_untrained: float
    wer: float
    gain_ci95: tuple[float, float]
    """This is the 95% interval of how far the WER fell, paired by speaker."""
    metric: str
    """The metric is "WER", or "CER" where each `wer` counts characters."""
    test_speakers: int
    test_words: int
    rounds: list[RoundResult]
    """These are the rounds that were measured. Round 0 is before any training."""
    membership: Membership
    guarantee: Guarantee | None
    bound: float | None
    """No attack is right more often than this on a choice between two.

    That holds for all of a device's updates, and so for the final model.
    """
    warnings: list[str]
    synthetic: bool
    config: dict[str, Any]
    command: str
    model_hash: str
    inputs: str
    """This is a digest of all that decided the training."""

    @property
    def headline(self) -> str:
        """Returns what was found, what to do and how sure it is, in a few sentences."""
        return f"{self._lead()} {self._grounds()}"

    def measurements(self) -> Iterator[Measurement]:
        for each in self.rounds:
            yield Measurement({"round": str(each.round)}, {"wer": each.wer, **each.leakage})

    def page(self) -> Page:
        counted = f"The {self.metric} is on {self.test_words:,} {unit(self.metric)}s."
        asked = listing(title_of(question).lower() for question in self.rounds[-1].verdicts)
        small = (
            f"Only these were asked of the updates, by default of 12 speakers a class: {asked}. An "
            "audit of the final model asks more, and gives intervals."
        )
        notes = [counted, *[small] * bool(self.rounds[-1].verdicts), *self.warnings]
        sections = [
            rounds_section(self.rounds, self.metric),
            self._membership(),
            Section("Notes", points=notes, in_terminal=True),
            Section("Reproduce it", code=self.command),
        ]
        title = f"fedasr training: {self.config['model']}"
        return Page(title, self._lead(), sections, grounds=self._grounds())

    def _lead(self) -> str:
        """Only the last round speaks for the updates, as the best of several would lean high."""
        last = self.rounds[-1]
        leaks = [
            with_proviso(title_of(question).lower(), last.provisos.get(question, ""))
            for question, verdict in last.verdicts.items()
            if verdict == "leaks"
        ]
        trained = f"Training took the {self.metric} from {self.wer_untrained:.1%} to {self.wer:.1%}"
        updates = f"; the updates give away {listing(leaks)}" if leaks else ""
        model = _OF_THE_MODEL[self.membership.verdict]
        advice = self._advice(bool(leaks) or self.membership.verdict == "leaks")
        return f"{trained}{updates}; {model}. {advice}"

    def _advice(self, leaks: bool) -> str:
        if self.bound and self.bound <= 0.5 + MARGIN:
            return (
                f"On real devices, rely on the proof that no attack exceeds {self.bound:.0%}, but "
                "do not publish this simulation's checkpoint."
            )
        remedy = "lower epsilon" if self.guarantee else "turn on differential privacy"
        aim = "To stop that" if leaks else "For a guarantee"
        return f"{aim}, {remedy}: `fedasr recommend` finds a recipe for your devices."

    def _grounds(self) -> str:
        low, high = self.gain_ci95
        return (
            f"On {self.test_speakers} held-out speakers, the {self.metric} changed by "
            f"{100 * (self.wer - self.wer_untrained):+.1f} points (95% interval {-100 * high:+.1f} "
            f"to {-100 * low:+.1f}). The test of whose speech trained the model has an AUC of "
            f"{self.membership.utterance.auc:.2f} for an utterance and "
            f"{self.membership.speaker.auc:.2f} for a speaker, where guessing "
            "gives 0.50." + f" {SYNTHETIC}" * self.synthetic
        )

    def _membership(self) -> Section:
        scores = {"an utterance": self.membership.utterance, "a speaker": self.membership.speaker}
        rows: list[list[Cell]] = [
            [
                name,
                rate(score.auc, score.ci95),
                ", ".join(f"{t:.0%} at {float(f):.0%}" for f, t in score.tpr_at_fpr.items()),
                f"{score.members} and {score.non_members}",
                f"{score.p_value:.3f}",
                score.verdict,
            ]
            for name, score in scores.items()
        ]
        header = [
            "Membership of",
            "AUC",
            "Found, at false positives",
            "Members and others",
            "p",
            "Verdict",
        ]
        covers = "No differential privacy is in use, so no bound covers the released model."
        if self.guarantee and self.bound:
            covers = (
                f"On real devices, this defense proves at epsilon {self.guarantee.epsilon:g} that "
                "no question about one speaker with two equally likely answers is answered rightly "
                f"more than {self.bound:.0%} of the time, from the updates or from the model. "
                f"It assumes that {'; '.join(self.guarantee.assumes)}. "
                "It does not cover the checkpoint of this simulation, whose noise is drawn from "
                "the seed so that a run repeats."
            )
        return Section(
            "Whose speech trained it?",
            "The attacker has the first model, the final one and a recording, and scores how far "
            "the recording's loss fell. The AUC is how often a member outscores a non-member.",
            tables={"membership": Table(header, rows)},
            points=[covers],
            in_terminal=True,
        )
