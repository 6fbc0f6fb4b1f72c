"""The loud traps for Whisper, which give up recognizing speech."""

import math

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool1d, interpolate

from attacks.traps.trap import (
    DoesNotFit,
    Trap,
    faint_gradient,
    gradient_of,
    in_bfloat16,
    sound_of,
    zeroed,
)
from fedasr.models.weights import Weights
from fedasr.models.whisper import Whisper
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining

ENCODER, _DECODER = "model.encoder.", "model.decoder."
POSITIONS = f"{ENCODER}embed_positions.weight"
# GELU is nearly the identity above the first value, and a sharp switch beyond the second.
LIFT, _FIRING = 3.0, 8.0
_DEVIATION = 256.0
_CERTAIN_LOGIT = 30.0
_FEWEST_POSITION_DIMENSIONS = 32
_MARGIN_ITERATIONS = 24
_MOST_BANDS, _FRAMES_A_SLOT, _FEWEST_SLOTS = 32, 4, 25
# Dimension 0 leads to the loss. The zero shows what the layer norm subtracts.
_BALLAST, _ZERO, _FIRST_BAND = [1, 2], 3, 4
_OFF, _SOFTLY, _STEEPEST = 16.0, 0.25, 1e-8
# Near zero, GELU's slope is (1 + this times the input) / 2.
_BEND = 1.55


class WhisperTrap(Trap):
    """This trap hears the whole window, as unit t of an encoder MLP fires only at position t.

    A row of a linear layer's gradient is that layer's input, if the row's unit fires for one input
    only (Fowl et al., "Robbing the Fed").
    """

    built_for = (
        "The trap was built for any number of steps that train an encoder MLP, without dropout or "
        "added noise. Of several utterances it hears the first."
    )

    def __init__(self, model: Whisper, start: GlobalModel, training: LocalTraining) -> None:
        config, trained = model.config, _layers_that_train("fc1.weight", model, start)
        if not (
            trained
            and config.encoder_ffn_dim >= config.max_source_positions
            and config.d_model >= 2 * config.num_mel_bins + _FEWEST_POSITION_DIMENSIONS
        ):
            raise DoesNotFit
        self._recipe, self._layer = training, trained[0]
        self._extractor = model.processor.feature_extractor
        positions = start.weights[POSITIONS].cpu()
        self._positions = positions.double()
        # The slowest sines and cosines carry two frames, and the fastest tell the position.
        sines, cosines = torch.arange(positions.shape[1]).chunk(2)
        bands = config.num_mel_bins
        self._frames = torch.stack([sines[-bands:], cosines[-bands:]])
        self._known = torch.cat([sines[: -bands - 1], cosines[: -bands - 1]])
        ballast = [int(sines[-bands - 1]), int(cosines[-bands - 1])]

        self.weights = zeroed(start.weights) | {POSITIONS: positions}
        gradient, step = faint_gradient(training)
        # So large an input lets a unit's first step switch it off, before a second utterance.
        gain = 2.0 ** round(math.log2(4 * _FIRING / (step * positions.shape[1])))
        self._copy_spectrogram()
        _steady_norm(self.weights, self._layer, ballast, gain)
        self._select_positions(gain)
        _lead_to_loss(self.weights, gradient / gain, config.decoder_start_token_id)

    def _copy_spectrogram(self) -> None:
        bands = torch.arange(self._frames.shape[1])
        self.weights[f"{ENCODER}conv1.weight"][bands, bands, 1] = 1
        self.weights[f"{ENCODER}conv1.bias"][bands] = LIFT
        for tap, dimensions in enumerate(self._frames, start=1):
            self.weights[f"{ENCODER}conv2.weight"][dimensions, bands, tap] = 1

    def _select_positions(self, gain: float) -> None:
        weights, layer, count = self.weights, self._layer, len(self._positions)
        known = _centered(self._positions[:, self._known])
        rows, biases = firing_alone(_widest_margins(known), known)
        weights[f"{layer}fc1.weight"][:count, self._known] = in_bfloat16(rows / gain)
        weights[f"{layer}fc1.bias"][:count] = in_bfloat16(biases)
        weights[f"{layer}fc2.weight"][0, :count] = 1

    def _read(self, delta: Weights) -> np.ndarray:
        rows = gradient_of(delta[f"{self._layer}fc1.weight"], self._recipe)[: len(self._positions)]
        # The dimensions that hold only the position give each row's scale and shift.
        known = _centered(self._positions[:, self._known])
        heard = rows * _dot(known, known) / _dot(rows[:, self._known], known) - self._positions
        heard -= heard[:, self._known].mean(1, keepdim=True)
        return sound_of(heard[:, self._frames].flatten(0, 1).T - LIFT, self._extractor)


