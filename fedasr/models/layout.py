"""The names and shapes of a model's tensors: all that an adversary needs to know of it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

Shapes = Mapping[str, tuple[int, ...]]

FRONT_END = "front end"
_BLOCK = re.compile(r"\b(encoder|decoder)\.layers\.(\d+)\.")
_CONVOLUTIONS = re.compile(r"\b(feature_extractor|feature_projection|encoder\.conv\d)\.")
_FIRST_PROJECTION = re.compile(
    r"decoder\.layers\.0\.self_attn\.[qkv]_proj\.(base_layer\.|lora_A\.(\w+\.)?)?weight$"
)
# What peft and older checkpoints do to a tensor's name.
_RESPELLINGS = {
    ".base_layer.": ".",
    ".default.": ".",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
# What torch.compile, DDP, FSDP and checkpointing put around a module, at any depth.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# Attacks on the front end keep a number for each pair of its input channels.
_MOST_CHANNELS, _ENOUGH_PAIRS = 1280, 400_000


@dataclass(frozen=True)
class DecoderInput:
    """The names of the tensors through which the transcript enters a decoder."""

    tokens: str
    positions: str
    norm_gain: str
    norm_bias: str
    projections: tuple[str, ...]
    """The matrices, or their adapters, that take the normalized sum of token and position."""


@dataclass(frozen=True)
class Layout:
    """Which tensor is where. The methods read names as transformers gives them.

    A model that names its tensors otherwise overrides them. Nothing else matches tensor names.
    """

    shapes: Shapes = field(default_factory=dict)
    """In the order of `named_parameters()`."""
    front_end: frozenset[str] = frozenset()
    state_shapes: Shapes = field(default_factory=dict)
    """Of `state_dict()`, which also has buffers and tied tensors."""

    def layer_of(self, name: str) -> str | None:
        """Such as "encoder 3" or `FRONT_END`. Embeddings and heads are in no layer."""
        if block := _BLOCK.search(name):
            return f"{block[1]} {int(block[2]) + 1}"
        return FRONT_END if _CONVOLUTIONS.search(name) else None

    def is_adapter(self, name: str) -> bool:
        return "lora_" in name

    def is_output(self, name: str) -> bool:
        """Whether it has a row for each label. Whisper's is tied to its token embeddings."""
        return name.endswith(("lm_head.weight", "decoder.embed_tokens.weight"))

    def decoder_input(self) -> DecoderInput | None:
        prefix = "model.decoder."
        ends = ("embed_tokens.weight", "embed_positions.weight")
        norm = (f"layers.0.self_attn_layer_norm.{part}" for part in ("weight", "bias"))
        tokens, positions, gain, bias = names = [prefix + end for end in (*ends, *norm)]
        if not all(name in self.shapes for name in names):
            return None
        projections = tuple(filter(_FIRST_PROJECTION.search, self.shapes))
        return DecoderInput(tokens, positions, gain, bias, projections)

    def own_name(self, name: str) -> str:
        """The model's name for a tensor that a wrapper has renamed. Unknown names stay."""
        for old, new in _RESPELLINGS.items():
            name = name.replace(old, new)
        parts = name.split(".")
        unwrapped = [part for part in parts if part not in _WRAPPERS]
        # Others, such as `base_model.model.`, stand only in front.
        for spelling in (parts, unwrapped):
            for start in range(len(spelling)):
                if (suffix := ".".join(spelling[start:])) in self.state_shapes:
                    return suffix
        return ".".join(unwrapped)

    def following(self, trained: Collection[str]) -> "Layout":
        """Where the front end is frozen, the earliest matrices that are trained take its place."""
        if self.front_end & set(trained):
            return self
        earliest, pairs = set(), 0
        for name, shape in self.shapes.items():
            is_matrix = len(shape) == 2 and max(shape) <= _MOST_CHANNELS and "embed_" not in name
            if is_matrix and name in trained and pairs < _ENOUGH_PAIRS:
                earliest.add(name)
                pairs += shape[1] ** 2
        return replace(self, front_end=frozenset(earliest))
