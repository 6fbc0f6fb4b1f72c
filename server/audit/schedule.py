"""Which uploads one round of an audit needs: the targets', and those of each kind of shadows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

from fedasr.defenses.channel import Channel
from fedasr.statistics.scores import ADAPTIVE, NOISE_FREE, STALE
from fedasr.statistics.splits import draw_cohorts
from fedasr.storage.digests import derive_seed, speaker_order
from fedasr.training.global_model import GlobalModel
from server.audit.preparation import Audit
from server.federation.loop import Round
from server.federation.uploads import Conditions, Upload, in_key_order

Uploads = dict[int, Upload]
"""By sample."""


@dataclass(frozen=True)
class Schedule:
    """A schedule lists the uploads that one round of an audit needs: targets and shadows."""

    targets: Uploads
    shadows: dict[str, list[Uploads]]
    """For each kind of shadows, their uploads through each of its channels."""

    @property
    def sides(self) -> list[Uploads]:
        return list(chain([self.targets], *self.shadows.values()))

    @property
    def uploads(self) -> list[Upload]:
        """Each once. Those from the same weights come together, so that these travel once."""
        everyone = in_key_order(upload for side in self.sides for upload in side.values())
        return sorted(everyone, key=lambda upload: upload.conditions.sent.hash)


def schedule_round(audit: Audit, round_: Round) -> Schedule:
    split, conditions = audit.plan.split, round_.conditions
    guess = replace(conditions, local_training=audit.config.shadow_training)
    # Under secure aggregation, the attacker can also study its own shadows one by one.
    channels = dict.fromkeys([guess.channel, replace(guess.channel, cohort=1)])
    adaptive = [replace(guess, channel=channel) for channel in channels]
    shadows = {
        ADAPTIVE: [uploads_of(audit, each, split.shadows, round_.others) for each in adaptive]
    }
    if audit.is_obscured:
        clear = replace(guess, channel=audit.noise_free)
        shadows[NOISE_FREE] = [uploads_of(audit, clear, split.shadows)]
    if conditions.round == 1 and (stale := audit.stale_model):
        start = conditions.sent
        if stale is not audit.model or audit.channel.on("model").stages:
            start = GlobalModel.build(stale, Channel(), conditions.seed)
        # Where both train alike, these are the updates that an audit of the stale model has stored.
        settings = (stale if stale.trains_like(audit.model) else audit.model).settings_digest
        undefended = Channel(cohort=audit.seen.cohort)
        old = replace(conditions, sent=start, model_settings=settings, channel=undefended)
        shadows[STALE] = [uploads_of(audit, old, split.shadows)]
    return Schedule(uploads_of(audit, conditions, split.targets, round_.others), shadows)


def uploads_of(
    audit: Audit, conditions: Conditions, samples: Iterable[int], others: GlobalModel | None = None
) -> Uploads:
    """For each of these samples, the upload that holds its update."""
    plan, cohort = audit.plan, conditions.channel.cohort
    if others and audit.channel.cohort > 1:
        return _isolated(audit, conditions, samples, others)
    if cohort == 1:
        return {int(i): Upload(conditions, (plan.samples[i],)) for i in samples}
    uploads: Uploads = {}
    for members in draw_cohorts(plan.split, cohort, conditions.seed, conditions.round):
        uploads |= dict.fromkeys(
            members, Upload(conditions, tuple(plan.samples[i] for i in members))
        )
    return {int(i): uploads[i] for i in samples}


def _isolated(
    audit: Audit, conditions: Conditions, samples: Iterable[int], others: GlobalModel
) -> Uploads:
    """Each has a sum of its own. The first few other speakers stand in for the rest of a fleet."""
    one_each = {sample.speaker: sample for sample in audit.plan.samples}
    queue = speaker_order(one_each, conditions.seed)[: audit.channel.cohort]
    uploads = {}
    for index in map(int, samples):
        target = audit.plan.samples[index]
        # Sums that shared their noise would let it be subtracted.
        draw = derive_seed(target.content) if audit.is_obscured else 0
        theirs = replace(conditions, sent=others, draw=draw)
        mates = [Upload(theirs, (one_each[s],)) for s in queue if s != target.speaker]
        uploads[index] = Upload(conditions, (target,), tuple(mates[: audit.channel.cohort - 1]))
    return uploads
