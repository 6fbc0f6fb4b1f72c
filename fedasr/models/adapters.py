"""A PEFT checkpoint: adapters, and the name of the model that they sit on."""

import json
from pathlib import Path
from typing import Any

from fedasr.errors import InputError, first_line

CONFIG_NAME = "adapter_config.json"


def base_of(config_file: Path) -> str:
    try:
        base = json.loads(config_file.read_bytes())["base_model_name_or_path"]
        # A relative path dates from where the adapters were trained, which is somewhere above them.
        folders = (parent / base for parent in config_file.absolute().parents)
        return next((str(f.resolve()) for f in folders if (f / "config.json").is_file()), base)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"{config_file} must name its model in base_model_name_or_path. ({first_line(error)})"
        ) from error


def add_adapters(network: Any, name: str) -> None:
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
