"""The names and shapes of a model's tensors: all that an adversary needs to know of it."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

Shapes = Mapping[str, tuple[int, ...]]

FRONT_END = "front end"
_BLOCK = re.compile(r"\b(encoder|decoder)\.layers\.(\d+)\.")
_CONVOLUTIONS = re.compile(
    r"\b(feature_extractor|feature_projection|encoder\.(conv\d|groupnorm|subsampling))\."
)
_LORA = re.compile(r"\.lora_\w+\.")
_OUTPUTS = ("lm_head.weight", "ctc_head.weight", "decoder.embed_tokens.weight")
_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_variance")
_FIRST_PROJECTION = re.compile(
    r"decoder\.layers\.0\.self_attn\.[qkv]_proj\.(base_layer\.|lora_A\.(\w+\.)?)?weight$"
)
# What peft and older checkpoints do to a tensor's name.
_RESPELLINGS = {
    ".base_layer.": ".",
    ".modules_to_save.": ".",
    ".default.": ".",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
# What torch.compile, DDP, FSDP and checkpointing put around a module, at any depth.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}

MOST_CHANNELS = 1280
"""Attacks on the front end keep a number for each pair of its input channels, up to so many."""
_ENOUGH_PAIRS, _MOST_STAND_INS = 400_000, 12
# Repeats that hold less of a network are parts of something else, such as of its front end.
_LEAST_SHARE = 0.2
_LEAST_NARROWING, _HIGHEST_RANK = 4, 256


class DecoderInput(NamedTuple):
    projections: tuple[str, ...]
    """The matrices, or their adapters, that take the normalized sum of token and position."""
    tokens: str = "model.decoder.embed_tokens.weight"
    positions: str = "model.decoder.embed_positions.weight"
    norm_gain: str = "model.decoder.layers.0.self_attn_layer_norm.weight"
    norm_bias: str = "model.decoder.layers.0.self_attn_layer_norm.bias"


@dataclass(frozen=True)
class Layout:
    """Only a layout matches tensor names. Without `layers`, it takes them for transformers'."""

    shapes: Shapes = field(default_factory=dict)
    """In the order of `named_parameters()`."""
    front_end: frozenset[str] = frozenset()
    state_shapes: Shapes = field(default_factory=dict)
    """Of `state_dict()`, which also has buffers and tied tensors."""
    deep: frozenset[str] = frozenset()
    """The matrices that stand in for an encoder's feed-forward blocks, where none is trained."""
    layers: Mapping[str, str] | None = None
    adapters: frozenset[str] = frozenset()
    output: str | None = None
    """This and the two before it are what `infer_layout` found in the shapes."""

    def layer_of(self, name: str) -> str | None:
        """Such as "encoder 3", "layer 3" or `FRONT_END`. Embeddings and heads are in no layer."""
        if self.layers is not None:
            # An adapter that a defense has added is in the layer of the matrix that it adapts.
            return self.layers.get(name) or self.layers.get(_LORA.sub(".", _plain(name)))
        if block := _BLOCK.search(name):
            return f"{block[1]} {int(block[2]) + 1}"
        return FRONT_END if _CONVOLUTIONS.search(name) else None

    def is_adapter(self, name: str) -> bool:
        return "lora_" in name or name in self.adapters

    def is_output(self, name: str) -> bool:
        """Whether it has a row for each label. Whisper's is tied to its token embeddings."""
        if self.output is not None:
            return _plain(name) == _plain(self.output)
        return _plain(name).endswith(_OUTPUTS)

    def is_deep(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether it opens the feed-forward block of an encoder's layer, or stands in for that."""
        if self.deep:
            return name in self.deep
        widens = len(shape) == 2 and shape[0] > shape[1]
        return widens and (self.layer_of(name) or "").startswith(("encoder", "layer"))

    @staticmethod
    def is_statistic(name: str) -> bool:
        """Whether it is a buffer in which BatchNorm keeps an average of the speech."""
        return any(word in name for word in _STATISTICS)

    def decoder_input(self) -> DecoderInput | None:
        names = DecoderInput(tuple(filter(_FIRST_PROJECTION.search, self.shapes)))
        return names if all(name in self.shapes for name in names[1:]) else None

    def own_name(self, name: str) -> str:
        """The model's name for a tensor that a wrapper has renamed. Unknown names stay."""
        parts = _plain(name).split(".")
        unwrapped = [part for part in parts if part not in _WRAPPERS]
        # Others, such as `base_model.model.`, stand only in front.
        for spelling in (parts, unwrapped):
            for start in range(len(spelling)):
                if own := self._own_names.get(".".join(spelling[start:])):
                    return own
        return ".".join(unwrapped)

    def following(self, trained: Collection[str]) -> "Layout":
        """Where the tensors that the attacks read are frozen, trained matrices take their place."""
        trained = set(trained)
        matrices = {n: s for n, s in self.shapes.items() if n in trained and len(s) > 1}
        front_end = self.front_end if self.front_end & trained else self._earliest(matrices)
        layout = replace(self, front_end=front_end, deep=frozenset())
        if any(layout.is_deep(name, shape) for name, shape in matrices.items()):
            return layout
        usable = _with_channels(matrices)
        later = [name for name in usable if name not in front_end] or usable
        return replace(layout, deep=frozenset(later[:_MOST_STAND_INS]))

    def reading_as(self, other: "Layout") -> "Layout":
        """Returns a layout whose attacks read the same tensors, so that their features compare."""
        return replace(self, front_end=other.front_end, deep=other.deep)

    def _earliest(self, matrices: Shapes) -> frozenset[str]:
        dense = [
            name
            for name, shape in matrices.items()
            if len(shape) == 2 and max(shape) <= MOST_CHANNELS and "embed_" not in name
        ]
        earliest: list[str] = []
        pairs = 0
        # Where the front end is known and frozen, the convolutions that are left encode positions.
        for name in dense if dense and self.layers is None else _with_channels(matrices):
            # In its first step, only the second of an adapter's two matrices moves.
            if pairs < _ENOUGH_PAIRS or (len(earliest) == 1 and self.is_adapter(name)):
                earliest.append(name)
                pairs += min(matrices[name][1], MOST_CHANNELS) ** 2
        return frozenset(earliest)

    @cached_property
    def _own_names(self) -> dict[str, str]:
        return {_plain(name): name for name in self.state_shapes}


def _plain(name: str) -> str:
    for old, new in _RESPELLINGS.items():
        name = name.replace(old, new)
    return name


def _with_channels(matrices: Shapes) -> list[str]:
    """A depthwise convolution, or one on the waveform, has no input channels to correlate."""
    return [name for name, shape in matrices.items() if shape[1] > 1]


def infer_layout(shapes: Shapes, state_shapes: Shapes, output: str | None = None) -> Layout:
    """Layers are blocks of shapes that repeat. Without any, each matrix starts one."""
    names = list(shapes)
    matrices = [position for position, name in enumerate(names) if len(shapes[name]) > 1]
    blocks = _blocks(names, shapes, range(len(names)))
    if not blocks:
        # The first matrix is then the front end, and the last the head.
        blocks = [range(*ends) for ends in pairwise(matrices[1:])]
    front = blocks[0].start if blocks else matrices[1] if len(matrices) > 1 else 0
    layers = dict.fromkeys(names[:front], FRONT_END)
    for number, block in enumerate(blocks, 1):
        layers |= {names[position]: f"layer {number}" for position in block}
    adapters = _adapters(shapes)
    loose = [names[p] for p in matrices if names[p] not in layers and names[p] not in adapters]
    if not output:
        # A head comes last, unless it is tied to the token embeddings, which have the most rows.
        is_last = loose and loose[-1] == names[matrices[-1]]
        output = loose[-1] if is_last else max(loose, key=lambda n: shapes[n][0], default="")
    return Layout(
        shapes, state_shapes=state_shapes, layers=layers, adapters=adapters, output=output
    )


def _blocks(names: Sequence[str], shapes: Shapes, span: range) -> list[range]:
    """Those of the longest repeat in the span, and of the repeats on either side of it."""
    kinds = {shape: kind for kind, shape in enumerate(dict.fromkeys(shapes.values()))}
    codes = np.array([kinds[shapes[names[position]]] for position in span])
    is_matrix = np.array([len(shapes[names[position]]) > 1 for position in span])
    covered, period, first, slack = 0, 0, 0, 0
    for width in range(1, len(span) // 2 + 1):
        repeats = np.concatenate([[False], codes[width:] == codes[:-width], [False]])
        for start, stop in np.flatnonzero(np.diff(repeats)).reshape(-1, 2).tolist():
            count, rest = divmod(stop - start + width, width)
            if count > 1 and count * width > covered and is_matrix[start : start + width].any():
                covered, period, first, slack = count * width, width, span.start + start, rest
    if not covered or covered < _LEAST_SHARE * len(names):
        return []

    def seam(position: int) -> tuple[int, bool]:
        """Lowest between modules that have little in common, and in a list before a matrix."""
        before, name = names[position + period - 1 : position + period + 1]
        agree = (a == b for a, b in zip(before.split("."), name.split("."), strict=False))
        return sum(takewhile(bool, agree)), len(shapes[name]) < 2

    first = min(range(first, first + slack + 1), key=seam)
    return [
        *_blocks(names, shapes, range(span.start, first)),
        *(range(start, start + period) for start in range(first, first + covered, period)),
        *_blocks(names, shapes, range(first + covered, span.stop)),
    ]


def _adapters(shapes: Shapes) -> frozenset[str]:
    """Pairs of matrices in a row, without a bias, that narrow to a few channels and widen again."""
    found: set[str] = set()
    for (down, narrowing), (up, widening) in pairwise(shapes.items()):
        fits = len(narrowing) == len(widening) == 2 and narrowing[0] == widening[1]
        if fits and narrowing[0] <= min(narrowing[1] / _LEAST_NARROWING, _HIGHEST_RANK):
            found |= {down, up}
    return frozenset(found)
