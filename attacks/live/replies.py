"""Updates as a user's app sends them: in its own naming, partial, or as differences."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache

import torch

from attacks.featurizer import BadUpdate, tensor_update
from fedasr.errors import InputError
from fedasr.models.layout import Layout, infer_layout
from fedasr.models.model import Model
from fedasr.models.weights import LazyWeights, Sends, Weights, contradiction, shapes_of, weights_of

Likeness = Callable[[str, torch.Tensor], float]
"""From 0 to 1: how much an array's values resemble those of the model's tensor of this name."""

_VALUES_COMPARED = 4096
# Lists mostly hold whole layers, so a gap has to be borne out by the values.
_GAP = 0.05
# Models are frozen from the audio upward, so where nothing else decides, later is better.
_LATER = 1e-9


def align(
    part: Sequence[object], whole: Mapping[str, object], likeness: Callable[[int, str], float]
) -> list[str] | None:
    """Names the shapes in `part` by where they occur in `whole`, in order and most alike."""
    names, shapes = list(whole), list(whole.values())
    if part == shapes:
        return names
    # For each position, the best way to end there, and its worth.
    ways: dict[int, tuple[float, list[int]]] = {-1: (0.0, [])}
    for index, shape in enumerate(part):
        ends, ways = ways, {}
        for position in (p for p, other in enumerate(shapes) if other == shape):
            options = [
                (worth - _GAP * (0 <= end < position - 1), path)
                for end, (worth, path) in ends.items()
                if end < position
            ]
            if options:
                worth, path = max(options)
                worth += likeness(index, names[position]) + _LATER * position
                ways[position] = worth, [*path, position]
    return [names[position] for position in max(ways.values())[1]] if ways else None


def head(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten()[:_VALUES_COMPARED].to(torch.float32, copy=True)


def resemblance(one: torch.Tensor, other: torch.Tensor) -> float:
    return 1 - float(one.dist(other) / (one.norm() + other.norm()).clamp(min=1e-30))


def no_likeness(name: str, tensor: torch.Tensor) -> float:
    return 0.0


def likeness_to(model: Model) -> Likeness:
    """The checkpoint's weights are read only once a list with gaps turns up."""

    @cache
    def heads() -> dict[str, torch.Tensor]:
        with suppress(InputError):
            return {name: head(tensor) for name, tensor in weights_of(model.load(0)).items()}
        return {}

    def likeness(name: str, tensor: torch.Tensor) -> float:
        return resemblance(head(tensor), heads()[name]) if name in heads() else 0.0

    return likeness


