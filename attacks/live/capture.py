"""The folder in which a live adversary keeps what it heard.

RUN/run.json
RUN/replies-COUNT                 empty: a file can still be renamed when the disk is full
RUN/round-N/global.safetensors    W_g, as the round's first node was sent it
RUN/round-N/K/entry.json          the K-th reply, beside a file for each attack's features
RUN/round-N/K/sizes.json          how large its update is in each array
"""

import json
import re
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import safetensors.torch
from pydantic import BaseModel, BeforeValidator, RootModel

from fedasr.errors import InputError
from fedasr.models.layout import Layout
from fedasr.models.sends import Sends
from fedasr.models.weight_files import ORDER, open_weights
from fedasr.models.weights import Weights, hash_weights
from fedasr.storage.features import UpdateFeatures
from fedasr.storage.files import read_record, write_private

UNKNOWN = "unknown"
"""The id of a reply that could not be identified."""
_CHECKSUM = "checksum"
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: object) -> str:
    """Text that a client chose, with what a terminal would obey spelled out."""
    return _CONTROLS.sub(lambda c: " " if c[0].isspace() else ascii(c[0])[1:-1], str(text))


_Text = Annotated[str, BeforeValidator(harmless)]


class RunRecord(BaseModel):
    """A run record says what a capture is of: the model, the attacks and the tensors they read."""

    schema_version: Literal[1, 2, 3, 4] = 4
    model: str | None
    attacks: dict[str, tuple[str, ...]]
    """For each attack, the ids of its features, which every usable reply has."""
    front_end: list[str]
    """The tensors that were read as the ones nearest the audio."""
    deep: list[str] = []
    """Those that stood in for an encoder's feed-forward blocks."""
    layers: dict[str, str] | None = None
    """Of each tensor, where they were inferred."""
    sends: Sends = "weights"
    unheard: list[int] = []
    """The rounds that the adversary was told not to listen to."""
    extras: list[_Text] = []
    """The names of what replies of any type held beside an update, such as metrics."""


class Size(NamedTuple):
    """A size says how large an update is in one array."""

    values: int
    magnitudes: float
    squares: float
    """Both are sums over the values."""


Sizes = RootModel[dict[str, Size]]


class CapturedReply(BaseModel, validate_assignment=True):
    """This is a capture's entry for one reply or one sum: whose it is, and whether it is usable."""

    id: _Text
    round: int
    moved: float | None = None
    failure: _Text | None = None
    cohort: list[_Text] = []
    """Under secure aggregation, the ids of all whose mean this is."""
    noisy: bool = False
    unread: int = 0
    """How many of its arrays W_g had no counterpart for."""
    nodes: list[_Text] = []
    """The nodes whose arrays it holds. It is empty where no arrays came."""
    sent: str = ""
    """A digest of the weights that it started from. Updates of different weights can differ for
    that reason alone."""

    @property
    def ids(self) -> list[str]:
        return self.cohort or [self.id]


class Capture:
    """A capture is the folder in which a passive adversary keeps what it heard in one run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def latest(cls, folder: Path) -> "Capture":
        """`folder` is a run's, or the adversary's `out`, in which runs are named by their time."""
        runs = sorted(folder.glob("run.json")) or sorted(folder.glob("*/run.json"))
        if not runs:
            raise InputError(f"{folder} holds no capture. Give the `out` of a PassiveAdversary.")
        return cls(runs[-1].parent)

    def layout(self) -> Layout:
        """Which tensors the attacks read, and which layers those are in."""
        record = self.record()
        front_end, deep = frozenset(record.front_end), frozenset(record.deep)
        return Layout(front_end=front_end, deep=deep, layers=record.layers)

    def put_record(self, record: RunRecord) -> None:
        write_private(self.folder / "run.json", record.model_dump_json(indent=2))

    def record(self) -> RunRecord:
        return read_record(self.folder / "run.json", RunRecord)

    def put_count(self, replies: int) -> None:
        """How many were due in all, whether or not they came and could be written."""
        tally = self.folder / f"replies-{replies}"
        if earlier := _numbered(self.folder, "replies-"):
            earlier[max(earlier)].replace(tally)
        else:
            write_private(tally, b"")

    def count(self) -> int:
        """Version 1 kept no tally, but numbered each round's replies."""
        if tallies := _numbered(self.folder, "replies-"):
            return max(tallies)
        rounds = _numbered(self.folder, "round-").values()
        return sum(max(_numbered(folder), default=0) for folder in rounds)

    def put_global(self, number: int, weights: Weights) -> None:
        tensors = {name: tensor.contiguous() for name, tensor in weights.items()}
        metadata = {ORDER: json.dumps(list(weights)), _CHECKSUM: hash_weights(tensors)}
        write_private(self._global_path(number), safetensors.torch.save(tensors, metadata))

    def global_weights(self, number: int) -> Weights:
        """Before version 3 they had no checksum."""
        weights = open_weights(path := self._global_path(number))
        with safetensors.safe_open(path, "pt") as file:
            stated = (file.metadata() or {}).get(_CHECKSUM)
        if (stated or self.record().schema_version > 2) and stated != hash_weights(weights):
            raise InputError(f"{path} is damaged: its values are not those that were saved.")
        return weights

    def has_global(self, number: int) -> bool:
        return self._global_path(number).is_file()

    def put(self, position: int, entry: CapturedReply, update: UpdateFeatures | None) -> None:
        folder = self.folder / f"round-{entry.round}" / str(position)
        for featurizer, features in update.features.items() if update else ():
            features.save(folder / f"{featurizer}.safetensors")
        write_private(folder / "entry.json", entry.model_dump_json())

    def put_sizes(self, position: int, number: int, sizes: dict[str, Size]) -> None:
        path = self.folder / f"round-{number}" / str(position) / "sizes.json"
        write_private(path, Sizes(sizes).model_dump_json())

    def sizes(self, key: str) -> dict[str, Size]:
        """Empty where the reply was not measured, as before version 4."""
        path = self.folder / key / "sizes.json"
        return read_record(path, Sizes).root if path.is_file() else {}

    def entries(self) -> dict[str, CapturedReply]:
        """By key, in an order that owes nothing to the order of arrival."""
        rounds = _numbered(self.folder, "round-").values()
        paths = (reply / "entry.json" for each in rounds for reply in _numbered(each).values())
        found = {
            path.parent.relative_to(self.folder).as_posix(): read_record(path, CapturedReply)
            for path in paths
            if path.is_file()
        }
        return dict(sorted(found.items(), key=lambda item: (item[1].round, item[1].id, item[0])))

    def features_path(self, key: str, featurizer: str) -> Path:
        return self.folder / key / f"{featurizer}.safetensors"

    def _global_path(self, number: int) -> Path:
        return self.folder / f"round-{number}" / "global.safetensors"


def _numbered(folder: Path, prefix: str = "") -> dict[int, Path]:
    """Other files and folders, such as a file manager's copies, are no part of a capture."""
    found = ((re.fullmatch(f"{prefix}([0-9]+)", path.name), path) for path in folder.glob("*"))
    return {int(number[1]): path for number, path in found if number}
