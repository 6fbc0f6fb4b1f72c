"""Sound from Whisper's log-mel spectrogram, by the fast Griffin-Lim of Perraudin et al."""

from typing import Any

import numpy as np
import torch

_ITERATIONS, _MOMENTUM = 48, 0.9
# Whisper's features are log10(power) / 4 + 1, with a floor 80 dB below their peak.
_LOUDEST, _RANGE = 2.0, 2.0
_ABOVE_FLOOR, _SILENT = 0.1, -1.4
_FEWEST_FRAMES = 4


def sound_of(features: torch.Tensor, extractor: Any) -> np.ndarray:
    """Return samples whose features, as bands by frames, are these. Trailing silence is cut."""
    features = features.float().nan_to_num(-_LOUDEST).clamp(-_LOUDEST, _LOUDEST)
    floor = max(float(features.max()) - _RANGE, float(features.mean(0).min()), _SILENT)
    audible = ((features - floor).clamp(min=0).square().mean(0) > _ABOVE_FLOOR**2).nonzero()
    if len(audible) < _FEWEST_FRAMES:
        return np.zeros(_FEWEST_FRAMES * extractor.hop_length)
    power = 10 ** (4 * features[:, : int(audible[-1]) + 1] - 4)
    filters = torch.from_numpy(extractor.mel_filters).float()
    shares = filters / filters.sum(1, keepdim=True).clamp(min=1e-12)
    framing = extractor.n_fft, extractor.hop_length, None, torch.hann_window(extractor.n_fft)

    def with_true_bands(spectrum: torch.Tensor) -> torch.Tensor:
        """Only each band's power is known, so the detail within a band is left free."""
        bands = filters.T @ (spectrum.real.square() + spectrum.imag.square())
        return spectrum * (shares @ (power / bands.clamp(min=1e-20)).sqrt())

    generator = torch.Generator().manual_seed(0)
    shape = len(filters), power.shape[1]
    spectrum = previous = with_true_bands(
        torch.randn(shape, dtype=torch.cfloat, generator=generator)
    )
    for _ in range(_ITERATIONS):
        samples = torch.istft(with_true_bands(spectrum), *framing)
        consistent = torch.stft(samples, *framing, return_complex=True)
        spectrum, previous = consistent + _MOMENTUM * (consistent - previous), consistent
    return samples.numpy()
