"""A federation that is run for its model. `train`, `compare` and `recommend` all train here."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import BaseModel

from fedasr.corpora.audio import read_audio
from fedasr.defenses.after_training import Clip, LocalDp
from fedasr.defenses.deployment import Deployment, ServerRule
from fedasr.defenses.specs import Defenses, Stage
from fedasr.errors import AuditError, InputError, UnusableUtterance
from fedasr.hardware.machine import Hardware
from fedasr.models.model import Model
from fedasr.models.weights import all_finite
from fedasr.planning.held_out import Speakers, Turns
from fedasr.planning.plan import CheckedUtterance, Sample, in_turns
from fedasr.plugins import Choice
from fedasr.progress import Progress, silent
from fedasr.reasons import Reason, because
from fedasr.results.summaries import Membership
from fedasr.statistics.membership import MembershipScore, judge_membership
from fedasr.statistics.wer import WordErrors, word_errors
from fedasr.storage.digests import digest
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import train
from server.federation.loop import Checkpoint, Federation, Observer, Round, Strategy
from server.federation.runtime import Engine
from server.federation.uploads import Conditions, Inbox, Upload

_PROBES = 2
"""The last W_g is sent to no device, so the server tries it on so many utterances."""
_HELD_BACK = 0.2
_MOST_SPEAKERS, _MOST_EACH = 50, 2
"""Of the members and of the others, so many speakers are scored, on so many utterances a kind."""


class Diverged(AuditError):
    def __init__(self, number: int, sign: str) -> None:
        super().__init__(f"Training diverged by round {number}: {sign}.")


@dataclass(frozen=True)
class TrainingPlan:
    defenses: Defenses
    local_training: LocalTraining
    turns: Turns
    rounds: int
    server: ServerRule
    noise: float = 0.0
    """The deviation of what is added to each round's mean, in place of the devices' own noise."""
    repeat: int = 0
    """Another number draws that noise anew."""
    strategy: Choice | None = None
    """A Flower strategy takes the place of the `server`, and picks among each round's devices."""

    @property
    def least_replies(self) -> int:
        return self.defenses.guarantee.cohort if self.defenses.guarantee else 1

    def at_scale(self, deployment: Deployment) -> "TrainingPlan":
        """These few clients only clip, and their mean gets the deployment's noise.

        That is what pfl-research does with `noise_cohort_size`.
        """
        defenses, deviation = without_device_noise(self.defenses)
        noise = deployment.noise_in_mean(deviation, self.rounds)
        if self.least_replies > 1:
            noise /= math.sqrt(max(1 - deployment.halted, 1 / deployment.rounds))
        return replace(self, defenses=defenses, noise=noise)


def without_device_noise(defenses: Defenses) -> tuple[Defenses, float]:
    """Returns the same clipping, and the deviation of the noise that each device would add."""
    on_update = defenses.on("update").stages
    if any(isinstance(stage.defense, LocalDp) for stage in on_update[:-1]):
        raise InputError(
            "A deployment can be priced only where the noise comes last, and once. "
            f"It does not in {defenses.spec}."
        )
    if not (privacy := defenses.privacy):
        return defenses, 0.0
    clip = Stage(f"clip:norm={privacy.norm}", Clip(norm=privacy.norm))
    stages = tuple(clip if stage.defense is privacy else stage for stage in defenses.stages)
    return Defenses(stages, guard=defenses.guard), privacy.deviation


