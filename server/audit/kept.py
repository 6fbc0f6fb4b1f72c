"""The folder that `audit --keep` writes. It needs neither the store, the corpus nor the model.

capture.json               each question's entries, with the truth about their senders
updates/KEY/               the attacks' features, filed as in the store
weights/KEY.safetensors    with `--keep updates`: each W_s, and once each model that was sent
"""

import json
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic_core
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from attacks.catalog import FAMILIES, AttackSuite, choose_attacks, stored_attacks
from attacks.featurizer import BadUpdate, Featurizer, extract_features, users_features
from fedasr.capture import Capture, Entry, Loader
from fedasr.errors import AuditError, InputError, failing_as, listing
from fedasr.models.layout import Layout
from fedasr.models.weights import Weights
from fedasr.options.audit import AuditConfig
from fedasr.options.base import Speech
from fedasr.planning.attribute import flaw_of
from fedasr.planning.labels import apply_filters, choose_labeling, read_labels, speaker_key
from fedasr.planning.plan import Plan
from fedasr.plugins import Choice
from fedasr.progress import Progress, silent
from fedasr.results.findings import Circumstances
from fedasr.statistics.splits import Fold, Split, k_fold
from fedasr.storage.digests import digest
from fedasr.storage.files import make_private_folder, write_private
from fedasr.storage.sealed import CHECKSUM, checksum, write_sealed
from fedasr.storage.store import Features, Store, adapter_for, is_intact
from fedasr.training.global_model import GlobalModel
from server.evaluation import QUESTIONS
from server.questions.groups import columns_of, speakers_columns

FOLDER, INDEX = "capture", "capture.json"
_ARRAY = "numpy.ndarray"


class Part(BaseModel, arbitrary_types_allowed=True):
    """A part is the capture of one question, and its truth."""

    entries: list[Entry]
    shadows: dict[str, list[list[Entry]]]
    layout: Layout
    circumstances: Circumstances
    plan: Plan

    @property
    def keys(self) -> list[str]:
        entries = chain(self.entries, *chain(*self.shadows.values()))
        return list(dict.fromkeys(entry.key for entry in entries if not entry.failure))

    def capture(self, load: Loader) -> Capture:
        return Capture(self.entries, load, self.layout, self.circumstances, shadows=self.shadows)


class Index(BaseModel):
    schema_version: Literal[1] = 1
    config: dict[str, Any]
    given: list[str]
    inputs: str = ""
    """A digest of the options, and of the speech, labels and weights that they named."""
    attacks: dict[str, tuple[str, ...]] = {}
    parts: dict[str, Part] = {}


