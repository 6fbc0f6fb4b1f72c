"""Parquet and Arrow tables, which may hold the recordings themselves, as Hugging Face's do."""

import io
import json
import math
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedasr.corpora.headers import Allowance, Header, Record
from fedasr.corpora.utterances import Entry
from fedasr.corpora.values import column_name
from fedasr.errors import InputError, UnusableUtterance, first_line

_DAMAGE = (
    pa.ArrowInvalid,
    pa.ArrowNotImplementedError,
    pa.ArrowSerializationError,
    OSError,
    struct.error,
)
_ROWS_AT_ONCE, _BYTES_AT_ONCE, _BYTES_A_VALUE = 8192, 2**27, 8
# Places of fields in the flatbuffers of Arrow's Message.fbs.
_HEADER, _DICTIONARY_DATA, _BUFFERS, _COMPRESSION = 2, 1, 2, 3


class ArrowTable:
    def __init__(self, header: Header) -> None:
        self._path, self._is_parquet = header.path, header.path.suffix.lower() == ".parquet"
        try:
            read_schema = pq.read_schema if self._is_parquet else lambda path: _mapped(path).schema
            self._schema = read_schema(self._path)
        except _DAMAGE as error:
            raise self._damaged(error) from error
        # Beside the audio, a column `path` only says where it once was.
        audio = [field.name for field in self._schema if _holds_audio(field)]
        if audio:
            first = min(audio, key=lambda name: column_name(name) != "audio")
            header = header.preferring("path", first)
        names = dict(zip(self._schema.names, header.names(self._schema.names, 1), strict=True))
        self._audio = next((theirs for theirs in audio if names[theirs] == "path"), None)
        self._names = {
            field.name: names[field.name]
            for field in self._schema
            if names[field.name] and field.name not in audio and not pa.types.is_nested(field.type)
        }
        if not self._audio and "path" in {*names.values()} - {*self._names.values()}:
            raise InputError(f"{self._path}: its audio is neither files' names nor their bytes.")

    def entry(self, line: int) -> Entry | None:
        container: Any = "parquet" if self._is_parquet else "arrow"
        return Entry(container, line - 1, self._audio) if self._audio else None

    def records(self) -> Iterator[Record]:
        """Reads no audio. Where the table holds it, the path is the table's own."""
        names, own = tuple(self._names.values()), []
        if self._audio:
            names, own = (*names, "path"), [self._path.name]
        line, classes = 0, {theirs: self._class_names(theirs) for theirs in self._names}
        allowance = Allowance(self._path)
        try:
            for batch in self._batches(list(self._names)):
                allowance.take(sum(map(_unpacked_size, batch.columns)))
                columns = [_cells(batch[theirs], classes[theirs]) for theirs in self._names]
                for cells in zip(*columns, strict=True):
                    line += 1
                    yield Record(line, names, [*cells, *own])
        except _DAMAGE as error:
            raise self._damaged(error) from error

    def _batches(self, columns: list[str]) -> Iterator[Any]:
        if not self._is_parquet:
            return iter(_mapped(self._path).select(columns).to_batches(_ROWS_AT_ONCE))
        file, chunks = _parquet(self._path, columns, None, Allowance(self._path))
        # In these, each value can repeat one that is as long as the whole chunk.
        sizes = [
            chunk.total_uncompressed_size
            for chunk in chunks
            if "DELTA_BYTE_ARRAY" in chunk.encodings or chunk.physical_type.startswith("FIXED")
        ]
        rows = min(_BYTES_AT_ONCE // max([1, *sizes]) + 1, _ROWS_AT_ONCE)
        return file.iter_batches(rows, columns=columns)

    def _class_names(self, column: str) -> Sequence[str]:
        """Hugging Face stores a class as its number, and the names in the schema."""
        try:
            features = json.loads(self._schema.metadata[b"huggingface"])["info"]["features"]
            return list(features[column]["names"])
        except (KeyError, TypeError, ValueError):
            return []

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self._path} is not a readable table: {first_line(error)}")


def read_entry(path: Path, entry: Entry) -> bytes | Path:
    """An encoded recording, or the file that the row names in its place."""
    try:
        if entry.container == "arrow":
            value = _mapped(path)[entry.column][entry.position].as_py()
        else:
            file = pq.ParquetFile(path)
            sizes = (file.metadata.row_group(i).num_rows for i in range(file.num_row_groups))
            firsts = list(accumulate(sizes, initial=0))
            group = bisect_right(firsts, entry.position) - 1
            cells = _row_group(path, path.stat().st_mtime_ns, entry.column, group)
            value = cells[entry.position - firsts[group]].as_py()
    except (*_DAMAGE, ValueError) as error:
        raise UnusableUtterance(f"not readable as audio: {first_line(error)}") from error
    audio = value if isinstance(value, dict) else {"bytes": value}
    if audio.get("bytes"):
        return bytes(audio["bytes"])
    if audio.get("array") and audio.get("sampling_rate"):
        return _as_wav(audio["array"], audio["sampling_rate"])
    if audio.get("path"):
        return path.parent / audio["path"]
    raise UnusableUtterance("its row has no audio")


