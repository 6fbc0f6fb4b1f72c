"""The files in which a `PassiveAdversary` keeps its capture.

RUN/run.json
RUN/replies-COUNT                 empty: a file can still be renamed when the disk is full
RUN/round-N/global.safetensors    W_g, as the round's first node was sent it
RUN/round-N/K/entry.json          the K-th reply, beside a file for each attack's features
RUN/round-N/K/sizes.json          how large its update is in each array
"""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from pydantic import AwareDatetime, BaseModel, RootModel, model_validator
from torch.linalg import vector_norm

from attacks.catalog import AttackSuite
from attacks.featurizer import BadUpdate
from fedasr.capture import Capture, Entry, Text
from fedasr.errors import InputError, listing
from fedasr.models.layout import Layout
from fedasr.models.weights import ORDER, Sends, Weights, hash_weights
from fedasr.reasons import because
from fedasr.results.findings import Circumstances
from fedasr.storage import old_formats
from fedasr.storage.files import read_record, write_private
from fedasr.storage.sealed import DamagedFile, read_sealed, write_sealed
from fedasr.storage.store import UpdateFeatures, is_intact

RUN_NAME = "%Y%m%dT%H%M%S.%f"


class RunRecord(BaseModel):
    schema_version: Literal[1, 2, 3, 4, 5] = 5
    started: AwareDatetime | None = None
    app: Text | None = None
    model: str | None
    attacks: dict[str, tuple[str, ...]]
    front_end: list[str]
    """The tensors that were read, in any reply, as the ones nearest the audio."""
    deep: list[str] = []
    """Those that were read as an encoder's feed-forward blocks."""
    layers: dict[str, str] | None = None
    sends: Sends = "weights"
    unheard: list[int] = []
    """The rounds that the adversary was told not to record."""
    extras: list[Text] = []
    """The names of what replies of any type held beside an update, such as metrics."""
    other_arrays: list[Text] = []
    other_values: list[Text] = []
    """These two name what came in replies of another type than training."""

    def note_read(self, layout: Layout) -> None:
        deep = {name for name, shape in layout.shapes.items() if layout.is_deep(name, shape)}
        self.front_end = sorted(layout.front_end.union(self.front_end))
        self.deep = sorted(deep.union(self.deep))
        self.layers = None if layout.layers is None else {**(self.layers or {}), **layout.layers}


class Size(NamedTuple):
    values: int
    magnitudes: float
    squares: float
    """Both are sums over the values."""


Sizes = RootModel[dict[str, Size]]


def sizes_of(reply: Weights, sent: Weights, sends: Sends) -> dict[str, Size]:
    """Of each array that the server sent too, under the name that it travels by."""
    sizes = {}
    for name, array in reply.items():
        if name in sent and sent[name].shape == array.shape:
            change = array.double()
            if sends == "weights":
                change = change - sent[name].to(array.dtype).double()
            magnitudes, length = (float(vector_norm(change, order)) for order in (1, 2))
            if not length < torch.inf:
                raise BadUpdate(f"{name} is not finite")
            # Whole numbers that come back as they were sent, such as a counter, need no noise.
            values = array.numel() if array.is_floating_point() or length else 0
            sizes[name] = Size(values, magnitudes, length**2)
    return sizes


class _StoredEntry(Entry):
    _migrated = model_validator(mode="before")(old_formats.capture_entry)


class CaptureFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def latest(cls, path: Path) -> "CaptureFolder":
        """`path` is a run's folder, or the adversary's `out`, which has one for each run."""
        runs = sorted(path.glob("run.json")) or sorted(path.glob("*/run.json"))
        if not runs:
            raise InputError(
                f"{path} holds no capture. Give the `out` of a PassiveAdversary, or of an audit "
                "with --keep."
            )
        return max((cls(run.parent) for run in reversed(runs)), key=cls._started)

    def load(self, attacks: AttackSuite) -> Capture:
        record, entries = self.record, self.entries()
        for entry in entries:
            paths = (self.features_path(entry.key, id_) for id_ in attacks.featurizers)
            if not entry.failure and not all(map(is_intact, paths)):
                entry.failure = "its features are missing or damaged"
        caveats = [because("own-app", folder=str(self.path))]
        if record.other_values:
            caveats.append(because("other-replies", names=listing(record.other_values)))
        doubts = []
        if record.schema_version < 4:
            doubts.append(because("old-capture", version=record.schema_version))
        if record.unheard:
            doubts.append(because("unrecorded-rounds", rounds=listing(record.unheard)))
        if (due := self.count()) is None:
            doubts.append(because("uncounted"))
        first = next(filter(self.has_global, (entry.round for entry in entries)), None)
        circumstances = Circumstances(
            reasons=doubts,
            caveats=caveats,
            config={},
            command="",
            model_hash=hash_weights(self.global_weights(first)) if first else "unknown",
        )
        return Capture(
            entries,
            attacks.loader(self.features_path, fill=True),
            self.layout,
            circumstances,
            lost=max((due or 0) - sum(len(entry.senders) for entry in entries), 0),
            # Version 4 kept only the names of the other records.
            unread=record.extras if record.schema_version == 4 else record.other_arrays,
        )

    @cached_property
    def record(self) -> RunRecord:
        return read_record(self.path / "run.json", RunRecord)

    def put_record(self, record: RunRecord) -> None:
        write_private(self.path / "run.json", record.model_dump_json(indent=2))

    @property
    def layout(self) -> Layout:
        front_end, deep = frozenset(self.record.front_end), frozenset(self.record.deep)
        return Layout(front_end=front_end, deep=deep, layers=self.record.layers)

    def put_count(self, replies: int) -> None:
        """How many were due in all, whether or not they came and could be written."""
        tally = self.path / f"replies-{replies}"
        if earlier := _numbered(self.path, "replies-"):
            earlier[max(earlier)].replace(tally)
        else:
            write_private(tally, b"")

    def count(self) -> int | None:
        """`None` if the tally is gone. Version 1 kept none, but numbered each round's replies."""
        if self.record.schema_version > 1:
            return max(_numbered(self.path, "replies-"), default=None)
        rounds = _numbered(self.path, "round-").values()
        return sum(max(_numbered(folder), default=0) for folder in rounds)

    def put_global(self, number: int, weights: Weights) -> None:
        write_sealed(self._global_path(number), weights, {ORDER: json.dumps(list(weights))})

    def global_weights(self, number: int) -> Weights:
        path = self._global_path(number)
        is_old = partial(old_formats.global_weights, capture_version=self.record.schema_version)
        try:
            arrays, metadata = read_sealed(path, is_old)
        except DamagedFile as error:
            raise InputError(f"{path} cannot be read: {error}.") from error
        return {name: torch.from_numpy(arrays[name]) for name in json.loads(metadata[ORDER])}

    def has_global(self, number: int) -> bool:
        return self._global_path(number).is_file()

    def put(self, entry: Entry, update: UpdateFeatures | None) -> None:
        for id_, features in update.features.items() if update else ():
            features.save(self.features_path(entry.key, id_))
        write_private(self.path / entry.key / "entry.json", entry.model_dump_json(exclude={"key"}))

    def entries(self) -> list[Entry]:
        entries: list[Entry] = []
        for round_ in _numbered(self.path, "round-").values():
            for reply in _numbered(round_).values():
                if (reply / "entry.json").is_file():
                    entries.append(read_record(reply / "entry.json", _StoredEntry))
                    entries[-1].key = f"{round_.name}/{reply.name}"
        return sorted(entries, key=lambda entry: (entry.round, entry.senders, entry.nodes))

    def put_sizes(self, key: str, sizes: dict[str, Size]) -> None:
        write_private(self.path / key / "sizes.json", Sizes(sizes).model_dump_json())

    def sizes(self, key: str) -> dict[str, Size]:
        """Empty where the reply was not measured, as before version 4."""
        path = self.path / key / "sizes.json"
        return read_record(path, Sizes).root if path.is_file() else {}

    def features_path(self, key: str, featurizer: str) -> Path:
        return self.path / key / f"{featurizer}.safetensors"

    def _started(self) -> datetime:
        """Before version 5, only the folder's name held the time, and users rename folders."""
        with suppress(InputError):
            if self.record.started:
                return self.record.started
        with suppress(ValueError):
            return datetime.strptime(self.path.name, RUN_NAME).replace(tzinfo=UTC)
        return datetime.fromtimestamp((self.path / "run.json").stat().st_mtime, UTC)

    def _global_path(self, number: int) -> Path:
        return self.path / f"round-{number}" / "global.safetensors"


def _numbered(folder: Path, prefix: str = "") -> dict[int, Path]:
    """Other files and folders, such as a file manager's copies, are no part of a capture."""
    found = ((re.fullmatch(f"{prefix}([0-9]+)", path.name), path) for path in folder.glob("*"))
    return {int(number[1]): path for number, path in found if number}
