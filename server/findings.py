"""From what the server received to a result. Simulated audits and live captures share it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np

from attacks.catalog import ATTACKS, AttackSuite
from attacks.fitting import Loader, Observations, fit_attacks
from fedasr import __version__
from fedasr.digests import code_digest, digest
from fedasr.models.layout import Layout
from fedasr.questions.attribute import Answer, AttributeQuestion
from fedasr.report.tables import Table
from fedasr.report.wording import headline
from fedasr.result import Result
from fedasr.statistics.verdict import overall
from fedasr.store import Store
from fedasr.training.hardware import serial_operations
from server.schedule import ADAPTIVE, STALE

LEAST_MOVED = 0.1
LOST_TO_ROUNDING = "update zero, or mostly lost to rounding"
_MOST_FAILURES = 0.1
"""The share of failed targets past which the rest no longer stand for the corpus."""
_LIBRARIES = ("flwr", "numpy", "scikit-learn", "torch", "torchaudio", "transformers")


@serial_operations()
def ask(
    question: AttributeQuestion,
    attacks: AttackSuite,
    observations: Mapping[str, Sequence[Observations]],
    load: Loader,
    layout: Layout,
    doubts: Sequence[str],
) -> Answer:
    """Fit every attack on every kind of shadows, and put the question to all of them."""
    attackers = {}
    for kind, rounds in observations.items():
        why = ["its shadows come from an earlier model"] if kind == STALE else doubts
        fitted = fit_attacks(attacks, rounds, load, layout, question)
        attackers[kind] = {n: replace(a, doubts=[*a.doubts, *why]) for n, a in fitted.items()}
    return question.answer(attackers)


def ask_store(
    question: AttributeQuestion,
    attacks: AttackSuite,
    observations: Mapping[str, Sequence[Observations]],
    layout: Layout,
    doubts: Sequence[str],
) -> Answer:
    """The store's keys name content, so the answer is stored too, under this program's code."""
    seen = {kind: list(map(astuple, rounds)) for kind, rounds in observations.items()}
    members, store = list(attacks.members.items()), Store()
    key = digest(code_digest(), _versions(), question.identity, members, seen, doubts)
    compute = partial(ask, question, attacks, observations, store.features, layout, doubts)
    return store.remembered(key, Answer, compute)


def conclude(
    question: AttributeQuestion,
    answer: Answer,
    sources: Sequence[str],
    warnings: Sequence[str],
    **facts: Any,
) -> tuple[Result, Table]:
    """The result and the predictions. `facts` are the fields that the answer does not decide."""
    attacks, stale, split = answer.results[ADAPTIVE], answer.results.get(STALE, {}), question.split
    if not set(ATTACKS) - {"auto"} <= set(attacks):
        warnings = [*warnings, "Only some of the built-in attacks were run. Others may find more."]
    # A stale attacker can show a leak, but its failure shows nothing.
    stale_leaks = [attack.verdict for attack in stale.values() if attack.verdict == "leaks"]
    result = Result(
        verdict=overall([attack.verdict for attack in attacks.values()] + stale_leaks),
        headline="",
        attribute=question.labeling.attribute,
        chance=question.chance,
        n_targets=len(split.targets),
        n_speakers=len(set(split.speakers[split.targets])),
        classes=question.class_counts(),
        best_attack=max(attacks, key=lambda name: attacks[name].rank),
        attacks=attacks,
        stale_attacks=stale,
        warnings=list(warnings),
        versions=_versions(),
        **facts,
    )
    result.headline = headline(result)
    scores = {
        name if kind == ADAPTIVE else f"{name} ({kind})": np.array(values)
        for kind, by_attack in answer.scores.items()
        for name, values in by_attack.items()
    }
    return result, question.predictions(sources, scores)


def failure_doubts(failed: int, asked: int) -> list[str]:
    if failed <= _MOST_FAILURES * asked:
        return []
    return [f"{failed / asked:.0%} of the clients failed"]


def _versions() -> dict[str, str]:
    versions = {"fedasr": __version__}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions
