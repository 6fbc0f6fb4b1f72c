"""A checkpoint on the Hugging Face Hub or in a folder, and the folder that a training writes."""

import hashlib
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from transformers import AutoFeatureExtractor, AutoTokenizer, logging
from transformers.utils import cached_file

from fedasr.errors import AuditError, InputError, UnusableUtterance, counted, first_line
from fedasr.models.layout import Layout
from fedasr.models.model import Example, Model
from fedasr.models.provenance import CONFIG_NAME
from fedasr.models.weights import Weights, load_weights, shapes_of, weights_of
from fedasr.storage.digests import derive_seed, digest

# Raise it whenever the same transcript would get other labels.
_SPELLING_VERSION = 2
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
_LOADING_ERRORS = (OSError, ValueError, TypeError, KeyError, RuntimeError, ImportError, EOFError)


class Processor(NamedTuple):
    """A checkpoint's own processor may also want a language model, which training does not need."""

    feature_extractor: Any
    tokenizer: Any


class HuggingFaceModel(Model):
    """This is the base of the families. The processor and the weights are read when needed."""

    auto_class: ClassVar[Any]
    model_types: ClassVar[tuple[str, ...]]
    front_end_weights: ClassVar[tuple[str, ...]]
    """How the names end of those whose input is closest to the audio while having many channels."""
    config_overrides: ClassVar[dict[str, Any]] = {}
    input_names: ClassVar[tuple[str, ...]] = ("input_values",)
    """What the network takes of the feature extractor's output."""

    def __init__(self, name: str, language: str, config: Any, base: str | None = None) -> None:
        """With a `base`, which the config is of, `name` holds only PEFT adapters for it."""
        self.name, self.language, self.base = name, language, base
        config.update(self.config_overrides)
        # A config can name compiled code on the Hub as its attention.
        config._attn_implementation = None
        self.config = config

    @classmethod
    def accepts(cls, config: Any) -> bool:
        return config.model_type in cls.model_types

    def front_end(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name.endswith(self.front_end_weights)]

    def prepare(self, network: Any) -> None:
        """Make a freshly loaded network ready for training."""

    def choose_language(self, network: Any) -> None:
        """Load the weights that this language has to itself, if any."""

    @cached_property
    def processor(self) -> Processor:
        with reading(self.name):
            extractor = self._holder("preprocessor_config.json", "processor_config.json")
            tokenizer = self._holder("tokenizer_config.json")
            return Processor(
                AutoFeatureExtractor.from_pretrained(extractor, trust_remote_code=False),
                AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False),
            )

    def check(self) -> None:
        _ = self.processor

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
        front_end = frozenset(self.front_end(list(shapes)))
        return Layout(shapes, front_end, shapes_of(network.state_dict()))

    @cached_property
    def skeleton(self) -> Any:
        with reading(self.name), torch.device("meta"):
            return self.auto_class.from_config(deepcopy(self.config))

    def build(self) -> Any:
        with _never_converting():
            network, report = self.auto_class.from_pretrained(
                self.base or self.name,
                config=deepcopy(self.config),
                dtype=torch.float32,
                weights_only=True,
                # Otherwise a GPU runs compiled code that is fetched from the Hub.
                use_kernels=False,
                trust_remote_code=False,
                output_loading_info=True,
            )
        missing = sorted(report["missing_keys"])
        if absent := [name for name in missing if not name.endswith("masked_spec_embed")]:
            raise InputError(
                f"Model {self.name!r} has no weights for {counted(len(absent), 'tensor')}, such "
                f"as {absent[0]}. Use a checkpoint that was trained for speech recognition."
            )
        # Wav2Vec2 checkpoints lack the mask vector. Left to the library, each load would differ.
        for name in missing:
            generator = torch.Generator().manual_seed(derive_seed(torch.initial_seed(), name))
            network.get_parameter(name).detach().uniform_(generator=generator)
        self.choose_language(network)
        if self.base:
            _add_adapters(network, self.name)
        return network

    def load(self, seed: int, stock: bool = False) -> Any:
        """A `stock` network has none of our changes for speed, and serves as their yardstick."""
        with reading(self.name):
            torch.default_generator.manual_seed(seed)
            network = self.build()
        if not stock:
            self.prepare(network)
        return network

    def _holder(self, *files: str) -> str:
        """Adapters may come with a processor of their own."""
        if self.base and not any(find_file(self.name, file) for file in files):
            return self.base
        return self.name

    def _settings(self, **overrides: Any) -> tuple[Any, ...]:
        config = {k: v for k, v in self.config.to_dict().items() if not k.startswith("_")}
        inputs = self.processor.feature_extractor.to_json_string()
        labels = _SPELLING_VERSION, self.processor.tokenizer.get_vocab(), self.language
        adapters = find_file(self.name, CONFIG_NAME) if self.base else None
        return config | overrides, inputs, labels, adapters and adapters.read_text("utf-8")

    @property
    def _outputs(self) -> int:
        return self.config.vocab_size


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
    if odd := [*report.missing_keys, *report.unexpected_keys]:
        raise ValueError(f"its adapters do not fit its config, such as {odd[0]}")


