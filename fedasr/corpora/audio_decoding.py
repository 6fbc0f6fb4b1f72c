"""From a file's bytes to its samples.

libsndfile reads what it reads whole, because a recording's digest depends on the decoder, and a
fine-tuned model lists digests. FFmpeg reads the rest: phones' formats, and headers that understate
the length.
"""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
import soundfile

from fedasr.corpora.utterances import decoding
from fedasr.errors import UnusableUtterance

# No playlists, which would have FFmpeg open other files and addresses.
_CONTAINERS = "wav,w64,aiff,au,caf,flac,ogg,mp3,aac,mov,matroska,amr,asf,nistsphere,wv,avi,mpegts"
_FORMAT_NAMES = {"mov": "M4A", "matroska": "WEBM", "nistsphere": "NIST"}
_UNKNOWN_LENGTH = 2**62
_OGG_PADDING_SECONDS = 0.3
_SEEK_FROM_SECONDS, _PRE_ROLL_SECONDS = 30, 1
_MP3_DELAY = 1105
"""Frames of silence before the sound. A header usually says so, and FFmpeg then drops them."""

Encoded = Path | bytes


@contextmanager
def open_decoder(encoded: Encoded) -> Iterator["_Libsndfile | _FFmpeg"]:
    """Raises `UnusableUtterance`, also for what goes wrong while reading.

    A decoder knows its `seconds` to within an encoder's padding. Its `read` gives frames by
    channels in float32, and fewer where the recording ends.
    """
    source = encoded if isinstance(encoded, Path) else io.BytesIO(encoded)
    with decoding(soundfile.LibsndfileError, OSError, av.FFmpegError):
        try:
            file = soundfile.SoundFile(source)
        # The TypeError asks for the rate of a file that is named .raw.
        except (soundfile.LibsndfileError, TypeError):
            yield _FFmpeg(encoded)
            return
        with file:
            yield _checked(file, encoded)


def _checked(file: soundfile.SoundFile, encoded: Encoded) -> "_Libsndfile | _FFmpeg":
    # libsndfile decodes the byte that pads an odd number of GSM blocks as one more block.
    if (file.format, file.subtype) == ("WAV", "GSM610") or _wav_runs_on(encoded):
        return _FFmpeg(encoded)
    seconds, padding = (stated := file.frames / file.samplerate), 0.0
    if file.format in ("MP3", "FLAC", "OGG"):
        with suppress(av.FFmpegError):
            seconds, padding = _counted_length(encoded)
    if file.frames >= _UNKNOWN_LENGTH or seconds > stated + padding:
        return _FFmpeg(encoded)
    return _Libsndfile(file, min(stated, seconds + padding))


class _Libsndfile:
    def __init__(self, file: soundfile.SoundFile, seconds: float) -> None:
        self._file, self.seconds = file, seconds
        self.rate: int = file.samplerate
        self.channels: int = file.channels
        self.file_format: str = file.format

    def read(self, first: int, last: int) -> np.ndarray:
        file = self._file
        first, last = min(first, file.frames), min(last, file.frames)
        if file.seekable():
            file.seek(first)
        else:
            for start in range(0, first, self.rate):
                file.read(min(self.rate, first - start))
        return file.read(max(last - first, 0), dtype="float32", always_2d=True)


class _FFmpeg:
    def __init__(self, encoded: Encoded) -> None:
        self._encoded = encoded
        with _track(encoded) as track:
            name = track.container.format.name.partition(",")[0]
            self.rate: int = track.codec_context.rate
            self.channels: int = track.codec_context.channels
            self._delay = _MP3_DELAY if name == "mp3" and not track.start_time else 0
        self.file_format = _FORMAT_NAMES.get(name, name.upper())
        self.seconds = _counted_length(encoded)[0]

    def read(self, first: int, last: int) -> np.ndarray:
        first, last = first + self._delay, last + self._delay
        position, pieces = 0, [np.empty((0, self.channels), np.float32)]
        with _track(self._encoded) as track:
            layout, frames = track.codec_context.layout, self._frames(track)
            # The timestamps of joined Ogg files start again, so there one has to count.
            if first > _SEEK_FROM_SECONDS * self.rate and self.file_format != "OGG":
                position, frames = self._near(first, track)
            for samples in _as_floats(frames, layout, self.rate):
                block = samples.reshape(-1, self.channels)
                if position + len(block) > first:
                    pieces.append(block[max(first - position, 0) : max(last - position, 0)])
                position += len(block)
                if position >= last:
                    break
        return np.concatenate(pieces)

    def _near(self, first: int, track: Any) -> tuple[int, Iterator[Any]]:
        """The frames from a little before a position, and the position of the first of them."""
        origin = next((frame.time for frame in self._frames(track)), None) or 0.0
        target = origin + first / self.rate - _PRE_ROLL_SECONDS
        track.container.seek(int(target / track.time_base), stream=track)
        frames = self._frames(track)
        if (frame := next(frames, None)) is None:
            return first, frames
        if frame.time is None or (position := round((frame.time - origin) * self.rate)) > first:
            raise UnusableUtterance("not readable as audio: its timestamps miss the slice")
        return position, chain([frame], frames)

    def _frames(self, track: Any) -> Iterator[Any]:
        for packet in track.container.demux(track):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                # MP3 files that were joined have tags between their frames.
                if self.file_format != "MP3":
                    raise


