"""Recordings: decode, check, and bring to a model's sample rate.

The libraries are imported where they are used: training from samples, and an audit whose recordings
are all known to the store, need none of them.
"""

import hashlib
import math
import struct
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from fedasr.corpora.utterances import Utterance, decoding
from fedasr.errors import UnusableUtterance

MIN_SECONDS = 0.1
MAX_SECONDS = 300.0

_SPECTRUM_RATE, _SPECTRUM_WINDOW, _SPECTRUM_BANDS = 16_000, 512, 64
# A fingerprint has a bit for each band of 5 Hz from 300 Hz on, which every codec keeps.
_BAND_HERTZ, _FIRST_BAND, _BITS = 5, 60, 512
# It has as many again for the power's ripple, from so many cycles in the whole recording on.
_FIRST_CYCLE, FINGERPRINT_BITS = 256, 2 * _BITS
_MOST_VALUES, _HIGHEST_RATE, _LARGEST_KERNEL = 2**27, 768_000, 2**22
# A lossy codec or a mix may overshoot 1. Past this, floats hold integers that were never scaled.
_LOUDEST, _INTEGER_SCALES = 8, (2**15, 2**23, 2**31)
_SAME_SOUND = 0.7
_ROUNDING_SECONDS = 0.05
_OVERSHOOT_SECONDS = 0.5  # As much as Kaldi lets a segment run past its recording.
_CANCELED = 0.01
_TOO_LONG = f"longer than the limit of {MAX_SECONDS:.0f} s"
_PAST_THE_END = "its slice reaches past the end of the recording"


@dataclass(frozen=True)
class Recording:
    digest: str
    seconds: float
    sample_rate: int
    file_format: str


@dataclass(frozen=True)
class Audio:
    samples: np.ndarray
    """Mono, float32, at the file's own rate."""
    recording: Recording

    def at_rate(self, sample_rate: int) -> np.ndarray:
        if sample_rate == self.recording.sample_rate:
            return self.samples
        rates = self.recording.sample_rate, sample_rate
        # torchaudio's kernel takes gigabytes for rates such as 44,101 Hz.
        if math.prod(rates) > _LARGEST_KERNEL * math.gcd(*rates) ** 2:
            from scipy.signal import resample_poly

            return resample_poly(self.samples, sample_rate, rates[0])
        from torchaudio.functional import resample

        return resample(torch.from_numpy(self.samples), *rates).numpy()

    @cached_property
    def _measured(self) -> np.ndarray:
        return self.at_rate(_SPECTRUM_RATE)

    def spectrum(self) -> np.ndarray:
        """Mean and spread of each log-mel band over the louder half of the frames."""
        from torchaudio.transforms import MelSpectrogram

        bands = MelSpectrogram(_SPECTRUM_RATE, _SPECTRUM_WINDOW, f_min=50, n_mels=_SPECTRUM_BANDS)
        mel = bands(torch.from_numpy(self._measured)).T.add(1e-10).log()
        loud = mel[mel.mean(1) >= mel.mean(1).median()]
        return torch.cat([loud.mean(0), loud.std(0)]).numpy()

    def fingerprint(self) -> int:
        """The fine ripple of the whole spectrum. It is chance, yet survives a new encoding.

        The second half counts cycles in the recording and not in a second, and so survives a
        change of speed.
        """
        samples = self._measured
        bins = math.ceil(2 * _BAND_HERTZ * len(samples) / _SPECTRUM_RATE)
        length = bins * _SPECTRUM_RATE // _BAND_HERTZ
        power = np.abs(np.fft.rfft(samples * np.hanning(len(samples)), length)) ** 2
        bands = power[_FIRST_BAND * bins :][: (_BITS + 2) * bins].reshape(-1, bins).sum(1)
        cycles = np.abs(np.fft.rfft(samples**2))[_FIRST_CYCLE:][: _BITS + 2]
        ripples = np.diff(np.log(np.stack([bands, cycles]) + 1e-30), 2)
        return int.from_bytes(np.packbits(ripples > np.median(ripples, 1, keepdims=True)).tobytes())

    def sounds_like(self, other: "Audio") -> bool:
        """Whether the waveforms agree at some delay and gain, as they are or at one length."""
        from scipy.signal import correlate, resample

        one, two = self._measured, other._measured
        one, two = one - one.mean(), two - two.mean()
        return any(
            np.abs(correlate(one, each, method="fft")).max()
            > _SAME_SOUND * np.linalg.norm(one) * np.linalg.norm(each)
            for each in (two, resample(two, len(one)))
        )


