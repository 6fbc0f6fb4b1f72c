"""From a model's name to the family that knows how to train it."""

from copy import copy
from functools import partial
from inspect import isroutine
from pathlib import Path
from typing import Any

import transformers

from fedasr.errors import InputError, failing_as
from fedasr.models.ctc import SpectrogramCtc, WaveformCtc
from fedasr.models.huggingface import HuggingFaceModel, find_file, reading
from fedasr.models.model import Model
from fedasr.models.provenance import CONFIG_NAME, base_of
from fedasr.models.whisper import Moonshine, Whisper
from fedasr.plugins import Choice, load_plugin, names_code

FAMILIES: tuple[type[HuggingFaceModel], ...] = (Whisper, Moonshine, WaveformCtc, SpectrogramCtc)


def open_model(name: Choice, language: str = "") -> Model:
    """Takes a Hugging Face id, a folder, or MODULE:NAME. The default language is its own."""
    if not names_code(name):
        return _checkpoint(str(name), language)
    plugin = load_plugin(name)
    model = as_model(plugin.value, str(name))
    model._source = plugin.source
    model.language = language or model.language
    return model


def as_model(value: Any, name: str) -> Model:
    """From a `Model`, its class, or a function that makes one. The value stays as it is."""
    with failing_as(f"Model {name!r} could not be made"):
        # Calling a torch module would run it.
        model = value() if isinstance(value, type | partial) or isroutine(value) else value
    if not isinstance(model, Model):
        raise InputError(
            f"Model {name!r} is a {type(model).__name__}. It must be a subclass of "
            "fedasr.Model, an instance of one, or a function that returns one."
        )
    model = copy(model)
    model.name = name
    # Its network may have changed since these were read.
    for cached in ("layout", "settings_digest"):
        vars(model).pop(cached, None)
    return model


def _checkpoint(name: str, language: str) -> HuggingFaceModel:
    with reading(name):
        adapters = find_file(name, CONFIG_NAME)
    base = base_of(adapters) if adapters else name
    if Path(base).is_absolute() and not Path(base, "config.json").is_file():
        whose = f", on which the adapters in {name} sit," if adapters else ""
        raise InputError(f"Model {base!r}{whose} is not a folder with a config.json.")
    with reading(base):
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
        for family in FAMILIES:
            if family.accepts(config):
                return family(name, language, config, base if adapters else None)
    raise InputError(
        f"Model {name!r} is of type {config.model_type!r}. Supported are Whisper, Moonshine, and "
        "CTC models such as Wav2Vec2, HuBERT, MMS, w2v-BERT and Parakeet. For any other, "
        "subclass fedasr.Model and give --model MODULE:NAME."
    )
