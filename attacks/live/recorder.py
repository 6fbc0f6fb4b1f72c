"""What the adversary does in a user's own app. Nothing in here may stop their training."""

import logging
import math
import secrets
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from attacks.activations import looks_like_noise
from attacks.catalog import ATTACKS, LINEAR, choose_attacks, spelled
from attacks.featurizer import Attack, BadUpdate, extract_features
from attacks.live.attack_file import AttackFileHeader, FittedAttack
from attacks.live.folder import RUN_NAME, CaptureFolder, RunRecord, sizes_of
from attacks.live.replies import Likeness, ReplyReader, likeness_to, no_likeness
from attacks.live.traffic import UNKNOWN, Arrival, Outbox, Packed, mean_of, unpack
from fedasr.capture import Entry, Extras, harmless
from fedasr.errors import first_line
from fedasr.models.families import as_model, open_model
from fedasr.models.layout import Layout
from fedasr.models.model import Model
from fedasr.models.weights import Sends, Weights, hash_weights, parse_sends
from fedasr.options.lists import split_commas
from fedasr.plugins import choices
from fedasr.report.tables import Cell, inference_table
from fedasr.storage.digests import digest
from fedasr.storage.files import absolute_model, check_writable, write_private
from fedasr.storage.store import UpdateFeatures

Attacks = str | Attack | type[Attack] | Sequence[str | Attack | type[Attack]]

# Flower shows this logger in a run's log.
_log = logging.getLogger("flwr").getChild("fedasr")
_MOST_EXTRAS, _LONGEST_NAME, _LONGEST_SPEC = 100, 100, 1000
# It is never stored, so a capture shows only which replies held the same text.
_SALT = secrets.token_hex()


