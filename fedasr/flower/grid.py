"""A Flower grid whose nodes are simulated devices, so that any strategy can run on them."""

import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import count
from typing import Any, NamedTuple, Protocol, cast

import torch
from flwr.app import Error, Message, MessageType, MetricRecord, RecordDict
from flwr.common import bytes_to_ndarray
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from flwr.supercore.task_identity import TaskIdentity

from fedasr.errors import InputError
from fedasr.flower import messages
from fedasr.models.weights import Weights

_MOST_POLLS, _PATIENCE_SECONDS = 10, 15
_MINIMA = ("min_available_nodes", "min_train_nodes", "min_evaluate_nodes")


class Request(NamedTuple):
    node: int
    weights: Weights
    """Messages that hold equal arrays share this object."""
    settings: Mapping[str, Any]


Answer = tuple[Weights, dict[str, Any]] | str
"""A device's weights and metrics, or the reason why it sends none."""


class Devices(Protocol):
    def connected(self) -> Sequence[int]: ...

    def train(self, requests: Sequence[Request]) -> Mapping[int, Answer]: ...

    def evaluate(self, requests: Sequence[Request]) -> Mapping[int, Answer]: ...

    def round_ended(self, number: int, weights: Weights) -> None: ...


class SimulatedGrid:
    def __init__(self, devices: Devices) -> None:
        self._devices, self._ids = devices, count()
        self._replies: dict[str, Message] = {}
        self._polls: list[float] = []

    def start(self, strategy: Strategy, weights: Weights, rounds: int) -> Weights:
        """Runs the strategy's own loop, and returns its last weights. They may be empty."""
        # Flower makes messages only inside a task, and the local engine runs in none.
        for name in ("task_id", "run_id", "node_id"):
            if getattr(TaskIdentity, f"_{name}") is None:
                setattr(TaskIdentity, name, 1)
        inner = strategy
        while isinstance(wrapped := vars(inner).get("strategy"), Strategy):
            inner = wrapped
        for name in _MINIMA:
            if (least := getattr(inner, name, 0)) > len(self._devices.connected()):
                raise self._too_few(f"has {name}={least}")
        result = strategy.start(
            grid=cast(Grid, self),
            initial_arrays=messages.as_record(weights),
            num_rounds=rounds,
            evaluate_fn=lambda n, arrays: self._devices.round_ended(n, messages.as_weights(arrays)),
        )
        return messages.as_weights(result.arrays)

    def get_node_ids(self) -> list[int]:
        """Flower's strategies wait for more nodes by asking once a second, for ever."""
        self._polls.append(time.monotonic())
        if len(self._polls) > _MOST_POLLS and self._polls[-1] - self._polls[0] > _PATIENCE_SECONDS:
            raise self._too_few("keeps waiting for more nodes")
        return list(self._devices.connected())

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        sent, self._polls = list(messages), []
        if not sent:
            return []
        kinds = {message.metadata.message_type.partition(".")[0] for message in sent}
        nodes = {message.metadata.dst_node_id for message in sent}
        if kinds not in ({MessageType.TRAIN}, {MessageType.EVALUATE}) or len(nodes) < len(sent):
            raise InputError(
                "Simulated devices take one message each at a time, all of the type train or all "
                "of the type evaluate. The strategy sent others."
            )
        work = self._devices.train if MessageType.TRAIN in kinds else self._devices.evaluate
        answers = dict(work(_requests(sent)))
        ids = [str(next(self._ids)) for _ in sent]
        for id_, message in zip(ids, sent, strict=True):
            answer = answers.pop(message.metadata.dst_node_id, "the device is not connected")
            self._replies[id_] = _reply(message, answer)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(id_) for id_ in message_ids if id_ in self._replies]

    def _too_few(self, demand: str) -> InputError:
        connected = len(self._devices.connected())
        return InputError(f"The strategy {demand}, and only {connected} are connected in a round.")


def _requests(sent: Iterable[Message]) -> list[Request]:
    @cache
    def decoded(arrays: tuple[tuple[str, bytes], ...]) -> Weights:
        return {name: torch.from_numpy(bytes_to_ndarray(data)) for name, data in arrays}

    requests = []
    for message in sent:
        records = list(message.content.array_records.values())
        if len(records) != 1:
            raise InputError(
                f"The strategy sent {len(records)} array records in a message, and a simulated "
                "device takes one. For secure aggregation, give --defense secure-agg."
            )
        weights = decoded(tuple((name, array.data) for name, array in records[0].items()))
        configs = message.content.config_records.values()
        settings = {key: value for config in configs for key, value in config.items()}
        requests.append(Request(message.metadata.dst_node_id, weights, settings))
    return requests


def _reply(message: Message, answer: Answer) -> Message:
    if isinstance(answer, str):
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, answer), reply_to=message)
    weights, metrics = answer
    content = RecordDict({messages.METRICS: MetricRecord(metrics)})
    if weights:
        content[next(iter(message.content.array_records))] = messages.as_record(weights)
    return Message(content, reply_to=message)
