"""Defenses inside training: an altered voice, or only a part of the model."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import AfterValidator, Field
from torchaudio.functional import add_noise, phase_vocoder, resample

from fedasr.defenses.defense import BuiltIn, Update
from fedasr.errors import InputError, failing_as, listing
from fedasr.models.layout import FRONT_END
from fedasr.storage import old_formats
from fedasr.storage.sealed import DamagedFile, read_sealed

Bases = Mapping[str, torch.Tensor]
"""Named for a linear layer, with ".U" or ".V" at the end."""

# What architectures call the projections of their queries and values.
_USUAL_TARGETS = ("q_proj|v_proj", "linear_q|linear_v", "query_proj|value_proj")
_WINDOW, _HOP = 512, 128
# Resampling by a ratio of large coprime numbers needs a huge filter, so pitch moves in hundredths.
_RATIO_STEPS = 100
# Each side is scaled by this power of a direction's energy. Evening them out in full would spend
# the clipping norm on weak directions, and not at all would drown those in noise.
_POWER = -0.25
_LEAST_ENERGY = 1e-3
"""As a share of the layer's."""


class Freeze(BuiltIn):
    """This defense trains only some parts of a model, and freezes the rest."""

    train: str = ""
    """Parts of tensor names, such as `decoder|encoder.layers.3`. Default: all but the front end."""

    def alter_model(self, network: Any) -> None:
        names = [name for name, _ in network.named_parameters()]
        trained = {n for n in names if not self.train and self._layout.layer_of(n) != FRONT_END}
        for part in filter(None, map(str.strip, self.train.split("|"))):
            if not (chosen := [name for name in names if f".{part}." in f".{name}."]):
                modules = listing(dict.fromkeys(".".join(n.split(".")[:-1][:4]) for n in names))
                raise InputError(f"freeze: no tensor is in {part!r}. There are: {modules}.")
            trained.update(chosen)
        if not self.train and len(trained) == len(names):
            raise InputError("freeze: this model has no front end. Say what to train with train=.")
        for name, parameter in network.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and name in trained)


class Biases(BuiltIn):
    """This defense trains only the vectors of a model: its biases, and the gains of its norms."""

    def alter_model(self, network: Any) -> None:
        for parameter in network.parameters():
            parameter.requires_grad_(parameter.requires_grad and parameter.ndim == 1)


class Lora(BuiltIn):
    """This defense freezes the model, and trains low-rank adapters in some of its modules."""

    rank: int = Field(8, ge=1, le=256)
    targets: str = _USUAL_TARGETS[0]
    """The modules that get an adapter. The default also finds these under their other names."""

    def alter_model(self, network: Any) -> None:
        # peft takes seconds to import, and most audits have no use for it.
        import peft

        names = {name.rpartition(".")[2] for name, _ in network.named_modules()}
        usual = _USUAL_TARGETS if self.targets == _USUAL_TARGETS[0] else ()
        targets = next((each for each in usual if set(each.split("|")) <= names), self.targets)
        modules = [part.strip() for part in targets.split("|")]
        _check_targets(network, modules)
        config = peft.LoraConfig(r=self.rank, lora_alpha=2 * self.rank, target_modules=modules)
        with failing_as("lora", ValueError):
            peft.inject_adapter_in_model(config, network)


def _check_targets(network: Any, targets: list[str]) -> None:
    """peft is content if one of them matches, and with adapters that never get a gradient."""
    if hasattr(network, "peft_config"):
        raise InputError("lora: this model has adapters already, and trains only those.")
    modules = dict(network.named_modules())

    def is_bypassed(name: str) -> bool:
        """These read their projections' weights, and never call them."""
        parent = modules[name.rpartition(".")[0]]
        is_wavlm = hasattr(parent, "torch_multi_head_self_attention") and name.endswith("_proj")
        return is_wavlm or isinstance(parent, torch.nn.MultiheadAttention)

    linear = [name for name, module in modules.items() if isinstance(module, torch.nn.Linear)]
    usable = dict.fromkeys(name.rpartition(".")[2] for name in linear if not is_bypassed(name))
    advice = f"Choose targets= from: {listing(usable)}."
    for target in targets:
        matched = [name for name in modules if name and f".{name}".endswith(f".{target}")]
        if not matched:
            raise InputError(f"lora: no module is named {target!r}. {advice}")
        if any(map(is_bypassed, matched)):
            raise InputError(
                f"lora: this model's attention bypasses an adapter on {target}, which would never "
                f"train. {advice}"
            )


class Perturb(BuiltIn):
    """This defense changes the pitch and the speed of the audio, and can add noise to it.

    Pitch and speed are drawn for each utterance, within these bounds on either side.
    """

    pitch: float = Field(4.0, ge=0, le=12)
    """In semitones."""
    speed: float = Field(0.1, ge=0, le=0.5)
    snr: float | None = Field(None, ge=-30, le=100)
    """Of added white noise, in decibels."""

    def alter_audio(self, samples: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
        ratio = round(_RATIO_STEPS * 2 ** (rng.uniform(-self.pitch, self.pitch) / 12))
        tempo = 1 + rng.uniform(-self.speed, self.speed)
        voice = _hastened(torch.from_numpy(samples), tempo * _RATIO_STEPS / ratio)
        voice = resample(voice, ratio, _RATIO_STEPS)
        if self.snr is not None:
            noise = torch.from_numpy(rng.standard_normal(len(voice), dtype=np.float32))
            voice = add_noise(voice, noise, torch.tensor(self.snr))
        return voice.numpy()


def _hastened(voice: torch.Tensor, factor: float) -> torch.Tensor:
    """Returns the voice faster by this factor, at the same pitch."""
    window = torch.hann_window(_WINDOW)
    spectrum = torch.stft(voice, _WINDOW, _HOP, window=window, return_complex=True)
    advance = torch.linspace(0, torch.pi * _HOP, len(spectrum))[:, None]
    return torch.istft(phase_vocoder(spectrum, factor, advance), _WINDOW, _HOP, window=window)


class Subspace(BuiltIn):
    """This defense trains linear layers only in a few directions, which public speech has picked.

    Noise falls on every weight that is sent, so a private update should have few, and each should
    be worth as much as the others. A matrix W becomes W + U M V, and only the small M is trained.
    """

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


def _read(path: Path) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    with failing_as(f"{path} is no subspace from `fedasr recommend`", DamagedFile, KeyError):
        arrays, _ = read_sealed(path, old_formats.subspace)
        bases = {name: torch.from_numpy(array).float() for name, array in arrays.items()}
        layers = sorted({name.rpartition(".")[0] for name in bases})
        return {layer: (bases[f"{layer}.U"], bases[f"{layer}.V"]) for layer in layers}


def _strongest(moment: torch.Tensor, count: int) -> torch.Tensor:
    energies, directions = torch.linalg.eigh(moment)
    return directions[:, -count:] * (energies[-count:].clamp(min=0) + _LEAST_ENERGY) ** _POWER


def _linear(matrix: torch.Tensor, is_trained: bool) -> torch.nn.Linear:
    layer = torch.nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(matrix, requires_grad=is_trained)
    return layer


def _with_adapter(layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    return output + layer.lora_out(layer.lora_core(layer.lora_in(inputs[0])))
