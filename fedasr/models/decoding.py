"""How much a decoder may say of a recording.

A damaged model repeats itself without end, and one utterance would then decide the WER.
"""

from dataclasses import dataclass

_ENGLISH_TOKENS_A_SECOND = 6
# Other scripts are spelled in bytes, up to three tokens a letter, so their letters are counted.
_TOKENS_A_SECOND, _LETTERS_A_SECOND = 60, 30


@dataclass(frozen=True)
class Cap:
    tokens: int
    letters: int | None

    @classmethod
    def of(cls, seconds: float, language: str) -> "Cap":
        if language == "en":
            return cls(round(_ENGLISH_TOKENS_A_SECOND * (seconds + 1)), None)
        rates = _TOKENS_A_SECOND, _LETTERS_A_SECOND
        return cls(*(round(rate * (seconds + 1)) for rate in rates))
