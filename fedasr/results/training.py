"""The result of `fedasr train`, and its page."""

from collections.abc import Iterator
from typing import Any, Literal

from fedasr.defenses.guarantee import Guarantee
from fedasr.questions.rounds import RoundResult, rounds_section
from fedasr.report.page import Page, Section
from fedasr.report.report import Measurement, Report
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import SYNTHETIC, rate, unit
from fedasr.statistics.membership import MembershipScore
from fedasr.statistics.verdict import overall


class Membership(MembershipScore):
    """Its own figures are for utterances. Its verdict is for utterances and speakers together."""

    utterance: MembershipScore
    speaker: MembershipScore

    @classmethod
    def of(cls, utterance: MembershipScore, speaker: MembershipScore) -> "Membership":
        verdict = {"verdict": overall([utterance.verdict, speaker.verdict])}
        return cls(**dict(utterance) | verdict, utterance=utterance, speaker=speaker)


class Training(Report):
    kind: Literal["training"] = "training"
    wer_untrained: float
    wer: float
    gain_ci95: tuple[float, float]
    """Of how far the WER fell, paired by speaker."""
    metric: str
    """WER, or CER where each `wer` counts characters."""
    test_speakers: int
    test_words: int
    rounds: list[RoundResult]
    """Round 0 is before any training."""
    membership: Membership
    guarantee: Guarantee | None
    bound: float | None
    """On a choice between two, from all of a device's updates and so from the final model."""
    warnings: list[str]
    synthetic: bool
    config: dict[str, Any]
    command: str
    model_hash: str
    inputs: str
    """A digest of all that decided it."""

    @property
    def headline(self) -> str:
        found = {
            "leaks": "The final model gives away whose speech trained it",
            "not detected": "No sign was found of whose speech trained the final model",
            "inconclusive": "It is open whether the model gives away whose speech trained it",
        }[self.membership.verdict]
        aucs = self.membership.utterance.auc, self.membership.speaker.auc
        low, high = self.gain_ci95
        advice = " To prevent that, train with a recipe from `fedasr recommend`."
        return (
            f"Training took the {self.metric} on {self.test_speakers} held-out speakers from "
            f"{self.wer_untrained:.1%} to {self.wer:.1%}. That is a change of {-100 * high:+.0f} "
            f"to {-100 * low:+.0f} points, with 95% confidence. {found}: the AUC is "
            f"{aucs[0]:.2f} for an utterance and {aucs[1]:.2f} for a speaker, where guessing gives "
            "0.50."
            + advice * (self.membership.verdict == "leaks" and not self.guarantee)
            + f" {SYNTHETIC}" * self.synthetic
        )

    def measurements(self) -> Iterator[Measurement]:
        for each in self.rounds:
            yield Measurement({"round": str(each.round)}, {"wer": each.wer, **each.leakage})

    def page(self) -> Page:
        counted = f"The {self.metric} is on {self.test_words:,} {unit(self.metric)}s."
        sections = [
            rounds_section(self.rounds, self.metric),
            self._membership(),
            Section("Notes", points=[counted, *self.warnings], in_terminal=True),
            Section("Reproduce it", code=self.command),
        ]
        return Page(f"fedasr training: {self.config['model']}", self.headline, sections)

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
                "The proof does not cover the checkpoint of this "
                "simulation, whose noise is drawn from the seed so that a run repeats."
            )
        return Section(
            "Whose speech trained it?",
            "The attacker has the first model, the final one and a recording, and scores how far "
            "the recording's loss fell. The AUC is how often a member outscores a non-member.",
            tables={"membership": Table(header, rows)},
            points=[covers],
            in_terminal=True,
        )