def read_audio(utterance: Utterance) -> Audio:
    from fedasr.corpora.audio_decoding import open_decoder

    with open_decoder(encoded_audio(utterance)) as decoder:
        rate, channels = decoder.rate, decoder.channels
        start, end = _slice(utterance, decoder.seconds)
        seconds = (decoder.seconds if end is None else end) - start
        if seconds > MAX_SECONDS + _OVERSHOOT_SECONDS:
            raise UnusableUtterance(_TOO_LONG)
        if rate > _HIGHEST_RATE or seconds * rate * channels > _MOST_VALUES:
            raise UnusableUtterance(f"too large to decode: {channels} channels at {rate} Hz")
        last = start + MAX_SECONDS + 1 if end is None else end
        samples = _mono(decoder.read(round(start * rate), round(last * rate)), utterance.channel)
    if len(samples) > MAX_SECONDS * rate:
        raise UnusableUtterance(_TOO_LONG)
    if end is not None and len(samples) < (end - start - _OVERSHOOT_SECONDS) * rate:
        raise UnusableUtterance(_PAST_THE_END)
    if len(samples) < MIN_SECONDS * rate:
        raise UnusableUtterance(f"shorter than {MIN_SECONDS} s")
    if not np.isfinite(samples).all():
        raise UnusableUtterance("the samples are not all finite")
    samples = _scaled(samples)
    if np.ptp(samples) == 0 or np.abs(samples).max() < 1 / _INTEGER_SCALES[0]:
        raise UnusableUtterance("the recording is silent")
    content = hashlib.sha256(f"{rate}:".encode() + samples.tobytes()).hexdigest()
    return Audio(samples, Recording(content, len(samples) / rate, rate, decoder.file_format))


def encoded_audio(utterance: Utterance) -> Path | bytes:
    """The file that holds its recording and no other, or that recording's bytes."""
    path, entry = _existing(utterance.path), utterance.entry
    if entry is None:
        return path
    if not utterance.column:
        return _archived_wav(path, entry)
    from fedasr.corpora.arrow_files import read_entry

    held = read_entry(path, utterance.column, entry)
    return _existing(held) if isinstance(held, Path) else held


def _existing(path: Path) -> Path:
    with decoding(OSError):
        if path.is_file():
            return path
    raise UnusableUtterance("the file is missing")


def _archived_wav(archive: Path, position: int) -> bytes:
    with archive.open("rb") as file:
        size = archive.stat().st_size
        file.seek(min(position, size))
        if len(head := file.read(8)) < 8 or head[:4] != b"RIFF":
            raise UnusableUtterance("the archive has no WAV recording at its offset")
        return head + file.read(min(struct.unpack("<I", head[4:])[0], size))


def _slice(utterance: Utterance, seconds: float) -> tuple[float, float | None]:
    start, end = utterance.start, utterance.end
    is_as_long = end is not None and abs(end - start - seconds) <= _ROUNDING_SECONDS
    if is_as_long and utterance.may_be_whole:
        return 0.0, None
    if (last := max(start, end or 0)) > seconds + _OVERSHOOT_SECONDS:
        unit = ": its times must be seconds, and look like samples or milliseconds"
        raise UnusableUtterance(_PAST_THE_END + unit if last > 10 * seconds else _PAST_THE_END)
    if end is not None and end <= start:
        raise UnusableUtterance("its slice does not end after it starts")
    return start, end


def _scaled(samples: np.ndarray) -> np.ndarray:
    if (peak := float(np.abs(samples).max())) <= _LOUDEST:
        return samples
    if scale := next((scale for scale in _INTEGER_SCALES if peak <= 2 * scale), None):
        return samples / np.float32(scale)
    raise UnusableUtterance("its samples are on no known scale")


def _mono(frames: np.ndarray, channel: int | None) -> np.ndarray:
    """A recording with one channel is taken to be the channel that was meant."""
    channels = frames.shape[1]
    if channel is not None and channels > 1:
        if channel >= channels:
            raise UnusableUtterance(f"it has no channel {channel}, counting from 0")
        return np.ascontiguousarray(frames[:, channel])
    mean = frames.mean(axis=1)
    if channels > 1 and len(mean) and np.isfinite(mean).all():
        # A microphone that is wired to both channels in opposite phase cancels itself.
        power = frames.var(axis=0)
        if mean.var() < _CANCELED * power.mean():
            return np.ascontiguousarray(frames[:, power.argmax()])
    return mean