class Recorder:
    def __init__(
        self,
        out: str | Path,
        model: str | Path | Model | None = None,
        attack: Attacks = (),
        attack_file: str | Path | None = None,
        rounds: Collection[int] | None = None,
        sends: Sends = "weights",
    ) -> None:
        self._out, self._rounds = Path(out).expanduser().absolute(), rounds
        check_writable(self._out, "The capture")
        names = spelled(split_commas(attack) if isinstance(attack, str) else choices(attack))
        self._fitted = None
        if attack_file:
            # The names choose among its attacks, and may also name others for the capture.
            own = AttackFileHeader.read(Path(attack_file)).attacks
            self._fitted = FittedAttack.load(Path(attack_file), [n for n in names if str(n) in own])
        name = absolute_model(str(model)) if isinstance(model, str | Path) else None
        started, sends = datetime.now(UTC), parse_sends(sends)
        self._attacks, self._is_default = choose_attacks(names), not names
        self._record = RunRecord(
            started=started, model=name, attacks=self._attacks.members, front_end=[], sends=sends
        )
        if model is None:
            self._stock = self._fitted.header.layout if self._fitted else Layout()
            self._likeness: Likeness = no_likeness
        else:
            known = open_model(name) if name else as_model(model, "model=")
            self._stock, self._likeness = known.layout, likeness_to(known)
        self._folder = CaptureFolder(self._out / started.strftime(RUN_NAME))
        self._predictions: list[Sequence[Cell]] = []
        self._written: RunRecord | None = None
        self._round, self._position, self._due, self._is_listening = 0, 0, 0, False
        self._forget_round()

    def note_app(self, grid: Any) -> None:
        """A grid of the user's own may not know its run."""
        with suppress(AttributeError):
            run = grid.run
            self._record.app = harmless(f"{run.fab_id} {run.fab_version} ({run.fab_hash})")

    def begin_round(self, number: int, offered: Packed = ()) -> None:
        """`offered` is what the strategy was given. It counts only if no message is seen."""
        self._forget_round()
        self._round, self._position = number, 0
        self._offered: Packed = offered
        self._is_listening = self._rounds is None or number in self._rounds
        if not self._is_listening:
            self._record.unheard.append(number)
        self._write_record()

    def send(self, node: str, arrays: Packed, settings: Mapping[str, Any]) -> None:
        if self._is_listening:
            self._settings[node] = _extras_of({n: repr(v) for n, v in settings.items()}, "")
            self._outbox.add(node, arrays)
            self._awaited += 1
            self._expect(1)

    def note_other(self, arrays: Collection[str], values: Collection[str]) -> None:
        _add_names(self._record.other_arrays, arrays)
        _add_names(self._record.other_values, values)
        _add_names(self._record.extras, [*arrays, *values])
        self._write_record()

    def hear(self, arrival: Arrival) -> None:
        _add_names(self._record.extras, [*arrival.other_arrays, *arrival.values])
        if not self._is_listening:
            return
        if self._awaited:
            self._awaited -= 1
        else:
            self._expect(1)
        if arrival.is_sum and arrival.arrays:
            self._sums.setdefault(arrival.arrays, []).append(arrival)
        else:
            self._put([arrival])

    def end_round(self) -> None:
        for cohort in self._sums.values():
            self._put(cohort)
        for _ in range(self._awaited):
            self._put([Arrival(excuse="its reply never came")])
        if self._fitted and self._first and self._heard:
            with _never_raising(f"round {self._round} has no predictions"):
                self._predict(self._fitted, self._first[1])
        if self._position:
            command = f"fedasr evaluate {shlex.quote(str(self._folder.path))} --labels SPEAKERS.csv"
            _log.info(
                "fedasr: round %d is recorded. For the verdict, run: %s", self._round, command
            )
        self._forget_round()

    def _forget_round(self) -> None:
        self._outbox, self._awaited, self._settings = Outbox(), 0, dict[str, Extras]()
        self._offered = ()
        self._first: tuple[Packed, ReplyReader, str] | None = None
        self._sums: dict[Packed, list[Arrival]] = {}
        self._heard: list[tuple[str, UpdateFeatures]] = []

    def _expect(self, more: int) -> None:
        """What is due and does not reach the disk counts as lost."""
        self._due += more
        with _never_raising("lost replies are not counted"):
            self._folder.put_count(self._due)

    def _put(self, cohort: Sequence[Arrival]) -> None:
        self._position += len(cohort)
        arrays, excuse, features = cohort[0].arrays, cohort[0].excuse, None
        entry = Entry(
            key=f"round-{self._round}/{self._position}",
            round=self._round,
            senders=[UNKNOWN] * len(cohort),
            nodes=sorted(arrival.node for arrival in cohort if arrays),
            unread=sorted({name for arrival in cohort for name in arrival.other_arrays}),
            specs=sorted({arrival.spec[:_LONGEST_SPEC] for arrival in cohort}),
            settings=self._settings.get(cohort[0].node, {}) if len(cohort) == 1 else {},
        )
        try:
            members = sorted(((_id_of(each), each) for each in cohort), key=lambda pair: pair[0])
            entry.senders = [id_ for id_, _ in members]
            entry.extras = [_extras_of(each.said, id_) for id_, each in members]
            features = self._extract(cohort[0], entry)
        except Exception as error:
            no_update = "the client sent no update" + (f": {excuse}" if excuse else "")
            entry.failure = _reason(error) if arrays else no_update
            senders = "+".join(entry.senders)
            _log.warning("fedasr: a reply from %r is not captured: %s", senders, entry.failure)
        self._write_record()
        with _never_raising("a reply is not captured"):
            self._folder.put(entry, features)
        if features and self._fitted:
            self._heard.append(("+".join(entry.senders), features))

    def _extract(self, arrival: Arrival, entry: Entry) -> UpdateFeatures:
        sends: Sends = "weights" if arrival.are_weights else self._record.sends
        sent = self._outbox.by_node or dict.fromkeys(entry.nodes, self._offered)
        starts = [sent.get(node, ()) for node in entry.nodes]
        if not (starts and all(starts)):
            raise BadUpdate("it is not known which weights the node was sent")
        if self._first is None:
            # Decoded once, as most servers send every node the same.
            first = next(filter(None, sent.values()))
            self._first = first, *self._open([first], sends)
            with _never_raising(f"W_g of round {self._round} is not kept"):
                self._folder.put_global(self._round, self._first[1].sent)
        first, common, entry.sent = self._first
        reader = common
        if any(start != first for start in starts):
            reader, entry.sent = self._open(starts, sends)
        reply = dict(unpack(arrival.arrays))
        after, unread = reader.read(reply)
        sizes = sizes_of(reply, reader.sent, sends)
        _add_names(self._record.extras, [name for name in reply if name not in sizes])
        entry.unread = [*entry.unread, *unread]
        # The attacks read no whole numbers, such as counters, so those count as metrics.
        counts = {n: t.squeeze().tolist() for n, t in reply.items() if not t.is_floating_point()}
        entry.extras = [own | _extras_of(counts, "") for own in entry.extras]
        with _never_raising("a reply is not measured"):
            self._folder.put_sizes(entry.key, sizes)
        return self._features(dict(after), reader, common, entry)

    def _features(
        self, after: Weights, reader: ReplyReader, common: ReplyReader, entry: Entry
    ) -> UpdateFeatures:
        """Reads an update by the tensors that it changed, so no reply decides for the others.

        `reader` has what this node was sent, and `common` has W_g.
        """
        changed = reader.changed(after)
        layout = reader.layout.following(changed) if changed else reader.layout
        matrices = [reader.delta(name, after) for name in layout.front_end & set(after)]
        entry.noisy = any(map(looks_like_noise, matrices))
        # A whole update in the clear holds the transcript. Without matrices, noise cannot be
        # told, but then `vectors` keeps the whole update anyway.
        is_clear = not (entry.noisy or entry.is_sum) and any(delta.any() for delta in matrices)
        attacks = self._attacks
        if self._is_default and is_clear:
            attacks = choose_attacks([name for name in ATTACKS if name != LINEAR])
        featurizers = dict(attacks.featurizers)
        if self._fitted:
            featurizers |= self._fitted.attacks.featurizers
        update = extract_features(featurizers, layout, reader.before, after)
        # The paper's attack reads W_s itself, and a user's own may.
        papers = ATTACKS["centroid"]
        of_weights = {i: f for i, f in featurizers.items() if i in papers or not f.is_built_in}
        if reader is not common and of_weights:
            again = extract_features(of_weights, layout, *reader.rebased(after, common))
            update = replace(update, features={**update.features, **again.features})
        self._attacks, entry.moved = attacks, update.moved
        self._record.attacks = dict(attacks.members)
        if changed:
            self._record.note_read(layout)
        return update

    def _open(self, starts: Sequence[Packed], sends: Sends) -> tuple[ReplyReader, str]:
        sent = mean_of(starts)
        return ReplyReader(self._stock, sent, sends, self._likeness), hash_weights(sent)[:16]

    def _write_record(self) -> None:
        if self._record != self._written:
            self._written = self._record.model_copy(deep=True)
            # A record that cannot be written counts as a lost reply, so that it is missed.
            self._expect(1)
            with _never_raising("the run's record is out of date"):
                self._folder.put_record(self._record)
                self._expect(-1)

    def _predict(self, fitted: FittedAttack, reader: ReplyReader) -> None:
        if warning := fitted.check(reader):
            _log.warning("fedasr: %s", warning)
        scores = fitted.scores([features for _, features in self._heard])
        keys: list[list[Cell]] = [[id_, self._round] for id_, _ in self._heard]
        table = inference_table(["id", "round"], keys, fitted.header.classes, scores)
        self._predictions += table.rows
        for folder in (self._folder.path, self._out):
            write_private(
                folder / "predictions.csv", replace(table, rows=self._predictions).to_csv()
            )


@contextmanager
def _never_raising(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _log.warning("fedasr: %s: %s", consequence, _reason(error))


def _add_names(known: list[str], names: Iterable[str]) -> None:
    """A client chooses them, so only so many are kept."""
    new = sorted({harmless(name)[:_LONGEST_NAME] for name in names}.difference(known))
    known[:] = sorted([*known, *new[: _MOST_EXTRAS - len(known)]])


def _extras_of(values: Mapping[str, Any], id_: str) -> Extras:
    """The sender's own id is left out, as the server is taken to know who replied."""
    extras: Extras = {}
    for name, value in values.items():
        if str(value) != id_:
            is_number = isinstance(value, int | float) and math.isfinite(value)
            extras[name] = float(value) if is_number else digest(_SALT, repr(value))[:16]
    return extras


def _id_of(arrival: Arrival) -> str:
    """Under a guarantee, a device withholds the records from which it could be identified."""
    try:
        found = arrival.identify()
    except KeyError:
        found = None
    return arrival.node if found is None else str(found)


def _reason(error: Exception) -> str:
    is_ours = isinstance(error, BadUpdate)
    return harmless(error if is_ours else f"{type(error).__name__}: {first_line(error)}")
