"""Updates as a user's app sends them: in its own naming, partial, or in half precision."""

from collections.abc import Sequence
from dataclasses import replace

from attacks.extraction import BadUpdate, tensor_update
from fedasr.models.layout import Layout, Shapes
from fedasr.models.weights import LazyWeights, Weights, shapes_of


class ReplyReader:
    """Reads replies against one W_g."""

    def __init__(self, stock: Layout, sent: Weights) -> None:
        self.sent, self._stock, self._shapes = sent, stock, shapes_of(sent)
        names = model_names(self._shapes, stock)
        self._names = {
            their: our for their, our in names.items() if sent[their].is_floating_point()
        }
        self.before = _renamed(sent, self._names)
        shapes = {our: self._shapes[their] for their, our in self._names.items()}
        ordered = {name: shapes[name] for name in [*stock.shapes, *shapes] if name in shapes}
        self.layout = replace(stock, shapes=ordered)

    @property
    def unknown(self) -> list[str]:
        """The tensors that the checkpoint does not have in that shape, such as adapters."""
        return [n for n, shape in self.layout.shapes.items() if self._stock.shapes.get(n) != shape]

    def after(self, reply: Weights) -> Weights:
        """W_s in the model's names."""
        if is_list(list(reply)) and list(reply) != list(self.sent):
            names = {their: self._names.get(sent) for their, sent in self._origins(reply).items()}
        elif reply.keys() <= self.sent.keys():
            names = {their: self._names.get(their) for their in reply}
        else:
            names = dict(model_names(shapes_of(reply), self._stock))
        known = {their: our for their, our in names.items() if our and our in self.before}
        if not known:
            raise BadUpdate("it has no array that the server sent")
        return _renamed(reply, known)

    def changed(self, after: Weights) -> list[str]:
        return [n for n in after if tensor_update(n, self.layout, self.before, after).delta.any()]

    def _origins(self, reply: Weights) -> dict[str, str]:
        """For a list with gaps. Where shapes leave a choice, a tensor is nearest its origin."""
        part, theirs = list(shapes_of(reply).values()), {o: t for t, o in self._names.items()}
        # A file of named tensors has lost its order, and the model's own stands in for it.
        for sent in (list(self.sent), [theirs[name] for name in self.layout.shapes]):
            whole = [self._shapes[name] for name in sent]
            if (first := earliest_match(part, whole)) and (last := latest_match(part, whole)):
                break
        else:
            raise BadUpdate("its list of arrays does not fit the one that the server sent")
        origins, position = {}, -1
        for their, shape, low, high in zip(reply, part, first, last, strict=True):
            tensor = reply[their].float()
            choices = [i for i in range(max(low, position + 1), high + 1) if whole[i] == shape]
            position = min(choices, key=lambda i: float(tensor.dist(self.sent[sent[i]].float())))
            origins[their] = sent[position]
        return origins


def _renamed(weights: Weights, names: dict[str, str]) -> Weights:
    theirs = {our: their for their, our in names.items()}
    return LazyWeights(theirs, lambda name: weights[theirs[name]])


def model_names(theirs: Shapes, layout: Layout) -> dict[str, str]:
    """Buffers and second names of tied tensors are left out. Unknown tensors keep a name."""
    if is_list(list(theirs)):
        ours = _by_position(list(theirs.values()), layout)
    else:
        ours = [layout.own_name(name) for name in theirs]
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


def _by_position(shapes: list[tuple[int, ...]], layout: Layout) -> list[str]:
    # Models are frozen from the audio upward, so a shorter list is matched from the end.
    for known in (layout.shapes, layout.state_shapes):
        if positions := latest_match(shapes, list(known.values())):
            names = list(known)
            return [names[position] for position in positions]
    return [f"array {position}" for position in range(len(shapes))]
