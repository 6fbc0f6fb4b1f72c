"""The front door for Python. Each function takes the options of the command of its name."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from experiments.launcher.launch import run_job
from experiments.studies.compare import comparison_job
from experiments.studies.recommend.recommend import recommendation_job
from fedasr.errors import InputError, Problems, listing
from fedasr.options.audit import EVALUATED, AuditConfig
from fedasr.options.base import ConfigError, Folder, Options, Seed, Validated
from fedasr.options.studies import CompareConfig, RecommendConfig, TrainConfig
from fedasr.plugins import choices
from fedasr.progress import Progress, silent, staged
from fedasr.report.output import write_report
from fedasr.report.terminal import ProgressBar
from fedasr.results.summaries import Repeats
from fedasr.storage.files import Say, occupied, quiet
from server.audit.audit import audit_job
from server.captures.evaluation import evaluate_capture
from server.engines.local import LocalEngine
from server.federation.runtime import Prepare, runtime_for
from server.training.training import training_job

JOBS: dict[str, Prepare] = {
    "audit": audit_job,
    "train": training_job,
    "compare": comparison_job,
    "recommend": recommendation_job,
}
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Work = Callable[[dict[str, Any], Progress, Say], Any]
_SHARED_HELP = """
    seeds: Run once with each, and return their mean and spread.
    progress: Whether to show it, on standard error.

Raises:
    InputError: Before any training, with every problem that was found.
    AuditError: If the run reaches no result.
"""


def _taking(kind: type[Options], names: Collection[str] = ()) -> Callable[[_Function], _Function]:
    """Put these options into a function's signature and help. They arrive as its `options`."""

    def decorate(function: _Function) -> _Function:
        *own, rest = inspect.signature(function).parameters.values()
        taken = {"candidates", *(parameter.name for parameter in own)}
        keywords, lines = [], []
        for name, field in kind.model_fields.items():
            if name in (names or kind.model_fields) and name not in taken:
                default = ... if field.is_required() else field.default
                keywords.append(rest.replace(name=name, kind=rest.KEYWORD_ONLY, default=default))
                lines.append(f"\n    {name}: {field.description}")
        function.__doc__ = f"{inspect.getdoc(function)}{''.join(lines)}{_SHARED_HELP}"
        function.__signature__ = inspect.Signature([*own, *keywords, rest])  # type: ignore[attr-defined]
        return function

    return decorate


@_taking(AuditConfig)
def audit(
    config: AuditConfig | None = None,
    /,
    *,
    seeds: Sequence[int] | None = None,
    progress: bool = True,
    **options: Any,
) -> Any:
    """Find out what a server could infer from the updates of a corpus's speakers.

        result = fedasr.audit(corpus="demo", attribute="gender", out="results/a")
        print(result.verdict, result.best.ci95)

    It writes its files to `out`, and returns the result of the one question, or an overview of
    all. Your own model, defense, attack or server is an object, a class, or `"MODULE:NAME"`.

    Args:
        config: Any of the options, validated beforehand.
    """
    given = config.given if config else {}
    if seeds is not None:
        given.pop("seed", None)
    given |= options
    if "," in str(given.get("attribute")):
        raise InputError("Call audit() once for each attribute. The calls share their updates.")
    return _call(_command(AuditConfig), given, seeds, progress)


@_taking(TrainConfig)
def train(*, seeds: Sequence[int] | None = None, progress: bool = True, **options: Any) -> Any:
    """Train a model with speakers as devices, and watch its word error rate and its leakage.

    It writes the model to `out/model`, and returns the result. The same call resumes.

        result = fedasr.train(corpus="clips.csv", rounds=50, per_round=4, out="results/trained")
        print(result.wer_untrained, result.wer)

    Args:
    """
    return _call(_command(TrainConfig), options, seeds, progress)


@_taking(CompareConfig)
def compare(
    *, defense: Any = (), seeds: Sequence[int] | None = None, progress: bool = True, **options: Any
) -> Any:
    """Price defenses: what still leaks under each, and what it costs in word error rate.

        fedasr.compare(corpus="clips.csv", attribute="gender", defense=["clip", "lora"], out="out")

    Args:
        defense: Those to compare: specs, or your own as objects or classes. A list in the list is
            one defense of several steps. Undefended training is always priced.
    """
    given = options | {"candidates": defense if isinstance(defense, list | tuple) else [defense]}
    return _call(_command(CompareConfig), given, seeds, progress)


