"""Altering the voice before training."""

import numpy as np
import torch
from pydantic import Field
from torchaudio.functional import add_noise, phase_vocoder, resample

from fedasr.defenses.options import BuiltIn

_WINDOW, _HOP = 512, 128
# Resampling by a ratio of large coprime numbers needs a huge filter, so pitch moves in hundredths.
_RATIO_STEPS = 100


class Perturb(BuiltIn):
    """Pitch and speed are drawn for each utterance, within these bounds on either side."""

    pitch: float = Field(4.0, ge=0, le=12)
    """In semitones."""
    speed: float = Field(0.1, ge=0, le=0.5)
    snr: float | None = Field(None, ge=-30, le=100)
    """Of added white noise, in decibels."""

    def alter_audio(self, samples: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
        ratio = round(_RATIO_STEPS * 2 ** (rng.uniform(-self.pitch, self.pitch) / 12))
        tempo = 1 + rng.uniform(-self.speed, self.speed)
        voice = _hastened(torch.from_numpy(samples), tempo * _RATIO_STEPS / ratio)
        voice = resample(voice, ratio, _RATIO_STEPS)
        if self.snr is not None:
            noise = torch.from_numpy(rng.standard_normal(len(voice), dtype=np.float32))
            voice = add_noise(voice, noise, torch.tensor(self.snr))
        return voice.numpy()


def _hastened(voice: torch.Tensor, factor: float) -> torch.Tensor:
    """Faster by this factor, at the same pitch."""
    window = torch.hann_window(_WINDOW)
    spectrum = torch.stft(voice, _WINDOW, _HOP, window=window, return_complex=True)
    advance = torch.linspace(0, torch.pi * _HOP, len(spectrum))[:, None]
    return torch.istft(phase_vocoder(spectrum, factor, advance), _WINDOW, _HOP, window=window)
