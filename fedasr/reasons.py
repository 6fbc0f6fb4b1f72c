"""Why a verdict is inconclusive, or needs a caveat, as data. `fedasr.report` puts it into words."""

from typing import Literal

from pydantic import BaseModel

# Results store these codes, so none is ever renamed or removed.
Code = Literal[
    # What reached the server was not all read, or does not stand for the fleet.
    "failed",
    "unmoved",
    "unread",
    "telling-metrics",
    "unrecorded-rounds",
    "uncounted",
    "only-sums",
    "fewer-updates",
    "old-capture",
    # The attacks are weaker than they could be.
    "without-linear",
    "not-for-noise",
    "other-corpus",
    "other-training",
    "other-weights",
    "first-updates",
    "stale",
    "no-trap",
    "one-trap",
    # The question could not be put fairly.
    "sent-by-class",
    "sent-otherwise",
    "same-text",
    "shared-sentences",
    # The scores measure nothing.
    "not-finite",
    "constant",
    "one-class",
    # The scores are sound, but are not shown to be near chance.
    "ranks",
    "luck",
    "proven",
    "few-speakers",
    # Caveats, which change no verdict.
    "some-attacks",
    "own-app",
    "other-replies",
    "unread-metrics",
    "same-speech",
    "several-sentences",
    "mixed-speakers",
    "follows-class",
    "never-picked",
    "few-permutations",
]

_OF_THE_MARGIN = ("ranks", "luck", "proven", "few-speakers")


class Reason(BaseModel):
    """A reason is a code with its particulars, as in `because("failed", share=0.5)`."""

    code: Code
    facts: dict[str, str | int | float] = {}
    shadows: str = ""
    """It holds only for the attack with this kind of shadows, if one is named."""

    @property
    def is_about_margin(self) -> bool:
        """Returns whether the score is sound, and only its distance from chance is in doubt."""
        return self.code in _OF_THE_MARGIN


def because(code: Code, /, **facts: str | int | float) -> Reason:
    return Reason(code=code, facts=facts)
