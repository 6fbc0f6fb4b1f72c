"""Which of a capture's replies can be used, and what became of the others."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from attacks.catalog import LINEAR, AttackSuite
from attacks.live.capture import Capture, CapturedReply
from fedasr.errors import InputError, Skipped, counted
from fedasr.models.weights import hash_weights
from fedasr.options.audit import AuditConfig
from fedasr.planning.labels import speaker_key
from fedasr.results.circumstances import Circumstances, Run
from fedasr.storage.digests import speaker_order
from fedasr.storage.features import is_intact
from server.doubts import (
    FAILED,
    LEAST_MOVED,
    LOST_TO_ROUNDING,
    UNMOVED,
    WITHOUT_LINEAR,
    loss_doubts,
)
from server.questions.evidence import count_by_class
from server.questions.question import CapturedSpeakers

_NEVER_WRITTEN = "it never came, or could not be written"


class CapturedReplies:
    """This sorts a capture's usable replies from the others.

    A question chooses among them. They then say how its updates came about.
    """

    def __init__(
        self,
        capture: Capture,
        attacks: AttackSuite,
        config: AuditConfig,
        rounds: Collection[int] = (),
    ) -> None:
        """With `rounds`, only the replies of those count."""
        self.capture, self.attacks, self._config = capture, attacks, config
        everything = capture.entries()
        self._entries = {k: e for k, e in everything.items() if not rounds or e.round in rounds}
        self._used: list[tuple[CapturedReply, str]] = []
        """Each with its speaker's class."""
        self.chosen: dict[int, list[tuple[int, str]]] = {}
        """For each round, the speakers' positions with the keys of their updates."""
        self._unlabeled: list[Skipped] = []
        lost = 0 if rounds else capture.count() - sum(len(e.ids) for e in everything.values())
        self._failed = [Skipped("a reply", _NEVER_WRITTEN)] * lost
        for key, entry in self._entries.items():
            paths = (capture.features_path(key, featurizer) for featurizer in attacks.featurizers)
            if not entry.failure and not all(map(is_intact, paths)):
                entry.failure = "its features are missing or damaged"

    @property
    def ids(self) -> Collection[str]:
        return [speaker_key(id_) for entry in self._entries.values() for id_ in entry.ids]

    def choose(
        self, labels: Mapping[str, str | None], left_out: Collection[str]
    ) -> CapturedSpeakers:
        # With a shadow corpus the caps are for its speakers, and all captured ones are targets.
        config, entries = self._config, self._entries
        is_capped = not config.shadow_corpus
        usable = {speaker_key(id_) for e in entries.values() if not e.failure for id_ in e.ids}
        left_out = {*left_out, *(self._past_the_cap(usable, labels) if is_capped else ())}
        samples: dict[str, int] = {}
        starts: dict[str, str] = {}
        updates, failed = Counter[str](), []
        for key, entry in entries.items():
            for id_ in entry.ids:
                speaker, where = speaker_key(id_), f"{id_}, round {entry.round}"
                if speaker in left_out or (
                    is_capped and updates[speaker] == config.max_per_speaker
                ):
                    continue
                label = labels.get(speaker)
                # A failed reply often cannot say whose it is, or only by another kind of id.
                if entry.failure and (label or speaker not in labels):
                    failed.append(Skipped(where, entry.failure, label))
                elif label is None:
                    self._unlabeled.append(Skipped(where, "it has no label"))
                else:
                    position = samples.setdefault(speaker, len(samples))
                    self.chosen.setdefault(entry.round, []).append((position, key))
                    starts[key] = entry.sent or f"round {entry.round}"
                    self._used.append((entry, label))
                    updates[speaker] += 1
        self._failed[:0] = failed
        unused = [*self._failed, *self._unlabeled]
        if not samples and not self._unlabeled:
            cause = "".join(f" The first, {skip.path}: {skip.reason}." for skip in unused[:1])
            raise InputError(f"No reply was captured that can be used.{cause}")
        if not samples:
            raise InputError(
                f"Too few speakers: none has a label, such as {self._unlabeled[0].path}. The table "
                "must use the ids that identify= gave."
            )
        classes = [str(labels[speaker]) for speaker in samples]
        return CapturedSpeakers(list(samples), classes, starts, self.chosen, unused)

    def circumstances(self, command: str) -> Circumstances:
        capture, entries = self.capture, [entry for entry, _ in self._used]
        first = next(filter(capture.has_global, self.chosen), None)
        unmoved = sum((entry.moved or 0) < LEAST_MOVED for entry in entries)
        untrained = loss_doubts(unmoved, len(entries), UNMOVED)
        return Circumstances(
            doubts=[*self._doubts(entries), *untrained],
            hardly_trained=bool(untrained),
            warnings=[
                f"The run is {capture.folder}. Its audio and its defense are not known, so it has "
                "no baselines, bound or ceiling."
            ],
            skipped=[*self._failed, *self._unlabeled],
            incidents=count_by_class(self._incidents()),
            config=self._config.record(),
            command=command,
            model_hash=hash_weights(capture.global_weights(first)) if first else "unknown",
            run=Run(failed=len(self._failed)),
        )

    def _incidents(self) -> Iterator[tuple[str, str | None]]:
        yield from (("not used", skip.label) for skip in [*self._failed, *self._unlabeled])
        for entry, label in self._used:
            if (entry.moved or 0) < LEAST_MOVED:
                yield LOST_TO_ROUNDING, label
            if entry.unread:
                yield "with tensors that were not read", label
            if entry.cohort:
                yield "seen only in a cohort's mean", label

    def _doubts(self, entries: list[CapturedReply]) -> Iterator[str]:
        yield from loss_doubts(len(self._failed), len(self._failed) + len(entries), FAILED)
        if unread := max(entry.unread for entry in entries):
            yield f"replies held up to {counted(unread, 'tensor')} that could not be read"
        if any(entry.cohort for entry in entries):
            yield "secure aggregation left only cohorts' means, and no single update to learn from"
        noisy = sum(entry.noisy or bool(entry.cohort) for entry in entries)
        if LINEAR not in self.attacks.members and loss_doubts(noisy, len(entries), ""):
            yield WITHOUT_LINEAR
        if self.capture.record().schema_version == 1:
            yield "a version 1 capture does not say if replies were noisy, averaged or differences"

    def _past_the_cap(
        self, speakers: Collection[str], labels: Mapping[str, str | None]
    ) -> Iterator[str]:
        taken: Counter[str | None] = Counter()
        for speaker in speaker_order(speakers, self._config.seed):
            taken[label := labels.get(speaker)] += 1
            if label and taken[label] > (self._config.max_per_class or len(speakers)):
                yield speaker
