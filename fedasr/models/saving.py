"""The folder that a training writes, which has to load as the network that was trained."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from transformers import GenerationConfig

from fedasr.errors import AuditError, InputError, failing_as
from fedasr.models.families import open_model
from fedasr.models.huggingface import HuggingFaceModel, quietly
from fedasr.models.model import Model
from fedasr.models.weights import trainable_weights
from fedasr.storage.digests import digest, file_digest
from fedasr.storage.files import free_bytes

_STEP, _ROUNDING = 0.01, 1e-3


def check_saving(folder: Path, model: Model, network: Any, copies: int = 1) -> None:
    """Saves and loads the network beside `folder`, before a training. It spoils the network."""
    needed = copies * sum(tensor.nbytes for tensor in network.parameters())
    if (free := free_bytes(folder)) < needed:
        raise InputError(
            f"The model takes {needed / 1e6:,.0f} MB, and the disk of {folder} has "
            f"{free / 1e6:,.0f} MB free."
        )
    # New adapters are zero, and would merge exactly into anything.
    generator = torch.Generator().manual_seed(0)
    for tensor in trainable_weights(network.cpu()).values():
        tensor += _STEP * torch.randn(tensor.shape, generator=generator)
    with _draft(folder, InputError) as draft:
        _write(draft, model, network)
        if isinstance(model, HuggingFaceModel):
            _check_reloaded(draft, model, network)


def save_model(folder: Path, model: Model, network: Any, notes: Mapping[str, str]) -> None:
    """Saves it whole or not at all, with these text files. A user's network is only its state."""
    with _draft(folder, AuditError) as draft:
        _write(draft, model, network.cpu())
        for name, text in notes.items():
            (draft / name).write_text(text, encoding="utf-8")
        draft.replace(folder)


@contextmanager
def _draft(folder: Path, fault: type[Exception]) -> Iterator[Path]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    # safetensors and tokenizers each report a full disk as an error of their own.
    saving = failing_as(f"The model cannot be saved to {folder}", Exception, fault=fault)
    with saving, tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as draft:
        yield Path(draft)


def digest_of_files(folder: Path) -> str:
    """Returns a digest that changes if any file of a saved model is lost or altered."""
    return digest({path.name: file_digest(path) for path in folder.glob("[!.]*") if path.is_file()})


@quietly()
def _write(folder: Path, model: Model, network: Any) -> None:
    if not isinstance(model, HuggingFaceModel):
        safetensors.torch.save_model(network, str(folder / "model.safetensors"))
        return
    # A model card may have stated it, and no card is saved.
    model.processor.tokenizer.init_kwargs["language"] = model.language
    for part in model.processor:
        part.save_pretrained(folder)
    if model.spellings:
        (folder / "normalizer.json").write_text(json.dumps(model.spellings))
    if not hasattr(network, "peft_config"):
        _write_merged(folder, network)
        return
    # Each kind of adapter that peft cannot merge fails in its own way, and some in silence.
    with suppress(Exception):
        _write_merged(folder, network)
        _check_reloaded(folder, model, network)
        return
    _write_adapters(folder, model.base or model.name, network)


@torch.no_grad()
def _write_merged(folder: Path, network: Any) -> None:
    """A matrix that takes in an adapter is a new tensor, so one that was tied to it stays."""
    network = deepcopy(network)
    for name, layer in reversed(list(network.named_modules())):
        if hasattr(layer, "lora_core"):
            change = layer.lora_out.weight @ layer.lora_core.weight @ layer.lora_in.weight
            layer.weight = torch.nn.Parameter(layer.weight + change)
            del layer.lora_out, layer.lora_core, layer.lora_in
        elif hasattr(layer, "modules_to_save"):
            network.set_submodule(name, layer.modules_to_save["default"])
        elif hasattr(layer, "base_layer"):
            layer.base_layer.weight = torch.nn.Parameter(layer.base_layer.weight.clone())
            layer.merge()
            network.set_submodule(name, layer.base_layer)
    generation = None
    if network.config.is_encoder_decoder:
        head, tokens = network.get_output_embeddings(), network.get_input_embeddings()
        network.config.tie_word_embeddings = head.weight is tokens.weight
        # transformers loads settings that it refuses to save, such as a temperature of 0.
        generation, network.generation_config = network.generation_config, GenerationConfig()
    network.save_pretrained(folder, save_original_format=False)
    if generation:
        generation.to_json_file(folder / "generation_config.json")


def _write_adapters(folder: Path, base: str, network: Any) -> None:
    import peft

    for merged in [*folder.glob("config.json"), *folder.glob("model*.safetensors*")]:
        merged.unlink()
    config = network.peft_config["default"]
    config.base_model_name_or_path = base
    config.save_pretrained(folder)
    state = peft.get_peft_model_state_dict(network)
    tensors = {f"base_model.model.{name}": tensor.clone() for name, tensor in state.items()}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")


@torch.no_grad()
def _check_reloaded(folder: Path, model: Model, network: Any) -> None:
    def logits(model: Model, network: Any) -> torch.Tensor:
        inputs = model.inputs(np.random.default_rng(0).normal(0, 0.1, model.sample_rate))
        if network.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.arange(8)[None]
        return network.eval()(**inputs).logits

    saved = open_model(str(folder))
    expected, found = logits(model, network), logits(saved, saved.load(0))
    if (gap := (found - expected).abs().max()) > _ROUNDING * expected.abs().max():
        raise ValueError(f"once it is saved and loaded, its logits differ by up to {gap:.2g}.")