@lru_cache(maxsize=1)
def _row_group(path: Path, _modified: int, column: str, group: int) -> Any:
    """Parquet gives no single row, and a speaker's rows tend to lie together."""
    file, _ = _parquet(path, [column], group, Allowance(path, math.inf))
    return file.read_row_group(group, columns=[column])[column]


def _parquet(
    path: Path, columns: Sequence[str], group: int | None, allowance: Allowance
) -> tuple[Any, list[Any]]:
    """The file and these columns' chunks, if they are within the limit. Repeats stay packed."""
    metadata = pq.read_metadata(path)
    groups = map(metadata.row_group, range(metadata.num_row_groups) if group is None else [group])
    chunks = [
        chunk
        for each in groups
        for chunk in map(each.column, range(each.num_columns))
        if {chunk.path_in_schema, chunk.path_in_schema.partition(".")[0]} & {*columns}
    ]
    allowance.take(sum(c.total_uncompressed_size + _BYTES_A_VALUE * c.num_values for c in chunks))
    packed = {c.path_in_schema for c in chunks if c.has_dictionary_page}
    packed -= {c.path_in_schema for c in chunks if "DELTA" in "".join(c.encodings)}
    return pq.ParquetFile(path, read_dictionary=list(packed)), chunks


def _unpacked_size(column: Any) -> int:
    if not pa.types.is_dictionary(column.type):
        # A column of nulls or of runs takes no room, however many rows it has.
        return max(column.nbytes, _BYTES_A_VALUE * len(column))
    with suppress(pa.ArrowNotImplementedError):
        return pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0
    return _BYTES_A_VALUE * len(column)


def _mapped(path: Path) -> Any:
    return _table(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _table(path: Path, _modified: int) -> Any:
    """Copies nothing, unless the file is compressed. Then it is unpacked once for all its rows."""
    Allowance(path).take(decompressed_bytes(path))
    return pa.ipc.open_stream(pa.memory_map(str(path))).read_all()


def decompressed_bytes(path: Path) -> int:
    """pyarrow tells this only by unpacking. Each compressed buffer begins with its own size."""
    total = 0
    for message in pa.ipc.MessageReader.open_stream(pa.memory_map(str(path))):
        if message.type == "schema":
            continue
        metadata = memoryview(message.metadata)
        batch = _field(metadata, _number("I", metadata, 0), _HEADER)
        if message.type == "dictionary":
            batch = _field(metadata, batch, _DICTIONARY_DATA)
        if _field(metadata, batch, _COMPRESSION) and (first := _field(metadata, batch, _BUFFERS)):
            listed = metadata[first + 4 :][: 16 * _number("I", metadata, first)]
            starts = (start for start, size in struct.iter_unpack("<qq", listed) if size)
            total += sum(max(_number("q", memoryview(message.body), at), 0) for at in starts)
    return total


def _field(data: memoryview, table: int, place: int) -> int:
    """Where the table or the list begins that a field points to, or 0 if the field is absent."""
    index, slot = table - _number("i", data, table), 4 + 2 * place
    offset = _number("H", data, index + slot) if slot < _number("H", data, index) else 0
    return offset and table + offset + _number("I", data, table + offset)


def _number(kind: str, data: memoryview, at: int) -> int:
    return struct.unpack_from(f"<{kind}", data, at)[0]


def _holds_audio(field: Any) -> bool:
    if pa.types.is_struct(field.type):
        return bool({"bytes", "array", "path"} & {part.name for part in field.type})
    is_bytes = pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type)
    return is_bytes and column_name(field.name).startswith(("audio", "wav", "bytes", "speech"))


def _cells(column: Any, classes: Sequence[str]) -> list[str]:
    try:
        values = column.to_pylist()
    except (OverflowError, ValueError):
        values = list(map(_value, column))
    if classes and pa.types.is_integer(column.type):
        values = list(map(dict(enumerate(classes)).get, values))
    values = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values]
    return ["" if value is None else str(value) for value in values]


def _value(cell: Any) -> Any:
    """One that Python cannot hold, such as a date in the year 100,000, counts as empty."""
    with suppress(OverflowError, ValueError):
        return cell.as_py()
    return None


def _as_wav(samples: Sequence[float], rate: int) -> bytes:
    import soundfile

    try:
        values = np.asarray(samples, np.float32)
        soundfile.write(wav := io.BytesIO(), values, int(rate), format="WAV", subtype="FLOAT")
    except (ValueError, OverflowError, soundfile.LibsndfileError) as error:
        raise UnusableUtterance(f"not readable as audio: {first_line(error)}") from error
    return wav.getvalue()
