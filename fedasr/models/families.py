"""From a model's name to the family that knows how to train it."""

from pathlib import Path

import transformers

from fedasr.errors import InputError
from fedasr.models.ctc import Ctc
from fedasr.models.huggingface import HuggingFaceModel, reading
from fedasr.models.whisper import Whisper

FAMILIES: tuple[type[HuggingFaceModel], ...] = (Whisper, Ctc)


def open_model(name: str, language: str = "en") -> HuggingFaceModel:
    """A Hugging Face id or a folder. Only its config is read here."""
    if Path(name).is_absolute() and not Path(name, "config.json").is_file():
        raise InputError(f"Model {name!r} is not a folder with a config.json.")
    with reading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    for family in FAMILIES:
        if family.accepts(config):
            return family(name, language, config)
    raise InputError(
        f"Model {name!r} is of type {config.model_type!r}. Supported are Whisper "
        "and CTC models that take waveforms, such as Wav2Vec2 and HuBERT."
    )
