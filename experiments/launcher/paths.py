"""A Flower run has a working directory and a home of its own, so paths have to be absolute."""

import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

from fedasr.corpora.reading import absolute_spec
from fedasr.defenses.subspace import in_spec
from fedasr.options.base import Options
from fedasr.options.lists import join_commas, split_commas
from fedasr.storage.files import absolute_model

_IN_A_SPEC: dict[str, Callable[[str], str]] = {
    r"subspace\s*:\s*file": lambda file: in_spec(Path(unquote(file)).expanduser()),
    r"finetuned\s*:\s*model": absolute_model,
    r"guard\s*:(?:[^+]*?,)?\s*corpus": lambda spec: spec if spec == "none" else absolute_spec(spec),
}


def run_config_for(config: Options) -> dict[str, str | int | float]:
    """The options have made all paths absolute, but for those inside a defense."""
    run_config = config.to_run_config()
    if "defense" in run_config:
        run_config["defense"] = _with_absolute_paths(str(run_config["defense"]))
    if specs := run_config.get("candidates"):
        run_config["candidates"] = join_commas(map(_with_absolute_paths, split_commas(specs)))
    return run_config


def _with_absolute_paths(spec: str) -> str:
    for key, absolute in _IN_A_SPEC.items():
        pieces = re.split(rf"(?i)(\b{key}\s*=)([^,+]*)", spec)
        pieces[2::3] = (absolute(path.strip()) for path in pieces[2::3])
        spec = "".join(pieces)
    return spec
