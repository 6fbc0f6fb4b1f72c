"""The result of `fedasr recommend`: the recipes, what they cost, and what else was tried."""

from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

from fedasr.defenses.deployment import Deployment, ServerRule
from fedasr.defenses.grammar import parse_spec
from fedasr.defenses.guarantee import ENROLLED, Guarantee
from fedasr.results.base import Measurement, Priced, ends
from fedasr.statistics.membership import MembershipScore
from fedasr.training.local_training import LocalTraining

Interval = tuple[float, float]

LEAST_WORDS, LEAST_SPEAKERS = 2000, 5
"""On less test speech than this, a gain can be real and not show."""


def is_enough_speech(words: int, speakers: int) -> bool:
    return words >= LEAST_WORDS and speakers >= LEAST_SPEAKERS


class Cost(BaseModel):
    """A cost is one model's WER on held-out speakers, with 95% intervals that resample them."""

    wer: float
    wer_ci95: Interval
    gain: float
    """The gain is how far the WER is below that without training."""
    gain_ci95: Interval
    gain_without_runaways: float
    gain_without_runaways_ci95: Interval
    """These two leave out each utterance in which either model has more errors than words."""

    @property
    def is_clear(self) -> bool:
        """Returns whether the gain's interval lies above zero, both with runaways and without."""
        return min(self.gain_ci95[0], self.gain_without_runaways_ci95[0]) > 0


class GroupCost(BaseModel):
    speakers: int
    untrained: float
    undefended: float
    recommended: Cost


class Reached(BaseModel):
    """This says what attacks reach against a recipe, over all of a device's updates."""

    honest: float
    cheating: float
    """`honest` and `cheating` are how often such a server tells two known recordings apart."""
    membership: MembershipScore


class Overhead(BaseModel):
    """This is what one round takes beside the training: one device's bytes, and CPU seconds."""

    sent: int
    received: int
    device_seconds: float = 0.0
    server_seconds: float = 0.0


class Recommended(Cost):
    """A recipe says how to train under differential privacy, what that proves and what it costs.

    Its costs are on the test speakers, and the mean over the repeats.
    """

    spec: str
    """These are all of its defenses, as `--defense` takes them."""
    trains: str
    model_spec: str
    mod_spec: str
    """These two are for `defend_model`, and for `secure_mod` or under local DP `defense_mod`."""
    bound: float
    epsilon: float
    delta: float
    updates_per_device: int
    noise_multiplier: float
    """A round's sum is sure to have noise whose deviation is this many times the clipping norm."""
    trained_weights: int
    client: LocalTraining
    server: ServerRule
    secagg: dict[str, int | float] | None = None
    """Results of 0.3.0 and earlier hold the settings of Flower's SecAgg+ here."""
    overhead: Overhead | None = None
    share_kept: float | None
    share_kept_ci95: Interval | None
    """These two give the share of the undefended gain that is kept, if that gain is clear."""
    share_kept_without_runaways: float | None
    repeats: list[Cost]
    groups: dict[str, GroupCost]
    deployment: Deployment | None = None
    """This has fewer rounds than were asked for, where each update takes more utterances."""
    reached: Reached | None = None

    @property
    def cohort(self) -> int:
        """Returns how many devices' noise makes up the guarantee."""
        return parse_spec(self.mod_spec).noise_cohort

    @property
    def guarantee(self) -> Guarantee:
        terms = {"epsilon": self.epsilon, "delta": self.delta, "updates": self.updates_per_device}
        terms |= {"cohort": self.cohort, "enrolled": ENROLLED in self.mod_spec}
        return Guarantee.model_validate({**terms, "assumes": []})


class Trial(BaseModel):
    trains: str
    defense: Literal["none", "distributed-dp", "local-dp"]
    deployment: Deployment
    clients: int
    utterances: int | None = None
    server: ServerRule
    """This rule is for the simulated rounds, and a recipe's is for the deployment's."""
    cost: Cost


class SumsAlone(BaseModel):
    """This says how often a server is right between two, from a device's sums without any noise."""

    speakers: int
    recording: float
    speaker: float | None
    """For `recording`, it holds both recordings. For `speaker`, it holds others of both people."""


class Recommendation(Priced):
    """A recommendation gives a deployment one recipe with secure aggregation, and one without.

        result = fedasr.recommend(corpus="a.csv", devices=5000, per_round=500, rounds=200, out="b")
        if recipe := result.recommended:
            print(recipe.spec, recipe.bound, recipe.wer, result.wer_undefended)

    A recipe is `None` where none was found that clearly lowers the word error rate. The two are
    the same where only local DP does, or where too few honest devices are left to share noise.
    """

    kind: Literal["recommendation"] = "recommendation"
    limit: float
    """Each recipe keeps any attack on a choice between two within this much of one half."""
    deployment: Deployment
    wer_untrained: float
    wer_undefended: float
    undefended: Cost
    undefended_overhead: Overhead | None = None
    wer_public: float | None = None
    recommended: Recommended | None
    recommended_untrusted: Recommended | None = None
    smallest_deployment: Deployment | None
    """Without a `recommended`, this is the smallest deployment tried that has a clear gain."""
    trials: list[Trial]
    curve: list[Trial]
    """These trials price the best kind of recipe in smaller and larger deployments."""
    check: list[Trial]
    """These two trials run the same recipe as it was searched, and in a larger simulation."""
    simulated_rounds: int
    validation_untrained: float
    validation_undefended: float
    """These two word error rates are the levels against which to read the curve."""
    secure_aggregation_alone: SumsAlone | None = None
    """Results of 0.3.0 and earlier have it. `audit --cohort` measures it with real attacks."""
    synthetic: bool = False

    def measurements(self) -> Iterator[Measurement]:
        yield Measurement({"training": "none"}, {"wer": self.wer_untrained})
        if self.wer_public is not None:
            yield Measurement({"training": "public"}, {"wer": self.wer_public})
        for name, cost in {"undefended": self.undefended, **self.recipes}.items():
            numbers = cost.model_dump(include={"wer", "gain", "share_kept", "bound"})
            details = ends("wer_ci95", cost.wer_ci95) | ends("gain_ci95", cost.gain_ci95)
            details |= cost.model_dump(include={"epsilon", "spec"})
            yield Measurement({"training": name}, numbers, details)

    @property
    def has_enough_speech(self) -> bool:
        """Returns whether a missing recipe shows anything. Otherwise that is inconclusive."""
        return is_enough_speech(self.test_words, self.test_speakers)

    @property
    def recipes(self) -> dict[str, Recommended]:
        found = {name: getattr(self, name) for name in ("recommended", "recommended_untrusted")}
        return {name: recipe for name, recipe in found.items() if recipe}
