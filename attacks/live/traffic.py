"""What a server sends and receives, in one form for both of Flower's APIs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.common import Parameters, bytes_to_ndarray

from fedasr.flower.messages import SPEC, model_key
from fedasr.models.weights import LazyWeights, Weights

Packed = tuple[tuple[str, bytes], ...]
"""Named arrays as they travel. They share the message's memory, and no one can alter them."""

UNKNOWN = "unknown"
_Item = TypeVar("_Item")
_SUM_RECORD = "fedasr-sum"
_OUR_RECORDS = {_SUM_RECORD: {"devices", "extras"}, SPEC: {"spec", "sends"}}
_WEIGHT_KEYS = ("num-examples", "num_examples")
_OUR_EXCUSE, _LONGEST_EXCUSE = "fedasr withheld", 300


@dataclass(frozen=True)
class Arrival:
    node: str = UNKNOWN
    identify: Callable[[], object] = lambda: None
    arrays: Packed = ()
    is_sum: bool = False
    """Whether the arrays are a cohort's mean, which each of its members seems to have sent."""
    other_arrays: Sequence[str] = ()
    values: Mapping[str, Any] = field(default_factory=dict)
    spec: str = ""
    excuse: str = ""
    are_weights: bool = False
    """Whether secure aggregation has made weights of the arrays, whatever the devices send."""

    @property
    def said(self) -> Mapping[str, Any]:
        """A spec that differs between devices tells them apart, as a metric would."""
        return {**self.values, SPEC: self.spec} if self.spec else self.values


class Outbox:
    def __init__(self) -> None:
        self._blobs: dict[bytes, bytes] = {}
        self._models: dict[Packed, Packed] = {}
        self.by_node: dict[str, Packed] = {}

    def add(self, node: str, arrays: Packed) -> None:
        arrays = tuple((name, self._blobs.setdefault(blob, blob)) for name, blob in arrays)
        arrays = self._models.setdefault(arrays, arrays)
        # After two different models, nothing says which of them a reply answers.
        self.by_node[node] = arrays if self.by_node.get(node, arrays) == arrays else ()


def pack(arrays: ArrayRecord | Parameters) -> Packed:
    """The legacy API's list is numbered as the new one would number it."""
    if isinstance(arrays, Parameters):
        return tuple((str(position), blob) for position, blob in enumerate(arrays.tensors))
    return tuple((name, bytes(array.data)) for name, array in arrays.items())


def arrays_in(message: Message) -> Packed:
    key = model_key(message)
    return () if key is None else pack(message.content.array_records[key])


def unpack(arrays: Packed) -> Weights:
    blobs = dict(arrays)
    return LazyWeights(blobs, lambda name: torch.from_numpy(bytes_to_ndarray(blobs[name])))


def mean_of(models: Sequence[Packed]) -> Weights:
    first, *others = map(unpack, models)
    if all(model == models[0] for model in models):
        return dict(first)
    return {
        name: (sum((other[name].double() for other in others), t.double()) / len(models)).to(t)
        for name, t in first.items()
    }


def arrival_of(reply: Message, identify: Callable[[], object], is_update: bool = True) -> Arrival:
    """Its metrics and settings get names such as `metrics.loss`."""
    node = str(reply.metadata.src_node_id)
    if reply.has_error():
        return Arrival(node, identify, excuse=excuse_in(reply.error))
    others, values = [], dict[str, Any]()
    for key, record in reply.content.items():
        if isinstance(record, ArrayRecord):
            if record and not (is_update and key == model_key(reply)):
                others.append(key)
        elif not (is_update and key in _OUR_RECORDS and set(record) <= _OUR_RECORDS[key]):
            own = telling(record) if isinstance(record, MetricRecord) else record
            values |= {f"{key}.{name}": value for name, value in own.items()}
    configs: Any = reply.content.config_records
    if is_sum := is_update and _SUM_RECORD in configs:
        # The sum names the records that it left behind.
        others += map(str, np.atleast_1d(configs[_SUM_RECORD].get("extras", [])))
    spec = str(configs.get(SPEC, {}).get("spec", ""))
    return Arrival(node, identify, arrays_in(reply), is_sum, others, values, spec)


def telling(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Without a weight of 1, which stock strategies need."""
    return {name: v for name, v in metrics.items() if name not in _WEIGHT_KEYS or v != 1}


def excuse_in(failure: Any) -> str:
    """One line of an `Error`, or of a legacy strategy's exception or pair of client and result."""
    if isinstance(failure, tuple):
        failure = failure[1].status.message
    elif isinstance(failure, BaseException) and failure.args:
        failure = failure.args[0]
    text = str(getattr(failure, "reason", failure) or "")
    # Flower wraps what a client raised in a traceback, of which one line says why.
    lines = [line for line in text.replace("\\n", "\n").splitlines() if line.strip()]
    ours = (line[line.index(_OUR_EXCUSE) :] for line in reversed(lines) if _OUR_EXCUSE in line)
    said = "".join(filter(str.isprintable, next(ours, lines[-1] if lines else "")))
    return said.strip()[:_LONGEST_EXCUSE]


def overheard(items: Iterable[_Item], hear: Callable[[_Item], None]) -> Iterable[_Item]:
    """The same items, each shown to `hear`. A list stays a list, and a stream a stream."""

    def stream() -> Iterator[_Item]:
        for item in items:
            hear(item)
            yield item
            del item

    return list(stream()) if isinstance(items, Sized) else stream()
