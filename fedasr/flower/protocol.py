"""What our ServerApp and ClientApp say to each other."""

from dataclasses import dataclass
from typing import TypeVar

from flwr.app import ConfigRecord, Message
from pydantic import TypeAdapter

from fedasr.planning.sources import Inventory
from fedasr.training.hardware import Hardware
from fedasr.training.task import Task

ARRAYS, METRICS, NOTE, EXAMPLES = "arrays", "metrics", "note", "num-examples"
NEEDS_WEIGHTS = "this process does not hold the global model"

_Note = TypeVar("_Note")


@dataclass(frozen=True)
class Assignment:
    task: Task
    weights_hash: str
    """W_g travels once to each process, and is named by its hash after that."""


@dataclass(frozen=True)
class NodeReport:
    hardware: Hardware
    inventory: Inventory | None
    """From a node that holds a corpus of its own."""


def note(content: object) -> ConfigRecord:
    return ConfigRecord({"json": TypeAdapter(type(content)).dump_json(content)})


def read_note(message: Message, shape: type[_Note]) -> _Note:
    content = message.content.config_records[NOTE]["json"]
    return TypeAdapter(shape).validate_json(content)  # type: ignore[arg-type]
