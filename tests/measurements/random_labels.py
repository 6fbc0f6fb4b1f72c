"""Checks the statistics on real updates: `python -m tests.measurements.random_labels CONFIG [N]`.

CONFIG is an audit's TOML file. Each draw deals its labels out anew, splits the speakers by those,
and fits and scores every attack with every kind of shadows. Any `leaks` is then a false alarm.
"""

import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from attacks.adversary import Adversary
from fedasr.errors import InputError
from fedasr.options.audit import AuditConfig
from fedasr.options.base import read_config_file
from fedasr.statistics.splits import k_fold
from fedasr.storage.digests import derive_seed
from server.audit.listener import Listener
from server.audit.preparation import prepare_attribute
from server.engines.local import LocalEngine
from server.federation.runtime import runtime_for
from tests.measurements.scoring import scored


@dataclass(frozen=True)
class Draw:
    is_alarm: bool
    coverage: float
    """The share of the attackers whose interval holds chance."""


def draw_labels(config: AuditConfig, draws: int) -> list[Draw]:
    audit = prepare_attribute(config)
    speakers, question = audit.plan.split.speakers, audit.question
    if len(set(speakers)) < len(speakers) or config.split != "kfold" or audit.channel.cohort > 1:
        raise InputError("This check takes one update a speaker, split=kfold and no cohort.")
    with runtime_for(config, LocalEngine(config)) as runtime:
        seen = Listener(audit, runtime).listen().observations()
    load = cache(Adversary(audit.attacks, seen, runtime.store.features_path, None).load)

    def draw(seed: int) -> Draw:
        labels = np.random.default_rng(seed).permutation(question.labels)
        split = k_fold(labels, speakers, config.folds, seed)
        shuffled = replace(question, labels=labels, split=split, seed=seed)
        layout = audit.model.layout
        answer = scored(shuffled, audit.attacks, seen, lambda k, f: load(tuple(k), f), layout)
        results = [each for by_name in answer.results.values() for each in by_name.values()]
        return Draw(
            any(each.verdict == "leaks" for each in results),
            float(np.mean([each.ci95[0] <= question.chance <= each.ci95[1] for each in results])),
        )

    return [draw(derive_seed(config.seed, number)) for number in range(draws)]


def main(path: Path, count: int) -> None:
    draws = draw_labels(AuditConfig(**read_config_file(path, AuditConfig.model_fields)), count)
    alarms, coverage = sum(d.is_alarm for d in draws), np.mean([d.coverage for d in draws])
    print(f"{alarms} of {count} draws gave `leaks`. {coverage:.1%} of the intervals held chance.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 100)
