"""Comparisons, recommendations and verdicts on captures, from Python."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, overload

from experiments.calls import UNSET, AnyModel, Attacks, Call, Defenses, Names
from experiments.capture_audit import evaluate_capture
from experiments.studies.compare.compare import compare_defenses
from experiments.studies.options import CompareConfig, RecommendConfig
from experiments.studies.recommend.recommend import recommend_recipe
from fedasr.defenses.specs import NONE
from fedasr.errors import InputError, listing
from fedasr.options.lists import split_commas
from fedasr.plugins.objects import names_an_object
from fedasr.progress import Progress
from fedasr.results.findings import AnyFindings, Comparison, Findings
from fedasr.results.recommendation import Recommendation
from fedasr.results.repeats import Repeats
from fedasr.storage.files import Say

_FOR_SHADOWS = (
    *("language", "optimizer", "lr", "steps", "mode", "precision", "utterances", "device"),
    "threads",
)


@overload
def compare(*, seeds: Sequence[int], **options: Any) -> Repeats[Comparison]: ...
@overload
def compare(*, seeds: None = None, **options: Any) -> Comparison: ...
def compare(
    *,
    corpus: str | Path = UNSET,
    defense: Defenses | Sequence[Defenses] = UNSET,
    out: str | Path = UNSET,
    attribute: str = UNSET,
    classes: Names = UNSET,
    max_per_class: int | None = UNSET,
    model: AnyModel = UNSET,
    attack: Attacks = UNSET,
    utility_corpus: str | Path | None = UNSET,
    training_rounds: int = UNSET,
    clients_per_round: int = UNSET,
    limit: float = UNSET,
    seed: int = UNSET,
    seeds: Sequence[int] | None = None,
    progress: bool = True,
    **options: Any,
) -> Comparison | Repeats[Comparison]:
    """Price defenses: what still leaks under each, and what it costs in word error rate.

    Args:
        corpus: As for `audit`. Required.
        defense: Those to compare: specs, or your own as objects or classes. A list in the list is
            one defense of several steps. Undefended training is always priced. Required.
        out: The folder for `result.json` and `report.html`. Required.
        attribute: What the server tries to infer, one or several, as in `"gender,speaker"`.
            Default: every question that the corpus allows.
        classes: The values to tell apart. Default: all.
        max_per_class: Audit at most so many speakers a class. Default: all.
        model: As for `audit`.
        attack: As for `audit`.
        utility_corpus: Train and measure the WER on this one. Default: the audited one.
        training_rounds: Of the training for the WER.
        clients_per_round: Speakers in each of those rounds.
        limit: How far above chance an attack's interval may reach.
        seed: Fixes selection, splits and training. Default: 0.
        seeds: Run once with each, and return their mean and spread.
        progress: Whether to show it, on standard error.
        **options: The other options of `fedasr compare`, with underscores for hyphens.

    Raises:
        InputError: Before any training, with every problem that was found.
        AuditError: If the run reaches no result.
    """
    call = Call(locals())
    defenses = call.options.pop("defense", [])
    defenses = defenses if isinstance(defenses, list | tuple) else [defenses]
    if not (specs := [call.spec(each) or NONE for each in defenses]):
        raise InputError('Name the defenses to compare, as in defense=["clip", "topk"].')
    if odd := sorted({"cohort", "stale_model"} & set(call.options)):
        raise InputError(
            f"In a comparison, each defense sets {listing(odd)}: write secure-agg:cohort=N or "
            "finetuned:model=DIR."
        )

    def work(options: dict[str, Any], progress: Progress, say: Say) -> Comparison:
        return compare_defenses(CompareConfig(**options), specs, progress, say)

    return call.run(work)


@overload
def recommend(*, seeds: Sequence[int], **options: Any) -> Repeats[Recommendation]: ...
@overload
def recommend(*, seeds: None = None, **options: Any) -> Recommendation: ...
def recommend(
    *,
    corpus: str | Path = UNSET,
    devices: int = UNSET,
    per_round: int = UNSET,
    rounds: int = UNSET,
    out: str | Path = UNSET,
    limit: float = UNSET,
    dropouts: float = UNSET,
    colluding: float = UNSET,
    model: AnyModel = UNSET,
    seed: int = UNSET,
    seeds: Sequence[int] | None = None,
    progress: bool = True,
    **options: Any,
) -> Recommendation | Repeats[Recommendation]:
    """Find the cheapest recipe that provably keeps a deployment's speakers within a limit.

    Args:
        corpus: Speech like that of the devices, as for `audit`. Required.
        devices: How many take part in all. Required.
        per_round: How many of them in each round. Required.
        rounds: Of the deployment. Required.
        out: The folder for `result.json` and `report.html`. Required.
        limit: How far above one half any attack may be right. Default: 0.15.
        dropouts: The share of a round's devices that may drop out. Default: 0.
        colluding: The share that may collude with the server. Default: 0.
        model: As for `audit`.
        seed: Fixes the split and the training. Default: 0.
        seeds: Search anew with each, and return their mean and spread. To train one recipe
            several times on one split, give `repeats`.
        progress: Whether to show it, on standard error.
        **options: The other options of `fedasr recommend`, with underscores for hyphens.

    Raises:
        InputError: Before any training, with every problem that was found.
        AuditError: If the run reaches no result.
    """
    call = Call(locals())

    def work(options: dict[str, Any], progress: Progress, say: Say) -> Recommendation:
        return recommend_recipe(RecommendConfig(**options), progress, say)

    return call.run(work, has_engine=False)


@overload
def evaluate(
    capture: str | Path, *, seeds: Sequence[int], **options: Any
) -> Repeats[AnyFindings]: ...
@overload
def evaluate(capture: str | Path, *, seeds: None = None, **options: Any) -> AnyFindings: ...
def evaluate(
    capture: str | Path,
    *,
    labels: str | Path | None = None,
    attribute: str = UNSET,
    out: str | Path = UNSET,
    classes: Names = UNSET,
    where: Names = UNSET,
    columns: Names = UNSET,
    max_per_class: int | None = UNSET,
    max_per_speaker: int | None = UNSET,
    attack: Attacks = UNSET,
    folds: int = UNSET,
    permutations: int = UNSET,
    shadow_corpus: str | Path | None = UNSET,
    model: AnyModel = UNSET,
    defense: Defenses = UNSET,
    trainer: str | Callable[..., Any] | None = None,
    seed: int = UNSET,
    seeds: Sequence[int] | None = None,
    progress: bool = True,
    **options: Any,
) -> Findings | Repeats[Any]:
    """Give the verdict on what a `PassiveAdversary` captured.

    Args:
        capture: The adversary's `out`.
        labels: A table with the column `speaker` and one for the attribute. Only the attribute
            `"speaker"` needs none.
        attribute: What the server tries to infer. Default: the table's only other column.
        out: The folder for `result.json` and `report.html`. Default: the capture's.
        classes: The values to tell apart. Default: all.
        where: Filters, such as `["age=18-44"]`.
        columns: The table's own column names, such as `["speaker=client"]`.
        max_per_class: At most so many speakers a class. Default: all.
        max_per_speaker: At most so many updates a speaker. Default: all.
        attack: Of those that the adversary was given. Default: all of them that are built in.
        folds: In which the captured speakers are each other's shadows.
        permutations: For the p-value.
        shadow_corpus: Train the shadows on this corpus, and make all captured speakers targets.
        model: That the shadows train. Default: the one that the adversary was given.
        defense: That the shadows apply.
        trainer: A function of yours that trains a shadow, or `"MODULE:FUNCTION"`.
        seed: Fixes selection, splits and training. Default: 0.
        seeds: Run once with each, and return their mean and spread.
        progress: Whether to show it, on standard error.
        **options: How the shadows train: `language`, `optimizer`, `lr`, `steps`, `mode`,
            `precision`, `utterances`, `device` and `threads`.

    Raises:
        InputError: If the capture, the labels or an option cannot be used.
        AuditError: If the run reaches no result.
    """
    call = Call(locals())
    if odd := sorted(set(options) - set(_FOR_SHADOWS)):
        raise InputError(f"evaluate() has no option {listing(odd)}.")
    attacks = split_commas(call.options.get("attack", ()))
    if call.options.get("shadow_corpus") and any(map(names_an_object, attacks)):
        raise InputError(
            "The shadows need the very code that read the captured updates, and an object may have "
            "changed since. Put the attack in a module, and name it as MODULE:NAME."
        )
    folder = Path(call.options.pop("capture")).expanduser()
    table, function = call.options.pop("labels"), call.options.pop("trainer")
    if defense is not UNSET:
        call.options["defense"] = call.spec(defense)
    if seeds is not None:
        call.options.setdefault("out", folder)

    def work(options: dict[str, Any], progress: Progress, say: Say) -> Findings:
        given = {key: value for key, value in options.items() if value is not None}
        return evaluate_capture(
            folder, table and Path(table).expanduser(), function, given, progress
        )

    return call.run(work, has_engine=False)
