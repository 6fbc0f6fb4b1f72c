"""Recordings: decode, check, and bring to a model's sample rate."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import soundfile
import torch
from scipy.signal import correlate
from torchaudio.functional import melscale_fbanks, resample

from fedasr.corpora.utterances import Utterance
from fedasr.errors import UnusableUtterance

MIN_SECONDS = 0.1
MAX_SECONDS = 300.0

_SPECTRUM_RATE, _SPECTRUM_WINDOW, _SPECTRUM_BANDS = 16_000, 512, 64
# A fingerprint has a bit for each band of 5 Hz from 300 Hz on, which every codec keeps.
_BAND_HERTZ, _FIRST_BAND, FINGERPRINT_BITS = 5, 60, 512
_SAME_SOUND = 0.7


@dataclass(frozen=True)
class Recording:
    """What a recording is, apart from its samples."""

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
        samples = torch.from_numpy(self.samples)
        return resample(samples, self.recording.sample_rate, sample_rate).numpy()

    def spectrum(self) -> np.ndarray:
        """Mean and spread of each log-mel band over the louder half of the frames."""
        samples = torch.from_numpy(self.at_rate(_SPECTRUM_RATE))
        window = torch.hann_window(_SPECTRUM_WINDOW)
        frames = torch.stft(samples, _SPECTRUM_WINDOW, 256, window=window, return_complex=True)
        highest = _SPECTRUM_RATE / 2
        bands = melscale_fbanks(len(frames), 50, highest, _SPECTRUM_BANDS, _SPECTRUM_RATE)
        mel = (frames.abs().square().T @ bands).add(1e-10).log()
        loud = mel[mel.mean(1) >= mel.mean(1).median()]
        return torch.cat([loud.mean(0), loud.std(0)]).numpy()

    def fingerprint(self) -> int:
        """The fine ripple of the whole spectrum. It is chance, yet survives a new encoding."""
        samples = self.at_rate(_SPECTRUM_RATE)
        bins = math.ceil(2 * _BAND_HERTZ * len(samples) / _SPECTRUM_RATE)
        length = bins * _SPECTRUM_RATE // _BAND_HERTZ
        power = np.abs(np.fft.rfft(samples * np.hanning(len(samples)), length)) ** 2
        bands = power[_FIRST_BAND * bins :][: (FINGERPRINT_BITS + 2) * bins].reshape(-1, bins)
        ripple = np.diff(np.log(bands.sum(1) + 1e-30), 2)
        return int.from_bytes(np.packbits(ripple > np.median(ripple)).tobytes())

    def sounds_like(self, other: "Audio") -> bool:
        """Whether the waveforms agree, at some delay and gain."""
        one, two = (audio.at_rate(_SPECTRUM_RATE) for audio in (self, other))
        one, two = one - one.mean(), two - two.mean()
        peak = np.abs(correlate(one, two, method="fft")).max()
        return bool(peak > _SAME_SOUND * np.linalg.norm(one) * np.linalg.norm(two))


def read_audio(utterance: Utterance) -> Audio:
    """Decode an utterance, or say why it cannot be used."""
    if not utterance.path.is_file():
        raise UnusableUtterance("the file is missing")
    try:
        with soundfile.SoundFile(utterance.path) as file:
            rate, file_format = file.samplerate, file.format
            first = min(round(utterance.start * rate), file.frames)
            last = file.frames if utterance.end is None else round(utterance.end * rate)
            if last - first > MAX_SECONDS * rate:
                raise UnusableUtterance(f"longer than the limit of {MAX_SECONDS:.0f} s")
            file.seek(first)
            samples = file.read(max(last - first, 0), dtype="float32", always_2d=True).mean(axis=1)
    except soundfile.LibsndfileError as error:
        raise UnusableUtterance(f"not readable as audio: {error.error_string}") from error
    if len(samples) < MIN_SECONDS * rate:
        raise UnusableUtterance(f"shorter than {MIN_SECONDS} s")
    if not np.isfinite(samples).all():
        raise UnusableUtterance("the samples are not all finite")
    if np.ptp(samples) == 0:
        raise UnusableUtterance("the recording is silent")
    content = hashlib.sha256(f"{rate}:".encode() + samples.tobytes()).hexdigest()
    return Audio(samples, Recording(content, len(samples) / rate, rate, file_format))
