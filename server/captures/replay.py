"""An audit's kept capture, evaluated again: with other attacks, or for another attribute."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedasr.errors import InputError, listing
from fedasr.options.base import Speech
from fedasr.planning.attribute import flaw_of
from fedasr.planning.labels import apply_filters, choose_labeling, read_labels, speaker_key
from fedasr.statistics.splits import Fold, Split, k_fold
from server.audit.kept import Index, Part
from server.evaluation import QUESTIONS
from server.questions.groups import columns_of


def part_for(index: Index, table: Speech, folds: int | None) -> Part:
    """A question that the audit asked keeps its targets and folds, unless the options differ.

    The corpus of `table` is a file of labels, or is empty.
    """
    name, parts = table.attribute, index.parts
    is_changed = bool(table.corpus or table.classes or table.where or folds)
    if name in parts and not is_changed:
        return parts[name]
    if name in QUESTIONS:
        raise InputError(
            f"Of a kept capture, the {name} can be asked only as its audit asked it. That audit "
            f"asked about: {listing(parts)}."
        )
    # The split of an attribute keeps each secure sum on one side.
    fittest = max(parts, key=lambda asked: (asked == name, asked not in QUESTIONS))
    return _relabeled(parts[fittest], table, folds)


def _relabeled(part: Part, table: Speech, folds: int | None) -> Part:
    plan, spoken = part.plan, [sample.utterances[0] for sample in part.plan.samples]
    if table.corpus:
        path = Path(table.corpus)
        labeling, known, _ = read_labels(
            path, table.attribute, table.classes, table.columns, table.where
        )
        labels = [known.get(speaker_key(utterance.speaker)) for utterance in spoken]
    else:
        chosen = {utterance.handle for utterance in apply_filters(spoken, table.where)}
        columns = [columns_of(replace(plan, labeling=None), id_) for id_ in plan.labels]
        labeling = choose_labeling(columns, table.attribute, table.classes)
        pairs = zip(columns, spoken, strict=True)
        labels = [labeling.label(own) if u.handle in chosen else None for own, u in pairs]
    indices = np.array([labeling.classes.index(label) if label else 0 for label in labels])
    unlabeled = [sample for sample, label in enumerate(labels) if not label]
    split = plan.split.without(unlabeled)
    can_deal = np.array_equal(np.sort(plan.split.targets), plan.split.shadows)
    if can_deal and split.folds and not any(entry.is_sum for entry in part.entries):
        split = _dealt(split, indices, folds or 6, table.seed)
    elif folds or not plan.labeling:
        raise InputError("These updates cannot be dealt into new folds. Audit that attribute.")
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