class KeptCapture:
    def __init__(self, path: Path) -> None:
        self.path, self.store, self._read_sent = path, Store(path), lru_cache(2)(self._read)

    @cached_property
    def index(self) -> Index:
        def restored(stored: dict[str, Any]) -> Any:
            return np.array(stored[_ARRAY], stored["dtype"]) if _ARRAY in stored else stored

        damaged = f"{self.path} is damaged or from a newer fedasr"
        with failing_as(damaged, ValueError, TypeError, KeyError):
            stored = json.loads((self.path / INDEX).read_bytes(), object_hook=restored)
            return Index.model_validate(stored)

    def entries(self) -> list[Entry]:
        return [entry for part in self.index.parts.values() for entry in part.entries]

    @property
    def has_updates(self) -> bool:
        return self.index.config["keep"] == "updates"

    def check_place(self) -> None:
        if self.path.exists() and not (self.path / INDEX).is_file():
            raise InputError(f"{self.path} is not from --keep, and would be in its way.")

    def begin(self, config: AuditConfig, plans: Mapping[str, Plan]) -> None:
        """The same audit goes on where it stopped. Another's capture moves to `earlier`."""
        labels = {key: [columns_of(plan, i) for i in plan.labels] for key, plan in plans.items()}
        inputs = digest(config.record(), labels)
        if self.path.exists() and (config.plugins or self.index.inputs != inputs):
            make_private_folder(earlier := self.path.with_name("earlier"))
            names = (earlier / f"{FOLDER}-{number}" for number in count(1))
            self.path.rename(next(name for name in names if not name.exists()))
        if not self.path.exists():
            self._write(Index(config=config.record(), given=list(config.given), inputs=inputs))

    def add(
        self, question: str, capture: Capture, plan: Plan, members: Mapping[str, tuple[str, ...]]
    ) -> None:
        """`members` are the attacks whose features the capture's store has."""
        assert capture.store
        own = {name: getattr(capture, name) for name in Part.model_fields if name != "plan"}
        part = Part.model_construct(**own, plan=plan)
        for key in part.keys:
            for id_ in set(chain(*members.values())):
                features = capture.store.features_path(key, id_).read_bytes()
                write_private(self.store.features_path(key, id_), features)
        parts = self.index.parts | {question: part}
        self._write(self.index.model_copy(update={"attacks": members, "parts": parts}))

    def part_for(self, table: Speech, folds: int | None) -> Part:
        """A question that the audit asked keeps its targets and folds, unless the options differ.

        The corpus of `table` is a file of labels, or is empty.
        """
        name, parts = table.attribute, self.index.parts
        deals = folds or table.seed != self.index.config["seed"]
        if name in parts and not (table.corpus or table.classes or table.where or deals):
            return parts[name]
        if name in QUESTIONS:
            raise InputError(
                f"Of a kept capture, the {name} can be asked only as its audit asked it. That "
                f"audit asked about: {listing(parts)}."
            )
        # The split of an attribute keeps each cohort on one side.
        fittest = max(parts, key=lambda asked: (asked == name, asked not in QUESTIONS))
        if fittest == name and not (table.corpus or table.classes):
            table = replace(table, classes=tuple(parts[name].circumstances.config["classes"]))
        return _relabeled(parts[fittest], table, folds)

    def attacks(self, wanted: Sequence[Choice], family: str = "attribute") -> AttackSuite:
        """By default they are the audit's, or all of a family that the audit ran none of."""
        if self.has_updates and (wanted or not self.index.attacks.keys() & FAMILIES[family]):
            return choose_attacks(wanted, family)
        return stored_attacks(self.index.attacks, wanted, family)

    @contextmanager
    def loader(
        self, attacks: AttackSuite, keys: Sequence[str], progress: Progress = silent
    ) -> Iterator[Loader]:
        """A user's attack reads the kept updates anew each time, as it may have been edited."""
        # A capture may come from anyone, and its keys name the files that are written here.
        if not all(key.isalnum() for key in keys):
            raise InputError(f"{self.path} is damaged: an update's key is not a hash.")
        due = {}
        for id_, featurizer in attacks.featurizers.items():
            is_whole = all(is_intact(self.store.features_path(key, id_)) for key in keys)
            if self.has_updates and not (is_whole and featurizer.is_built_in):
                due[id_] = featurizer
            elif not is_whole:
                raise InputError(f"Some features of {id_} in {self.path} are missing or damaged.")
        with Store().scratch() as scratch:
            for done, key in enumerate(keys if due else (), start=1):
                for id_, features in self._features(key, due).items():
                    features.save(scratch.features_path(key, id_))
                progress(done, len(keys), "reading updates")
            yield attacks.loader(
                lambda key, id_: (scratch if id_ in due else self.store).features_path(key, id_)
            )

    def has_update(self, key: str) -> bool:
        return self._weights_path(key).is_file()

    def put_update(self, key: str, sent: GlobalModel, after: Weights) -> None:
        if not self.has_update(sent.hash):
            self._put(sent.hash, sent.weights)
        # The same weights are read by another layout where a defense has frozen some.
        layout = adapter_for(Layout).dump_json(sent.layout).decode()
        self._put(key, after, sent=sent.hash, layout=layout)

    def update(self, key: str, checked: Set[str] | None = None) -> tuple[Layout, Weights, Weights]:
        """Returns the layout, the weights that were sent, and the trained tensors of W_s."""
        after, facts = self._read(key, checked)
        before, _ = self._read_sent(facts["sent"])
        return adapter_for(Layout).validate_json(facts["layout"]), before, after

    def _features(self, key: str, due: Mapping[str, Featurizer]) -> Mapping[str, Features]:
        with failing_as("An attack cannot read a kept update", BadUpdate, fault=AuditError):
            if any(featurizer.is_built_in for featurizer in due.values()):
                return extract_features(due, *self.update(key)).features
            features = users_features(due, *self.update(key, checked=set()))
        # Only the tensors that gave features are checked, so the others never leave the disk.
        self._read(key, checked={name for each in features.values() for name in each.widths})
        return features

    def _put(self, name: str, weights: Weights, **facts: str) -> None:
        arrays = {n: tensor.detach().cpu().numpy() for n, tensor in weights.items()}
        facts["tensors"] = json.dumps({n: checksum({n: a}, {}) for n, a in arrays.items()})
        write_sealed(self._weights_path(name), arrays, facts | {"header": checksum({}, facts)})

    def _read(self, name: str, checked: Set[str] | None = None) -> tuple[Weights, dict[str, str]]:
        """The file is mapped. By default, every tensor is checked against its own checksum."""
        with suppress(OSError, SafetensorError), safe_open(self._weights_path(name), "pt") as file:
            tensors = {n: file.get_tensor(n) for n in file.offset_keys()}
            facts = {k: v for k, v in (file.metadata() or {}).items() if k != CHECKSUM}
            if facts.pop("header", None) == checksum({}, facts):
                due = tensors.keys() if checked is None else tensors.keys() & checked
                sums = json.loads(facts["tensors"])
                found = {n: checksum({n: tensors[n].numpy()}, {}) for n in due}
                if sums.keys() == tensors.keys() and found.items() <= sums.items():
                    return tensors, facts
        raise InputError(f"{self._weights_path(name)} is missing or damaged.")

    def _weights_path(self, name: str) -> Path:
        return self.path / "weights" / f"{name}.safetensors"

    def _write(self, index: Index) -> None:
        def plain(array: np.ndarray) -> dict[str, Any]:
            return {_ARRAY: array.tolist(), "dtype": array.dtype.str}

        self.index = index
        write_private(self.path / INDEX, pydantic_core.to_json(index, fallback=plain))