class ReplyReader:
    """A reader reads replies against one W_g, and infers its layers if `stock` knows none."""

    def __init__(
        self,
        stock: Layout,
        sent: Weights,
        sends: Sends = "weights",
        likeness: Likeness = no_likeness,
    ) -> None:
        self.sent, self._stock, self._sends, self._shapes = sent, stock, sends, shapes_of(sent)
        names = _model_names(sent, stock, likeness)
        self._names = {their: our for their, our in names.items() if _holds_values(sent[their])}
        self.before = _renamed(sent, self._names)
        shapes = {our: self._shapes[their] for their, our in self._names.items()}
        ordered = {name: shapes[name] for name in [*stock.shapes, *shapes] if name in shapes}
        self.is_foreign = not any(_is_placed(name, stock) for name in shapes)
        if self.is_foreign:
            state = {our: self._shapes[their] for their, our in names.items()}
            self.layout = infer_layout(shapes, state)
        else:
            self.layout = replace(stock, shapes=ordered)
        self._head_of_sent = cache(lambda name: head(sent[name]))

    @property
    def unknown(self) -> list[str]:
        """The tensors that the checkpoint does not have in that shape, such as adapters."""
        known = self._stock.state_shapes
        return [name for name, shape in self.layout.shapes.items() if known.get(name) != shape]

    def read(self, reply: Weights) -> tuple[Weights, list[str]]:
        """Returns W_s by the model's names, and the names of the arrays that are not in it."""
        if _is_list(reply) and list(reply) != list(self.sent):
            names = self._as_sent(self._origins(reply))
        elif reply.keys() <= self.sent.keys():
            names = self._as_sent({their: their for their in reply})
        else:
            whole = self.layout if self.is_foreign else self._stock
            names = _model_names(reply, whole, no_likeness)
        known = {their: our for their, our in names.items() if our in self.before}
        if not known:
            raise BadUpdate("it has no array that the server sent")
        arrays = _renamed(reply, known)
        if cause := contradiction(self._sends, self.before, arrays):
            raise BadUpdate(cause)
        unread = [t for t in names if t not in known and _holds_values(reply[t])]
        weights = arrays if self._sends == "weights" else self._added(arrays)
        after = LazyWeights(weights, lambda name: _narrowed(weights[name]))
        if self._is_only_rounded(after):
            raise BadUpdate("it differs from W_g only by rounding to 16 bits, and was not trained")
        return after, unread

    def delta(self, name: str, after: Weights) -> torch.Tensor:
        return tensor_update(name, self.layout, self.before, after).delta

    def changed(self, after: Weights) -> list[str]:
        return [name for name in after if self.delta(name, after).any()]

    def rebased(self, after: Weights, common: "ReplyReader") -> tuple[Weights, Weights]:
        """Returns W_g, and W_g plus the update: a node's own weights must not pass for a leak."""
        shared = [n for n, s in self.layout.shapes.items() if common.layout.shapes.get(n) == s]

        def start(name: str) -> torch.Tensor:
            return common.before[name].to(after.get(name, common.before[name]).dtype)

        moved = LazyWeights(shared, lambda name: start(name) + self.delta(name, after))
        return LazyWeights(shared, start), moved

    def _is_only_rounded(self, after: Weights) -> bool:
        is_rounded = False
        for name, new in after.items():
            old = self.before[name]
            if not torch.equal(new, old.to(new)):
                return False
            is_rounded |= not torch.equal(new.to(old), old)
        return is_rounded

    def _as_sent(self, origins: Mapping[str, str]) -> dict[str, str]:
        return {their: self._names[sent] for their, sent in origins.items() if sent in self._names}

    def _added(self, differences: Weights) -> Weights:
        def weights(name: str) -> torch.Tensor:
            start, difference = self.before[name].float(), differences[name].float()
            # One of another shape is left for the extraction to name.
            return start + difference if start.shape == difference.shape else difference

        return LazyWeights(differences, weights)

    def _origins(self, reply: Weights) -> dict[str, str]:
        """For a list with gaps. Where shapes leave a choice, weights resemble their origin."""
        heads = [head(tensor) for tensor in reply.values()]

        def likeness(index: int, name: str) -> float:
            is_weights = self._sends == "weights"
            return resemblance(heads[index], self._head_of_sent(name)) if is_weights else 0.0

        # A file of named tensors has lost its order, and the model's own stands in for it.
        theirs = {our: their for their, our in self._names.items()}
        in_order = {theirs[name]: shape for name, shape in self.layout.shapes.items()}
        for sent in (self._shapes, in_order):
            if origins := align(list(shapes_of(reply).values()), sent, likeness):
                return dict(zip(reply, origins, strict=True))
        raise BadUpdate("its list of arrays does not fit the one that the server sent")


def _is_list(names: Weights) -> bool:
    """Flower numbers the arrays of a plain list."""
    return list(names) == [str(position) for position in range(len(names))]


def _narrowed(array: torch.Tensor) -> torch.Tensor:
    """In the precision that it was trained in. NumPy has no bf16, so clients widen it to send."""
    for dtype in (torch.bfloat16, torch.float16) if array.element_size() > 2 else ():
        if all(torch.equal(part.to(dtype).to(part), part) for part in (head(array), array)):
            return array.to(dtype)
    return array


def _holds_values(array: torch.Tensor) -> bool:
    return array.is_floating_point() and array.numel() > 0


def _is_placed(name: str, stock: Layout) -> bool:
    """Adapters are not among a checkpoint's tensors, but their names say where they are."""
    is_adapter = bool(stock.shapes) and stock.is_adapter(name)
    return name in stock.shapes or (is_adapter and stock.layer_of(name) is not None)


def _renamed(weights: Weights, names: dict[str, str]) -> Weights:
    theirs = {our: their for their, our in names.items()}
    return LazyWeights(theirs, lambda name: weights[theirs[name]])


def _model_names(theirs: Weights, layout: Layout, likeness: Likeness) -> dict[str, str]:
    """Constant buffers and second names of tied tensors are left out. Unknown ones keep a name."""
    if _is_list(theirs):
        ours = _by_position(theirs, layout, likeness)
    else:
        ours = [layout.own_name(name) for name in theirs]
    # BatchNorm's statistics are averages of the speech itself, so they stay.
    others = (name for name in layout.state_shapes if name not in layout.shapes)
    extras = {name for name in others if not layout.is_statistic(name)}
    return {their: our for their, our in zip(theirs, ours, strict=True) if our not in extras}


def _by_position(arrays: Weights, layout: Layout, likeness: Likeness) -> list[str]:
    shapes, array = list(shapes_of(arrays).values()), lru_cache(1)(arrays.__getitem__)
    # A whole `state_dict()` needs no look at the values.
    is_state = shapes == list(layout.state_shapes.values())
    for known in [layout.state_shapes] if is_state else [layout.shapes, layout.state_shapes]:
        if names := align(shapes, known, lambda index, name: likeness(name, array(str(index)))):
            return names
    return [f"array {position}" for position in range(len(shapes))]
