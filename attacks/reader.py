"""Updates as a user's app sends them: in its own naming, partial, or in half precision."""

from dataclasses import replace

from attacks.capture import BadUpdate, tensor_update
from attacks.naming import earliest_match, is_list, latest_match, model_names
from fedasr.models.layout import Layout
from fedasr.models.weights import LazyWeights, Weights, shapes_of


class Reader:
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
