"""What the adversary does in a user's own app. Nothing in here may stop their training."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from attacks.activations import looks_like_noise
from attacks.attack import Attack
from attacks.attack_file import AttackFileHeader, FittedAttack
from attacks.catalog import ATTACKS, LINEAR, choose_attacks, spelled
from attacks.extraction import BadUpdate, extract_features, tensor_update
from attacks.live.alignment import Likeness, likeness_to, no_likeness
from attacks.live.capture import UNKNOWN, Capture, CapturedReply, RunRecord
from attacks.live.replies import ReplyReader
from fedasr.errors import first_line
from fedasr.models.families import as_model, open_model
from fedasr.models.layout import Layout
from fedasr.models.model import Model
from fedasr.models.sends import Sends, parse_sends
from fedasr.models.weights import Weights
from fedasr.options.lists import split_commas
from fedasr.plugins.objects import named
from fedasr.report.tables import Cell, inference_table
from fedasr.storage.features import UpdateFeatures
from fedasr.storage.files import absolute_model, check_writable, write_private

Attacks = str | Attack | type[Attack] | Sequence[str | Attack | type[Attack]]

# Flower shows this logger in a run's log.
_log = logging.getLogger("flwr").getChild("fedasr")
_OUR_EXCUSE, _LONGEST_EXCUSE = "fedasr withheld the update", 300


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
        self._sends = parse_sends(sends)
        with named(split_commas(attack) if isinstance(attack, str) else attack) as given:
            names = spelled([name.strip() for name in given if name.strip()])
            # A whole update holds the transcript, so it is kept only on request.
            self._attacks = choose_attacks(names or [name for name in ATTACKS if name != LINEAR])
            self._fitted = _load_fitted(Path(attack_file), names) if attack_file else None
        self._name = absolute_model(str(model)) if isinstance(model, str | Path) else None
        if model is None:
            self._stock = self._fitted.header.layout if self._fitted else Layout()
            self._likeness: Likeness = no_likeness
        else:
            known = open_model(self._name) if self._name else as_model(model, "model=")
            self._stock, self._likeness = known.layout, likeness_to(known)
        self._capture = Capture(self._out / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}")
        self._settled: Layout | None = None
        self._reader: ReplyReader | None = None
        self._predictions: list[Sequence[Cell]] = []
        self._is_listening, self._due = False, 0

    def begin_round(self, number: int, before: Weights) -> None:
        self._round, self._position, self._reader = number, 0, None
        self._heard: list[tuple[str, UpdateFeatures]] = []
        self._due_earlier = self._due
        self._is_listening = self._rounds is None or number in self._rounds
        if self._is_listening:
            self.expect(0)
            with _never_raising(f"round {number} is not captured"):
                # Decoded once, as every reply is read against it.
                before = dict(before)
                self._reader = ReplyReader(self._stock, before, self._sends, self._likeness)
                self._write_record()
                self._capture.put_global(number, before)

    def expect(self, replies: int) -> None:
        """At least so many are due in this round. What does not reach the disk counts as lost."""
        if self._is_listening:
            self._due = max(self._due, self._due_earlier + replies)
            with _never_raising("lost replies are not counted"):
                self._capture.put_count(self._due)

    def hear(
        self, senders: Sequence[Callable[[], object]], after: Weights | None, excuse: str = ""
    ) -> None:
        """Each sender gives its id. There are several where `after` is a cohort's mean.

        `excuse` is what a client said in place of an update.
        """
        self._position += len(senders)
        self.expect(self._position)
        if self._reader is None:
            return
        entry, features = CapturedReply(id=UNKNOWN, round=self._round), None
        try:
            ids = [str(identify()) for identify in senders]
            entry.id, entry.cohort = "+".join(ids), ids if len(ids) > 1 else []
            features = self._extract(self._reader, after, entry)
        except Exception as error:
            entry.failure = _no_update(excuse) if after is None else _reason(error)
            _log.warning("fedasr: a reply from %r is not captured: %s", entry.id, entry.failure)
        with _never_raising("a reply is not captured"):
            self._capture.put(self._position, entry, features)
        if features and self._fitted:
            self._heard.append((entry.id, features))

    def end_round(self) -> None:
        if self._fitted and self._reader and self._heard:
            with _never_raising(f"round {self._round} has no predictions"):
                self._predict(self._fitted, self._reader)
        self._reader, self._heard, self._is_listening = None, [], False

    def _extract(
        self, reader: ReplyReader, reply: Weights | None, entry: CapturedReply
    ) -> UpdateFeatures:
        """Also notes in `entry` what kind of update it is."""
        read = reader.read(dict(reply or {}))
        # Every update needs the same columns, so the first one settles which tensors are read.
        if self._settled is None:
            if not (changed := reader.changed(read.after)):
                raise BadUpdate("the update is zero")
            self._settled = reader.layout.following(changed)
            self._write_record()
        layout = reader.layout.reading_as(self._settled)
        suites = [self._attacks, *([self._fitted.attacks] if self._fitted else [])]
        featurizers = {id_: f for suite in suites for id_, f in suite.featurizers.items()}
        features = extract_features(featurizers, layout, reader.before, read.after)
        entry.moved, entry.unread = features.moved, len(read.unread)
        entry.noisy = any(
            looks_like_noise(tensor_update(name, layout, reader.before, read.after).delta)
            for name in layout.front_end & set(read.after)
        )
        return features

    def _write_record(self) -> None:
        settled = self._settled or Layout()
        record = RunRecord(
            model=self._name,
            attacks=dict(self._attacks.members),
            front_end=sorted(settled.front_end),
            deep=sorted(settled.deep),
            layers=None if settled.layers is None else dict(settled.layers),
            sends=self._sends,
        )
        self._capture.put_record(record)

    def _predict(self, fitted: FittedAttack, reader: ReplyReader) -> None:
        if warning := fitted.check(reader):
            _log.warning("fedasr: %s", warning)
        scores = fitted.scores([features for _, features in self._heard])
        keys: list[list[Cell]] = [[id_, self._round] for id_, _ in self._heard]
        table = inference_table(["id", "round"], keys, fitted.header.classes, scores)
        self._predictions += table.rows
        for folder in (self._capture.folder, self._out):
            write_private(
                folder / "predictions.csv", replace(table, rows=self._predictions).to_csv()
            )


def _load_fitted(path: Path, names: Sequence[str]) -> FittedAttack:
    """The names choose among its attacks, and may also name others for the capture."""
    fitted = AttackFileHeader.read(path).attacks
    return FittedAttack.load(path, [name for name in names if name in fitted])


@contextmanager
def _never_raising(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _log.warning("fedasr: %s: %s", consequence, _reason(error))


def _no_update(excuse: str) -> str:
    """Flower wraps what a client raised in a traceback, of which one line says why."""
    lines = [line for line in excuse.replace("\\n", "\n").splitlines() if line.strip()]
    ours = (line[line.index(_OUR_EXCUSE) :] for line in reversed(lines) if _OUR_EXCUSE in line)
    said = "".join(filter(str.isprintable, next(ours, lines[-1] if lines else ""))).strip()
    return "the client sent no update" + (f": {said[:_LONGEST_EXCUSE]}" if said else "")


def _reason(error: Exception) -> str:
    is_ours = isinstance(error, BadUpdate)
    return str(error) if is_ours else f"{type(error).__name__}: {first_line(error)}"