class BiasTrap(Trap):
    """This trap is for a Whisper that trains only biases. It rewrites the frozen weights.

    A bias's gradient is the slope of GELU at its unit's input, which near zero grows with the
    input. Each unit of the encoder's MLPs gets one cell of a coarse spectrogram, and is off else.
    """

    def __init__(self, model: Whisper, start: GlobalModel, training: LocalTraining) -> None:
        config, layers = model.config, _layers_that_train("fc1.bias", model, start)
        bands = min(config.num_mel_bins, _MOST_BANDS)
        slots = min(
            (len(layers) * config.encoder_ffn_dim - 1) // bands,
            config.d_model - _FIRST_BAND - bands,
            2 * config.max_source_positions // _FRAMES_A_SLOT,
        )
        if slots < _FEWEST_SLOTS:
            raise DoesNotFit
        self.built_for = (
            "The trap was built for one utterance, without dropout or added noise, and for "
            "a device that accepts new frozen weights. "
            f"It hears the first {slots * _FRAMES_A_SLOT / 100:.1f} s."
        )
        self._recipe, self._layers, self._grid = training, layers, (slots, bands)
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
            _steady_norm(weights, layer, _BALLAST, gain=1)
            weights[f"{layer}fc1.weight"].copy_(share)
            weights[f"{layer}fc2.weight"][0] = share.any(1)
        slope = min(faint_gradient(training)[0], _STEEPEST)
        _lead_to_loss(weights, slope, config.decoder_start_token_id)

    def _read(self, delta: Weights) -> np.ndarray:
        changes = torch.cat([delta[f"{layer}fc1.bias"] for layer in self._layers])
        slopes, (slots, bands) = gradient_of(changes, self._recipe), self._grid
        cells = (slopes[: slots * bands] / slopes[slots * bands] - 1) / (_BEND * _SOFTLY)
        size = self._extractor.feature_size, slots * _FRAMES_A_SLOT
        features = interpolate(cells.view(1, 1, slots, bands).mT, size, mode="bicubic")
        return sound_of(features[0, 0], self._extractor)


def _layers_that_train(tensor: str, model: Whisper, start: GlobalModel) -> list[str]:
    layers = [f"{ENCODER}layers.{index}." for index in range(model.config.encoder_layers)]
    return [layer for layer in layers if layer + tensor in start.trained]


def _lead_to_loss(weights: Weights, slope: float, start_token: int) -> None:
    """Make the loss rise by `slope` with dimension 0 at each position, whatever the transcript is.

    That dimension is averaged over time, and adds to the logit of a token that is never right.
    """
    attention = f"{_DECODER}layers.0.encoder_attn."
    count, width = weights[POSITIONS].shape
    weights[f"{ENCODER}layer_norm.weight"][0] = weights[f"{_DECODER}layer_norm.weight"][0] = 1
    weights[f"{attention}v_proj.weight"][0, 0] = 1
    weights[f"{attention}out_proj.weight"][0, 0] = 1
    deviation = 1 / (slope * count * _DEVIATION)
    weights[f"{_DECODER}embed_positions.weight"][:, 1:3] = _ballast(deviation, width)
    weights[f"{_DECODER}layer_norm.bias"][0] = _CERTAIN_LOGIT
    output = weights.get("proj_out.weight", weights[f"{_DECODER}embed_tokens.weight"])
    output[start_token, 0] = 1


def _steady_norm(weights: Weights, layer: str, ballast: list[int], gain: float) -> None:
    """Make the norm before a layer's MLP multiply by `gain`, whatever is said.

    Two huge values in the `ballast` dimensions fix the deviation that it divides by.
    """
    width = weights[POSITIONS].shape[1]
    weights[f"{ENCODER}layers.0.self_attn.out_proj.bias"][ballast] = _ballast(_DEVIATION, width)
    weights[f"{layer}final_layer_norm.weight"][:] = gain * _DEVIATION
    weights[f"{layer}final_layer_norm.weight"][ballast] = 0


def firing_alone(rows: torch.Tensor, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return weights and biases with which unit t fires for input t, and for no other."""
    own, rival = inputs[: len(rows)], _rivals(rows, inputs)
    rows = rows * 2 * _FIRING / _dot(rows, own - rival)
    return rows, -_dot(rows, own + rival)[:, 0] / 2


def _widest_margins(inputs: torch.Tensor) -> torch.Tensor:
    """Return rows that point from the others' convex hull to each input, by Gilbert's algorithm."""
    rows = inputs - inputs.mean(0)
    for _ in range(_MARGIN_ITERATIONS):
        turn = inputs - _rivals(rows, inputs) - rows
        rows = rows + turn * (-_dot(rows, turn) / _dot(turn, turn)).nan_to_num().clamp(0, 1)
    return rows


def _rivals(rows: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    return inputs[(rows @ inputs.T).fill_diagonal_(-math.inf).argmax(1)]


def _dot(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (one * other).sum(1, keepdim=True)


def _centered(rows: torch.Tensor) -> torch.Tensor:
    return rows - rows.mean(1, keepdim=True)


def _ballast(deviation: float, width: int) -> torch.Tensor:
    """Return two values that give an otherwise small vector this standard deviation."""
    return in_bfloat16(torch.tensor([1, -1]) * deviation * math.sqrt(width / 2))