@dataclass(frozen=True)
class Scorer:
    """A scorer measures any W_g of a federation, on hardware that is near to the devices'."""

    model: Model
    start: Conditions

    def word_errors(self, weights: GlobalModel, speech: Sequence[CheckedUtterance]) -> WordErrors:
        network, hardware = self._loaded(weights)
        return word_errors(network, self.model, speech, hardware)

    def losses(
        self, weights: GlobalModel, speech: Sequence[CheckedUtterance], progress: Progress = silent
    ) -> np.ndarray:
        """Returns the loss of each utterance, or NaN where that is not finite."""
        network, hardware = self._loaded(weights)
        scoring, losses = LocalTraining(steps=0, mode="eval"), np.full(len(speech), np.nan)
        for done, utterance in enumerate(speech):
            progress(done, len(speech), "testing membership")
            samples = read_audio(utterance).at_rate(self.model.sample_rate)
            example = self.model.example(samples, utterance.text)
            with suppress(UnusableUtterance):
                losses[done] = train(self.model, network, [example], scoring, hardware, 0)
        return losses

    def was_finite(self, speech: Sequence[CheckedUtterance]) -> np.ndarray:
        """A loss that is not finite even under the first W_g is the fault of its utterance."""
        return np.isfinite(self.losses(self.start.sent, speech))

    def _loaded(self, weights: GlobalModel) -> tuple[Any, Hardware]:
        hardware = self.start.hardware.nearest(self.start.hardware.precision)
        network = weights.network(self.model, self.start.defenses, self.start.seed)
        return network.to(hardware.device), hardware


class Turnout(BaseModel):
    failures: Counter[str] = Counter()
    dropped_rounds: int = 0
    """These rounds had replies, but too few to hold all of the noise."""
    lost: list[int] = []
    """These are the places, as `Turns` counts them, of all updates that failed or were dropped."""


