"""The trap for a Whisper that trains only biases. It rewrites the frozen weights.

A bias's gradient is the slope of GELU at its unit's input, and near zero that slope grows with the
input. Each unit of the encoder's MLPs is given one cell of a coarse spectrogram, and is off else.
"""

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool1d, interpolate

from attacks.traps.trap import Trap, faint_gradient, gradient_of, sound_of, zeroed
from attacks.traps.whisper import ENCODER, LIFT, POSITIONS, lead_to_loss, steady_norm
from fedasr.models.weights import Weights
from fedasr.models.whisper import Whisper
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining

_MOST_BANDS, _FRAMES_A_SLOT, _FEWEST_SLOTS = 32, 4, 25
# Dimension 0 leads to the loss. The zero shows what the layer norm subtracts.
_BALLAST, _ZERO, _FIRST_BAND = [1, 2], 3, 4
_OFF, _SOFTLY, _STEEPEST = 16.0, 0.25, 1e-8
# Near zero, GELU's slope is (1 + this times the input) / 2.
_BEND = 1.55


class BiasTrap(Trap):
    """This trap has the biases of a Whisper carry a coarse spectrogram of a recording's start."""

    @classmethod
    def build(cls, model: Whisper, start: GlobalModel, training: LocalTraining) -> Trap | None:
        config = model.config
        layers = [f"{ENCODER}layers.{index}." for index in range(config.encoder_layers)]
        layers = [layer for layer in layers if f"{layer}fc1.bias" in start.trained]
        bands = min(config.num_mel_bins, _MOST_BANDS)
        slots = min(
            (len(layers) * config.encoder_ffn_dim - 1) // bands,
            config.d_model - _FIRST_BAND - bands,
            2 * config.max_source_positions // _FRAMES_A_SLOT,
        )
        return (
            cls(model, start, training, layers, (slots, bands)) if slots >= _FEWEST_SLOTS else None
        )

    def __init__(
        self,
        model: Whisper,
        start: GlobalModel,
        training: LocalTraining,
        layers: list[str],
        grid: tuple[int, int],
    ) -> None:
        config, (slots, bands) = model.config, grid
        self.built_for = (
            "The trap was built for one utterance, without dropout or added noise, and for "
            "a device that accepts new frozen weights. "
            f"It hears the first {slots * _FRAMES_A_SLOT / 100:.1f} s."
        )
        self._recipe, self._layers, self._grid = training, layers, grid
        self._extractor = model.processor.feature_extractor
        self.weights = weights = zeroed(start.weights)

        band, slot = torch.arange(bands), torch.arange(slots)
        heard, timed = _FIRST_BAND + band, _FIRST_BAND + bands + slot
        pooling = adaptive_avg_pool1d(torch.eye(config.num_mel_bins), bands)
        weights[f"{ENCODER}conv1.weight"][:bands, :, 1] = pooling.T
        weights[f"{ENCODER}conv1.bias"][:bands] = LIFT
        weights[f"{ENCODER}conv2.weight"][heard, band, 1:] = 0.5
        weights[POSITIONS][:, heard] = -LIFT
        position = torch.arange(config.max_source_positions)[:, None]
        weights[POSITIONS][:, timed] = (2 * position // _FRAMES_A_SLOT != slot).float()

        # The unit after the last cell hears nothing, and so gives the update's scale.
        rows = torch.zeros(len(layers) * config.encoder_ffn_dim, config.d_model)
        cell = torch.arange(slots * bands)
        rows[cell, heard.repeat(slots)] = _SOFTLY
        rows[cell, timed.repeat_interleave(bands)] = rows[len(cell), timed[0]] = -_OFF
        rows[:, _ZERO] = -rows.sum(1)
        for layer, share in zip(layers, rows.chunk(len(layers)), strict=True):
            steady_norm(weights, layer, _BALLAST, gain=1)
            weights[f"{layer}fc1.weight"].copy_(share)
            weights[f"{layer}fc2.weight"][0] = share.any(1)
        slope = min(faint_gradient(training)[0], _STEEPEST)
        lead_to_loss(weights, slope, config.decoder_start_token_id)

    def _read(self, delta: Weights) -> np.ndarray:
        changes = torch.cat([delta[f"{layer}fc1.bias"] for layer in self._layers])
        slopes, (slots, bands) = gradient_of(changes, self._recipe), self._grid
        cells = (slopes[: slots * bands] / slopes[slots * bands] - 1) / (_BEND * _SOFTLY)
        size = self._extractor.feature_size, slots * _FRAMES_A_SLOT
        features = interpolate(cells.view(1, 1, slots, bands).mT, size, mode="bicubic")
        return sound_of(features[0, 0], self._extractor)
