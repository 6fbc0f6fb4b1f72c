"""What the server saw. A simulation makes a capture, and so does a `PassiveAdversary`."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

from pydantic import BaseModel, BeforeValidator

from fedasr.models.layout import Layout
from fedasr.results.findings import Circumstances
from fedasr.storage.store import Features, Store

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: object) -> str:
    return _CONTROLS.sub(lambda c: " " if c[0].isspace() else ascii(c[0])[1:-1], str(text))


Text = Annotated[str, BeforeValidator(harmless)]
Extras = dict[Text, float | str]
"""The metrics and settings in a reply, by name: a number, or a digest of any other value."""
Loader = Callable[[Sequence[str], str], Features]
"""From entries' keys and a featurizer's id to a row of features for each key."""


class Entry(BaseModel, validate_assignment=True):
    key: str = ""
    """Its features are filed under this name."""
    round: int
    senders: list[Text]
    nodes: list[Text] = []
    """The Flower nodes whose arrays it holds. It is empty where no arrays came."""
    sent: str = ""
    """A digest of the weights that it started from, which alone can make updates differ."""
    settings: Extras = {}
    """The settings that its device was sent. An app's are digests, as they may hold secrets."""
    failure: Text | None = None
    moved: float | None = None
    """The share of the trained weights that changed, where that tells whether training worked."""
    noisy: bool = False
    unread: list[Text] = []
    """The names of its arrays that no attack read."""
    extras: list[Extras] = []
    """One for each sender, unless none sent any."""
    specs: list[Text] = []
    """The specs that its senders' mods named, each once. An empty one stands for none."""

    @property
    def is_sum(self) -> bool:
        return len(self.senders) > 1


@dataclass(frozen=True)
class Capture:
    """A capture is all that reached the server. It holds no label, speech or loss of a target."""

    entries: Sequence[Entry]
    """By round, in an order that owes nothing to the order of arrival."""
    load: Loader
    layout: Layout
    circumstances: Circumstances
    lost: int = 0
    """So many replies were due, and left no entry."""
    unread: Collection[str] = ()
    """The names of the arrays that arrived outside of any entry."""
    shadows: Mapping[str, Sequence[Sequence[Entry]]] = field(default_factory=dict)
    """The updates that the server made itself: by kind, then by the defenses that they went
    through, those nearest the targets' first. Without any, the senders are each other's shadows."""
    store: Store | None = None
    """Where the keys name their content, the attacks' scores are kept here."""

    def of_rounds(self, rounds: Collection[int]) -> "Capture":
        return replace(self, entries=[e for e in self.entries if e.round in rounds], lost=0)