def _as_floats(frames: Iterator[Any], layout: Any, rate: int) -> Iterator[np.ndarray]:
    """Interleaved. Where files were joined, the rate and the channels may change on the way."""
    for _, alike in groupby(frames, attrgetter("format.name", "layout.name", "sample_rate")):
        resampler = av.AudioResampler("flt", layout, rate)
        for frame in alike:
            yield from (converted.to_ndarray() for converted in resampler.resample(frame))


@contextmanager
def _track(encoded: Encoded) -> Iterator[Any]:
    options = {"format_whitelist": _CONTAINERS, "ignore_length": str(int(_wav_runs_on(encoded)))}
    with _binary(encoded) as file, av.open(file, "r", options=options) as container:
        tracks = [t for t in container.streams.audio if t.codec_context and t.codec_context.rate]
        chosen = [t for t in tracks if t.disposition & av.stream.Disposition.default] or tracks
        if len(chosen) != 1:
            raise UnusableUtterance(f"not readable as audio: it has {len(chosen)} sound tracks")
        yield chosen[0]


def _counted_length(encoded: Encoded) -> tuple[float, float]:
    """The seconds that its packets add up to, and how many of them may be an encoder's padding."""
    if isinstance(encoded, bytes):
        return _count.__wrapped__(encoded)
    return _count(encoded, encoded.stat().st_size, encoded.stat().st_mtime_ns)


@lru_cache(maxsize=256)
def _count(encoded: Encoded, *_state: int) -> tuple[float, float]:
    """Remembered, as a long recording is opened again for each of its slices."""
    with _track(encoded) as track:
        # Where Vorbis trims more than its last packet, that packet's duration wraps around.
        packets = track.container.demux(track)
        durations = [packet.duration for packet in packets if 0 < (packet.duration or 0) < 2**31]
        seconds = float(sum(durations) * track.time_base)
        longest = float(max(durations, default=0) * track.time_base)
        if track.codec_context.name == "flac":
            return seconds, 0.5 / track.codec_context.rate
        if track.container.format.name == "ogg":
            return seconds, _OGG_PADDING_SECONDS
        # An MP3 that starts late has a header that says how much to trim at both ends.
        if delay := float((track.start_time or 0) * track.time_base):
            return seconds, abs(delay) + 3 * longest
        return seconds, longest


def _wav_runs_on(encoded: Encoded) -> bool:
    """Whether samples follow the stated end, as a recorder leaves them that never finished."""
    with _binary(encoded) as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        if file.read(4) != b"RIFF":
            return False
        position, name = 12, b""
        while name != b"data" and position + 8 <= size:
            file.seek(position)
            name, length = struct.unpack("<4sI", file.read(8))
            position += 8 + length + length % 2
        if name != b"data" or size - position < 8:
            return False
        # Not every writer pads a chunk to an even length.
        for start in {position, position - length % 2}:
            file.seek(start)
            name, rest = struct.unpack("<4sI", file.read(8))
            is_chunk = re.fullmatch(rb"[\w ]{4}", name) and start + rest <= size
            if is_chunk or name.startswith((b"ID3", b"TAG", b"APET", b"LIST")):
                return False
        # Some copies are filled up with zeros.
        file.seek(position)
        return any(block.strip(b"\0") for block in iter(lambda: file.read(2**16), b""))


def _binary(encoded: Encoded) -> BinaryIO:
    return encoded.open("rb") if isinstance(encoded, Path) else io.BytesIO(encoded)
