"""Parquet and Arrow tables, which may hold the recordings themselves, as Hugging Face's do."""

import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from fedasr.corpora.headers import Allowance, Header, Record
from fedasr.corpora.utterances import decoding
from fedasr.corpora.values import column_name
from fedasr.errors import InputError, UnusableUtterance, failing_as

_ROWS_AT_ONCE, _BYTES_A_VALUE = 64, 8
# A compressed buffer of Arrow's is its size in 8 bytes, and then a frame of Zstandard or LZ4.
_FRAME = re.compile(rb"(?:\x28\xb5\x2f\xfd|\x04\x22\x4d\x18)(?<=(.{5})\0\0\0....)", re.DOTALL)


def arrow_records(header: Header) -> Iterator[Record]:
    """Reads no audio. Where the table holds it, the path is the table's own."""
    path = header.path
    with failing_as(f"{path} is not a readable table"):
        is_arrow = path.suffix.lower() == ".arrow"
        schema = pa.ipc.open_stream(_stream(path)).schema if is_arrow else pq.read_schema(path)
        ours, audio = _columns(schema, header)
        own = {"path": path.name} if audio else {}
        names = (*ours.values(), *own)
        line, classes = 0, {theirs: _class_names(schema, theirs) for theirs in ours}
        for batch in _batches(path, list(ours), Allowance(path)):
            columns = [_cells(batch[theirs], classes[theirs]) for theirs in ours]
            for cells in zip(*columns, strict=True):
                line += 1
                yield Record(line, names, [*cells, *own.values()], audio)


def _columns(schema: Any, header: Header) -> tuple[dict[str, str], str]:
    """Returns our name for each column of plain values, and the column of recordings, if any."""
    # Beside the audio, a column `path` only says where it once was.
    if holders := [field.name for field in schema if _holds_audio(field)]:
        first = min(holders, key=lambda name: column_name(name) != "audio")
        header = Header(header.path, header.required, {"path": first} | header.columns)
    names = dict(zip(schema.names, header.names(schema.names, 1), strict=True))
    audio = next((theirs for theirs in holders if names[theirs] == "path"), "")
    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    ours = {theirs: names[theirs] for theirs in flat if names[theirs] and theirs not in holders}
    if not audio and "path" in {*names.values()} - {*ours.values()}:
        raise InputError(f"{header.path}: its audio is neither files' names nor their bytes.")
    return ours, audio


def _batches(
    path: Path, columns: list[str], allowance: Allowance, group: int | None = None
) -> Iterator[Any]:
    """A batch has few rows, as each may repeat a long value that the file holds once."""
    if path.suffix.lower() == ".arrow":
        batches = _mapped(path, path.stat().st_mtime_ns).select(columns).to_batches(_ROWS_AT_ONCE)
    else:
        file = pq.ParquetFile(path)
        groups = range(file.num_row_groups) if group is None else [group]
        stated = copy(allowance)
        for each in map(file.metadata.row_group, groups):
            for chunk in map(each.column, range(each.num_columns)):
                if {chunk.path_in_schema, chunk.path_in_schema.split(".")[0]} & {*columns}:
                    stated.take(chunk.total_uncompressed_size + _BYTES_A_VALUE * chunk.num_values)
        batches = file.iter_batches(_ROWS_AT_ONCE, groups, columns)
    for batch in batches:
        allowance.take(sum(map(_unpacked_size, batch.columns)))
        yield batch


def _class_names(schema: Any, column: str) -> Sequence[str]:
    """Hugging Face stores a class as its number, and the names in the schema."""
    with suppress(KeyError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return list(features[column]["names"])
    return []


def read_entry(path: Path, column: str, row: int) -> bytes | Path:
    """An encoded recording, or the file that the row names in its place."""
    with decoding():
        value = _cell_at(path, column, row).as_py()
        audio = value if isinstance(value, dict) else {"bytes": value}
        if audio.get("bytes"):
            return bytes(audio["bytes"])
        if audio.get("array") and audio.get("sampling_rate"):
            samples, rate = np.asarray(audio["array"], np.float32), int(audio["sampling_rate"])
            soundfile.write(wav := io.BytesIO(), samples, rate, format="WAV", subtype="FLOAT")
            return wav.getvalue()
    if not audio.get("path"):
        raise UnusableUtterance("its row has no audio")
    return path.parent / audio["path"]


def _cell_at(path: Path, column: str, row: int) -> Any:
    if path.suffix.lower() == ".arrow":
        return _mapped(path, path.stat().st_mtime_ns)[column][row]
    metadata, group = pq.read_metadata(path), 0
    while row >= (size := metadata.row_group(group).num_rows):
        group, row = group + 1, row - size
    return _row_group(path, path.stat().st_mtime_ns, column, group)[row]


@lru_cache(maxsize=1)
def _row_group(path: Path, _modified: int, column: str, group: int) -> Any:
    """Parquet gives no single row, and a speaker's rows tend to lie together."""
    batches = _batches(path, [column], Allowance(path, math.inf), group)
    return pa.Table.from_batches(batches)[column]


def _unpacked_size(column: Any) -> int:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    # A column of nulls or of runs takes no room, however many rows it has.
    return max(column.nbytes, _BYTES_A_VALUE * len(column))


@lru_cache(maxsize=1)
def _mapped(path: Path, _modified: int) -> Any:
    """Copies nothing, unless the file is compressed. Then it is unpacked once for all its rows."""
    Allowance(path).take(decompressed_bytes(path))
    return pa.ipc.open_stream(_stream(path)).read_all()


def _stream(path: Path) -> Any:
    """Arrow's file format is its stream format, between a mark and an index."""
    content = pa.memory_map(str(path)).read_buffer()
    return content[8:] if content[:6].to_pybytes() == b"ARROW1" else content


def decompressed_bytes(path: Path) -> int:
    """pyarrow tells this only by unpacking."""
    bodies = (message.body for message in pa.ipc.MessageReader.open_stream(_stream(path)))
    packed = (body for body in bodies if body and _FRAME.match(body, 8))
    return sum(int.from_bytes(size, "little") for body in packed for size in _FRAME.findall(body))


def _holds_audio(field: Any) -> bool:
    if pa.types.is_struct(field.type):
        return bool({"bytes", "array", "path"} & {part.name for part in field.type})
    is_bytes = pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type)
    return is_bytes and column_name(field.name).startswith(("audio", "wav", "bytes", "speech"))


def _cells(column: Any, classes: Sequence[str]) -> list[str]:
    values = list(map(_value, column)) if pa.types.is_temporal(column.type) else column.to_pylist()
    if classes and pa.types.is_integer(column.type):
        values = list(map(dict(enumerate(classes)).get, values))
    values = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values]
    return ["" if value is None else str(value) for value in values]


def _value(cell: Any) -> Any:
    """One that Python cannot hold, such as a date in the year 100,000, counts as empty."""
    with suppress(OverflowError, ValueError):
        return cell.as_py()
    return None
