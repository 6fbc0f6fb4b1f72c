"""A checkpoint on the Hugging Face Hub or in a folder."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from huggingface_hub import metadata_load
from transformers import AutoFeatureExtractor, AutoTokenizer, logging
from transformers.utils import cached_file

from fedasr.errors import InputError, UnusableUtterance, counted, failing_as
from fedasr.models.layout import Layout, Shapes
from fedasr.models.model import Example, Model
from fedasr.models.provenance import CONFIG_NAME
from fedasr.models.weights import open_tensors, refusing_code, shapes_of, weights_of
from fedasr.storage.digests import derive_seed, digest

# Fine-tuned models record a digest of it. For new labels, raise the store's training version.
_SPELLING_VERSION = 2
# torch.compile and DistributedDataParallel put these into the names of the weights.
_WRAPPERS = {r"_orig_mod\.": "", r"^module\.": ""}
_SETTINGS = ("config.json", "tokenizer_config.json", "generation_config.json")
_HEAD = re.compile(r"\b(lm_head|ctc_head|proj_out|embed_tokens)(\.base_layer)?\.weight$")
_LAYER = re.compile(r"(?<=\.encoder|\.decoder)\.layers\.\d+\.")
_from_the_hub = partial(
    cached_file,
    _raise_exceptions_for_missing_entries=False,
    _raise_exceptions_for_connection_errors=False,
)


class Processor(NamedTuple):
    """A checkpoint's own processor may also want a language model, which training does not need."""

    feature_extractor: Any
    tokenizer: Any


