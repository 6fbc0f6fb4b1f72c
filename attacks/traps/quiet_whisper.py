"""The quiet trap for Whisper, in a model that still recognizes speech.

The least used units of the first MLP each fire at one position, and feed almost nothing onward.
Their rows of the update are the honest residual stream, from which a ridge fit reads the sound.
The first attention all but cancels the position embedding, so a few dimensions are set aside.
"""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import avg_pool1d, gelu, interpolate, layer_norm, pad

from attacks.traps.trap import DoesNotFit, Trap, faint_gradient, gradient_of, in_bfloat16, sound_of
from attacks.traps.whisper import ENCODER, firing_alone
from fedasr.models.weights import Weights, load_weights, weights_of
from fedasr.models.whisper import Whisper
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining

_MLP = f"{ENCODER}layers.0.fc1."
_POSITIONS_A_SECOND = 50
_SHARE_OF_UNITS = 1 / 4
_FREQUENCIES, _LEAST_MARGIN, _SLOWEST = 4, 0.05, 12
# How far the three constant dimensions lie from the stream's mean.
_LEVELS = (0.4, -0.4, 0.6)
# So large a bias keeps GELU linear.
_LINEAR = 8.0
_PROBES, _FEW_PROBES = 16, 4
_CONTEXT, _RIDGE = 1, 0.01
_FLOOR, _STILL, _EDGE = -0.65, 0.025, 4


class QuietWhisperTrap(Trap):
    @torch.no_grad()
    def __init__(self, model: Whisper, start: GlobalModel, training: LocalTraining) -> None:
        config, is_trained = model.config, {f"{_MLP}weight", f"{_MLP}bias"} <= start.trained
        if not is_trained or config.d_model < 4 * config.num_mel_bins:
            raise DoesNotFit
        units = min(int(_SHARE_OF_UNITS * config.encoder_ffn_dim), config.max_source_positions)
        self.built_for = (
            "The trap was built for one step on one utterance, without dropout or added noise. "
            f"It hears the first {units / _POSITIONS_A_SECOND:.1f} s."
        )
        self._recipe, self._extractor = training, model.processor.feature_extractor
        network = model.load(0)
        load_weights(network, start.weights)
        encoder, probes = network.get_encoder(), babble(self._extractor, _PROBES, 2 * units)
        clock, constants = _spare_dimensions(encoder, probes[:_FEW_PROBES])
        self._unreadable, self._ruler = [*clock, *constants[:2]], constants[2]
        honest = _before_mlp(encoder, probes[: 2 * _FEW_PROBES])
        freed = _free_units(encoder.layers[0], honest, units + len(clock))
        self._units = freed[:units]
        _free_dimensions(encoder, clock, constants, float(in_bfloat16(honest.mean())))
        altered = _before_mlp(encoder, probes[: 2 * _FEW_PROBES])
        _hide_dimensions(encoder.layers[0], clock, constants, freed[units:], honest, altered)
        self._select_positions(encoder)
        self._fit_reader(encoder, probes)
        self.weights = weights_of(network)

    def _select_positions(self, encoder: Any) -> None:
        layer, columns = encoder.layers[0], self._unreadable
        stream = (encoder.embed_positions.weight + layer.self_attn.out_proj.bias).double()
        clock, high, low = stream[:, columns].split([len(columns) - 2, 1, 1], dim=1)
        # Against two constants, a unit's sign is free of the layer norm's shift and scale.
        phases = (clock - (high + low) / 2) / (high - low)
        rows, biases = firing_alone(phases[: len(self._units)], phases)
        middle = -rows.sum(1) / 2
        rows = torch.column_stack([rows, middle + biases, middle - biases])
        layer.fc1.weight[self._units[:, None], columns] = in_bfloat16(rows)
        outward = torch.randn(len(layer.fc2.weight), 1, generator=torch.Generator().manual_seed(0))
        layer.fc2.weight[:, self._units] = outward * faint_gradient(self._recipe)[0]

    def _fit_reader(self, encoder: Any, probes: torch.Tensor) -> None:
        norm = encoder.layers[0].final_layer_norm
        self._shift = norm.bias.detach()
        silence = _before_mlp(encoder, torch.full_like(probes[:1], _FLOOR))[0]
        self._in_silence = self._unscaled(norm(silence) - self._shift)
        streams = self._unscaled(norm(_before_mlp(encoder, probes)) - self._shift)
        seen = self._in_context(streams).flatten(0, 1)
        frames = probes.mT.reshape(len(seen), -1)
        moments = (seen.T @ seen).double()
        moments += _RIDGE * moments.diagonal().mean() * torch.eye(len(moments))
        self._reader = torch.linalg.solve(moments, (seen.T @ frames).double()).float()

    def _unscaled(self, rows: torch.Tensor) -> torch.Tensor:
        """Divide each row by its constant. Where weights are not 0, rounding hides the update."""
        rows = (rows / rows[..., self._ruler, None]).nan_to_num(0, 0, 0)
        return rows.index_fill(-1, torch.tensor(self._unreadable), 0).float()

    def _in_context(self, streams: torch.Tensor) -> torch.Tensor:
        padded = pad(streams - self._in_silence, (0, 0, _CONTEXT, _CONTEXT))
        return pad(padded.unfold(-2, 2 * _CONTEXT + 1, 1).flatten(-2), (0, 1), value=1)

    def _read(self, delta: Weights) -> np.ndarray:
        rows = gradient_of(delta[f"{_MLP}weight"], self._recipe)[self._units]
        biases = gradient_of(delta[f"{_MLP}bias"], self._recipe)[self._units, None]
        frames = self._in_context(self._unscaled(rows - biases * self._shift)) @ self._reader
        # Unlike any recording, the padding after it stands still. The fit fails at the very end.
        moves = (frames.diff(dim=0)[:-_EDGE].std(1) > _STILL).nonzero()
        frames = frames[: int(moves.max()) + 1 if len(moves) else 1]
        return sound_of(frames.reshape(2 * len(frames), -1).T, self._extractor)


