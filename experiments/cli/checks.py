"""The checks that need no PyTorch, so that a slip is refused in a moment and not after seconds."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedasr.corpora.reading import DEMO, DEMO_PAIRS, LAYOUTS, absolute_spec, read_corpus
from fedasr.defenses.grammar import parse_spec
from fedasr.errors import InputError, Problems
from fedasr.options.lists import split_commas
from fedasr.options.studies import ReproduceConfig
from fedasr.plugins import names_code
from fedasr.storage.files import absolute_model

# The catalogs import PyTorch. A test holds these names to theirs.
NAMES = {
    "attack": "centroid, centroid-delta, channels, gram, vectors, signs, deep-signs, cross, "
    "linear, auto, voice, reading, label-set, sound, text",
    "defense": "clip, local-dp, distributed-dp, secure-agg, topk, quantize, freeze, biases, lora, "
    "subspace, perturb, guard",
    "server": "honest, trap, quiet-trap, isolate, fake-devices, trap+fake-devices",
}
_INPUTS = ("capture", "labels", "global_file", "attack_file")


def check_inputs(arguments: Mapping[str, Any]) -> None:
    for path in [*map(arguments.get, _INPUTS), *arguments.get("updates", ())]:
        if path and not os.path.lexists(Path(path).expanduser()):
            raise InputError(f"{path} does not exist.")


def check_early(kind: type[BaseModel], options: Mapping[str, Any]) -> None:
    """Refuses a lone fault. Several are left to the full checks, which name them with any more."""
    problems = Problems()
    with problems.gather():
        kind(**{key: value for key, value in options.items() if key in kind.model_fields})
    texts = {key: value for key, value in options.items() if isinstance(value, str)}
    for key in texts.keys() & {"corpus", "shadow_corpus", "utility_corpus", "public_corpus"}:
        with problems.gather():
            _check_corpus(absolute_spec(texts[key]))
    # A reproduction takes a list of models, and runs those that it can.
    models = texts.keys() & {"model", "stale_model"} if kind is not ReproduceConfig else set()
    for model in (absolute_model(texts[key]) for key in models):
        if Path(model).is_absolute() and not (names_code(model) or os.path.lexists(model)):
            problems.add(f"Model {model!r} is not a folder with a config.json.")
    for key, name in _names(texts):
        if name not in split_commas(NAMES[key]):
            own = "or MODULE:CLASS for your own"
            problems.add(f"Unknown {key} {name!r}. Choose from: {NAMES[key]}, {own}.")
    if len(problems.found) == 1:
        problems.raise_any()


def _check_corpus(spec: str) -> None:
    """Reading a corpus can take long, but not where it is absent."""
    layout, _, folder = spec.partition(":")
    is_on_disk = spec not in (DEMO, DEMO_PAIRS) and layout != "hf"
    if is_on_disk and not os.path.lexists(folder if layout in LAYOUTS else spec):
        read_corpus(spec)


def _names(texts: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for key in ("attack", "server"):
        for name in split_commas(texts.get(key, "")):
            if ":" not in name:
                yield key, name.lower().replace("_", "-")
    for step in parse_spec(texts.get("defense", "")).steps:
        if not step.code:
            yield "defense", step.name
