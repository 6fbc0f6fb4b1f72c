"""Strategies that show each update to a listener, and change nothing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedasr.flower.records import as_weights, parameters_as_weights, weights_in
from fedasr.models.weights import Weights

Identify = Callable[..., object]


class Listener(Protocol):
    def begin_round(self, number: int, before: Weights) -> None: ...

    def hear(self, identify: Callable[[], object], after: Weights | None) -> None:
        """`after` is `None` for a reply without a model, such as a failed client's."""

    def end_round(self) -> None: ...


class Wiretap(Strategy):
    def __init__(self, strategy: Strategy, listener: Listener, identify: Identify | None) -> None:
        self.strategy, self._listener = strategy, listener
        self._identify = identify or (lambda reply: reply.metadata.src_node_id)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "strategy"), name)

    def start(self, grid: Grid, *args: Any, **kwargs: Any) -> Result:
        if type(self.strategy).start is Strategy.start:
            return super().start(grid, *args, **kwargs)
        # A loop of the user's own would bypass our methods, so the tap moves to the grid.
        return self.strategy.start(cast(Grid, _TappedGrid(grid, self)), *args, **kwargs)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._listener.begin_round(server_round, as_weights(arrays))
        return self.strategy.configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self.strategy.aggregate_train(server_round, self._overhear(replies))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self.strategy.summary()

    def _overhear(self, replies: Iterable[Message]) -> Iterable[Message]:
        """A list stays a list, and a stream a stream."""

        def stream() -> Iterator[Message]:
            for reply in replies:
                self._listener.hear(partial(self._identify, reply), weights_in(reply))
                yield reply
                del reply
            self._listener.end_round()

        return list(stream()) if isinstance(replies, Sequence) else stream()


class _TappedGrid:
    def __init__(self, grid: Grid, tap: Wiretap) -> None:
        self._grid, self._tap, self._round = grid, tap, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(self, messages: Iterable[Message], **options: Any) -> Iterable[Message]:
        messages = list(messages)
        trains = [m for m in messages if m.metadata.message_type.startswith(MessageType.TRAIN)]
        if not (trains and (before := weights_in(trains[0]))):
            return self._grid.send_and_receive(messages, **options)
        self._round += 1
        self._tap._listener.begin_round(self._round, before)
        return self._tap._overhear(self._grid.send_and_receive(messages, **options))


class LegacyWiretap(LegacyStrategy):
    """For `flwr.server.strategy`. `identify` is called with a client proxy and its `FitRes`."""

    def __init__(
        self, strategy: LegacyStrategy, listener: Listener, identify: Identify | None
    ) -> None:
        self.strategy, self._listener = strategy, listener
        self._identify = identify or (lambda client, result: client.cid)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "strategy"), name)

    def initialize_parameters(self, client_manager: Any) -> Any:
        return self.strategy.initialize_parameters(client_manager)

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
        self._listener.begin_round(server_round, parameters_as_weights(parameters))
        return self.strategy.configure_fit(server_round, parameters, client_manager)

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        for client, result in results:
            after = parameters_as_weights(result.parameters)
            self._listener.hear(partial(self._identify, client, result), after)
        for _ in failures:
            self._listener.hear(lambda: "unknown", None)
        self._listener.end_round()
        return self.strategy.aggregate_fit(server_round, results, failures)

    def configure_evaluate(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
        return self.strategy.configure_evaluate(server_round, parameters, client_manager)

    def aggregate_evaluate(self, server_round: int, results: Any, failures: Any) -> Any:
        return self.strategy.aggregate_evaluate(server_round, results, failures)

    def evaluate(self, server_round: int, parameters: Any) -> Any:
        return self.strategy.evaluate(server_round, parameters)
