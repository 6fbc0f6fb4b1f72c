"""Running audits from Python, through either engine."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from experiments.launcher.launch import COMPONENTS, federation_for, run_app
from fedasr.config import AuditConfig, ConfigError
from fedasr.errors import InputError, Problems
from fedasr.progress import Progress, silent
from fedasr.result import Result
from fedasr.training.hardware import trim_freed_memory
from server.audit import run_audit
from server.local_engine import LocalEngine
from server.preparation import Audit
from server.request import Request, prepare_request
from server.rounds import is_stored

_Names = str | Sequence[str]
_UNSET: Any = ...


def audit(
    config: AuditConfig | None = None,
    /,
    *,
    corpus: str | Path = _UNSET,
    attribute: str = _UNSET,
    out: str | Path = _UNSET,
    classes: _Names = _UNSET,
    where: _Names = _UNSET,
    columns: _Names = _UNSET,
    max_per_class: int | None = _UNSET,
    max_per_speaker: int | None = _UNSET,
    model: str | Path = _UNSET,
    language: str = _UNSET,
    optimizer: str = _UNSET,
    lr: float | None = _UNSET,
    steps: int = _UNSET,
    utterances: int = _UNSET,
    defense: str = _UNSET,
    rounds: int = _UNSET,
    cohort: int = _UNSET,
    attack: _Names = _UNSET,
    engine: str = _UNSET,
    seed: int = _UNSET,
    **options: Any,
) -> Any:
    """Run an audit, write its files to `out`, and return its result.

    That is a `Result` for an attribute. For the speaker, the text, and an overview of all
    questions, it has the fields that docs/python.md lists under its `kind`.

    An argument that is left out takes its value from `config`, or else its default.

    Args:
        config: Any of the arguments, validated beforehand.
        corpus: `"demo"`, a manifest's path, or a layout and a folder, as in `"saa:DIR"`. Required.
        attribute: What the server tries to infer: `"speaker"`, `"text"`, `"gender"`, or any
            column. Default: every question that the corpus allows, each in a folder of its name.
        out: The folder for `result.json` and `report.html`. Required.
        classes: The values to tell apart, as a list or as `"a,b"`. Default: all.
        where: Filters on the corpus, such as `["gender=male", "age=18-44"]`.
        columns: A manifest's own column names, such as `["text=sentence"]`.
        max_per_class: At most so many speakers a class. Default: all.
        max_per_speaker: At most so many utterances a speaker and class. Default: all.
        model: A Hugging Face id or a folder. Default: Wav2Vec2-Base.
        language: Of the transcripts. Default: `"en"`.
        optimizer: The clients' `"adamw"` (default) or `"sgd"`.
        lr: Their learning rate. Default: 1e-5, and 1e-3 for SGD.
        steps: Their local steps, on one utterance each. Default: 1.
        utterances: How many a client trains on for one update. Default: 1.
        defense: A spec such as `"local-dp:epsilon=8"`. Default: none.
        rounds: Of federated averaging. Default: 1.
        cohort: The server sees only the mean of so many updates. Default: 1.
        attack: Names of attacks, or `"MODULE:CLASS"`. Default: all that are built in.
        engine: `"flower"` (default), or `"local"` for this process.
        seed: Fixes selection, splits and training. Default: 0.
        **options: The other fields of `AuditConfig`: the attacker's shadows, the split, hardware.

    Raises:
        InputError: Before any training, with every problem that was found.
        AuditError: If the run reaches no result.
    """
    named = {k: v for k, v in locals().items() if k in AuditConfig.model_fields and v is not _UNSET}
    request = prepare_options((config.model_dump() if config else {}) | named | options)
    if "," in request.config.attribute:
        raise InputError("Call audit() once for each attribute. The calls share their updates.")
    results = run_audits(request.config, request.audits, silent)
    return request.overview(results) or results[0]


def prepare_options(options: Mapping[str, Any]) -> Request:
    """Faults in the options and in what they name come together."""
    problems = Problems()
    with problems.gather():
        try:
            config = AuditConfig(**options)
        except ConfigError as error:
            for problem in error.problems:
                problems.add(problem)
            if error.keys & {"corpus", "attribute", "out"}:
                raise
            config = AuditConfig(**{k: v for k, v in options.items() if k not in error.keys})
        request = prepare_request(config)
    problems.raise_any()
    return request


def run_audits(config: AuditConfig, audits: Sequence[Audit], progress: Progress) -> list[Any]:
    """The one place that chooses an engine. Flower is started only if a client has to train."""
    engine = LocalEngine(config)
    if config.engine == "local" or all(is_stored(each, engine.hardware()) for each in audits):
        return [run_audit(each, engine, progress) for each in audits]
    trim_freed_memory()
    run_app(COMPONENTS, config.to_run_config(), federation_for(config), progress)
    return [Result.load(each.config.out) for each in audits]
