"""Flower's arrays as tensors, and back."""

from pickle import PickleBuffer
from typing import Any, SupportsIndex

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Message
from flwr.common import Parameters, bytes_to_ndarray

from fedasr.models.weights import LazyWeights, Weights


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
