"""A strategy that shows each reply to a listener, and changes nothing."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

_Item = TypeVar("_Item")


class Wiretap(Strategy):
    def __init__(self, strategy: Strategy, hear: Callable[[Message], None]) -> None:
        self.strategy, self._hear = strategy, hear

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "strategy"), name)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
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
        return overheard(replies, self._hear)


def overheard(items: Iterable[_Item], hear: Callable[[_Item], None]) -> Iterable[_Item]:
    """The same items, each shown to `hear`. A list stays a list, and a stream a stream."""

    def stream() -> Iterator[_Item]:
        for item in items:
            hear(item)
            yield item
            del item

    return list(stream()) if isinstance(items, Sized) else stream()
