"""A lhotse CutSet. Each supervision is an utterance, and its custom fields are attributes.

lhotse only parses the file. Its loader would run a recording's command, or fetch its URL.
"""

import gzip
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fedasr.corpora.headers import Allowance
from fedasr.corpora.kaldi import Piped, locate, read_pipe
from fedasr.corpora.utterances import Corpus, Utterance
from fedasr.corpora.values import attributes_from, column_name, tidy
from fedasr.errors import InputError, UnusableUtterance, first_line, missing_extra
from fedasr.skips import Skips

_OVERHANG_SECONDS = 0.01
_LONGEST_LINE = 2**24


def read_lhotse(path: Path) -> Corpus:
    try:
        import lhotse
    except ImportError as error:
        raise missing_extra("lhotse", "lhotse:FILE") from error
    utterances, skips = [], Skips()
    for number, entry in enumerate(_entries(path, lhotse), start=1):
        with _skipping(f"{path}, cut {number}", skips):
            fields = json.loads(entry) if isinstance(entry, bytes) else entry
            if not isinstance(cut := lhotse.serialization.deserialize_item(fields), lhotse.cut.Cut):
                raise UnusableUtterance(
                    f"a {type(cut).__name__} is no cut: see `lhotse cut simple`"
                )
            if not (cut := _without_padding(cut)).supervisions:
                skips.add(cut.id, "the cut has no supervision")
            for supervision in cut.supervisions:
                with _skipping(supervision.id, skips):
                    utterances.append(_utterance(cut, supervision, path.parent))
    return Corpus(utterances, list(skips))


@contextmanager
def _skipping(name: str, skips: Skips) -> Iterator[None]:
    """lhotse checks no field's type, so a damaged cut can raise anything."""
    try:
        yield
    except MemoryError:
        raise
    except UnusableUtterance as error:
        skips.add(name, str(error))
    except Exception as error:
        skips.add(name, f"the cut is damaged: {first_line(error)}")


def _entries(path: Path, lhotse: Any) -> Iterator[Any]:
    """Each cut's line, or its fields where the file is one list."""
    opened: Any = partial(gzip.open if path.suffix == ".gz" else open, path, "rb")
    try:
        with opened() as file:
            allowance = Allowance(path, math.inf)
            for block in iter(partial(file.read, 2**20), b""):
                allowance.take(len(block))
        if ".jsonl" not in path.suffixes:
            kind = "json" if ".json" in path.suffixes else "yaml"
            yield from getattr(lhotse.serialization, f"load_{kind}")(path)
            return
        with opened() as file:
            yield from filter(bytes.strip, iter(partial(file.readline, _LONGEST_LINE), b""))
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{path} is not a file of lhotse cuts: {first_line(error)}") from error


def _without_padding(cut: Any) -> Any:
    tracks = [t.cut for t in getattr(cut, "tracks", ()) if type(t.cut).__name__ != "PaddingCut"]
    return tracks[0] if len(tracks) == 1 else cut


def _utterance(cut: Any, supervision: Any, folder: Path) -> Utterance:
    if hasattr(cut, "tracks"):
        raise UnusableUtterance("the cut is a mix of several")
    if not cut.has_recording:
        raise UnusableUtterance("the cut has no recording")
    if any(_name(change) != "Resample" for change in cut.recording.transforms or ()):
        raise UnusableUtterance("the cut is augmented")
    if supervision.start < -_OVERHANG_SECONDS or supervision.end > cut.duration + _OVERHANG_SECONDS:
        raise UnusableUtterance("the cut holds only a part of its supervision")
    if not 0 < cut.start + supervision.end < math.inf:
        raise UnusableUtterance("the cut is damaged: its times are not seconds")
    text, speaker = (tidy(str(field or "")) for field in (supervision.text, supervision.speaker))
    if not (text and speaker):
        raise UnusableUtterance(f"the supervision has no {'speaker' if text else 'text'}")

    fields = {"gender": supervision.gender, "language": supervision.language}
    fields = (
        (cut.custom or {}) | (supervision.custom or {}) | {k: v for k, v in fields.items() if v}
    )
    cells = {column_name(k): str(v) for k, v in fields.items() if isinstance(v, str | int | float)}
    source, start = _source(cut, supervision), max(cut.start + supervision.start, 0.0)
    path, end = locate(source.file, folder), start + supervision.duration
    return Utterance(path, text, speaker, attributes_from(cells), start, end, source.channel)


def _source(cut: Any, supervision: Any) -> Piped:
    """The file with the speaker's channels, and which of the file's that is, if just one."""
    channels = _channels(supervision.channel) & _channels(cut.channel)
    sources = [source for source in cut.recording.sources if channels & set(source.channels)]
    if len(sources) != 1 or 1 < len(channels) < len(sources[0].channels):
        raise UnusableUtterance("its channels are not one, or all, of one file")
    (source,) = sources
    if source.type not in ("file", "command"):
        raise UnusableUtterance(f"its recording is not a file on this machine: {source.type}")
    piped = read_pipe(source.source) if source.type == "command" else Piped(source.source)
    if len(channels) < len(source.channels):
        return Piped(piped.file, source.channels.index(channels.pop()))
    return piped


def _channels(channel: int | list[int]) -> set[int]:
    return {channel} if isinstance(channel, int) else set(channel)


def _name(transform: Any) -> str:
    return transform["name"] if isinstance(transform, dict) else type(transform).__name__
