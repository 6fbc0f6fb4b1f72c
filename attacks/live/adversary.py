"""The curious server, as a plug-in for any Flower strategy."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from attacks.live.recorder import Attacks, Recorder
from attacks.live.traffic import Arrival, arrays_in, arrival_of, excuse_in, overheard, pack, telling
from fedasr.errors import InputError
from fedasr.flower.messages import is_for_training
from fedasr.flower.secure_aggregation import SecureAggregation, Wrapper, is_flowers_own
from fedasr.models.model import Model
from fedasr.models.weights import Sends

Identify = Callable[..., object]


class PassiveAdversary(Wrapper):
    """A passive adversary wraps a strategy, and keeps each update's features in `out`.

        strategy = fedasr.PassiveAdversary(FedAvg(), out="/data/capture")

    `fedasr evaluate` reads them there. Training is left exactly as it was. Bad arguments raise
    `InputError` here; after that, the adversary's errors are logged and never raised. Around a
    `flwr.server.strategy.Strategy` the result is one of those. Around `fedasr.SecureAggregation` it
    listens inside, to the sums.

    Args:
        model: The model that is being trained: a Hugging Face id, a folder or a `fedasr.Model`.
            Without it, the layers are found from the arrays, and any network will do.
        identify: From a reply to your id for its speaker. The default is the node's id, which
            also stands in where this raises `KeyError` or returns `None`.
        attack: The attacks to keep features for, as names or objects. The default is all that
            are built in, but `linear` only for noisy or summed replies: its features hold the
            transcript. Name `text` to keep what was said.
        attack_file: From `fedasr fit`. With it, the adversary also writes `predictions.csv`.
        rounds: The rounds to listen to. The default is all, and each keeps a copy of W_g.
        sends: Whether replies hold `"weights"` or `"differences"`, W_s - W_g.
    """

    def __new__(cls, strategy: Any = None, **options: Any) -> Any:
        if isinstance(strategy, LegacyStrategy):
            identify = options.pop("identify", None)
            return LegacyWiretap(strategy, Recorder(**options), identify)
        inner = strategy
        while isinstance(inner, Strategy):
            if isinstance(inner, SecureAggregation):
                inner.strategy = cls(inner.strategy, **options)
                return strategy
            inner = vars(inner).get("strategy")
        return super().__new__(cls)

    def __init__(
        self,
        strategy: Strategy,
        *,
        out: str | Path,
        model: str | Path | Model | None = None,
        identify: Identify | None = None,
        attack: Attacks = (),
        attack_file: str | Path | None = None,
        rounds: Collection[int] | None = None,
        sends: Sends = "weights",
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise InputError(f"Expected a Flower strategy, not {type(strategy).__name__}.")
        self.strategy = strategy
        self._recorder = Recorder(out, model, attack, attack_file, rounds, sends)
        self._identify = identify or (lambda reply: None)

    def start(self, grid: Grid, *args: Any, **kwargs: Any) -> Result:
        self._recorder.note_app(grid)
        if type(self.strategy).start is Strategy.start:
            return super().start(grid, *args, **kwargs)
        # A loop of the user's own would bypass our methods, so the tap moves to the grid.
        return self.strategy.start(cast(Grid, _TappedGrid(grid, self)), *args, **kwargs)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._recorder.begin_round(server_round, pack(arrays))
        messages = super().configure_train(server_round, arrays, config, grid)
        return overheard(messages, self._note_sent)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        try:
            return self.strategy.aggregate_train(server_round, overheard(replies, self._record))
        finally:
            self._recorder.end_round()

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return super().aggregate_evaluate(server_round, overheard(replies, self._note_other))

    def _note_sent(self, message: Message) -> None:
        settings = {k: v for own in message.content.config_records.values() for k, v in own.items()}
        self._recorder.send(str(message.metadata.dst_node_id), arrays_in(message), settings)

    def _note_other(self, reply: Message) -> None:
        arrival = arrival_of(reply, lambda: None, is_update=False)
        self._recorder.note_other(arrival.other_arrays, arrival.values)

    def _record(self, reply: Message) -> None:
        arrival = arrival_of(reply, partial(self._identify, reply))
        are_weights = arrival.is_sum and is_flowers_own(self.strategy)
        self._recorder.hear(replace(arrival, are_weights=are_weights))


class _TappedGrid:
    """A round begins with a request to train while none is open, or to a node that had one."""

    def __init__(self, grid: Grid, tap: PassiveAdversary) -> None:
        self._grid, self._tap, self._round = grid, tap, 0
        self._asked: set[int] = set()
        self._awaited: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(
        self, messages: Iterable[Message], *args: Any, **kwargs: Any
    ) -> Iterable[Message]:
        replies = self._grid.send_and_receive(overheard(messages, self._send), *args, **kwargs)

        def stream() -> Iterator[Message]:
            yield from overheard(replies, self._receive)
            self._end_round()

        return list(stream()) if isinstance(replies, Sequence) else stream()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._grid.push_messages(overheard(messages, self._send))

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return overheard(self._grid.pull_messages(message_ids), self._receive)

    def _send(self, message: Message) -> None:
        if not (is_for_training(message) and arrays_in(message)):
            return
        if (node := message.metadata.dst_node_id) in self._asked - self._awaited:
            self._end_round()
        if not self._awaited:
            self._round += 1
            self._tap._recorder.begin_round(self._round)
        self._asked.add(node)
        self._awaited.add(node)
        self._tap._note_sent(message)

    def _receive(self, reply: Message) -> None:
        if not (self._round and is_for_training(reply)):
            self._tap._note_other(reply)
            return
        self._tap._record(reply)
        self._awaited.discard(reply.metadata.src_node_id)
        if not self._awaited:
            self._end_round()

    def _end_round(self) -> None:
        self._asked, self._awaited = set(), set()
        self._tap._recorder.end_round()


@LegacyStrategy.register
class LegacyWiretap:
    """This is the passive adversary for a strategy of `flwr.server.strategy`.

    `identify` is called with a client proxy and its `FitRes`. Other calls go straight through.
    """

    def __init__(
        self, strategy: LegacyStrategy, recorder: Recorder, identify: Identify | None
    ) -> None:
        self.strategy, self._recorder = strategy, recorder
        self._identify = identify or (lambda client, result: None)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "strategy"), name)

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
        self._recorder.begin_round(server_round, pack(parameters))
        return overheard(
            self.strategy.configure_fit(server_round, parameters, client_manager),
            lambda to: self._recorder.send(str(to[0].cid), pack(to[1].parameters), to[1].config),
        )

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        # SecAgg+ hands the strategy one mean, as if each client had sent it.
        are_one = all(result.parameters == results[0][1].parameters for _, result in results)
        for client, result in results:
            identify, arrays = partial(self._identify, client, result), pack(result.parameters)
            arrival = Arrival(str(client.cid), identify, arrays, are_one, values=_values_of(result))
            # On this API, a mod names its spec in the status.
            spec = result.status.message if "local-dp:" in result.status.message else ""
            self._recorder.hear(replace(arrival, spec=spec))
        for failure in failures:
            self._recorder.hear(Arrival(excuse=excuse_in(failure)))
        self._recorder.end_round()
        return self.strategy.aggregate_fit(server_round, results, failures)

    def aggregate_evaluate(self, server_round: int, results: Any, failures: Any) -> Any:
        for _, result in results:
            self._recorder.note_other((), _values_of(result))
        return self.strategy.aggregate_evaluate(server_round, results, failures)


def _values_of(result: Any) -> dict[str, Any]:
    """An `EvaluateRes` must have a loss, so a client withholds it by sending zero."""
    loss = {"loss": result.loss} if getattr(result, "loss", 0) else {}
    return loss | telling({"num_examples": result.num_examples}) | telling(result.metrics)
