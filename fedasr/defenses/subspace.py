"""Training in a few directions of each matrix, which public speech has picked.

Noise falls on every weight that is sent, so a private update should have few, and each should be
worth as much as the others. A matrix W becomes W + U M V, and only the small M is trained.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import AfterValidator

from fedasr.defenses.built_in import BuiltIn
from fedasr.defenses.defense import Update
from fedasr.errors import InputError, first_line
from fedasr.storage import old_formats
from fedasr.storage.sealed import DamagedFile, read_sealed, sealed

Bases = Mapping[str, torch.Tensor]
"""Named for a linear layer, with ".U" or ".V" at the end."""

# Each side is scaled by this power of a direction's energy. Evening them out in full would spend
# the clipping norm on weak directions, and not at all would drown those in noise.
_POWER = -0.25
_LEAST_ENERGY = 1e-3
"""As a share of the layer's."""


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
    """Keeps only the strongest directions of each layer, which come last."""
    return {n: t[:, -rank:] if n.endswith(".U") else t[-rank:] for n, t in bases.items()}


def bases_file(bases: Bases) -> bytes:
    return sealed(bases)


def _read(path: Path) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    try:
        arrays, _ = read_sealed(path, old_formats.subspace)
        bases = {name: torch.from_numpy(array).float() for name, array in arrays.items()}
        layers = sorted({name.rpartition(".")[0] for name in bases})
        return {layer: (bases[f"{layer}.U"], bases[f"{layer}.V"]) for layer in layers}
    except (DamagedFile, KeyError) as error:
        raise InputError(
            f"{path} is no subspace from `fedasr recommend`: {first_line(error)}"
        ) from error


def _strongest(moment: torch.Tensor, count: int) -> torch.Tensor:
    energies, directions = torch.linalg.eigh(moment)
    return directions[:, -count:] * (energies[-count:].clamp(min=0) + _LEAST_ENERGY) ** _POWER


def _linear(matrix: torch.Tensor, is_trained: bool) -> torch.nn.Linear:
    layer = torch.nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(matrix, requires_grad=is_trained)
    return layer


def _with_adapter(layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    return output + layer.lora_out(layer.lora_core(layer.lora_in(inputs[0])))