class HuggingFaceModel(Model):
    """This is the base of the families. The processor and the weights are read when needed."""

    auto_class: ClassVar[Any]
    model_types: ClassVar[tuple[str, ...]]
    front_end_weights: tuple[str, ...]
    """How the names end of those whose input is closest to the audio while having many channels."""
    config_overrides: ClassVar[dict[str, Any]] = {}
    input_names: ClassVar[tuple[str, ...]] = ("input_values",)
    """What the network takes of the feature extractor's output."""
    input_sizes: tuple[int, ...] = ()
    """The last dimensions of the first input, as far as the network fixes them."""

    def __init__(self, name: str, language: str, config: Any, base: str | None = None) -> None:
        """With a `base`, which the config is of, `name` holds only PEFT adapters for it."""
        self.name, self.base, self.config = name, base, config
        config.update(self.config_overrides)
        # A config can name compiled code on the Hub as its attention.
        config._attn_implementation = None
        self._adapters = _adapter_shapes(name) if base else {}
        heads = (shape[0] for name, shape in self._adapters.items() if _HEAD.search(name))
        if (labels := next(heads, config.vocab_size)) != config.vocab_size:
            config.vocab_size = labels
            if not config.is_encoder_decoder:
                config.pad_token_id = None  # The blank of another vocabulary.
        self.stated: dict[str, Any] = {}
        """The settings in its files. Decoding's come last, and so win."""
        for place, file in product(reversed(self._places), _SETTINGS):
            with reading(place, file):
                settings = json.loads(path.read_bytes()) if (path := find_file(place, file)) else {}
            # Whisper's generation config leaves the language open, though its config forces one.
            if dict(settings.get("forced_decoder_ids") or ()).get(1) is None:
                settings.pop("forced_decoder_ids", None)
            self.stated |= {key: value for key, value in settings.items() if value is not None}
        own, language = self.own_language(), self.code_of(language)
        self.language, self.notes = language or own or "en", []
        states = f"The checkpoint states the language {own}"
        if not language and self.language != "en":
            self.notes += [f"{states}, which is used. --language sets another."]
        # MMS is made to change its language.
        elif own and own != self.language and "target_lang" not in self.stated:
            self.notes += [f"{states}, and --language is {language}."]
        if self.stated.get("task") == "translate":
            self.notes += ["The checkpoint is set to translate, and is used to transcribe."]

    @classmethod
    def accepts(cls, config: Any) -> bool:
        return config.model_type in cls.model_types

    def prepare(self, network: Any) -> None:
        """Make a freshly loaded network ready for training."""

    def code_of(self, language: str) -> str:
        return language

    def own_language(self) -> str:
        """Returns the language of its settings, or the only one of its model card, or nothing."""
        if isinstance(language := self.stated.get("language"), str):
            return self.code_of(language)
        for place in self._places:
            # A card is optional, and no fault in it should keep the model from running.
            with suppress(Exception):
                listed = metadata_load(find_file(place, "README.md"))["language"]  # type: ignore
                first, *others = listed if isinstance(listed, list) else [listed]
                # YAML reads Norwegian's code as false.
                language = "no" if first is False else self.code_of(first)
                is_code = re.fullmatch(r"[a-z]{2}(-\w+)?", language)
                return language[:2] if is_code and not others else ""
        return ""

    @cached_property
    def processor(self) -> Processor:
        with reading(self.name, "preprocessor_config.json"):
            place = self._holder("preprocessor_config.json", "processor_config.json")
            extractor = AutoFeatureExtractor.from_pretrained(place, trust_remote_code=False)
        with reading(self.name, "tokenizer"):
            place = self._holder("tokenizer.json", "vocab.json", "tokenizer.model")
            config = deepcopy(self.config)
            tokenizer = AutoTokenizer.from_pretrained(place, config=config, trust_remote_code=False)
        return Processor(extractor, tokenizer)

    def check(self) -> None:
        with reading(self.name, "preprocessor_config.json"):
            heard = self.inputs(np.ones(self.sample_rate, np.float32))[self.input_names[0]]
        if (given := tuple(heard.shape[heard.ndim - len(self.input_sizes) :])) != self.input_sizes:
            raise InputError(
                f"Model {self.name!r} takes mel features of size {self.input_sizes}, and its "
                f"feature extractor gives {given}. Its preprocessor_config.json is another model's."
            )

    @cached_property
    def sample_rate(self) -> int:  # type: ignore[override]
        return self.processor.feature_extractor.sampling_rate

    def labels(self, text: str, seconds: float) -> list[int]:
        labels = super().labels(text, seconds)
        if max(labels) >= self._outputs:
            raise UnusableUtterance("the tokenizer has labels that the model has no output for")
        return labels

    def inputs(self, samples: np.ndarray) -> Example:
        has_mask = "attention_mask" in self.input_names
        # Some extractors compute with torch, and must not take on a caller's precision.
        with torch.autocast("cpu", enabled=False):
            batch = self.processor.feature_extractor(
                samples,
                sampling_rate=self.sample_rate,
                return_attention_mask=has_mask,
                return_tensors="pt",
            )
        return {name: batch[name] for name in self.input_names}

    def loss(self, network: Any, example: Example) -> torch.Tensor:
        return network(**example).loss

    @cached_property
    def settings_digest(self) -> str:
        return digest(*self._settings())

    def trains_like(self, other: Model) -> bool:
        # Saving a model notes the weights' dtype in its config, and `load` overrides that.
        if not isinstance(other, HuggingFaceModel):
            return False
        return self._settings(dtype=None) == other._settings(dtype=None)

    @cached_property
    def layout(self) -> Layout:
        network = self.load(0, stock=True) if self.base else self.skeleton
        shapes = shapes_of(weights_of(network))
        front_end = frozenset(name for name in shapes if name.endswith(self.front_end_weights))
        return Layout(shapes, front_end, shapes_of(network.state_dict()))

    @cached_property
    def skeleton(self) -> Any:
        config = deepcopy(self.config)
        config.vocab_size = self._outputs
        with reading(self.name, "config.json"), torch.device("meta"):
            return self.auto_class.from_config(config)

    def build(self) -> Any:
        # The library would send a repository without safetensors to an outside service.
        with patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
            network, report = self.auto_class.from_pretrained(
                self.base or self.name,
                config=deepcopy(self.config),
                dtype=torch.float32,
                weights_only=True,
                # Otherwise a GPU runs compiled code that is fetched from the Hub.
                use_kernels=False,
                trust_remote_code=False,
                key_mapping=_WRAPPERS,
                # Otherwise its error only points to a log.
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        # Wav2Vec2 checkpoints lack the mask vector, and adapters may bring a head.
        brought = {name.replace(".base_layer.", ".") for name in self._adapters}
        if misfits := [each for each in report["mismatched_keys"] if each[0] not in brought]:
            name, stored, wanted = min(misfits)
            raise InputError(
                f"The weights of {self.name!r} do not fit its config.json: {name} has the shape "
                f"{tuple(stored)}, and the config asks for {tuple(wanted)}."
            )
        # Leftovers of pretraining are harmless, but a layer that is left out changes the model.
        kinds = {_LAYER.sub(".", name) for name in network.state_dict()}
        if surplus := [n for n in report["unexpected_keys"] if _LAYER.sub(".", n) in kinds]:
            raise InputError(f"{self.name!r} has {min(surplus)}, a layer that its config lacks.")
        missing = sorted(report["missing_keys"])
        if absent := [n for n in missing if n not in brought and "masked_spec_embed" not in n]:
            instead = "".join(f" It has {name}." for name in sorted(report["unexpected_keys"])[:1])
            raise InputError(
                f"Model {self.name!r} has no weights for {counted(len(absent), 'tensor')}, such "
                f"as {absent[0]}.{instead} Use a checkpoint that was trained for speech "
                "recognition, and saved with save_pretrained."
            )
        # Left to the library, each load would differ.
        for name in missing:
            generator = torch.Generator().manual_seed(derive_seed(torch.initial_seed(), name))
            network.get_parameter(name).detach().uniform_(generator=generator)
        return network

    def load(self, seed: int, stock: bool = False) -> Any:
        """A `stock` network has none of our changes for speed, and serves as their yardstick."""
        with reading(self.name):
            torch.default_generator.manual_seed(seed)
            network = self.build()
            if self.base:
                _add_adapters(network, self.name)
        if not stock:
            self.prepare(network)
        return network

    @property
    def _places(self) -> list[str]:
        """A Trainer's checkpoint leaves files to its run's folder, and adapters to their base."""
        places = []
        for name in filter(None, (self.name, self.base)):
            places.append(name)
            if Path(name).match("checkpoint-*") and Path(name).is_dir():
                places.append(str(Path(name).parent))
        return places

    def _holder(self, *files: str) -> str:
        for place in self._places:
            if find_file(place, *files):
                return place
        raise InputError(
            f"Model {self.name!r} has no {' or '.join(files)}. Save the tokenizer and the feature "
            "extractor there, with processor.save_pretrained."
        )

    def _settings(self, **overrides: Any) -> tuple[Any, ...]:
        config = {k: v for k, v in self.config.to_dict().items() if not k.startswith("_")}
        inputs = self.processor.feature_extractor.to_json_string()
        labels = _SPELLING_VERSION, self.processor.tokenizer.get_vocab(), self.language
        adapters = find_file(self.name, CONFIG_NAME) if self.base else None
        return config | overrides, inputs, labels, adapters and adapters.read_text("utf-8")

    @property
    def _outputs(self) -> int:
        return self.config.vocab_size


def _adapter_shapes(name: str) -> Shapes:
    if not (file := find_file(name, "adapter_model.safetensors", "adapter_model.bin")):
        raise InputError(f"Model {name!r} has an {CONFIG_NAME}, and no adapter_model.safetensors.")
    shapes = shapes_of(open_tensors(file))
    return {key.removeprefix("base_model.model."): shape for key, shape in shapes.items()}


def _add_adapters(network: Any, name: str) -> None:
    """Adds them in place. As in the training that made them, only they are trained."""
    # peft takes seconds to import, and most audits have no use for it.
    import peft

    config = peft.PeftConfig.from_pretrained(name)
    if config.is_prompt_learning:
        raise ValueError("it learns a prompt, and has no adapters")
    config.inference_mode = False
    report = peft.PeftModel(network, config).load_adapter(
        name, "default", is_trainable=True, torch_device="cpu"
    )
    # peft saves resized embeddings that were trained under further names.
    unused = [key for key in report.unexpected_keys if not re.search("_to_save|original_mod", key)]
    if odd := [*unused, *report.missing_keys]:
        raise ValueError(f"its adapters do not fit its config, such as {odd[0]}")


def find_file(name: str, *files: str) -> Path | None:
    """Returns the first of these files that a folder or a repository has."""
    for file in files:
        found = Path(name, file) if Path(name).is_absolute() else _from_the_hub(name, file)
        if found and Path(found).is_file():
            return Path(found)
    return None


@contextmanager
def quietly() -> Iterator[None]:
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def reading(name: str, part: str = "") -> Iterator[None]:
    """Load quietly, leave the caller's random state alone, and name the model on failure."""
    fault = f"Model {name!r} could not be loaded" + (f" with its {part}" if part else "")
    with failing_as(fault), refusing_code(name), quietly(), torch.random.fork_rng(devices=[]):
        yield
