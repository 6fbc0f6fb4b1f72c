"""The trial of all attacks, and its result. Simulated audits and live captures share it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
from pydantic import BaseModel

from attacks.catalog import BUILT_IN, Arsenal
from fedasr import __version__
from fedasr.digests import code_digest, digest
from fedasr.evaluation.trial import Contender, Trial
from fedasr.evaluation.verdict import overall
from fedasr.planning.splits import Design
from fedasr.report.predictions import Predictions
from fedasr.report.wording import headline
from fedasr.result import AttackResult, ClassCount, Result
from fedasr.store import Store
from fedasr.training.hardware import serial_operations
from server.contenders import Evidence, Loader, build_contenders

_STALE = "its shadows come from an earlier model"
_LIBRARIES = ("flwr", "numpy", "scikit-learn", "torch", "torchaudio", "transformers")


@dataclass(frozen=True)
class Case:
    """Everything that is put to trial."""

    design: Design
    classes: Sequence[str]
    sources: Sequence[str]
    """For each sample, where its data lies."""
    arsenal: Arsenal
    load: Loader
    evidence: Sequence[Evidence]
    permutations: int
    seed: int
    doubts: Sequence[str] = ()
    """Why a failure of every attack would not show that nothing leaks."""
    stale_evidence: Sequence[Evidence] = ()
    baselines: Mapping[str, Contender] = field(default_factory=dict)
    is_stored: bool = False
    """Its keys are the store's, and so name content. The outcome is then stored too."""


class _Tried(BaseModel):
    attacks: dict[str, AttackResult]
    stale: dict[str, AttackResult]
    scores: dict[str, list[list[float]]]


@serial_operations()
def judge_case(case: Case, warnings: Sequence[str], **facts: Any) -> tuple[Result, Predictions]:
    """`facts` are the fields of `Result` that the trial does not decide."""
    design = case.design
    trial = Trial(design, case.classes, case.permutations, case.seed)
    try_attacks = partial(_try_attacks, case, trial)
    tried = Store().remembered(_key(case), _Tried, try_attacks) if case.is_stored else try_attacks()
    attacks, stale = tried.attacks, tried.stale
    scores = {name: np.array(values) for name, values in tried.scores.items()}
    if not set(BUILT_IN) <= set(attacks):
        warnings = [*warnings, "Only some of the built-in attacks were run. Others may find more."]
    # A stale attacker can show a leak, but its failure shows nothing.
    stale_leaks = [attack.verdict for attack in stale.values() if attack.verdict == "leaks"]
    result = Result(
        verdict=overall([attack.verdict for attack in attacks.values()] + stale_leaks),
        headline="",
        chance=trial.chance,
        n_targets=len(design.targets),
        n_speakers=len(set(trial.speakers)),
        classes={name: _count(design, label) for label, name in enumerate(case.classes)},
        best_attack=max(attacks, key=lambda name: attacks[name].rank),
        attacks=attacks,
        stale_attacks=stale,
        baselines={name: trial.run({name: c})[0][name] for name, c in case.baselines.items()},
        doubts=list(case.doubts),
        warnings=list(warnings),
        versions=_versions(),
        **facts,
    )
    result.headline = headline(result)
    return result, Predictions(design, case.classes, case.sources, scores)


def _key(case: Case) -> str:
    """Of all that the attacks' results depend on, this program's code included."""
    design = case.design
    arrays = [design.labels, design.speakers, design.blocks]
    arrays += [side for fold in design.folds for side in (fold.shadows, fold.targets)]
    return digest(
        [code_digest(), _versions(), list(case.arsenal.members.items())],
        [array.tolist() for array in arrays],
        [list(map(astuple, evidence)) for evidence in (case.evidence, case.stale_evidence)],
        [case.classes, case.permutations, case.seed, case.doubts],
    )


def _try_attacks(case: Case, trial: Trial) -> _Tried:
    def contenders(evidence: Sequence[Evidence], doubts: Sequence[str]) -> Any:
        built, studies = build_contenders(case.design, evidence, case.arsenal, case.load, case.seed)
        return {n: replace(c, doubts=[*c.doubts, *doubts]) for n, c in built.items()}, studies

    adaptive, studies = contenders(case.evidence, case.doubts)
    stale = contenders(case.stale_evidence, [_STALE])[0] if case.stale_evidence else {}
    results, scores = trial.run(adaptive | {f"{name} (stale)": c for name, c in stale.items()})
    return _Tried(
        attacks={name: results[name].model_copy(update=vars(studies[name])) for name in adaptive},
        stale={name: results[f"{name} (stale)"] for name in stale},
        scores={name: values.tolist() for name, values in scores.items()},
    )


def _count(design: Design, label: int) -> ClassCount:
    targets, shadows = (s[design.labels[s] == label] for s in (design.targets, design.shadows))
    return ClassCount(
        target_speakers=len(set(design.speakers[targets])),
        shadow_speakers=len(set(design.speakers[shadows])),
        targets=len(targets),
    )


def _versions() -> dict[str, str]:
    versions = {"fedasr": __version__}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions
