"""The parts of a recommendation: a recipe to ship, what it costs, and what else was tried."""

import re
from typing import Literal

from pydantic import BaseModel

from fedasr.defenses.deployment import Deployment, ServerRule
from fedasr.statistics.membership import MembershipScore
from fedasr.training.local_training import LocalTraining

Interval = tuple[float, float]


class Cost(BaseModel):
    """Of one model on held-out speakers. Intervals are 95%, and resample the speakers."""

    wer: float
    wer_ci95: Interval
    gain: float
    """How far the WER is below that without training."""
    gain_ci95: Interval
    gain_without_runaways: float
    gain_without_runaways_ci95: Interval
    """Both leave out each utterance in which either model has more errors than words."""

    @property
    def is_clear(self) -> bool:
        return min(self.gain_ci95[0], self.gain_without_runaways_ci95[0]) > 0


class GroupCost(BaseModel):
    speakers: int
    untrained: float
    undefended: float
    recommended: Cost


class Reached(BaseModel):
    """What attacks reach against a recipe, over all of a device's updates."""

    honest: float
    cheating: float
    """Both are how often such a server tells which of two known recordings a device has."""
    membership: MembershipScore
    """Whether the holder of the final model can tell that a speaker trained it."""


class Recommended(Cost):
    """Its costs are on the test speakers, and the mean over the repeats."""

    spec: str
    """The whole channel, as `--defense` takes it."""
    trains: str
    """In words."""
    model_spec: str
    """For `defend_model`. It is empty where all weights are trained."""
    mod_spec: str
    """For `defense_mod`."""
    bound: float
    epsilon: float
    delta: float
    updates_per_device: int
    noise_multiplier: float
    """The deviation of the noise that one round's sum is sure to have, over the clipping norm."""
    trained_weights: int
    client: LocalTraining
    server: ServerRule
    """For the deployment's rounds."""
    secagg: dict[str, int | float] | None
    """The arguments of `SecAggPlusWorkflow`. `None` under local DP."""
    share_kept: float | None
    share_kept_ci95: Interval | None
    """Of undefended training's gain, if that is clear."""
    share_kept_without_runaways: float | None
    repeats: list[Cost]
    groups: dict[str, GroupCost]
    deployment: Deployment | None = None
    """It has fewer rounds than were asked for where each turn takes more utterances."""

    reached: Reached | None = None

    @property
    def cohort(self) -> int:
        """So many devices' noise makes up the guarantee."""
        return int(found[1]) if (found := re.search(r"cohort=(\d+)", self.mod_spec)) else 1


class Trial(BaseModel):
    """One training, scored on the validation speakers."""

    trains: str
    defense: Literal["none", "distributed-dp", "local-dp"]
    deployment: Deployment
    """That it was priced for."""
    clients: int
    """Simulated, in each round."""
    utterances: int | None = None
    """In one update."""
    server: ServerRule
    """For the simulated rounds."""
    cost: Cost


class SumsAlone(BaseModel):
    """How often a server is right between two, from a device's sums without any noise."""

    speakers: int
    recording: float
    """If it holds both recordings."""
    speaker: float | None
    """If it holds another recording of both speakers."""
