"""The attacks with all that they kept of the updates, at the service of any question."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from attacks.catalog import AttackSuite
from attacks.fitting import fit_attacks, fit_plain
from attacks.linking import link_plain, link_updates
from fedasr.models.layout import Layout
from fedasr.progress import Progress, silent
from fedasr.statistics.permutations import Attacker, Examiner
from fedasr.statistics.scores import ADAPTIVE
from fedasr.statistics.splits import Fold, Observations, Split
from fedasr.storage.digests import code_digest, digest
from fedasr.storage.features import Features
from fedasr.storage.store import Store
from fedasr.version import versions

_Work = TypeVar("_Work")
Folds = Sequence[tuple[Fold, np.ndarray]]


@dataclass(frozen=True)
class Adversary:
    """The adversary runs an audit's attacks on the stored features, for any question.

    It has the methods that `server.questions.evidence.Adversary` describes.
    """

    attacks: AttackSuite
    observations: Mapping[str, Sequence[Observations]]
    """For each kind of shadows, round by round."""
    path_of: Callable[[str, str], Path]
    """From an update's key and a featurizer's id to the file of those features."""
    layout: Layout
    store: Store | None = None
    """Where the keys name content, what follows from them is kept here."""
    progress: Progress = silent

    @property
    def uploads(self) -> Mapping[int, str]:
        return dict(self.observations[ADAPTIVE][0].targets)

    def load(self, keys: Sequence[str], id_: str) -> Features:
        return self.attacks.featurizers[id_].load([self.path_of(key, id_) for key in keys])

    def classify(self, examiner: Examiner) -> dict[str, dict[str, Attacker]]:
        def report(done: int) -> None:
            self.progress(done, len(self.attacks.members), "fitting attacks")

        def fit(rounds: Sequence[Observations]) -> dict[str, Attacker]:
            report(0)
            return fit_attacks(self.attacks, rounds, self.load, self.layout, examiner, report)

        return self._by_kind(fit)

    def classify_plain(self, split: Split, values: np.ndarray) -> Attacker:
        return fit_plain(split, values)

    def link(self, folds: Folds) -> dict[str, dict[str, list[np.ndarray]]]:
        return self._by_kind(
            lambda rounds: link_updates(self.attacks, rounds, self.load, self.layout, folds)
        )

    def link_plain(self, folds: Folds, values: np.ndarray) -> list[np.ndarray]:
        return link_plain(values, folds)

    def read(self, targets: Sequence[int]) -> Iterator[dict[str, Any]]:
        for observed in self.observations[ADAPTIVE]:
            keys = list(map(dict(observed.targets).__getitem__, targets))
            yield {
                name: self.attacks.featurizers[id_].interpret(self.load(keys, id_).values)
                for name, (id_,) in self.attacks.members.items()
            }

    def remembered(self, name: str, shape: type[_Work], compute: Callable[[], _Work]) -> _Work:
        if self.store is None:
            return compute()
        seen = {kind: list(map(astuple, rounds)) for kind, rounds in self.observations.items()}
        key = digest(code_digest(), versions(), name, list(self.attacks.members.items()), seen)
        return self.store.remembered(key, shape, compute)

    def _by_kind(self, work: Callable[[Sequence[Observations]], _Work]) -> dict[str, _Work]:
        """Kinds of shadows that turn out to be the same updates share the work."""
        done: dict[str, _Work] = {}
        for kind, rounds in self.observations.items():
            alike = [other for other in done if self.observations[other] == rounds]
            done[kind] = done[alike[0]] if alike else work(rounds)
        return done
