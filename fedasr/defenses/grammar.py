"""How a spec is written: `name:key=value,key=value`, with `+` between its steps.

Parsing builds no defense and loads no code, so options and pages can use it too.
"""

import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any
from urllib.parse import unquote

from fedasr.errors import InputError
from fedasr.plugins import Choice, Given, choices, names_code
from fedasr.storage.files import absolute_model

NONE = "none"
FINETUNED = "finetuned"

_PATHS = {"subspace": "file", "guard": "corpus", FINETUNED: "model"}
_NUMBER = r"-?[\d.]+(?:e[-+]?\d+)?"
_SWEEP = re.compile(rf"(?<==)({_NUMBER}(?:\|{_NUMBER})+)", re.IGNORECASE)


@dataclass(frozen=True)
class Step:
    """A step is one defense of a spec, as it was written or given."""

    written: Choice

    @classmethod
    def of(cls, name: str, **options: object) -> "Step":
        """Writes a built-in defense, with the signs that divide a spec escaped in its paths."""
        settings = ",".join(
            f"{key}={_escaped(str(value)) if _PATHS.get(name) == key else value}"
            for key, value in options.items()
        )
        return cls(f"{name}:{settings}" if settings else name)

    def __str__(self) -> str:
        return str(self.written)

    @property
    def name(self) -> str:
        return str(self).partition(":")[0].strip().lower().replace("_", "-")

    @property
    def code(self) -> Choice | None:
        """Returns the object or the MODULE:CLASS of a user's own defense. Nothing else is run."""
        if isinstance(self.written, Given):
            return self.written
        module, attribute, *_ = map(str.strip, f"{self}:".split(":"))
        return f"{module}:{attribute}" if attribute.isidentifier() or module == "object" else None

    @property
    def options(self) -> dict[str, str]:
        """Returns its settings. Raises `InputError` unless they read key=value."""
        rest = str(self).partition(":")[2].strip()
        text = rest.partition(":")[2] if self.code else rest
        options: dict[str, str] = {}
        for pair in filter(str.strip, text.split(",")):
            key, equals, value = (piece.strip() for piece in pair.partition("="))
            key = key.lower().replace("-", "_")
            if not equals or key in options:
                raise InputError(
                    f"Defense options {text!r} should read key=value,key=value, each once."
                )
            options[key] = _unescaped(value) if _PATHS.get(self.name) == key else value
        return options


@dataclass(frozen=True)
class Spec:
    """A spec lists defenses in the order in which they act. `parse_defenses` builds them."""

    text: str
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        return self.text

    def find(self, name: str) -> Step | None:
        return next((step for step in self.steps if step.name == name), None)

    def without(self, name: str) -> "Spec":
        return parse_spec([step.written for step in self.steps if step.name != name])

    def with_paths(self, **change: Callable[[str], str]) -> "Spec":
        """Returns it with each `file`, `corpus` and `model` put through that function."""
        steps = list(self.steps)
        for place, step in enumerate(self.steps):
            if (key := _PATHS.get(step.name)) and key in step.options:
                path = change[key](step.options[key])
                steps[place] = Step.of(step.name, **step.options | {key: path})
        return self if tuple(steps) == self.steps else parse_spec([step.written for step in steps])

    @property
    def model(self) -> str | None:
        """Returns the W_g that `finetuned:model=DIR` names in a comparison."""
        options = [step.options for step in self.steps if step.name == FINETUNED]
        if not options:
            return None
        if [list(each) for each in options] != [["model"]]:
            raise InputError("Write it once, as in finetuned:model=DIR.")
        return absolute_model(options[0]["model"])

    @property
    def own_code(self) -> list[Choice]:
        """Returns all code of the user's that this spec would run."""
        found = [step.code for step in self.steps if step.code]
        # A spec that names its model wrongly is refused before anything runs.
        with suppress(InputError):
            if (model := self.model) and names_code(model):
                found.append(model)
        return found

    @property
    def noise_cohort(self) -> int:
        """Returns how many devices' noise makes up the guarantee, as far as the spec says."""
        if not (shared := self.find("distributed-dp")):
            return 1
        summed = self.find("secure-agg")
        stated = ((summed.options if summed else {}) | shared.options).get("cohort", "")
        return int(stated) if stated.isdecimal() else 1


def parse_spec(given: Any) -> Spec:
    """Parses text, a user's own defense, or a list of these."""
    if isinstance(given, Spec):
        return given
    listed, parts = choices(given), list[Choice]()
    for each in listed:
        # A plus sign before a digit belongs to a number, such as 1e+3.
        parts += map(str.strip, re.split(r"\+(?!\d)", each)) if isinstance(each, str) else [each]
    steps = (Step(part) for part in parts if str(part).lower() not in ("", NONE))
    return Spec("+".join(map(str, listed)), tuple(steps))


def parse_sweeps(given: Iterable[str | tuple[Choice, ...]], most: int) -> list[Spec]:
    """Returns a spec for each combination of numbers such as `epsilon=1|8|64`."""
    sweeps = {each: _alternatives(each) for each in given}
    # Counted before any is spelled out: eight sweeps of ten would fill the memory.
    count = sum(math.prod(map(len, pieces)) for pieces in sweeps.values())
    if count > most:
        raise InputError(f"That is {count:,} defenses, over the limit of {most}.")
    spelled: list[Any] = []
    for each, pieces in sweeps.items():
        spelled += map("".join, product(*pieces)) if pieces else [each]
    return [parse_spec(each) for each in dict.fromkeys(spelled)]


def _alternatives(spec: str | tuple[Choice, ...]) -> list[list[str]]:
    """Returns what may stand at each place of a spec's text. Objects have no text to sweep."""
    pieces = enumerate(_SWEEP.split(spec.strip())) if isinstance(spec, str) else ()
    return [list(dict.fromkeys(text.split("|"))) if i % 2 else [text] for i, text in pieces]


def _escaped(path: str) -> str:
    return re.sub("[%,+|]", lambda sign: f"%{ord(sign[0]):X}", path)


def _unescaped(text: str) -> str:
    return re.sub("(?i)%(25|2C|2B|7C)", lambda code: unquote(code[0]), text)
