"""A strategy that shows each reply to a listener, and changes nothing."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeVar

from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.serverapp.strategy import Strategy

from fedasr.flower.wrapper import Wrapper

_Item = TypeVar("_Item")


class Wiretap(Wrapper):
    """A wiretap wraps a strategy, and shows each reply of the training to a function."""

    def __init__(self, strategy: Strategy, hear: Callable[[Message], None]) -> None:
        self.strategy, self._hear = strategy, hear

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self.strategy.aggregate_train(server_round, overheard(replies, self._hear))


def overheard(items: Iterable[_Item], hear: Callable[[_Item], None]) -> Iterable[_Item]:
    """The same items, each shown to `hear`. A list stays a list, and a stream a stream."""

    def stream() -> Iterator[_Item]:
        for item in items:
            hear(item)
            yield item
            del item

    return list(stream()) if isinstance(items, Sized) else stream()
