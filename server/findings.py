"""From what the server received to a result. Simulated audits and live captures share it."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any, TypeVar

import numpy as np

from attacks.catalog import ATTACKS, LINEAR, AttackSuite
from attacks.fitting import Loader, Observations, fit_attacks
from fedasr import __version__
from fedasr.errors import listing
from fedasr.hardware.machine import serial_operations
from fedasr.models.layout import Layout
from fedasr.progress import Progress, silent
from fedasr.questions.attribute import Answer, AttributeQuestion
from fedasr.report.tables import Table
from fedasr.report.wording import headline
from fedasr.results.findings import ADAPTIVE, STALE, Result, Score
from fedasr.statistics.permutations import Attacker
from fedasr.statistics.verdict import overall
from fedasr.storage.digests import code_digest, digest
from fedasr.storage.features import Features
from fedasr.storage.store import Store

_Score = TypeVar("_Score", bound=Score)

LEAST_MOVED = 0.1
WITHOUT_LINEAR = f"the updates are noisy or averaged, and the attack {LINEAR} was not run"
_MOST_LOST = 0.1
"""The share of lost updates past which the rest no longer stand for the corpus."""
_LIBRARIES = ("flwr", "numpy", "scikit-learn", "torch", "torchaudio", "transformers")


@serial_operations()
def ask(
    question: AttributeQuestion,
    attacks: AttackSuite,
    observations: Mapping[str, Sequence[Observations]],
    load: Loader,
    layout: Layout,
    doubts: Sequence[str],
    bound: float | None = None,
    progress: Progress = silent,
) -> Answer:
    """Fit every attack on every kind of shadows, and put the question to all of them."""
    attackers: dict[str, dict[str, Attacker]] = {}
    due = len(observations) * len(attacks.members)

    def report(done: int) -> None:
        progress(len(attackers) * len(attacks.members) + done, due, "fitting attacks")

    report(0)
    for kind, rounds in observations.items():
        if alike := [other for other in attackers if observations[other] == rounds]:
            attackers[kind] = attackers[alike[0]]
            report(0)
            continue
        fitted = fit_attacks(attacks, rounds, load, layout, question, report)
        attackers[kind] = {
            name: replace(each, doubts=[*each.doubts, *doubts], may_be_blind=kind != ADAPTIVE)
            for name, each in fitted.items()
        }
    return question.answer(attackers, bound)


def ask_store(
    question: AttributeQuestion,
    attacks: AttackSuite,
    observations: Mapping[str, Sequence[Observations]],
    layout: Layout,
    doubts: Sequence[str],
    bound: float | None,
    progress: Progress = silent,
) -> Answer:
    """The store's keys name content, so the answer is stored too, under this program's code."""
    seen = {kind: list(map(astuple, rounds)) for kind, rounds in observations.items()}
    members, load = list(attacks.members.items()), partial(load_stored, attacks)
    key = digest(code_digest(), _versions(), question.identity, members, seen, doubts, bound)
    compute = partial(ask, question, attacks, observations, load, layout, doubts, bound, progress)
    return Store().remembered(key, Answer, compute)


def load_stored(attacks: AttackSuite, keys: Sequence[str], featurizer: str) -> Features:
    store = Store()
    return attacks.load([store.features_path(key, featurizer) for key in keys], featurizer)


def conclude(
    question: AttributeQuestion,
    answer: Answer,
    sources: Sequence[str],
    warnings: Sequence[str],
    **facts: Any,
) -> tuple[Result, Table]:
    """The result and the predictions. `facts` are the fields that the answer does not decide."""
    by_kind, split = answer.results, question.split
    result = Result(
        **common_findings(by_kind, set(ATTACKS) - {"auto"}, warnings),
        attribute=question.labeling.attribute,
        chance=question.chance,
        n_targets=len(split.targets),
        n_speakers=len(set(split.speakers[split.targets])),
        classes=question.class_counts(),
        **facts,
    )
    result.headline = headline(result)
    scores = {name: answer.scores[attack.shadows][name] for name, attack in result.attacks.items()}
    scores |= {f"{name} ({STALE})": rows for name, rows in answer.scores.get(STALE, {}).items()}
    return result, question.predictions(sources, {n: np.array(s) for n, s in scores.items()})


def common_findings(
    by_kind: Mapping[str, Mapping[str, _Score]], built_in: Collection[str], warnings: Sequence[str]
) -> dict[str, Any]:
    """The fields that follow from the attacks' scores, by kind of shadows, for any question."""
    attacks = {
        name: _with_best_shadows({kind: results[name] for kind, results in by_kind.items()})
        for name in by_kind[ADAPTIVE]
    }
    if absent := sorted(set(built_in) - set(attacks)):
        left_out = f"Only some of the built-in attacks were run. {listing(absent)} may find more."
        warnings = [*warnings, left_out]
    return {
        "verdict": overall([attack.verdict for attack in attacks.values()]),
        "headline": "",
        "best_attack": max(attacks, key=lambda name: attacks[name].rank),
        "attacks": attacks,
        "stale_attacks": {name: _as_stale(each) for name, each in by_kind.get(STALE, {}).items()},
        "adaptive_attacks": by_kind[ADAPTIVE] if len(by_kind) > 1 else {},
        "warnings": list(warnings),
        "versions": _versions(),
    }


def loss_doubts(lost: int, asked: int, how: str) -> list[str]:
    return [f"{lost / asked:.0%} {how}"] if lost > _MOST_LOST * asked else []


def _with_best_shadows(by_kind: Mapping[str, _Score]) -> _Score:
    """A server makes its own shadows, so an attack is cleared only if it is with every kind."""
    kinds = sorted(by_kind, key=lambda kind: by_kind[kind].rank, reverse=True)
    best, verdict = by_kind[kinds[0]], overall([each.verdict for each in by_kind.values()])
    causes = best.causes
    if verdict == "inconclusive" and not causes:
        doubtful = next(kind for kind in kinds if by_kind[kind].causes)
        causes = [f"with {doubtful} shadows, {cause}" for cause in by_kind[doubtful].causes]
    return best.model_copy(update={"shadows": kinds[0], "verdict": verdict, "causes": causes})


def _as_stale(attack: _Score) -> _Score:
    """By itself, a stale attacker can show a leak, but its failure shows nothing."""
    changes: dict[str, Any] = {"shadows": STALE}
    if attack.verdict != "leaks":
        causes = ["its shadows come from an earlier model", *attack.causes]
        changes |= {"verdict": "inconclusive", "causes": causes}
    return attack.model_copy(update=changes)


def _versions() -> dict[str, str]:
    versions = {"fedasr": __version__}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions
