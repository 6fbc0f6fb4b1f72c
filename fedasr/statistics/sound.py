"""How much of a recording is in a rebuilt sound. All samples are mono, at 16 kHz."""

import warnings
from functools import cache

import numpy as np
import torch
from pystoi import stoi
from scipy.fft import dct
from torchaudio.transforms import MelSpectrogram

SAMPLE_RATE = 16_000
_WINDOW, _HOP, _BANDS = 400, 160, 80
# In powers of ten, below the loudest value and the loudest frame.
_RANGE, _SPEECH_RANGE = 8.0, 2.5
_CEPSTRA = 40
_SHORTEST_FOR_STOI = SAMPLE_RATE * 2 // 5


@cache
def _mel_spectrogram() -> MelSpectrogram:
    return MelSpectrogram(
        SAMPLE_RATE, _WINDOW, hop_length=_HOP, n_mels=_BANDS, norm="slaney", mel_scale="slaney"
    )


def log_mel(samples: np.ndarray) -> np.ndarray:
    """Return log10 of the power in 80 bands by frames of 10 ms, floored 80 dB below its peak."""
    padded = torch.tensor(fitted(samples, max(len(samples), _WINDOW)))
    levels = _mel_spectrogram()(padded).clamp(min=1e-10).log10().numpy()
    return levels.clip(min=levels.max() - _RANGE)


def correlation(rebuilt: np.ndarray, true: np.ndarray) -> float:
    """Return Pearson's r of the log-mel spectrograms over the true length, or 0 for silence.

    Any two clips of speech correlate somewhat, so compare it with that of another clip.
    """
    one, other = (log_mel(fitted(samples, len(true))).ravel() for samples in (rebuilt, true))
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0


def intelligibility(rebuilt: np.ndarray, true: np.ndarray) -> float:
    """Return the STOI of Taal et al., or 0 for silence and for under 0.4 s of speech."""
    rebuilt = fitted(rebuilt, len(true))
    if len(true) < _SHORTEST_FOR_STOI or not (rebuilt.any() and true.any()):
        return 0.0
    with warnings.catch_warnings():
        # pystoi then gives 1e-5.
        warnings.filterwarnings("ignore", "Not enough STFT frames")
        return float(stoi(true, rebuilt, SAMPLE_RATE))


def voice_embedding(samples: np.ndarray) -> np.ndarray:
    """Return the mean cepstrum of the loud frames at unit length, or zeros for silence.

    It is a weak description of a speaker and their microphone, which ignores the volume.
    """
    levels = log_mel(samples).astype(np.float64)
    loudness = levels.max(0)
    spectrum = levels[:, loudness >= loudness.max() - _SPEECH_RANGE].mean(1)
    # Without these weights, the slope that all speech has would decide the cosine.
    cepstrum = dct(spectrum, norm="ortho")[1:_CEPSTRA] * np.arange(1, _CEPSTRA)
    return cepstrum / np.linalg.norm(cepstrum) if np.ptp(levels) else np.zeros_like(cepstrum)


def fitted(samples: np.ndarray, length: int) -> np.ndarray:
    return np.pad(samples[:length], (0, max(length - len(samples), 0))).astype(np.float32)
