"""Flower's arrays as tensors, and what our ServerApp and ClientApp say to each other."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType
from flwr.common.constant import SType
from numpy.lib import format as npy
from pydantic import ValidationError

from fedasr.defenses.specs import Defenses
from fedasr.errors import Refusal
from fedasr.hardware.machine import map_tensors
from fedasr.models.weights import LazyWeights, Weights
from fedasr.storage.store import adapter_for
from fedasr.training.local_training import LocalTraining
from fedasr.training.task import Failure, Task

ARRAYS, METRICS, NOTE, EXAMPLES, LOSS = "arrays", "metrics", "note", "num-examples", "loss"
SPEC = "fedasr-spec"
"""Under a guarantee, this record of a reply names the `spec` of the device's noise and its sum."""
SPENT = 100
"""The code of the error with which a device says that its budget is spent."""
NEEDS_WEIGHTS = "this process does not hold the global model"
LIST_IT_LAST = "List it last, as in mods=[secaggplus_mod, defense_mod(...)]"
_LONGEST_HEADER, _LONGEST_REASON = 1024, 300
_Note = TypeVar("_Note")


def as_weights(record: ArrayRecord) -> Weights:
    """Each access decodes a copy, so no reader can alter the record."""
    arrays = dict(record)
    return LazyWeights(arrays, lambda name: torch.from_numpy(arrays[name].numpy()))


def as_record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({name: Array(tensor.cpu().numpy()) for name, tensor in weights.items()})


def as_shared_record(weights: Weights) -> ArrayRecord:
    """Each tensor is copied once, from its device to an array that Ray puts in shared memory."""
    record = ArrayRecord()
    record.update(map_tensors(lambda _, tensor: _shared(tensor), weights))
    return record


def as_views(record: ArrayRecord) -> dict[str, torch.Tensor]:
    """The record's own memory, which must not be changed. Raises `ValueError` if it is no array."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return {name: torch.from_numpy(_view(array)) for name, array in record.items()}


def _shared(tensor: torch.Tensor) -> Array:
    shape, header = tuple(tensor.shape), io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    data: Any = np.empty(header.tell() + 4 * tensor.numel(), np.uint8)
    data[: header.tell()] = header.getbuffer()
    torch.from_numpy(data[header.tell() :].view("<f4")).view(shape).copy_(tensor)
    # Its constructor takes only bytes, which pickle would copy twice more.
    array = Array("float32", shape, SType.NUMPY, b"")
    array.data = data
    return array


def _view(array: Array) -> np.ndarray:
    header = io.BytesIO(memoryview(array.data)[:_LONGEST_HEADER])
    npy.read_magic(header)
    shape, is_transposed, dtype = npy.read_array_header_1_0(header)
    values = np.frombuffer(array.data, dtype, offset=header.tell())
    return values.reshape(shape, order="F" if is_transposed else "C")


def category(message_type: str) -> str:
    return message_type.partition(".")[0]


def is_for_training(message: Message) -> bool:
    return category(message.metadata.message_type) == MessageType.TRAIN


def model_key(message: Message) -> str | None:
    """Which of a message's array records is the model: the largest, and of equals the first."""
    records = {} if message.has_error() else message.content.array_records
    return max(records, key=lambda key: records[key].count_bytes(), default=None)


def weights_in(message: Message) -> Weights | None:
    key = model_key(message)
    return None if key is None else as_weights(message.content.array_records[key])


def arrays_in(reply: Message) -> Weights:
    records = reply.content.array_records
    if (key := model_key(reply)) is None or not any(a.data for a in records[key].values()):
        raise Refusal(f"this mod sees no arrays in the reply. {LIST_IT_LAST}")
    if len(records) > 1:
        raise Refusal("the reply holds several array records")
    return dict(as_weights(records[key]))


@dataclass(frozen=True)
class Assignment:
    """An assignment is a `Task` as it travels, with its defenses as specs."""

    utterances: tuple[str, ...]
    model: str
    local_training: LocalTraining
    round: int
    defenses: dict[str, str]
    draw: int
    sources: list[str]
    """Digests of the user's own defenses, whose code has to be the server's."""
    weights_hash: str
    """W_g travels once to each process, and is named by its hash after that."""

    @classmethod
    def of(cls, task: Task, weights_hash: str) -> "Assignment":
        specs = {key: each.spec for key, each in task.defenses.items()}
        sources = [stage.source for each in task.defenses.values() for stage in each.stages]
        work = task.utterances, str(task.model), task.local_training, task.round
        return cls(*work, specs, task.draw, sources, weights_hash)

    def task(self, restore: Callable[[str], Defenses]) -> Task:
        restored = {key: restore(spec) for key, spec in self.defenses.items()}
        if [stage.source for each in restored.values() for stage in each.stages] != self.sources:
            raise Refusal("its code for the defense is not the server's. Was it edited?")
        work = self.utterances, self.model, self.local_training, self.round
        return Task(*work, restored, self.draw)


def failure_text(failure: Failure) -> str:
    """Returns it as the reason of a Flower error, which can only be text."""
    return adapter_for(Failure).dump_json(failure).decode()


def failure_in(reply: Message) -> Failure:
    """Returns what our ClientApp reported, or else what Flower says of the node."""
    reason = reply.error.reason or ""
    try:
        failure = adapter_for(Failure).validate_json(reason)
    except ValidationError:
        failure = Failure("crash", reason)
    text = " ".join(failure.text.split())[:_LONGEST_REASON]
    return Failure(failure.code, text or "its node gave no reason")


def note(content: object) -> ConfigRecord:
    return ConfigRecord({"json": adapter_for(type(content)).dump_json(content)})


def read_note(message: Message, shape: type[_Note]) -> _Note:
    content = message.content.config_records[NOTE]["json"]
    return adapter_for(shape).validate_json(content)  # type: ignore[arg-type]
