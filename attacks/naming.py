"""From a user's names for their arrays to the model's own."""

from collections.abc import Sequence

from fedasr.models.layout import Layout, Shapes

# What peft and older checkpoints do to a tensor's name.
_RESPELLINGS = {
    ".base_layer.": ".",
    ".default.": ".",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}


def model_names(theirs: Shapes, layout: Layout) -> dict[str, str]:
    """Buffers and second names of tied tensors are left out. Unknown tensors keep a name."""
    if is_list(list(theirs)):
        ours = _by_position(list(theirs.values()), layout)
    else:
        ours = [_by_name(name, layout) for name in theirs]
    extras = layout.state_shapes.keys() - layout.shapes.keys()
    return {their: our for their, our in zip(theirs, ours, strict=True) if our not in extras}


def is_list(names: Sequence[str]) -> bool:
    """Flower numbers the arrays of a plain list."""
    return list(names) == [str(position) for position in range(len(names))]


def earliest_match(part: Sequence[object], whole: Sequence[object]) -> list[int] | None:
    """The first positions at which `part` occurs in `whole`, in order but with gaps."""
    remaining = iter(enumerate(whole))
    positions = [next((i for i, item in remaining if item == wanted), -1) for wanted in part]
    return None if -1 in positions else positions


def latest_match(part: Sequence[object], whole: Sequence[object]) -> list[int] | None:
    positions = earliest_match(part[::-1], whole[::-1])
    return positions and [len(whole) - 1 - position for position in reversed(positions)]


def _by_name(name: str, layout: Layout) -> str:
    for old, new in _RESPELLINGS.items():
        name = name.replace(old, new)
    parts = name.split(".")
    # Wrappers put `module.`, `_orig_mod.` or `base_model.model.` in front.
    suffixes = (".".join(parts[start:]) for start in range(len(parts)))
    return next((suffix for suffix in suffixes if suffix in layout.state_shapes), name)


def _by_position(shapes: list[tuple[int, ...]], layout: Layout) -> list[str]:
    # Models are frozen from the audio upward, so a shorter list is matched from the end.
    for known in (layout.shapes, layout.state_shapes):
        if positions := latest_match(shapes, list(known.values())):
            names = list(known)
            return [names[position] for position in positions]
    return [f"array {position}" for position in range(len(shapes))]
