"""Which of a capture's updates can be used, and what the others mean for the verdict."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from scipy.stats import rankdata

from fedasr.capture import Capture, Entry
from fedasr.errors import InputError, Skipped, listing
from fedasr.planning.labels import speaker_key
from fedasr.planning.plan import Plan, Truth
from fedasr.reasons import Reason, because
from fedasr.results.findings import Findings
from fedasr.statistics.splits import Observations, Rows
from fedasr.statistics.verdict import ADAPTIVE, MOST_LOST, SIGNIFICANCE, STALE, Evidence, Score

_Result = TypeVar("_Result", bound=Findings)
_Work = TypeVar("_Work")
LEAST_MOVED = 0.1
"""An update in which a smaller share of the trained weights changed counts as lost to rounding."""


@dataclass
class Selection:
    """A selection holds the usable updates of a capture, whether simulated or recorded.

    Its senders are known by their positions. A question adds the doubts and caveats that it finds.
    """

    capture: Capture
    truth: Truth
    positions: dict[str, int] = field(default_factory=dict)
    rounds: dict[int, list[tuple[int, str]]] = field(default_factory=dict)
    """For each round, senders' positions with the keys of their updates."""
    entries: dict[str, Entry] = field(default_factory=dict)
    failed: int = 0
    unused: list[Skipped] = field(default_factory=list)
    doubts: list[Reason] = field(default_factory=list)
    caveats: list[Reason] = field(default_factory=list)

    @classmethod
    def of(cls, capture: Capture, truth: Truth) -> "Selection":
        selection = cls(capture, truth, doubts=[*capture.circumstances.reasons])
        if isinstance(truth, Plan):
            selection.positions = {sender: int(sender) for sender in truth.labels}
        selection._sort_entries()
        if isinstance(truth, Plan):
            places = {target: place for place, target in enumerate(truth.split.targets.tolist())}
            for rows in selection.rounds.values():
                rows.sort(key=lambda row: places[row[0]])
        for entries in (each for by_defenses in capture.shadows.values() for each in by_defenses):
            for sender in (sender for entry in entries for sender in entry.senders):
                selection.positions.setdefault(sender, len(selection.positions))
        return selection

    @property
    def plan(self) -> Plan | None:
        return self.truth if isinstance(self.truth, Plan) else None

    @property
    def speakers(self) -> np.ndarray:
        return np.array([self.truth.speakers.get(sender, sender) for sender in self.positions])

    @property
    def labels(self) -> list[str]:
        return [self.truth.labels[sender] or "" for sender in self.positions]

    @property
    def rows(self) -> list[tuple[int, str]]:
        return [row for rows in self.rounds.values() for row in rows]

    def whole_rounds(self) -> Mapping[int, Rows]:
        """Returns rounds that all have the same senders: if need be, one of their first updates."""
        firsts = dict(reversed(self.rows))
        if all(len(rows) == len(firsts) for rows in self.rounds.values()):
            return self.rounds
        if len(firsts) < len(self.rows):
            self.doubts.append(because("first-updates"))
        return {min(self.rounds): sorted(firsts.items())}

    @property
    def evidence(self) -> Evidence:
        moved = dict(self._moved())
        unread = {name for entry in self.entries.values() for name in entry.unread}
        opaque = (
            name for name, values in self._extras(self.rows).items() if _holds_digests(values)
        )
        return Evidence(
            failed=self.failed / (self.failed + len(self.rows)),
            unmoved=sum(not is_moved for is_moved in moved.values()) / max(len(moved), 1),
            unread={*self.capture.unread, *unread, *opaque},
            doubts=self.doubts,
        )

    def numbers(self, rows: Rows) -> dict[str, np.ndarray]:
        """The metrics that differ between replies, as a column of these rows' ranks.

        A reply without a metric ranks lowest, as its absence can tell something too.
        """
        return {
            name: rankdata([-np.inf if value is None else value for value in values])[:, None]
            for name, values in self._extras(rows).items()
            if not _holds_digests(values)
        }

    def observations(self, rounds: Mapping[int, Rows]) -> dict[str, list[Observations]]:
        """For each kind of shadows, round by round. Stale ones serve for every round."""
        if not self.capture.shadows:
            return {ADAPTIVE: [Observations(rows, [rows]) for rows in rounds.values()]}
        observations: dict[str, list[Observations]] = defaultdict(list)
        for kind, by_defenses in self.capture.shadows.items():
            # Of a user's own app, it is not known whether the shadows were defended alike.
            is_like_targets = kind == ADAPTIVE and self.plan is not None
            for number, rows in rounds.items():
                shadows = [
                    self._shadows(some, 1 if kind == STALE else number) for some in by_defenses
                ]
                observations[kind].append(Observations(rows, shadows, is_like_targets))
        return dict(observations)

    def with_each_kind(
        self, rounds: Mapping[int, Rows], work: Callable[[Sequence[Observations]], _Work]
    ) -> dict[str, _Work]:
        """Kinds of shadows that turn out to be the same updates share the work."""
        observations, done = self.observations(rounds), dict[str, _Work]()
        for kind, own in observations.items():
            alike = [other for other in done if observations[other] == own]
            done[kind] = done[alike[0]] if alike else work(own)
        return done

    def doubt_telling_metrics(self, scores: Mapping[str, Score]) -> None:
        """A reply's metrics are read one by one. If one gives the answer, nothing is cleared."""
        if names := [name for name, score in scores.items() if score.p_value < SIGNIFICANCE]:
            self.doubts.append(because("telling-metrics", names=listing(names)))

    def bound(self, chance: float = 0.5) -> float | None:
        guarantee = self.capture.circumstances.guarantee
        return guarantee.bound(chance) if guarantee else None

    def source(self, sample: int, otherwise: str) -> str:
        """Where a sample's audio lies, if that is known, for the table of predictions."""
        if self.plan and self.plan.samples:
            return "; ".join(utterance.name for utterance in self.plan.samples[sample].utterances)
        return otherwise

    def result(
        self, kind: type[_Result], by_kind: Mapping[str, Mapping[str, Score]], /, **own: Any
    ) -> _Result:
        """From the attacks' scores with each kind of shadows, and the question's `own` fields."""
        found, evidence = self.capture.circumstances.model_copy(deep=True), self.evidence
        found.bound = self.bound(own.setdefault("chance", 0.5))
        found.reasons, found.hardly_trained = evidence.reasons, evidence.unmoved > MOST_LOST
        found.caveats += self.caveats
        found.skipped = [*self.truth.skipped, *self._failed_clients(), *self.unused]
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for incident, label, count in self._incidents():
            counts[incident][label or "no class"] += count
        found.incidents = {name: dict(sorted(counts[name].items())) for name in counts}
        if self.plan:
            found.warnings += self.plan.notes
            found.synthetic = self.plan.synthetic
        else:
            found.run.failed = self.failed
        return kind.of(found, by_kind, **own)

    def _sort_entries(self) -> None:
        truth, updates, unlabeled = self.truth, Counter[str](), []
        for entry in self.capture.entries:
            for id_ in entry.senders:
                sender, where = speaker_key(id_), f"{id_}, round {entry.round}"
                label = truth.labels.get(sender)
                if sender in truth.left_out or updates[sender] == truth.most_updates:
                    continue
                if self._has_failed(sender):
                    self.failed += 1
                # A failed reply often cannot say whose it is, or only by another kind of id.
                elif entry.failure and (label is not None or sender not in truth.labels):
                    self.unused.append(Skipped(where, entry.failure, label or None))
                elif label is None:
                    unlabeled.append(Skipped(where, "it has no label"))
                else:
                    position = self.positions.setdefault(sender, len(self.positions))
                    self.rounds.setdefault(entry.round, []).append((position, entry.key))
                    self.entries[entry.key] = entry
                    updates[sender] += 1
        lost = Skipped("a reply", "it never came, or could not be written")
        self.unused += [lost] * self.capture.lost
        self.failed += len(self.unused)
        self.unused += unlabeled
        if not self.rounds and unlabeled:
            raise InputError(
                f"Too few speakers: none has a label, such as {unlabeled[0].path}. The table "
                "must use the ids that identify= gave."
            )
        if not self.rounds:
            cause = "".join(f" The first, {skip.path}: {skip.reason}." for skip in self.unused[:1])
            raise InputError(f"No reply was captured that can be used.{cause}")

    def _has_failed(self, sender: str) -> bool:
        return self.plan is not None and int(sender) in self.plan.failures

    def _shadows(self, entries: Sequence[Entry], number: int) -> Rows:
        return sorted(
            (self.positions[sender], entry.key)
            for entry in entries
            if entry.round == number
            for sender in entry.senders
            if not self._has_failed(sender)
        )

    def _moved(self) -> Iterator[tuple[tuple[int, int], bool]]:
        """By sender and round, the unmoved last. Noise hides them, so shadows count too."""
        shadows = (some for kind, some in self.capture.shadows.items() if kind != STALE)
        known = [(self.entries[key], position) for position, key in self.rows]
        for entry in (entry for some in shadows for entries in some for entry in entries):
            known += [(entry, self.positions[sender]) for sender in entry.senders]
        measured = [(e.moved, position, e.round) for e, position in known if e.moved is not None]
        for moved, position, number in sorted(measured, reverse=True):
            yield (position, number), moved >= LEAST_MOVED

    def _extras(self, rows: Rows) -> dict[str, list[float | str | None]]:
        """Those that are not the same in every reply, with their value in each row."""
        senders, own = list(self.positions), []
        for position, key in rows:
            entry = self.entries[key]
            by_sender = dict(zip(map(speaker_key, entry.senders), entry.extras, strict=False))
            own.append(by_sender.get(senders[position], {}))
        values = {name: [each.get(name) for each in own] for name in sorted(set().union(*own))}
        return {name: column for name, column in values.items() if len(set(column)) > 1}

    def _failed_clients(self) -> Iterator[Skipped]:
        if plan := self.plan:
            for sample, reason in plan.failures.items():
                for spoken in plan.samples[sample].utterances:
                    yield Skipped(
                        spoken.name, f"the client failed: {reason}", plan.label_of(sample)
                    )

    def _incidents(self) -> Iterator[tuple[str, str | None, int]]:
        labels = self.labels
        skipped = "skipped before training" if self.plan else "not used"
        yield from ((skipped, skip.label, skip.count) for skip in self.truth.skipped)
        yield from (("the client failed", skip.label, 1) for skip in self._failed_clients())
        yield from (("not used", skip.label, 1) for skip in self.unused)
        for label, sample in zip(labels, self.plan.samples if self.plan else (), strict=False):
            yield from (("cut to the model's length", label, 1) for u in sample.utterances if u.cut)
        for (position, _), is_moved in dict(self._moved()).items():
            if not is_moved:
                yield "update zero, or mostly lost to rounding", labels[position], 1
        for position, key in self.rows:
            if self.entries[key].unread:
                yield "with tensors that were not read", labels[position], 1
            if self.entries[key].is_sum and not self.plan:
                yield "seen only in a cohort's mean", labels[position], 1


def _holds_digests(values: Sequence[float | str | None]) -> bool:
    return any(isinstance(value, str) for value in values)
