"""Defenses inside training: an altered voice, or only a part of the model."""

from typing import Any

import numpy as np
import torch
from pydantic import Field
from torchaudio.functional import add_noise, phase_vocoder, resample

from fedasr.defenses.built_in import BuiltIn
from fedasr.errors import InputError, first_line, listing
from fedasr.models.layout import FRONT_END

# What architectures call the projections of their queries and values.
_USUAL_TARGETS = ("q_proj|v_proj", "linear_q|linear_v", "query_proj|value_proj")


class Freeze(BuiltIn):
    """This defense trains only some parts of a model, and freezes the rest."""

    train: str = ""
    """Parts of tensor names, such as `decoder|encoder.layers.3`. Default: all but the front end."""

    def alter_model(self, network: Any) -> None:
        names = [name for name, _ in network.named_parameters()]
        trained = {
            name for name in names if not self.train and self._layout.layer_of(name) != FRONT_END
        }
        for part in filter(None, map(str.strip, self.train.split("|"))):
            if not (chosen := [name for name in names if f".{part}." in f".{name}."]):
                modules = dict.fromkeys(".".join(name.split(".")[:-1][:4]) for name in names)
                raise InputError(
                    f"freeze: no tensor is in {part!r}. There are: {listing(modules)}."
                )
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
        try:
            peft.inject_adapter_in_model(config, network)
        except ValueError as error:
            raise InputError(f"lora: {first_line(error)}") from error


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
    choices = listing(dict.fromkeys(n.rpartition(".")[2] for n in linear if not is_bypassed(n)))
    for target in targets:
        matched = [name for name in modules if name and f".{name}".endswith(f".{target}")]
        if not matched:
            raise InputError(
                f"lora: no module is named {target!r}. Choose targets= from: {choices}."
            )
        if any(map(is_bypassed, matched)):
            raise InputError(
                f"lora: this model's attention bypasses an adapter on {target}, which would never "
                f"train. Choose targets= from: {choices}."
            )


_WINDOW, _HOP = 512, 128
# Resampling by a ratio of large coprime numbers needs a huge filter, so pitch moves in hundredths.
_RATIO_STEPS = 100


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
