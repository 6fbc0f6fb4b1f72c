"""The curious server, as a plug-in for any Flower strategy."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp.strategy import Strategy

from attacks.recorder import Recorder
from attacks.wiretap import Identify, LegacyWiretap, Wiretap
from fedasr.errors import InputError


class PassiveAdversary(Wiretap):
    """Wraps a strategy, and keeps the features of each update in `out` for `fedasr evaluate`.

    Training is left exactly as it was. Bad arguments raise `InputError` here; after that, the
    adversary's errors are logged and never raised. Around a `flwr.server.strategy.Strategy` the
    result is one of those.

    Args:
        model: The Hugging Face id or folder of the model that is being trained.
        identify: From a reply to your id for its speaker. The default is the node's id.
        attack: The attacks to keep features for. The default is all that are built in.
        attack_file: From `fedasr fit`. With it, the adversary also writes `predictions.csv`.
        rounds: The rounds to listen to. The default is all, and each keeps a copy of W_g.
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
        model: str | Path,
        out: str | Path,
        identify: Identify | None = None,
        attack: str | Sequence[str] = (),
        attack_file: str | Path | None = None,
        rounds: Collection[int] | None = None,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise InputError(f"Expected a Flower strategy, not {type(strategy).__name__}.")
        super().__init__(strategy, Recorder(model, out, attack, attack_file, rounds), identify)
