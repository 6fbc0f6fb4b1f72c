"""How the updates of an audit came about."""

from typing import Any

from pydantic import BaseModel, Field

from fedasr.defenses.guarantee import Guarantee
from fedasr.errors import Skipped
from fedasr.reasons import Reason
from fedasr.version import versions


class Run(BaseModel):
    """A run record holds what may differ between two runs with the same outcome.

    It counts the updates that were trained, that came from the store, and that failed.
    """

    trained: int = 0
    stored: int = 0
    failed: int = 0
    aggregate_hash: str | None = None
    """This is the hash of W_g after the last round, unless updates came from the store."""


class Notes(BaseModel):
    """The notes on an audit go wherever its figure goes."""

    reasons: list[Reason] = []
    """The reasons say why a failure of every attack would not show that nothing leaks."""
    doubts: list[str] = []
    """The doubts say the same in words."""
    caveats: list[Reason] = []
    warnings: list[str] = []
    """The warnings have the caveats in words, after what the corpus and the options remarked."""
    incidents: dict[str, dict[str, int]] = {}
    """The incidents count what was skipped, cut or lost, by class."""


class Circumstances(Notes):
    """The circumstances say how the updates came about. Every question's result has them."""

    server: str = "honest"
    bound: float | None = None
    """It is proven against this server that no attack can exceed this balanced accuracy."""
    guarantee: Guarantee | None = None
    ceiling: float | None = None
    """The ceiling is how often a server told apart two known recordings through the channel."""
    skipped: list[Skipped] = []
    """This lists what was left out, up to 100 of each cause and class."""
    synthetic: bool = False
    config: dict[str, Any]
    command: str
    model_hash: str
    """This is the SHA-256 of W_g."""
    device: str | None = None
    precision: str | None = None
    hardly_trained: bool = False
    """If true, many updates were zero, or mostly lost to rounding."""
    versions: dict[str, str] = Field(default_factory=versions)
    run: Run = Run()