def _embedded(encoder: Any, spectrograms: torch.Tensor) -> torch.Tensor:
    """Return the first layer's input for a short window, which the encoder itself would refuse."""
    stream = gelu(encoder.conv2(gelu(encoder.conv1(spectrograms)))).mT
    return stream + encoder.embed_positions.weight[: stream.shape[1]]


def _before_mlp(encoder: Any, spectrograms: torch.Tensor) -> torch.Tensor:
    layer, stream = encoder.layers[0], _embedded(encoder, spectrograms)
    return stream + layer.self_attn(layer.self_attn_layer_norm(stream))[0]


def _spare_dimensions(encoder: Any, probes: torch.Tensor) -> tuple[list[int], list[int]]:
    """Choose little-used dimensions: sinusoids that tell all positions apart, and constants."""
    stream = _embedded(encoder, probes)
    half = stream.shape[-1] // 2
    use = torch.zeros(2 * half)
    for layer in encoder.layers:
        stream = layer(stream, None)
        use += layer_norm(stream, use.shape).var((0, 1))
    pairs = use.view(2, half).sum(0)
    choices = torch.combinations(pairs[: half // 4].argsort()[:16], _FREQUENCIES)
    margins = 1 - encoder.embed_positions.weight[1:, half + choices].mean(2).amax(0)
    costs = pairs[choices].sum(1).masked_fill(margins < min(_LEAST_MARGIN, margins.max()), np.inf)
    sines = choices[costs.argmin()]
    constants = 2 * half - _SLOWEST + use[-_SLOWEST:].argsort()[: len(_LEVELS)]
    return [*sines.tolist(), *(half + sines).tolist()], sorted(constants.tolist(), reverse=True)


def _free_units(layer: Any, stream: torch.Tensor, count: int) -> torch.Tensor:
    """Clear the units that matter least, and leave their mean output in the bias."""
    outputs = gelu(layer.fc1(layer.final_layer_norm(stream))).flatten(0, 1)
    units = (outputs.std(0) * layer.fc2.weight.norm(dim=0)).argsort()[:count].sort().values
    layer.fc2.bias += in_bfloat16(layer.fc2.weight[:, units] @ outputs.mean(0)[units])
    layer.fc1.weight[units] = layer.fc1.bias[units] = layer.fc2.weight[:, units] = 0
    return units


def _free_dimensions(encoder: Any, clock: list[int], constants: list[int], mean: float) -> None:
    """Let only the position embedding into these dimensions, and no honest unit read them."""
    layer, dimensions = encoder.layers[0], clock + constants
    for writer in (encoder.conv2, layer.self_attn.out_proj):
        writer.weight[dimensions] = writer.bias[dimensions] = 0
    # Near the stream's mean, they add least to the deviation that the layer norm divides by.
    layer.self_attn.out_proj.bias[clock] = mean
    layer.self_attn.out_proj.bias[constants] = mean + torch.tensor(_LEVELS) - 1
    layer.fc1.bias += (layer.fc1.weight * layer.final_layer_norm.bias)[:, dimensions].sum(1)
    layer.fc1.weight[:, dimensions] = layer.final_layer_norm.bias[dimensions] = 0


def _hide_dimensions(
    layer: Any,
    clock: list[int],
    constants: list[int],
    units: torch.Tensor,
    honest: torch.Tensor,
    altered: torch.Tensor,
) -> None:
    """Subtract the clock and the constants again, so that later layers get their usual input."""
    gains, dimensions = layer.final_layer_norm.weight, clock + constants
    gains *= in_bfloat16(altered.std(-1).mean() / honest.std(-1).mean())
    gains[dimensions] = 1
    deviation = in_bfloat16(1 / (1 / altered.std(-1)).mean())
    layer.fc1.weight[units, clock], layer.fc1.bias[units] = 1, _LINEAR
    layer.fc2.weight[clock, units] = -deviation
    layer.fc2.bias[clock] += deviation * _LINEAR
    layer.fc2.bias[dimensions] += in_bfloat16((honest - altered).mean((0, 1))[dimensions])


_FORMANTS_HZ = (250, 850), (800, 2500), (2200, 3200), (3300, 4200), (4500, 5500), (6000, 7500)
_FRAMES_A_SOUND = 9


def babble(extractor: Any, count: int, frames: int) -> torch.Tensor:
    """Return Whisper's features of so many clips, the same each time. Half end in padding."""
    generator = torch.Generator().manual_seed(0)

    def track(low: float, high: float, step: int = frames, mode: str = "linear") -> torch.Tensor:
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