def find_file(name: str, file: str) -> Path | None:
    if Path(name).is_absolute() or Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    found = cached_file(
        name,
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None


@contextmanager
def _never_converting() -> Iterator[None]:
    """The library would send a repository without safetensors to an outside service."""
    earlier = os.environ.get(_NO_CONVERSION)
    os.environ[_NO_CONVERSION] = "1"
    try:
        yield
    finally:
        os.environ.pop(_NO_CONVERSION, None)
        if earlier is not None:
            os.environ[_NO_CONVERSION] = earlier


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
def reading(name: str) -> Iterator[None]:
    """Load quietly, leave the caller's random state alone, and name the model on failure."""
    try:
        with quietly(), torch.random.fork_rng(devices=[]):
            yield
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError(
            f"Model {name!r} has a weights file that is damaged or holds more than tensors. "
            "Code in a checkpoint is never run."
        ) from error
    except (*_LOADING_ERRORS, SafetensorError) as error:
        raise InputError(
            f"Model {name!r} could not be loaded. Give a Hugging Face id, or a folder "
            f"with a config, a processor and weights. ({first_line(error)})"
        ) from error


def check_disk_for(folder: Path, weights: Weights, copies: int = 1) -> None:
    needed = copies * sum(tensor.nbytes for tensor in weights.values())
    free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
    if free < needed:
        raise InputError(
            f"The model takes {needed / 1e6:,.0f} MB, and the disk of {folder} has "
            f"{free / 1e6:,.0f} MB free."
        )


def save_model(folder: Path, model: Model, network: Any, notes: Mapping[str, str]) -> None:
    """Saves it whole or not at all, with these text files. A user's network is only its state."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix="."))
    try:
        if isinstance(model, HuggingFaceModel):
            with quietly():
                for part in (_without_adapters(model, network.cpu()), *model.processor):
                    part.save_pretrained(draft)
        else:
            safetensors.torch.save_model(network.cpu(), str(draft / "model.safetensors"))
        for name, text in notes.items():
            (draft / name).write_text(text, encoding="utf-8")
        draft.replace(folder)
    except Exception as error:
        # safetensors and tokenizers each report a full disk as an error of their own.
        cause = first_line(error)
        raise AuditError(f"The model could not be written to {folder}: {cause}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def digest_of_files(folder: Path) -> str:
    """Returns a digest that changes if any file of a saved model is lost or altered."""
    digests = {}
    for path in filter(Path.is_file, folder.glob("[!.]*")):
        with path.open("rb") as file:
            digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digest(digests)


@torch.no_grad()
def _without_adapters(model: HuggingFaceModel, network: Any) -> Any:
    """Adapters and subspaces are added into the matrices that they adapt."""
    if not any("lora_" in name for name in weights_of(network)):
        return network
    for layer in network.modules():
        if hasattr(layer, "lora_core"):
            layer.weight += layer.lora_out.weight @ layer.lora_core.weight @ layer.lora_in.weight
        elif hasattr(layer, "lora_A"):
            layer.merge()
    base = type(model)(model.base or model.name, model.language, model.config)
    merged = {base.layout.own_name(name): tensor for name, tensor in weights_of(network).items()}
    load_weights(plain := base.load(0), merged)
    return plain
