"""Training in a few directions of each matrix, which public speech has picked.

Noise falls on every weight that is sent, so a private update should have few, and each should be
worth as much as the others. A matrix W becomes W + U M V, and only the small M is trained.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import safetensors
import safetensors.torch
import torch
from pydantic import AfterValidator

from fedasr.defenses.built_in import BuiltIn
from fedasr.defenses.defense import Update
from fedasr.defenses.grammar import Step
from fedasr.errors import InputError, first_line
from fedasr.models.weights import hash_weights

Bases = Mapping[str, torch.Tensor]
"""Named for a linear layer, with ".U" or ".V" at the end."""

# Its value in a file's metadata is a checksum of the tensors, or "1" in the first format.
_FORMAT = "fedasr-subspace"
_MOST_COSINE = 3e-4
# Each side is scaled by this power of a direction's energy. Evening them out in full would spend
# the clipping norm on weak directions, and not at all would drown those in noise.
_POWER = -0.25
_LEAST_ENERGY = 1e-3
"""As a share of the layer's."""


def in_spec(path: str | Path) -> str:
    return str(Step.of("subspace", file=Path(path).absolute())).removeprefix("subspace:file=")


class Subspace(BuiltIn):
    """This defense trains linear layers only in the few directions that a file gives."""

    file: Annotated[str, AfterValidator(lambda text: str(Path(text).expanduser().absolute()))]
    """From `fedasr recommend`."""

    def alter_model(self, network: Any) -> None:
        layers = dict(network.named_modules())
        network.requires_grad_(False)
        for name, (outward, inward) in _read(Path(self.file)).items():
            layer, shape = layers.get(name), (len(outward), inward.shape[1])
            if not isinstance(layer, torch.nn.Linear) or layer.weight.shape != shape:
                raise InputError(f"{self.file} is for a model with a {name} of {shape}.")
            core = torch.zeros(outward.shape[1], len(inward))
            for part, matrix in {"in": inward, "core": core, "out": outward}.items():
                layer.add_module(f"lora_{part}", _linear(matrix.to(layer.weight), part == "core"))
            layer.register_forward_hook(_with_adapter)


def fit_bases(gradients: Iterable[Update], rank: int) -> Bases:
    """The strongest directions on either side. Each gradient has a matrix for each layer."""
    moments: dict[str, list[torch.Tensor]] = {}
    for gradient in gradients:
        for name, matrix in gradient.items():
            sides = [matrix @ matrix.T, matrix.T @ matrix]
            moments[name] = list(map(torch.add, sides, moments[name])) if name in moments else sides
    totals = {name: float(sides[0].trace()) for name, sides in moments.items()}
    bases = {}
    for name in filter(totals.__getitem__, moments):
        size = min(rank, *map(len, moments[name]))
        outward, inward = (_strongest(side / totals[name], size) for side in moments[name])
        bases[f"{name}.U"] = outward * (totals[name] / sum(totals.values())) ** _POWER
        bases[f"{name}.V"] = inward.T
    return bases


def narrowed(bases: Bases, rank: int) -> Bases:
    """Only the strongest directions of each layer, which come last."""
    return {n: t[:, -rank:] if n.endswith(".U") else t[-rank:] for n, t in bases.items()}


def bases_file(bases: Bases) -> bytes:
    tensors = {name: bases[name].cpu().contiguous() for name in sorted(bases)}
    return safetensors.torch.save(tensors, {_FORMAT: hash_weights(tensors)})


def _read(path: Path) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            if not (checksum := (file.metadata() or {}).get(_FORMAT)):
                raise ValueError("it has another format")
            tensors = {name: file.get_tensor(name).float() for name in sorted(file.keys())}
        if not (_are_orthogonal(tensors) if checksum == "1" else checksum == hash_weights(tensors)):
            raise ValueError("it is damaged")
        names = sorted({key.rpartition(".")[0] for key in tensors})
        return {name: (tensors[f"{name}.U"], tensors[f"{name}.V"]) for name in names}
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is no subspace from `fedasr recommend`: {first_line(error)}"
        ) from error


def _are_orthogonal(bases: Bases) -> bool:
    """Eigenvectors are, and damage to a file without a checksum hardly ever leaves them so."""
    for name, matrix in bases.items():
        if matrix.ndim != 2:
            return False
        rows = torch.nn.functional.normalize(matrix.T if name.endswith(".U") else matrix)
        if not torch.allclose(rows @ rows.T, torch.eye(len(rows)), atol=_MOST_COSINE):
            return False
    return True


def _strongest(moment: torch.Tensor, count: int) -> torch.Tensor:
    energies, directions = torch.linalg.eigh(moment)
    return directions[:, -count:] * (energies[-count:].clamp(min=0) + _LEAST_ENERGY) ** _POWER


def _linear(matrix: torch.Tensor, is_trained: bool) -> torch.nn.Linear:
    layer = torch.nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(matrix, requires_grad=is_trained)
    return layer


def _with_adapter(layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    return output + layer.lora_out(layer.lora_core(layer.lora_in(inputs[0])))
