"""Checks the statistics on made-up features: `python -m tests.measurements.calibration [N]`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np

from attacks.centroid import NearestCentroid
from attacks.classifier import Classifier, ShadowRows
from attacks.fitting import fit_plain
from attacks.ridge import BalancedRidge, LinearRidge
from fedasr.hardware.machine import serial_operations
from fedasr.report.tables import Cell, Table
from fedasr.statistics.metrics import balanced_accuracy
from fedasr.statistics.permutations import PermutationTest
from fedasr.statistics.splits import Split, k_fold
from fedasr.statistics.verdict import Evidence
from fedasr.storage.digests import derive_seed
from fedasr.storage.store import Features

# Every built-in attack uses one of these three, so they stand for all.
CLASSIFIERS: dict[str, Callable[[], Classifier]] = {
    "centroid": NearestCentroid,
    "ridge": BalancedRidge,
    "linear": LinearRidge,
}

_DIMENSIONS, _SHIFT, _FRESH_A_CLASS = 20, 0.6, 100
# Fewer than an audit takes. The test is exact at any number, and here it runs very often.
_PERMUTATIONS = 199


@dataclass(frozen=True)
class Scenario:
    speakers: int
    utterances: int
    minority: float
    """The smaller class's share of the speakers."""
    exceptions: int = 0
    """So many of each speaker's utterances are labeled with the other class."""


SCENARIOS = [
    *(Scenario(*each) for each in product((24, 100), (1, 5), (0.5, 0.25))),
    Scenario(24, 5, 0.5, exceptions=1),
]


@dataclass(frozen=True)
class Rates:
    alarms: float
    coverage: float


@serial_operations()
def simulate(scenario: Scenario, signal: bool, trials: int) -> dict[str, Rates]:
    """Each attack is tried alone, so no correction over attacks hides a fault."""
    outcomes = [_trial(scenario, signal, number) for number in range(trials)]
    return {name: Rates(*np.mean([o[name] for o in outcomes], axis=0)) for name in CLASSIFIERS}


def _trial(scenario: Scenario, signal: bool, number: int) -> dict[str, tuple[bool, bool]]:
    seed = derive_seed(vars(scenario), signal, number)
    rng, shift = np.random.default_rng(seed), _SHIFT * signal
    classes = (np.arange(scenario.speakers) < scenario.minority * scenario.speakers).astype(int)
    speakers = np.repeat(np.arange(scenario.speakers), scenario.utterances)
    features = _draw(rng, classes, speakers, shift)
    labels = _labels(classes, scenario)
    split = k_fold(labels, speakers.astype(str), folds=6, seed=seed)
    trial, outcomes = PermutationTest(split, labels, ["a", "b"], _PERMUTATIONS, seed), {}
    for name, classifier in CLASSIFIERS.items():
        shadows = [
            ShadowRows.of(features.rows(f.shadows), speakers[f.shadows]) for f in split.folds
        ]
        attacker = fit_plain(trial, features.values, classifier())
        result = trial.run({name: attacker}, Evidence(0, 0, (), ()))[name]
        truth = _on_fresh_speakers(classifier(), split, labels, shadows, rng) if signal else 0.5
        # On an exception, a guess that fits the speaker is wrong.
        truth += (1 - 2 * truth) * scenario.exceptions / scenario.utterances
        outcomes[name] = result.verdict == "leaks", result.ci95[0] <= truth <= result.ci95[1]
    return outcomes


def _labels(classes: np.ndarray, scenario: Scenario) -> np.ndarray:
    is_exception = np.arange(scenario.utterances) < scenario.exceptions
    return (classes[:, None] ^ is_exception).flatten()


def _draw(
    rng: np.random.Generator, classes: np.ndarray, speakers: np.ndarray, shift: float
) -> Features:
    """A speaker's utterances resemble each other, and all lie far from zero, as weights do."""
    leaning = shift * (-1) ** np.arange(_DIMENSIONS)
    voices = rng.standard_normal((len(classes), _DIMENSIONS)) + np.outer(classes, leaning)
    values = 10 + voices[speakers] + rng.standard_normal((len(speakers), _DIMENSIONS))
    return Features(values, {"all": _DIMENSIONS})


def _on_fresh_speakers(
    classifier: Classifier,
    split: Split,
    labels: np.ndarray,
    shadows: list[ShadowRows],
    rng: np.random.Generator,
) -> float:
    """What the interval should cover: how well the folds' classifiers really do."""
    classes, accuracies = np.repeat([0, 1], _FRESH_A_CLASS), []
    for side, fold in zip(shadows, split.folds, strict=True):
        fresh = _draw(rng, classes, np.arange(len(classes)), _SHIFT)
        scores = classifier.prepare(side, fresh)(np.eye(2)[labels[None, fold.shadows]])
        accuracies.append(balanced_accuracy(classes[None], scores.argmax(2))[0])
    return float(np.mean(accuracies))


def main(trials: int) -> None:
    rows: list[list[Cell]] = []
    for scenario in SCENARIOS:
        without, with_signal = simulate(scenario, False, trials), simulate(scenario, True, trials)
        columns = (
            [without[name].alarms for name in CLASSIFIERS],
            [without[name].coverage for name in CLASSIFIERS],
            [with_signal[name].coverage for name in CLASSIFIERS],
            [with_signal[name].alarms for name in CLASSIFIERS],
        )
        cells = [" / ".join(f"{100 * rate:.1f}" for rate in rates) for rates in columns]
        exceptions = f", {scenario.exceptions} labeled otherwise" if scenario.exceptions else ""
        utterances = f"{scenario.utterances}{exceptions}"
        rows.append([scenario.speakers, utterances, f"{scenario.minority:.0%}", *cells])
        print(*rows[-1], file=sys.stderr)
    header = ["False alarms", "Coverage, no signal", "Coverage, signal", "Leaks found"]
    print(f"In percent of {trials} trials, as {' / '.join(CLASSIFIERS)}.\n")
    print(Table(["Speakers", "Utterances", "Smaller class", *header], rows).to_markdown())


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
