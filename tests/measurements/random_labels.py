"""Checks the statistics on real updates: `python -m tests.measurements.random_labels CONFIG [N]`.

CONFIG is an audit's TOML file. Each draw deals its labels out anew, splits the speakers by those,
and fits and scores every attack with every kind of shadows. Any `leaks` is then a false alarm.
"""

import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from fedasr.errors import InputError
from fedasr.options.audit import AuditConfig
from fedasr.options.base import read_config_file
from fedasr.statistics.splits import k_fold
from fedasr.storage.digests import derive_seed
from server.audit.preparation import prepare_attribute
from server.audit.simulation import simulate
from server.engines.local import LocalEngine
from server.evaluation import evaluate
from server.federation.runtime import runtime_for


@dataclass(frozen=True)
class Draw:
    is_alarm: bool
    coverage: float
    """The share of the attackers whose interval holds chance."""


def draw_labels(config: AuditConfig, draws: int, permutations: int = 999) -> list[Draw]:
    audit = prepare_attribute(config)
    speakers, classes = audit.plan.split.speakers, audit.plan.labeling.classes
    if len(set(speakers)) < len(speakers) or config.split != "kfold" or audit.defenses.cohort > 1:
        raise InputError("This check takes one update a speaker, split=kfold and no cohort.")
    with runtime_for(config, LocalEngine(config.clients)) as runtime:
        capture, truth = simulate(audit, runtime, with_ceiling=False)
    load = cache(capture.load)
    capture = replace(capture, load=lambda keys, id_: load(tuple(keys), id_), store=None)
    indices = [classes.index(label) for label in truth.labels.values()]

    def draw(seed: int) -> Draw:
        labels = np.random.default_rng(seed).permutation(indices)
        shuffled = replace(
            truth,
            labels={str(sample): classes[label] for sample, label in enumerate(labels)},
            split=k_fold(labels, speakers, config.folds, seed),
            samples=(),
        )
        question = replace(audit.question, seed=seed, permutations=permutations)
        result = evaluate(capture, shuffled, question).result
        kinds = (result.attacks, result.adaptive_attacks, result.stale_attacks)
        scores = {(n, each.shadows): each for kind in kinds for n, each in kind.items()}.values()
        return Draw(
            result.verdict == "leaks",
            float(np.mean([each.ci95[0] <= result.chance <= each.ci95[1] for each in scores])),
        )

    return [draw(derive_seed(config.seed, number)) for number in range(draws)]


def main(path: Path, count: int) -> None:
    draws = draw_labels(AuditConfig(**read_config_file(path, AuditConfig.model_fields)), count)
    alarms, coverage = sum(d.is_alarm for d in draws), np.mean([d.coverage for d in draws])
    print(f"{alarms} of {count} draws gave `leaks`. {coverage:.1%} of the intervals held chance.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 100)
