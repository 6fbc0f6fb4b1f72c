"""Where a federation stands after its last round. Each round's file replaces the one before."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from fedasr.models.weights import Weights
from fedasr.storage.store import load_tensors, save_tensors

_OF_THE_STRATEGY = "strategy/"


class Progressed(BaseModel):
    round: int
    observers: list[str]
    """What each has noted so far."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    key: str
    """A digest of all that decides the run. Another run's checkpoint counts as absent."""

    def save(self, progressed: Progressed, trained: Weights, strategy: Weights) -> None:
        tensors = {**trained, **{_OF_THE_STRATEGY + name: t for name, t in strategy.items()}}
        save_tensors(self.path, self.key, tensors, progressed.model_dump_json())

    def load(self) -> tuple[Progressed, Weights, Weights] | None:
        if not (saved := load_tensors(self.path, self.key)):
            return None
        tensors, note = saved
        names = [name for name in tensors if name.startswith(_OF_THE_STRATEGY)]
        strategy = {name.removeprefix(_OF_THE_STRATEGY): tensors.pop(name) for name in names}
        return Progressed.model_validate_json(note), tensors, strategy