def _relabeled(part: Part, table: Speech, folds: int | None) -> Part:
    plan, spoken = part.plan, [sample.utterances[0] for sample in part.plan.samples]
    if table.corpus:
        labeling, known, _ = read_labels(table)
        labels = [known.get(speaker_key(utterance.speaker)) for utterance in spoken]
        rows = speakers_columns(Path(table.corpus), table.columns)
        theirs = {id_: rows.get(speaker_key(name), {}) for id_, name in plan.speakers.items()}
        plan = replace(plan, attributes=theirs)
    else:
        chosen = {utterance.handle for utterance in apply_filters(spoken, table.where)}
        columns = [columns_of(replace(plan, labeling=None), id_) for id_ in plan.labels]
        labeling = choose_labeling(columns, table.attribute, table.classes)
        pairs = zip(columns, spoken, strict=True)
        labels = [labeling.label(own) if u.handle in chosen else None for own, u in pairs]
    indices = np.array([labeling.classes.index(label) if label else 0 for label in labels])
    unlabeled = [sample for sample, label in enumerate(labels) if not label]
    split, audit = plan.split.without(unlabeled), part.circumstances.config
    can_deal = np.array_equal(np.sort(plan.split.targets), plan.split.shadows)
    is_kfold = folds or audit["split"] == "kfold"
    if can_deal and is_kfold and split.folds and not any(entry.is_sum for entry in part.entries):
        split = _dealt(split, indices, folds or audit["folds"], table.seed)
    elif folds or table.seed != audit["seed"] or not plan.labeling:
        raise InputError("These updates cannot be dealt anew. Audit that attribute, split or seed.")
    if flaw := flaw_of(split, indices, len(labeling.classes)):
        raise InputError(f"Too few speakers have a {table.attribute} for this split: {flaw}.")
    by_id, left_out = dict(zip(plan.labels, labels, strict=True)), set(map(str, unlabeled))
    plan = replace(plan, labels=by_id, labeling=labeling, split=split, left_out=left_out)
    return part.model_copy(update={"plan": plan})


def _dealt(split: Split, labels: np.ndarray, folds: int, seed: int) -> Split:
    """Deals the split's samples into folds anew. The others stay out."""
    kept, blocks = split.shadows, np.full(len(labels), -1)
    own = k_fold(labels[kept], split.speakers[kept], folds, seed)
    blocks[kept] = own.blocks
    dealt = tuple(Fold(kept[fold.shadows], kept[fold.targets]) for fold in own.folds)
    return Split(split.speakers, dealt, blocks)