class Training(Observer[Turnout]):
    """A training runs its plan from the scorer's first W_g, and keeps a tally in its `notes`."""

    def __init__(self, plan: TrainingPlan, scorer: Scorer) -> None:
        self.plan, self.scorer, self.notes = plan, scorer, Turnout()
        self.grid: Any = None
        self._entered: set[int] = set()

    def run(
        self,
        engine: Engine,
        progress: Progress,
        observers: Sequence[Observer] = (),
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """Sets the `final` W_g. Raises `Diverged`, before any observer sees such a W_g."""
        plan, start = self.plan, self.scorer.start
        federation = Federation(
            self.scorer.model,
            replace(start, defenses=plan.defenses, local_training=plan.local_training),
            plan.rounds,
            self._devices,
            engine,
            strategy=Strategy(plan.server, plan.rounds, plan.noise, (start.seed, plan.repeat)),
            least_replies=plan.least_replies,
            checkpoint=checkpoint,
            progress=progress,
        )
        if not plan.strategy:
            self.final: GlobalModel = federation.run([self, *observers])
            return
        from server.federation.grid import SimulatedGrid

        budget = plan.defenses.privacy.updates if plan.defenses.privacy else None
        self.grid = grid = SimulatedGrid(federation, self._samples, [self, *observers], budget)
        self.final = grid.follow(plan.strategy)
        if self.final is start.sent:
            raise InputError(
                f"The strategy {plan.strategy} never changed the model. It may need more replies a "
                f"round, and Flower's log says why. {' '.join(grid.notes())}".strip()
            )
        self.plan = replace(plan, rounds=grid.number)
        self.notes.lost = sorted(set(range(grid.number * plan.turns.per_round)) - self._entered)

    def doubts(self) -> list[Reason]:
        return list(map(because, sorted(self.grid.doubts))) if self.grid else []

    def _samples(self, number: int) -> dict[int, Sample]:
        turns = self.plan.turns
        positions = (place % len(turns.speakers) for place in turns.places(number))
        return dict(zip(positions, turns.round(number), strict=True))

    def _devices(self, round_: Round) -> list[Upload]:
        samples = self.plan.turns.round(round_.conditions.round)
        return [Upload(round_.conditions, (sample,)) for sample in samples]

    def sees(self, number: int, model: GlobalModel | None, inbox: Inbox) -> None:
        assert model
        if not all_finite(model.weights[name] for name in model.trained):
            raise Diverged(number, "the weights are not finite")
        self._check_devices(number, inbox)
        if number == self.plan.rounds:
            probes = [spoken[0] for spoken in self.plan.turns.speakers[:_PROBES]]
            broken = np.isnan(self.scorer.losses(model, probes))
            if broken.any() and self.scorer.was_finite(probes)[broken].any():
                raise Diverged(number, "the loss is not finite")
        is_dropped = inbox.replies < self.plan.least_replies
        if is_dropped and inbox.replies:
            self.notes.dropped_rounds += 1
        self.notes.failures.update(failure.text for failure in inbox.failed.values())
        replied = {u.samples[0].speaker for u in inbox.averaged if u.key not in inbox.failed}
        turns = self.plan.turns
        for place, sample in zip(turns.places(number), turns.round(number), strict=True):
            if is_dropped or sample.speaker not in replied:
                self.notes.lost.append(place)
            else:
                self._entered.add(place)

    def _check_devices(self, number: int, inbox: Inbox) -> None:
        """A few devices that overflow are only failures, as the model goes on without them."""
        failed = [upload for upload in inbox.averaged if upload.key in inbox.failed]
        broken = [upload for upload in failed if inbox.failed[upload.key].code == "not-finite"]
        if 2 * len(broken) < len(inbox.averaged):
            return
        for upload in broken:
            if self.scorer.was_finite(upload.samples[0].utterances).all():
                raise Diverged(number, inbox.failed[upload.key].text)


@dataclass(frozen=True)
class Dealt:
    """This divides each speaker's utterances, at random, into trainable and held back."""

    trainable: Speakers
    held_back: Speakers

    @classmethod
    def of(cls, speakers: Speakers, seed: int) -> "Dealt":
        trainable, held_back = [], []
        for own in speakers:
            shuffled = sorted(own, key=lambda u: digest(seed, u.recording.digest))
            held = max(round(_HELD_BACK * len(own)), 1) if len(own) > 1 else 0
            trainable.append(shuffled[: len(own) - held])
            held_back.append(shuffled[len(own) - held :])
        return cls(trainable, held_back)


def membership_in(
    trained: Training, dealt: Dealt, strangers: Speakers, mu: float | None, progress: Progress
) -> Membership:
    """Tests whose speech trained a model, as an attacker could who has the first and the last W_g.

    An utterance scores high if its loss fell. `mu` is the separation of the guarantee, if any.
    """
    scorer, turns, seed = trained.scorer, trained.plan.turns, trained.scorer.start.seed
    trained_on = turns.trained_on(trained.plan.rounds, trained.notes.lost)
    # Where no update entered the model, those who would have been first stand in.
    trained_on = trained_on or turns.trained_on(len(turns.speakers), ())
    members, unused = [], []
    # A model gives away most what it was trained on last.
    for speaker in sorted(list(trained_on)[-_MOST_SPEAKERS:]):
        own, entered = dealt.trainable[speaker], trained_on[speaker]
        untrained = [utterance for i, utterance in enumerate(own) if i not in entered]
        others = [*dealt.held_back[speaker], *untrained][: min(len(entered), _MOST_EACH)]
        members.append([own[i] for i in sorted(entered)][-(len(others) or _MOST_EACH) :])
        unused.append(others)
    shuffled = Dealt.of(strangers[:_MOST_SPEAKERS], seed)
    halves = zip(shuffled.held_back, shuffled.trainable, strict=True)
    outsiders = [[*held, *rest][: len(members[0])] for held, rest in halves]
    groups = [in_turns(group) for group in (members, unused, outsiders)]
    speech = [utterance for group in groups for utterance in group]
    before = scorer.losses(scorer.start.sent, speech, progress)
    after = scorer.losses(trained.final, speech, progress)
    if np.isnan(after[np.isfinite(before)]).any():
        raise Diverged(trained.plan.rounds, "the loss is not finite")
    scores = (before - after) / (abs(before) + abs(after) + 1e-12)
    kind = np.repeat(["member", "unused", "outsider"], list(map(len, groups)))
    speakers = np.array([utterance.speaker for utterance in speech])

    def judged(values: np.ndarray, rows: np.ndarray) -> MembershipScore:
        return judge_membership(values[rows], kind[rows] == "member", speakers[rows], seed, mu)

    # A speaker's other utterances are the fairest non-members, where there are any.
    utterances = judged(scores, np.flatnonzero(kind != ("outsider" if groups[1] else "unused")))
    known = kind != "unused"
    means = np.array([scores[known & (speakers == speaker)].mean() for speaker in speakers])
    firsts = np.flatnonzero(known)[np.unique(speakers[known], return_index=True)[1]]
    return Membership.of(utterances, judged(means, firsts))