@_taking(RecommendConfig)
def recommend(*, seeds: Sequence[int] | None = None, progress: bool = True, **options: Any) -> Any:
    """Find the cheapest recipe that provably keeps a deployment's speakers within a limit.

        result = fedasr.recommend(corpus="a.csv", devices=5000, per_round=500, rounds=200, out="b")
        print(result.recommended.spec, result.recommended_untrusted.spec)

    Args:
    """
    return _call(_command(RecommendConfig), options, seeds, progress)


@_taking(AuditConfig, EVALUATED)
def evaluate(
    capture: str | PathLike[str],
    *,
    labels: str | Path | None = None,
    trainer: str | Callable[..., Any] | None = None,
    seeds: Sequence[int] | None = None,
    progress: bool = True,
    **options: Any,
) -> Any:
    """Give the verdict on a capture: on one attribute, or else an overview of all that it allows.

    By default the result is written into the capture. Any attack runs on kept updates.

    Args:
        capture: A `PassiveAdversary`'s `out`, an audit's `out/capture`, or a `Capture`.
        labels: A table with the column `speaker` and one for each attribute. An audit's capture
            and the attribute `"speaker"` need none.
        trainer: A function of yours that trains a shadow, or `"MODULE:FUNCTION"`.
    """
    if odd := sorted(set(options) - set(EVALUATED)):
        raise InputError(f"evaluate() has no option {listing(odd)}.")
    folder, table = Path(capture).expanduser(), Path(labels).expanduser() if labels else None
    function = next(iter(choices(trainer)), None)

    def work(given: dict[str, Any], progress: Progress, say: Say) -> Any:
        return evaluate_capture(folder, table, function, given, progress)

    given = {key: value for key, value in options.items() if value is not None}
    return _call(work, ({"out": folder} if seeds else {}) | given, seeds, progress)


def run_command(
    kind: type[Options], options: Mapping[str, Any], progress: Progress, say: Say
) -> Sequence[Any]:
    """What the command line runs too. Faults in the options and in what they name come together."""
    try:
        config = kind(**options)
    except ConfigError as error:
        problems = Problems(error.problems)
        if error.keys and not error.keys & {"corpus", "attribute", "out"}:
            with problems.gather(), suppress(ConfigError):
                rest = kind(**{k: v for k, v in options.items() if k not in error.keys})
                with runtime_for(rest, LocalEngine(rest.clients)) as runtime:
                    JOBS[kind.command](rest, runtime)
        raise InputError(*problems.found) from None
    return run_job(JOBS[kind.command], config, progress, say)


def _command(kind: type[Options]) -> _Work:
    return lambda options, progress, say: run_command(kind, options, progress, say)[0]


class _Seeds(Validated):
    seeds: list[Seed]
    out: Folder


def _call(work: _Work, options: dict[str, Any], seeds: Sequence[int] | None, is_shown: bool) -> Any:
    if not isinstance(is_shown, bool):
        raise InputError(f"progress is {is_shown!r}. It should be True or False.")
    with ProgressBar() if is_shown else nullcontext() as bar:
        progress, say = (bar, bar.say) if bar else (silent, quiet)
        if seeds is None:
            return work(options, progress, say)
        if "seed" in options:
            raise InputError("Give seed or seeds, and not both.")
        asked = _Seeds(seeds=seeds, **{key: options[key] for key in {"out"} & set(options)})
        if len(set(asked.seeds)) < max(len(asked.seeds), 1):
            raise InputError(f"seeds is {asked.seeds}. Give one or more, and each of them once.")
        runs = {}
        with occupied(asked.out, say):
            for seed in asked.seeds:
                own = options | {"seed": seed, "out": asked.out / f"seed-{seed}"}
                runs[seed] = work(own, staged(progress, f"seed {seed}"), say)
            repeats: Repeats[Any] = Repeats(runs=runs)
            write_report(asked.out, repeats)
        return repeats
