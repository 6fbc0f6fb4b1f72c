"""What the adversary does in a user's own app. Nothing in here may stop their training."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from attacks.attack_file import FittedAttack
from attacks.catalog import choose_attacks
from attacks.extraction import BadUpdate, extract_features
from attacks.live.capture import Capture, CapturedReply, RunRecord
from attacks.live.replies import ReplyReader
from fedasr.errors import first_line
from fedasr.features import UpdateFeatures
from fedasr.files import absolute_model, check_writable, write_private
from fedasr.models.families import open_model
from fedasr.models.weights import Weights
from fedasr.report.tables import Cell, inference_table

# Flower shows this logger in a run's log.
_log = logging.getLogger("flwr").getChild("fedasr")


class Recorder:
    def __init__(
        self,
        model: str | Path,
        out: str | Path,
        attack: str | Sequence[str] = (),
        attack_file: str | Path | None = None,
        rounds: Collection[int] | None = None,
    ) -> None:
        self._out, self._rounds = Path(out).expanduser().absolute(), rounds
        check_writable(self._out, "The capture")
        self._model = absolute_model(str(model))
        self._stock = open_model(self._model).layout
        names = [
            name.strip() for name in (attack.split(",") if isinstance(attack, str) else attack)
        ]
        self._attacks = choose_attacks(names)
        self._fitted = FittedAttack.load(Path(attack_file), names) if attack_file else None
        self._capture = Capture(self._out / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}")
        self._front_end: frozenset[str] | None = None
        self._reader: ReplyReader | None = None
        self._predictions: list[Sequence[Cell]] = []

    def begin_round(self, number: int, before: Weights) -> None:
        self._round, self._position, self._reader = number, 0, None
        self._heard: list[tuple[str, UpdateFeatures]] = []
        if self._rounds is not None and number not in self._rounds:
            return
        with _never_raising(f"round {number} is not captured"):
            self._reader = ReplyReader(self._stock, before)
            self._write_record()
            self._capture.put_global(number, before)

    def hear(self, identify: Callable[[], object], after: Weights | None) -> None:
        if self._reader is None:
            return
        self._position += 1
        entry, features = CapturedReply(id="unknown", round=self._round), None
        try:
            entry.id = str(identify())
            features = self._extract(self._reader, after)
            entry.moved = features.moved
        except Exception as error:
            entry.failure = "the client sent no update" if after is None else _reason(error)
            _log.warning("fedasr: a reply from %r is not captured: %s", entry.id, entry.failure)
        with _never_raising("a reply is not captured"):
            self._capture.put(self._position, entry, features)
        if features and self._fitted:
            self._heard.append((entry.id, features))

    def end_round(self) -> None:
        if self._fitted and self._reader and self._heard:
            with _never_raising(f"round {self._round} has no predictions"):
                self._predict(self._fitted, self._reader)
        self._reader, self._heard = None, []

    def _extract(self, reader: ReplyReader, reply: Weights | None) -> UpdateFeatures:
        after = reader.after(reply or {})
        # Every update needs the same columns, so the first one settles which tensors are read.
        if self._front_end is None:
            if not (changed := reader.changed(after)):
                raise BadUpdate("the update is zero")
            self._front_end = reader.layout.following(changed).front_end
            self._write_record()
        layout = replace(reader.layout, front_end=self._front_end)
        suites = [
            self._attacks,
            *([self._fitted.attacks] if self._fitted else []),
        ]
        featurizers = {id_: f for suite in suites for id_, f in suite.featurizers.items()}
        return extract_features(featurizers, layout, reader.before, after)

    def _write_record(self) -> None:
        front_end, attacks = sorted(self._front_end or ()), dict(self._attacks.members)
        self._capture.put_record(RunRecord(model=self._model, attacks=attacks, front_end=front_end))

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


@contextmanager
def _never_raising(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _log.warning("fedasr: %s: %s", consequence, _reason(error))


def _reason(error: Exception) -> str:
    is_ours = isinstance(error, BadUpdate)
    return str(error) if is_ours else f"{type(error).__name__}: {first_line(error)}"
