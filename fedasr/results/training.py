"""The result of `fedasr train`."""

from collections.abc import Iterator
from typing import Literal

from fedasr.defenses.guarantee import Guarantee
from fedasr.results.base import Measurement, Priced
from fedasr.results.findings import RoundResult
from fedasr.statistics.membership import MembershipScore
from fedasr.statistics.verdict import overall


class Membership(MembershipScore):
    """This says whether the final model gives away which utterances and speakers trained it.

    Its own figures are for utterances. Its verdict is for utterances and speakers together.
    """

    utterance: MembershipScore
    speaker: MembershipScore

    @classmethod
    def of(cls, utterance: MembershipScore, speaker: MembershipScore) -> "Membership":
        verdict = overall([utterance.verdict, speaker.verdict])
        reasons = []
        if verdict == "inconclusive":
            reasons = utterance.reasons + [r for r in speaker.reasons if r not in utterance.reasons]
        whole = dict(utterance) | {"verdict": verdict, "reasons": reasons}
        return cls(**whole, utterance=utterance, speaker=speaker)


class TrainingResult(Priced):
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
    rounds: list[RoundResult]
    """These are the rounds that were measured. Round 0 is before any training."""
    membership: Membership
    guarantee: Guarantee | None
    bound: float | None
    """It holds on a choice between two, for all of a device's updates and the final model."""
    synthetic: bool
    model_hash: str
    inputs: str
    """This is a digest of all that decided the training."""
    model_digest: str = ""
    """This is a digest of the files in the folder `model`."""

    @property
    def leaks(self) -> dict[str, RoundResult]:
        """Returns each question that leaks, with the round that shows it.

        Only its latest sound audit speaks for a question, as the best of several would lean high.
        """
        latest = {}
        for each in self.rounds:
            for question, verdict in each.verdicts.items():
                notes = each.notes.get(question)
                if verdict == "leaks" or not (notes and (notes.reasons or notes.doubts)):
                    latest[question] = each
        return {name: each for name, each in latest.items() if each.verdicts[name] == "leaks"}

    def measurements(self) -> Iterator[Measurement]:
        for each in self.rounds:
            yield Measurement({"round": str(each.round)}, {"wer": each.wer, **each.leakage})
