"""The defenses of a comparison, those of the system among them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from fedasr.defenses.catalog import NONE, parse_defenses, parse_options, split_spec
from fedasr.errors import InputError, Problems
from fedasr.models.names import absolute_model

MOST_CANDIDATES = 100
_NUMBER = r"-?[\d.]+(?:e[-+]?\d+)?"
_SWEEP = re.compile(rf"(?<==)({_NUMBER}(?:\|{_NUMBER})+)", re.IGNORECASE)


@dataclass(frozen=True)
class Candidate:
    spec: str
    """As the user wrote it."""
    on_client: str = ""
    cohort: int = 1
    model: str | None = None
    """A fine-tuned W_g."""


UNDEFENDED = Candidate(NONE)


def parse_candidates(specs: Sequence[str]) -> list[Candidate]:
    problems, candidates = Problems(), []
    for spec in dict.fromkeys(one for sweep in specs for one in _swept(sweep.strip())):
        with problems.gather():
            candidates.append(_candidate(spec))
    problems.raise_any()
    if len(candidates) > MOST_CANDIDATES:
        raise InputError(
            f"That is {len(candidates)} defenses, over the limit of {MOST_CANDIDATES}."
        )
    return candidates


def _swept(spec: str) -> list[str]:
    pieces = _SWEEP.split(spec)
    choices = [piece.split("|") if number % 2 else [piece] for number, piece in enumerate(pieces)]
    return ["".join(chosen) for chosen in product(*choices)]


def _candidate(spec: str) -> Candidate:
    on_client, cohort, model = [], 1, None
    for part in split_spec(spec):
        name, _, text = part.partition(":")
        if name.strip().lower() == "secure-agg":
            size = _only_option(text, "cohort", "secure-agg:cohort=8")
            if not size.isdecimal() or (cohort := int(size)) < 2:
                raise InputError(f"secure-agg needs a cohort of 2 or more, not {size!r}.")
        elif name.strip().lower() == "finetuned":
            model = absolute_model(_only_option(text, "model", "finetuned:model=DIR"))
        else:
            on_client.append(part)
    parse_defenses("+".join(on_client), cohort=cohort)
    return Candidate(spec, "+".join(on_client), cohort, model)


def _only_option(text: str, key: str, example: str) -> str:
    options = parse_options(text)
    if list(options) != [key]:
        raise InputError(f"Write it as in {example}.")
    return options[key]
