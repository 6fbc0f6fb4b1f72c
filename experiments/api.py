"""Running audits from Python, through either engine."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, overload

from experiments.calls import UNSET, AnyModel, Attacks, Call, Defenses, Names
from experiments.launcher.launch import COMPONENTS, federation_for, on_cluster, run_app
from fedasr.errors import InputError, Problems
from fedasr.hardware.machine import trim_freed_memory
from fedasr.options.audit import AuditConfig, ConfigError
from fedasr.progress import Progress
from fedasr.report.output import load_result
from fedasr.results.findings import AnyFindings, Overview, SpeakerResult, TextResult
from fedasr.results.repeats import Repeats
from fedasr.storage.files import Say, occupied, quiet
from server.audit import run_audit
from server.local_engine import LocalEngine
from server.preparation import Audit
from server.request import Request, prepare_request
from server.rounds import is_stored

_Config = AuditConfig | None
_Answer = AnyFindings | Overview


@overload
def audit(
    config: _Config = None, /, *, seeds: Sequence[int], **options: Any
) -> Repeats[_Answer]: ...
@overload
def audit(
    config: _Config = None, /, *, attribute: Literal["speaker"], **options: Any
) -> SpeakerResult: ...
@overload
def audit(
    config: _Config = None, /, *, attribute: Literal["text"], **options: Any
) -> TextResult: ...
@overload
def audit(config: _Config = None, /, *, attribute: str, **options: Any) -> AnyFindings: ...
@overload
def audit(config: _Config = None, /, **options: Any) -> _Answer: ...
def audit(
    config: AuditConfig | None = None,
    /,
    *,
    corpus: str | Path = UNSET,
    attribute: str = UNSET,
    out: str | Path = UNSET,
    classes: Names = UNSET,
    where: Names = UNSET,
    columns: Names = UNSET,
    max_per_class: int | None = UNSET,
    max_per_speaker: int | None = UNSET,
    model: AnyModel = UNSET,
    language: str = UNSET,
    optimizer: str = UNSET,
    lr: float | None = UNSET,
    steps: int = UNSET,
    utterances: int = UNSET,
    defense: Defenses = UNSET,
    rounds: int = UNSET,
    cohort: int = UNSET,
    attack: Attacks = UNSET,
    engine: str = UNSET,
    seed: int = UNSET,
    seeds: Sequence[int] | None = None,
    progress: bool = True,
    **options: Any,
) -> _Answer | Repeats[_Answer]:
    """Run an audit, write its files to `out`, and return its result.

    That is a `Result` for an attribute. For the speaker, the text, and an overview of all
    questions, it has the fields that docs/python.md lists under its `kind`.

    An argument that is left out takes its value from `config`, or else its default.

    Your own model, defense or attack is an object, a class, or its name as `"MODULE:NAME"`. With
    an object or a class, the audit runs in this process, and the store is not used.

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
        model: A Hugging Face id, a folder, or a `Model` of your own. Default: Wav2Vec2-Base.
        language: Of the transcripts. Default: `"en"`.
        optimizer: The clients' `"adamw"` (default) or `"sgd"`.
        lr: Their learning rate. Default: 1e-5, and 1e-3 for SGD.
        steps: Their local steps, on one utterance each. Default: 1.
        utterances: How many a client trains on for one update. Default: 1.
        defense: A spec such as `"local-dp:epsilon=8"`, your own `Defense`, or a list of these,
            which are applied in that order. Default: none.
        rounds: Of federated averaging. Default: 1.
        cohort: The server sees only the mean of so many updates. Default: 1.
        attack: Names of attacks, or your own `Attack`. Default: all that are built in.
        engine: `"flower"` (default), or `"local"` for this process.
        seed: Fixes selection, splits and training. Default: 0.
        seeds: Run once with each, and return their mean and spread.
        progress: Whether to show it, on standard error.
        **options: The other fields of `AuditConfig`: the attacker's shadows, the split, hardware.

    Raises:
        InputError: Before any training, with every problem that was found.
        AuditError: If the run reaches no result.
    """
    call = Call(locals(), config)
    if defense is not UNSET:
        call.options["defense"] = call.spec(defense)
    return call.run(_audit)


def _audit(options: Mapping[str, Any], progress: Progress, say: Say) -> _Answer:
    request = prepare_options(options)
    if "," in request.config.attribute:
        raise InputError("Call audit() once for each attribute. The calls share their updates.")
    (answer,) = run_request(request, progress, say)
    return answer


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


def run_request(request: Request, progress: Progress, say: Say) -> list[Any]:
    """The result of each question that it names, or else the overview."""
    config = request.config
    with occupied(config.out, say):
        results, is_local = _run(config, request.audits, progress, say)
        if config.attribute:
            return results
        return [request.overview(results) if is_local else load_result(config.out)]


def run_audits(config: AuditConfig, audits: Sequence[Audit], progress: Progress) -> list[Any]:
    return _run(config, audits, progress, quiet)[0]


def _run(
    config: AuditConfig, audits: Sequence[Audit], progress: Progress, say: Say
) -> tuple[list[Any], bool]:
    """The results, and whether this process made them.

    The one place that chooses an engine. Flower is started only if a client has to train.
    """
    with ExitStack() as stack:
        for folder in sorted(each.config.out for each in audits):
            stack.enter_context(occupied(folder, say))
        engine = LocalEngine(config)
        # This machine's hardware says nothing of a cluster's, and it is part of each key.
        if config.engine == "local" or (
            not on_cluster() and all(is_stored(each, engine.hardware()) for each in audits)
        ):
            return [run_audit(each, engine, progress) for each in audits], True
        trim_freed_memory()
        run_app(COMPONENTS, config.to_run_config(), federation_for(config), progress)
        return [load_result(each.config.out) for each in audits], False
