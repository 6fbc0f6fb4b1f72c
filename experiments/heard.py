"""Which of a capture's replies can be used, and what became of the others."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from attacks.catalog import LINEAR, AttackSuite
from attacks.live.capture import Capture, CapturedReply
from fedasr.errors import Skipped, counted
from fedasr.models.weights import hash_weights
from fedasr.options.audit import AuditConfig
from fedasr.questions.confounds import count_by_class
from fedasr.questions.labels import speaker_key
from fedasr.report.wording import FAILED, FAINT, LOST_TO_ROUNDING
from fedasr.results.findings import Run
from fedasr.storage.digests import speaker_order
from fedasr.storage.features import is_intact
from server.findings import LEAST_MOVED, WITHOUT_LINEAR, loss_doubts

_NEVER_WRITTEN = "it never came, or could not be written"


@dataclass
class Heard:
    """The captured updates that have a label. Each speaker is one sample."""

    speakers: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    rounds: dict[int, list[tuple[int, str]]] = field(default_factory=lambda: defaultdict(list))
    """Samples, each with the key of one of its updates."""
    used: list[tuple[CapturedReply, str]] = field(default_factory=list)
    """Each with its speaker's class."""
    failed: list[Skipped] = field(default_factory=list)
    unlabeled: list[Skipped] = field(default_factory=list)

    def facts(
        self, capture: Capture, attacks: AttackSuite, config: AuditConfig, command: str
    ) -> dict[str, Any]:
        """What a result says of the capture, whatever the question."""
        first = next(filter(capture.has_global, self.rounds), None)
        return {
            "doubts": list(self._doubts(attacks, capture.record().schema_version)),
            "warnings": [
                f"The run is {capture.folder}. Its audio and its defense are not known, so it has "
                "no baselines, bound or ceiling."
            ],
            "skipped": [*self.failed, *self.unlabeled],
            "incidents": count_by_class(self._incidents()),
            "config": config.model_dump(mode="json"),
            "command": command,
            "model_hash": hash_weights(capture.global_weights(first)) if first else "unknown",
            "run": Run(failed=len(self.failed)),
        }

    def _incidents(self) -> Iterator[tuple[str, str | None]]:
        yield from (("not used", skip.label) for skip in [*self.failed, *self.unlabeled])
        for entry, label in self.used:
            if (entry.moved or 0) < LEAST_MOVED:
                yield LOST_TO_ROUNDING, label
            if entry.unread:
                yield "with tensors that were not read", label
            if entry.cohort:
                yield "heard only in a cohort's mean", label

    def _doubts(self, attacks: AttackSuite, version: int) -> Iterator[str]:
        entries = [entry for entry, _ in self.used]
        yield from loss_doubts(len(self.failed), len(self.failed) + len(entries), FAILED)
        faint = sum((entry.moved or 0) < LEAST_MOVED for entry in entries)
        yield from loss_doubts(faint, len(entries), FAINT)
        if unread := max(entry.unread for entry in entries):
            yield f"replies held up to {counted(unread, 'tensor')} that could not be read"
        if any(entry.cohort for entry in entries):
            yield "secure aggregation left only cohorts' means, and no single update to learn from"
        noisy = sum(entry.noisy or bool(entry.cohort) for entry in entries)
        if LINEAR not in attacks.members and loss_doubts(noisy, len(entries), ""):
            yield WITHOUT_LINEAR
        if version == 1:
            yield "a version 1 capture does not say if replies were noisy, averaged or differences"


def sort_replies(
    capture: Capture,
    featurizers: Collection[str],
    labels: Mapping[str, str | None],
    left_out: Collection[str],
    max_per_class: int | None,
    max_per_speaker: int | None,
    seed: int,
) -> Heard:
    entries, heard = capture.entries(), Heard()
    for key, entry in entries.items():
        paths = (capture.features_path(key, featurizer) for featurizer in featurizers)
        if not entry.failure and not all(map(is_intact, paths)):
            entry.failure = "its features are missing or damaged"
    usable = {speaker_key(id_) for e in entries.values() if not e.failure for id_ in e.ids}
    left_out = {*left_out, *_past_the_cap(usable, labels, max_per_class, seed)}

    samples: dict[str, int] = {}
    updates: Counter[str] = Counter()
    for key, entry in entries.items():
        for id_ in entry.ids:
            speaker, where = speaker_key(id_), f"{id_}, round {entry.round}"
            label = labels.get(speaker)
            if speaker in left_out or updates[speaker] == max_per_speaker:
                continue
            # A failed reply often cannot say whose it is, or only by another kind of id.
            if entry.failure and (label or speaker not in labels):
                heard.failed.append(Skipped(where, entry.failure, label))
            elif label is None:
                heard.unlabeled.append(Skipped(where, "it has no label"))
            else:
                if samples.setdefault(speaker, len(samples)) == len(heard.speakers):
                    heard.speakers.append(speaker)
                    heard.labels.append(label)
                heard.rounds[entry.round].append((samples[speaker], key))
                heard.used.append((entry, label))
                updates[speaker] += 1
    lost = capture.count() - sum(len(entry.ids) for entry in entries.values())
    heard.failed += [Skipped("a reply", _NEVER_WRITTEN)] * lost
    return heard


def _past_the_cap(
    speakers: Collection[str], labels: Mapping[str, str | None], cap: int | None, seed: int
) -> Iterator[str]:
    taken: Counter[str | None] = Counter()
    for speaker in speaker_order(speakers, seed):
        taken[label := labels.get(speaker)] += 1
        if label and cap and taken[label] > cap:
            yield speaker
