"""Writing a trained network as a folder that `from_pretrained` loads."""

import hashlib
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fedasr.errors import AuditError, InputError, first_line
from fedasr.models.huggingface import HuggingFaceModel
from fedasr.models.model import Model
from fedasr.models.weights import Weights, load_weights, weights_of
from fedasr.storage.digests import digest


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
            model.save(_without_adapters(model, network.cpu()), draft)
        else:
            safetensors.torch.save_model(network.cpu(), str(draft / "model.safetensors"))
        for name, text in notes.items():
            (draft / name).write_text(text, encoding="utf-8")
        draft.replace(folder)
    except Exception as error:
        # safetensors and tokenizers each report a full disk as an error of their own.
        raise AuditError(
            f"The model could not be written to {folder}: {first_line(error)}"
        ) from error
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
