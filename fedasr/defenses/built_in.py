"""The types of a built-in defense's options, and of what it sends."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from fedasr.defenses.defense import Defense
from fedasr.defenses.grammar import Step
from fedasr.models.layout import Layout

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
REFUSED = "the device's guard refused the weights"


@dataclass(frozen=True)
class Encoding:
    """An encoding says how compactly an update could be written."""

    fraction: float = 1.0
    """The share of its values that is sent."""
    bits: int = 32

    def size(self, values: int) -> int:
        """In bytes. A sparse update needs a 32-bit index for each value, or a mask."""
        positions = min(32 * self.fraction, 1) if self.fraction < 1 else 0
        return round(values * (self.fraction * self.bits + positions) / 8)


class BuiltIn(BaseModel, Defense):
    """This is the base of the built-in defenses. A subclass's fields are the keys of its spec."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    _layout: Layout = PrivateAttr()

    def model_post_init(self, layout: Layout | None, /) -> None:
        self._layout = layout or Layout()

    def spelled(self, name: str) -> str:
        """Its spec under this name, with every option."""
        return str(Step.of(name, **self.model_dump(exclude_none=True)))

    def encoding(self, before: Encoding) -> Encoding:
        return before


class Guarding(BuiltIn):
    """These settings give a simulated device a guard.

    It checks W_g and leaves the update alone, so it is the channel's `guard` and not a stage.
    """

    drift: Positive = 0.5
    """How far one unit's weights may move from the shipped ones, as a share of their size."""
    corpus: str = "demo-pairs"
    """Public speech that the model must still recognize, or `none`."""
