"""Flower's arrays as tensors, and what our ServerApp and ClientApp say to each other."""

from dataclasses import dataclass
from pickle import PickleBuffer
from typing import Any, SupportsIndex, TypeVar

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message
from flwr.common import Parameters, bytes_to_ndarray
from pydantic import TypeAdapter

from fedasr.models.weights import LazyWeights, Weights
from fedasr.training.task import Task


class _OutOfBand(bytes):
    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return np.frombuffer, (PickleBuffer(self) if int(protocol) >= 5 else bytes(self), "uint8")


def as_weights(record: ArrayRecord) -> Weights:
    """Each access decodes a copy, so no reader can alter the record."""
    arrays = dict(record)
    return LazyWeights(arrays, lambda name: torch.from_numpy(arrays[name].numpy()))


def parameters_as_weights(parameters: Parameters) -> Weights:
    """The legacy API's list, numbered as the new one would number it."""
    blobs = {str(position): blob for position, blob in enumerate(parameters.tensors)}
    return LazyWeights(blobs, lambda name: torch.from_numpy(bytes_to_ndarray(blobs[name])))


def as_record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({name: Array(tensor.cpu().numpy()) for name, tensor in weights.items()})


def as_shared_record(weights: Weights) -> ArrayRecord:
    """A record that Ray hands over in shared memory, where it would otherwise copy it twice."""
    record = ArrayRecord()
    for name, tensor in weights.items():
        record[name] = Array(tensor.cpu().numpy())
        record[name].data = _OutOfBand(record[name].data)
    return record


def model_key(message: Message) -> str | None:
    """Which of a message's array records is the model: the largest, and of equals the first."""
    records = {} if message.has_error() else message.content.array_records
    return max(records, key=lambda key: records[key].count_bytes(), default=None)


def weights_in(message: Message) -> Weights | None:
    key = model_key(message)
    return None if key is None else as_weights(message.content.array_records[key])


ARRAYS, METRICS, NOTE, EXAMPLES, LOSS = "arrays", "metrics", "note", "num-examples", "loss"
NEEDS_WEIGHTS = "this process does not hold the global model"

_Note = TypeVar("_Note")


@dataclass(frozen=True)
class Assignment:
    task: Task
    weights_hash: str
    """W_g travels once to each process, and is named by its hash after that."""


def note(content: object) -> ConfigRecord:
    return ConfigRecord({"json": TypeAdapter(type(content)).dump_json(content)})


def read_note(message: Message, shape: type[_Note]) -> _Note:
    content = message.content.config_records[NOTE]["json"]
    return TypeAdapter(shape).validate_json(content)  # type: ignore[arg-type]
