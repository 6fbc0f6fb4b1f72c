"""The trap for Wav2Vec2, which gives up recognizing speech and hears the waveform itself.

Wav2Vec2 has no absolute position, so no unit can wait for frame t. But the gradient of its wide
positional convolution holds the 128 frames around the one at which a unit fires. Some units fire
where the padding begins or ends, the others at rare patterns of sound, and their windows overlap.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import conv1d, pad

from attacks.traps.trap import DoesNotFit, Trap, faint_gradient, gradient_of, in_bfloat16, zeroed
from fedasr.models.ctc import WaveformCtc
from fedasr.models.weights import Weights
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining

_FEATURES, _PROJECTION = "wav2vec2.feature_extractor.conv_layers.", "wav2vec2.feature_projection."
_KERNEL = "wav2vec2.encoder.pos_conv_embed.conv."
_LENGTH, _DIRECTION = (f"{_KERNEL}parametrizations.weight.original{i}" for i in (0, 1))
# Of a group's inputs, so many are constant. Dropout hardly ever hits them all.
_CONSTANTS = 6
# Of a group's units, the first only holds the weight norm. Dropout can silence any of the others.
_STARTS, _ENDS, _FIRST_PATTERN = slice(1, 5), slice(5, 7), 7
_PATTERN_TAPS, _THRESHOLDS = 16, (2.5, 5.5)
# GELU halves a faint signal, and the first layer norm divides it only by its epsilon.
_FAINT = 2.0**-13
# So loud a stream makes the encoder's layer norm shrink every gradient before it.
_LOUD, _SHARP = 2.0**36, 256.0
_CERTAIN_LOGIT, _USUAL_FRAMES, _VOLUME = 30.0, 200, 0.05
_LEAST_OVERLAP, _SAME = 4, 0.999


class Wav2Vec2Trap(Trap):
    built_for = (
        "The trap was built for one step on one utterance, with the positional convolution trained "
        "and no added noise. It cannot hear what SpecAugment masks, and may lose a long clip's end."
    )

    def __init__(self, model: WaveformCtc, start: GlobalModel, training: LocalTraining) -> None:
        config = model.config
        if _DIRECTION not in start.trained or config.feat_extract_norm != "group":
            raise DoesNotFit
        groups, self._hop = config.num_conv_pos_embedding_groups, math.prod(config.conv_stride)
        if not (
            all(np.cumprod(config.conv_stride) <= config.conv_dim)
            and config.hidden_size - groups * _CONSTANTS >= self._hop
            and config.hidden_size // groups > _FIRST_PATTERN
            and config.num_conv_pos_embeddings >= _PATTERN_TAPS
            and not config.add_adapter
        ):
            raise DoesNotFit
        self._recipe, self._longest = training, int(model.longest_seconds * model.sample_rate)
        self._channels = torch.arange(config.hidden_size).view(groups, -1)
        # The sample of a frame that each channel carries. Spare ones repeat it in another group.
        carriers = self._channels[:, _CONSTANTS:]
        turns = torch.arange(carriers.numel()).view(carriers.T.shape).T
        self._samples = (turns + turns // self._hop * (len(carriers) // 2)) % self._hop

        self.weights = zeroed(start.weights)
        for name, tensor in self.weights.items():
            tensor.fill_(name.endswith("layer_norm.weight"))
        self._copy_waveform(config.conv_stride, config.layer_norm_eps)
        gradient, step = faint_gradient(training)
        # Speech peaks at ten deviations, and a direction as small as a step survives rounding.
        gradient, step = gradient / 10, step / 10
        self._set_units(config.num_conv_pos_embeddings, step)
        # The blank is all but certain, so its logit's slope is about one over the frames.
        slope = gradient * step / _SHARP * _LOUD * _USUAL_FRAMES
        signs = (-1) ** torch.arange(config.hidden_size)
        self.weights["lm_head.weight"][config.pad_token_id] = slope * signs
        self.weights["lm_head.bias"][config.pad_token_id] = _CERTAIN_LOGIT

    def _copy_waveform(self, strides: Sequence[int], epsilon: float) -> None:
        """Each convolution lays its stride of frames side by side."""
        weights, width = self.weights, 1
        for layer, stride in enumerate(strides):
            channels = torch.arange(width * stride)
            kernel = weights[f"{_FEATURES}{layer}.conv.weight"]
            kernel[channels, channels % width, channels // width] = 2
            width *= stride
        weights[f"{_FEATURES}0.layer_norm.weight"][:] = 2 * _FAINT
        carriers, constants = self._channels[:, _CONSTANTS:], self._channels[:, :_CONSTANTS]
        gain = _LOUD * math.sqrt(epsilon) / _FAINT
        weights[f"{_PROJECTION}projection.weight"][carriers, self._samples] = gain
        weights[f"{_PROJECTION}projection.bias"][constants] = _LOUD
        if (mask := weights.get("wav2vec2.masked_spec_embed")) is not None:
            mask[constants] = _LOUD

    def _set_units(self, taps: int, size: float) -> None:
        groups, width = self._channels.shape
        kernel, bias = torch.zeros(groups, width, width, taps), torch.full((groups, width), -0.5)
        # One tap finds a constant, and its outer neighbor finds padding.
        for units, inner, outer in ((_STARTS, 1, 0), (_ENDS, -2, -1)):
            kernel[:, units, :_CONSTANTS, inner] = 1
            kernel[:, units, :_CONSTANTS, outer] = -2 * _CONSTANTS
        generator = torch.Generator().manual_seed(0)
        patterns = kernel[:, _FIRST_PATTERN:, _CONSTANTS:]
        first = torch.randint(taps - _PATTERN_TAPS + 1, patterns.shape[:2], generator=generator)
        offsets = torch.arange(taps) - first[..., None, None]
        patterns.normal_(generator=generator).mul_((offsets >= 0) & (offsets < _PATTERN_TAPS))
        patterns /= math.sqrt(patterns.shape[2] * _PATTERN_TAPS)
        bias[:, _FIRST_PATTERN:] = -torch.from_numpy(np.geomspace(*_THRESHOLDS, patterns.shape[1]))

        direction = in_bfloat16(kernel.flatten(0, 1) * size)
        # This unit never fires. It gives every tap a norm of 1, whatever the others hold.
        direction[0, 0] = -1
        self.weights[_DIRECTION][:] = direction
        self.weights[_LENGTH][:] = _SHARP / (size * _LOUD)
        self.weights[f"{_KERNEL}bias"][:] = in_bfloat16(bias.flatten() * _SHARP)

    def _read(self, delta: Weights) -> np.ndarray:
        windows = gradient_of(delta[_DIRECTION], self._recipe).unflatten(0, self._channels.shape)
        tracks = [_stitched(group) for group in windows]
        frames = max(track.shape[1] for track in tracks)
        heard = torch.cat([pad(track, (0, frames - track.shape[1])) for track in tracks])
        empty = torch.zeros(self._hop, frames)
        total, copies = (
            empty.index_add(0, self._samples.flatten(), values.float()).T.flatten()
            for values in (heard, heard != 0)
        )
        # A sample that dropout took from every copy lies between its neighbors.
        kept = copies.nonzero()[:, 0][: self._longest]
        if not len(kept):
            return np.zeros(self._hop)
        times = np.arange(min(int(kept[-1]), self._longest))
        return _VOLUME * np.interp(times, kept.numpy(), (total / copies)[kept].numpy())


def _stitched(windows: torch.Tensor) -> torch.Tensor:
    """Return one group's channels by frames, from its units' windows of channels by taps."""
    constants = windows[:, :_CONSTANTS].flatten(1)
    scales = constants.gather(1, constants.abs().argmax(1, keepdim=True))[:, 0]
    windows = (windows / scales[:, None, None]).nan_to_num(0, 0, 0).float()
    # Where the constants are missing, the window reaches past the recording.
    windows = windows[:, _CONSTANTS:] * (windows[:, :_CONSTANTS].amax(1, keepdim=True) > 0.5)
    track = windows[_STARTS][scales[_STARTS].abs().argmax(), :, 1:]
    others, taps = windows[_ENDS.start :], windows.shape[2]
    others = others[others.flatten(1).any(1)]
    while len(others):
        # The cosine of each window with the track's end, at each overlap. A unit that fired
        # twice holds the sum of two windows, and matches nowhere.
        end = pad(track[:, 1 - taps :], (0, taps - _LEAST_OVERLAP))[None]
        present = pad(torch.ones(1, 1, taps - 1), (0, taps - _LEAST_OVERLAP))
        own = conv1d(present, others.square().sum(1, keepdim=True))
        theirs = conv1d(end.square().sum(1, keepdim=True), torch.ones(1, 1, taps))
        cosines = (conv1d(end, others) / (own * theirs).sqrt()).nan_to_num(0, 0, 0)[0]
        best, shifts = cosines.max(1)
        if best.max() < _SAME:
            break
        chosen = int(shifts.masked_fill(best < _SAME, -1).argmax())
        track = torch.cat([track, others[chosen, :, taps - 1 - shifts[chosen] :]], dim=1)
        others = others[torch.arange(len(others)) != chosen]
    return track
