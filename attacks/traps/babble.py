"""Spectrograms of meaningless vowels, hisses and pauses, for a server that holds no speech."""

from typing import Any

import torch
from torch.nn.functional import avg_pool1d, interpolate

_FORMANTS_HZ = (250, 850), (800, 2500), (2200, 3200), (3300, 4200), (4500, 5500), (6000, 7500)
_FRAMES_A_SOUND = 9


def babble(extractor: Any, count: int, frames: int) -> torch.Tensor:
    """Return Whisper's features of so many clips, the same each time. Half end in padding."""
    generator = torch.Generator().manual_seed(0)

    def track(low: float, high: float, step: int = frames, mode: str = "linear") -> torch.Tensor:
        """A value for each frame, drawn anew every `step` frames."""
        drawn = torch.rand(count, 1, frames // step + 2, generator=generator)
        return low + (high - low) * interpolate(drawn, frames, mode=mode)

    filters = torch.from_numpy(extractor.mel_filters).float()
    hertz = torch.linspace(0, extractor.sampling_rate / 2, len(filters))[:, None]
    pitch = track(90, 250) * track(0.85, 1.15, 20)
    off_harmonic = hertz - pitch * (hertz / pitch).round().clamp(min=1)
    vowel = ((-((off_harmonic / 35) ** 2)).exp() + 0.03) / (1 + (hertz / 300) ** 2)
    for low, high in _FORMANTS_HZ:
        ratio = hertz / track(low, high, _FRAMES_A_SOUND)
        vowel /= (1 - ratio**2) ** 2 + (ratio / 8) ** 2
    hiss = (-(((hertz - track(2000, 7500, _FRAMES_A_SOUND)) / 1500) ** 2)).exp() / 100 + 1e-4
    kind = track(0, 1, _FRAMES_A_SOUND, "nearest")
    sound = vowel / vowel.amax(1, keepdim=True) * (kind < 0.6) + hiss * (kind > 0.8)
    power = sound * 10 ** track(-2, 0, 5) + 10 ** track(-7, -5) / (1 + hertz / 1000)

    features = avg_pool1d((filters.T @ power).log10(), 3, 1, 1, count_include_pad=False) / 4
    features += track(1.1, 1.6) + 0.04 * torch.randn(features.shape, generator=generator)
    # Blots of several sizes stand for all that tells real voices and rooms from these.
    for bands, step in ((4, 12), (20, 6), (80, 5)):
        blots = torch.randn(count, 1, bands, frames // step + 2, generator=generator)
        features += 0.16 * interpolate(blots, features.shape[1:], mode="bilinear")[:, 0]
    floor = features.amax((1, 2), keepdim=True) - 2
    ends = torch.randint(frames // 2, 3 * frames // 2, (count, 1, 1), generator=generator)
    return features.maximum(floor).where(torch.arange(frames) < ends, floor)
