"""How much an Arrow stream unpacks to. pyarrow tells that only by unpacking it."""

import struct
from pathlib import Path

import pyarrow as pa

# Places of fields in the flatbuffers of Arrow's Message.fbs.
_HEADER, _DICTIONARY_DATA, _BUFFERS, _COMPRESSION = 2, 1, 2, 3


def decompressed_bytes(path: Path) -> int:
    """Of its compressed buffers, each of which begins with its own unpacked size."""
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
