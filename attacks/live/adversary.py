"""The curious server, as a plug-in for any Flower strategy."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from functools import partial
from pathlib import Path
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from attacks.live.capture import UNKNOWN
from attacks.live.recorder import Attacks, Recorder
from attacks.live.wiretap import Wiretap
from fedasr.errors import InputError
from fedasr.flower.messages import as_weights, parameters_as_weights, weights_in
from fedasr.models.model import Model
from fedasr.models.sends import Sends

Identify = Callable[..., object]


class PassiveAdversary(Wiretap):
    """Wraps a strategy, and keeps the features of each update in `out` for `fedasr evaluate`.

    Training is left exactly as it was. Bad arguments raise `InputError` here; after that, the
    adversary's errors are logged and never raised. Around a `flwr.server.strategy.Strategy` the
    result is one of those.

    Args:
        model: The model that is being trained: a Hugging Face id, a folder or a `fedasr.Model`.
            Without it, the layers are found from the arrays, and any network will do.
        identify: From a reply to your id for its speaker. The default is the node's id.
        attack: The attacks to keep features for, as names or objects. The default is all that
            are built in but `linear`, whose features hold the transcript. Name it if clients add
            noise, and `text` to keep what was said.
        attack_file: From `fedasr fit`. With it, the adversary also writes `predictions.csv`.
        rounds: The rounds to listen to. The default is all, and each keeps a copy of W_g.
        sends: Whether replies hold `"weights"` or `"differences"`, W_s - W_g.
    """

    def __new__(cls, strategy: Any = None, **options: Any) -> Any:
        if isinstance(strategy, LegacyStrategy):
            identify = options.pop("identify", None)
            return LegacyWiretap(strategy, Recorder(**options), identify)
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
        super().__init__(strategy, self._record)
        self._recorder = Recorder(out, model, attack, attack_file, rounds, sends)
        self._identify = identify or (lambda reply: reply.metadata.src_node_id)

    def start(self, grid: Grid, *args: Any, **kwargs: Any) -> Result:
        if type(self.strategy).start is Strategy.start:
            return super().start(grid, *args, **kwargs)
        # A loop of the user's own would bypass our methods, so the tap moves to the grid.
        return self.strategy.start(cast(Grid, _TappedGrid(grid, self)), *args, **kwargs)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._recorder.begin_round(server_round, as_weights(arrays))
        messages = super().configure_train(server_round, arrays, config, grid)
        if isinstance(messages, Sized):
            self._recorder.expect(len(messages))
        return messages

    def _record(self, reply: Message) -> None:
        excuse = _excuse(reply.error) if reply.has_error() else ""
        self._recorder.hear([partial(self._identify, reply)], weights_in(reply), excuse)

    def _stream(self, replies: Iterable[Message]) -> Iterator[Message]:
        yield from super()._stream(replies)
        self._recorder.end_round()


class _TappedGrid:
    def __init__(self, grid: Grid, tap: PassiveAdversary) -> None:
        self._grid, self._tap, self._round = grid, tap, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(self, messages: Iterable[Message], **options: Any) -> Iterable[Message]:
        messages = list(messages)
        trains = [m for m in messages if m.metadata.message_type.startswith(MessageType.TRAIN)]
        if not (trains and (before := weights_in(trains[0]))):
            return self._grid.send_and_receive(messages, **options)
        self._round += 1
        self._tap._recorder.begin_round(self._round, before)
        self._tap._recorder.expect(len(trains))
        return self._tap._overhear(self._grid.send_and_receive(messages, **options))


class LegacyWiretap(LegacyStrategy):
    """For `flwr.server.strategy`. `identify` is called with a client proxy and its `FitRes`."""

    def __init__(
        self, strategy: LegacyStrategy, recorder: Recorder, identify: Identify | None
    ) -> None:
        self.strategy, self._recorder = strategy, recorder
        self._identify = identify or (lambda client, result: client.cid)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "strategy"), name)

    def initialize_parameters(self, client_manager: Any) -> Any:
        return self.strategy.initialize_parameters(client_manager)

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
        self._recorder.begin_round(server_round, parameters_as_weights(parameters))
        instructions = self.strategy.configure_fit(server_round, parameters, client_manager)
        if isinstance(instructions, Sized):
            self._recorder.expect(len(instructions))
        return instructions

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        senders = [partial(self._identify, client, result) for client, result in results]
        arrays = [result.parameters for _, result in results]
        # SecAgg+ hands the strategy one mean, as if each client had sent it.
        if len(arrays) > 1 and all(each == arrays[0] for each in arrays):
            self._recorder.hear(senders, parameters_as_weights(arrays[0]))
        else:
            for sender, each in zip(senders, arrays, strict=True):
                self._recorder.hear([sender], parameters_as_weights(each))
        for failure in failures:
            self._recorder.hear([lambda: UNKNOWN], None, _excuse(failure))
        self._recorder.end_round()
        return self.strategy.aggregate_fit(server_round, results, failures)

    def configure_evaluate(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
        return self.strategy.configure_evaluate(server_round, parameters, client_manager)

    def aggregate_evaluate(self, server_round: int, results: Any, failures: Any) -> Any:
        return self.strategy.aggregate_evaluate(server_round, results, failures)

    def evaluate(self, server_round: int, parameters: Any) -> Any:
        return self.strategy.evaluate(server_round, parameters)


def _excuse(failure: Any) -> str:
    """From an `Error`, or from a legacy strategy's exception or pair of client and result."""
    if isinstance(failure, tuple):
        return str(failure[1].status.message)
    if isinstance(failure, BaseException) and failure.args:
        failure = failure.args[0]
    return str(getattr(failure, "reason", failure) or "")
