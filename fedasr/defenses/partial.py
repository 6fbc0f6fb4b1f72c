"""Training, and so sending, only a part of the model."""

from typing import Any

from pydantic import Field

from fedasr.defenses.options import BuiltIn
from fedasr.errors import InputError, first_line, listing
from fedasr.models.layout import FRONT_END, layer_of


class Freeze(BuiltIn):
    train: str = ""
    """Parts of tensor names, such as `decoder|encoder.layers.3`. Default: all but the front end."""

    def alter_model(self, network: Any) -> None:
        names = [name for name, _ in network.named_parameters()]
        trained = {name for name in names if not self.train and layer_of(name) != FRONT_END}
        for part in filter(None, map(str.strip, self.train.split("|"))):
            if not (chosen := [name for name in names if f".{part}." in f".{name}."]):
                modules = dict.fromkeys(".".join(name.split(".")[:-1][:4]) for name in names)
                raise InputError(
                    f"freeze: no tensor is in {part!r}. There are: {listing(modules)}."
                )
            trained.update(chosen)
        for name, parameter in network.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and name in trained)


class Lora(BuiltIn):
    rank: int = Field(8, ge=1, le=256)
    targets: str = "q_proj|v_proj"
    """The modules that get an adapter."""

    def alter_model(self, network: Any) -> None:
        # peft takes seconds to import, and most audits have no use for it.
        import peft

        modules = self.targets.split("|")
        config = peft.LoraConfig(r=self.rank, lora_alpha=2 * self.rank, target_modules=modules)
        try:
            peft.inject_adapter_in_model(config, network)
        except ValueError as error:
            raise InputError(f"lora: {first_line(error)}") from error
