"""The results that releases stored, from which tests of pages start."""

from pathlib import Path

from pydantic import TypeAdapter

import fedasr.results.kinds  # noqa: F401
from fedasr.results.base import Nested, Report


def stored(kind, release="0.3.0", **changes):
    text = (Path(__file__).parent / release / f"{kind}.json").read_bytes()
    return TypeAdapter(Nested[Report]).validate_json(text).model_copy(update=changes)
