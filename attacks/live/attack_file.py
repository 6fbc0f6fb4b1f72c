"""An attack that was fitted on shadows, and its file: safetensors with a JSON header."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors
import torch
from pydantic import BaseModel

from attacks.catalog import AttackSuite, stored_attacks
from attacks.classifier import ShadowRows
from attacks.live.replies import ReplyReader
from attacks.ridge import combine
from fedasr.errors import InputError, first_line
from fedasr.models.layout import Layout
from fedasr.models.weights import Sends, Weights, hash_weights
from fedasr.plugins import Choice
from fedasr.storage import old_formats
from fedasr.storage.sealed import DamagedFile, read_sealed, write_sealed
from fedasr.storage.store import Features, UpdateFeatures, shared_widths

_HEADER = "fedasr-attack"


class AttackFileHeader(BaseModel):
    schema_version: Literal[1, 2] = 2
    model: str
    attribute: str
    classes: list[str]
    attacks: dict[str, tuple[str, ...]]
    labels: list[int]
    groups: list[int]
    """Shadows of one speaker share a number."""
    widths: dict[str, dict[str, int]]
    layout: Layout
    fingerprints: dict[str, str]
    """Of each tensor of the W_g that the shadows started from."""

    @classmethod
    def read(cls, path: Path) -> "AttackFileHeader":
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = cls.model_validate_json((file.metadata() or {}).get(_HEADER, ""))
                if absent := set(header.widths) - set(file.keys()):
                    raise ValueError(f"it lacks the features {min(absent)}")
                return header
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(
                f"{path} is damaged, is not an attack from `fedasr fit`, or is from a newer "
                f"fedasr: {first_line(error)}"
            ) from error

    def fits(self, shadows: Mapping[str, np.ndarray]) -> bool:
        shapes = {id_: (len(self.labels), sum(w.values())) for id_, w in self.widths.items()}
        return (
            shapes == {id_: rows.shape for id_, rows in shadows.items()}
            and all(np.isfinite(rows).all() for rows in shadows.values())
            and all(shapes.keys() >= set(ids) for ids in self.attacks.values())
            and set(self.labels) == set(range(len(self.classes)))
            and len(self.groups) == len(self.labels)
            and self.fingerprints.keys() >= self.layout.shapes.keys()
        )


@dataclass(frozen=True)
class FittedAttack:
    """A fitted attack is what `fedasr fit` writes, to classify a user's own updates live.

    The classifiers are kernel methods, so the shadows' features are their parameters.
    """

    header: AttackFileHeader
    attacks: AttackSuite
    shadows: Mapping[str, np.ndarray]

    def save(self, path: Path) -> None:
        write_sealed(path, self.shadows, {_HEADER: self.header.model_dump_json()})

    @classmethod
    def load(cls, path: Path, attacks: Sequence[Choice] = ()) -> "FittedAttack":
        header = AttackFileHeader.read(path)
        with suppress(DamagedFile):
            if header.fits(shadows := read_sealed(path, old_formats.attack)[0]):
                return cls(header, stored_attacks(header.attacks, attacks), shadows)
        raise InputError(f"{path} is damaged: it is not as `fedasr fit` wrote it. Fit it again.")

    def reader(self, sent: Weights, sends: Sends) -> ReplyReader:
        """In a list with gaps, an array that has not moved is known by its fingerprint."""

        def likeness(name: str, tensor: torch.Tensor) -> float:
            return float(fingerprints({name: tensor})[name] == self.header.fingerprints.get(name))

        return ReplyReader(self.header.layout, sent, sends, likeness)

    def check(self, reader: ReplyReader) -> str | None:
        """Refuses another model, and returns a warning where W_g has moved."""
        layout = self.header.layout
        # Shadows send BatchNorm's statistics only if a user's own code trained them.
        ours, sent = layout.shapes, reader.layout.shapes
        theirs = {n: shape for n, shape in sent.items() if n in ours or not layout.is_statistic(n)}
        if odd := [name for name, shape in theirs.items() if ours.get(name) != shape]:
            raise InputError(
                f"The attack was fitted for {self.header.model}, which has no tensor {odd[0]!r} "
                f"of shape {theirs[odd[0]]}. Fit one for this model."
            )
        prints = fingerprints(reader.before)
        if moved := [name for name in theirs if prints[name] != self.header.fingerprints[name]]:
            return (
                f"W_g has moved since the attack was fitted: {len(moved)} of {len(theirs)} tensors "
                f"differ, such as {moved[0]}. The shadows are stale, and the attack may be weaker."
            )
        return None

    def scores(self, updates: Sequence[UpdateFeatures]) -> dict[str, np.ndarray]:
        """For each attack, (update, class). All zero where it has nothing to go on."""
        refits, known = {}, len(self.header.labels)
        for id_, featurizer in self.attacks.featurizers.items():
            shadows = Features(self.shadows[id_], self.header.widths[id_])
            targets = [update.features[id_] for update in updates]
            every = {name: n for target in targets for name, n in target.widths.items()}
            widths = shared_widths([shadows.widths, *({**every, **t.widths} for t in targets)])
            rows = np.vstack([each.tensors(widths).values for each in (shadows, *targets)])
            both = featurizer.comparable(Features(rows, widths))
            refits[id_] = featurizer.classifier().prepare(
                ShadowRows.of(both.rows(np.arange(known)), np.array(self.header.groups)),
                both.rows(np.arange(known, len(rows))),
            )
        one_hot = np.eye(len(self.header.classes))[self.header.labels][None]
        scores = {
            name: combine([refits[id_] for id_ in members])(one_hot)[0]
            for name, members in self.attacks.members.items()
        }
        moved = np.array([[update.moved > 0] for update in updates])
        return {name: (s - s.mean(1, keepdims=True)) * moved for name, s in scores.items()}


def fingerprints(weights: Weights) -> dict[str, str]:
    return {name: hash_weights({name: tensor.float()})[:16] for name, tensor in weights.items()}
