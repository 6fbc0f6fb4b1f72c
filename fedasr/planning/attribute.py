"""Planning the audit of an attribute: who takes part for each class, and on which side."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from fedasr.corpora.utterances import Corpus, Group
from fedasr.errors import InputError, Problems, Skipped, listing
from fedasr.options.base import Speech
from fedasr.planning.labels import Labeling, choose_labeling
from fedasr.planning.plan import CheckedUtterance, Plan, Sample, Selector, into_samples
from fedasr.planning.sources import Source
from fedasr.planning.speakers import filtered_corpus
from fedasr.statistics import splits
from fedasr.storage.digests import digest, speaker_order

MIN_SPEAKERS_PER_CLASS = 2

LabeledCorpus = tuple[Corpus, Labeling]
_Label = tuple[str, str | None]
"""A speaker, and a class of theirs."""


def label_corpus(speech: Speech, source: Source) -> LabeledCorpus:
    problems, corpus = Problems(), source.corpus(speech.corpus, speech.columns)
    with problems.gather():
        corpus = filtered_corpus(speech, source)
    with problems.gather():
        described = [group.attributes for group in corpus.utterances.groups]
        labeling = choose_labeling(described, speech.attribute, speech.classes)
    problems.raise_any()
    return corpus, labeling


def open_corpora(speech: Speech, source: Source) -> list[LabeledCorpus]:
    targets, labeling = label_corpus(speech, source)
    corpora = [(targets, labeling)]
    if speech.shadows.corpus:
        public = replace(speech, corpus=speech.shadows.corpus, where=(), classes=labeling.classes)
        try:
            corpora.append(label_corpus(public, source))
        except InputError as error:
            raise InputError(*(f"Shadow corpus: {problem}" for problem in error.problems)) from None
    labeled = [(g.speaker, labeling.label(g.attributes)) for g in targets.utterances.groups]
    _check_speakers(labeled, labeling.classes, speech, [])
    return corpora


def plan_attribute(speech: Speech, corpora: Sequence[LabeledCorpus], selector: Selector) -> Plan:
    read, labeling, sides, labels = [corpus for corpus, _ in corpora], corpora[0][1], [], []
    unread = [skip for corpus in read for skip in corpus.skipped]
    for corpus, its_labeling in corpora:
        groups = select_by_class(corpus, its_labeling, selector, speech)
        shuffled = (_shuffled(group, speech.seed) for group in groups)
        sides.append(into_samples(shuffled, speech.utterances, selector))
        own = [(s.speaker, its_labeling.label(s.utterances[0].attributes)) for s in sides[-1]]
        _check_speakers(own, labeling.classes, speech, [*unread, *selector.skips])
        labels += [str(label) for _, label in own]
        speakers = (group[0].speaker for group in groups)
        selector.barred |= dict.fromkeys(speakers, "this speaker is a target, so not a shadow")
    indices = np.array([labeling.classes.index(label) for label in labels])
    split = _split(speech, labeling.classes, indices, sides)
    if flaw := flaw_of(split, indices, len(labeling.classes)):
        raise InputError(f"Too few speakers for this split: {flaw}.")
    return Plan.of(list(chain(*sides)), labels, read, selector, split=split, labeling=labeling)


def flaw_of(split: splits.Split, labels: np.ndarray, classes: int) -> str | None:
    if not split.folds or len(set(labels[split.targets])) < 2:
        return "the targets are of fewer than two classes"
    if any(len(set(labels[fold.shadows])) < classes for fold in split.folds):
        return "a fold lacks shadows of some class"
    return None


def select_by_class(
    corpus: Corpus, labeling: Labeling, selector: Selector, speech: Speech
) -> list[list[CheckedUtterance]]:
    everyone, shadows = corpus.utterances, speech.shadows
    selector.class_of = lambda utterance: labeling.label(utterance.attributes)
    candidates: dict[str, list[tuple[str, Group]]] = defaultdict(list)
    for group in everyone.groups:
        if label := labeling.label(group.attributes):
            candidates[group.speaker].append((label, group))
        elif not labeling.is_known(group.attributes):
            names = (utterance.name for utterance in everyone.only([group]))
            selector.skips.add_all(f"its {labeling.attribute} is not given", len(group.rows), names)

    caps: dict[str | None, int | None] = dict.fromkeys(labeling.classes, speech.max_per_class)
    if shadows.per_class:
        caps |= dict.fromkeys(shadows.only, shadows.per_class)
    groups = []
    taken: Counter[str | None] = Counter()
    for speaker in speaker_order(candidates, speech.seed):
        if not (open_classes := [name for name in labeling.classes if taken[name] != caps[name]]):
            break
        wanted = (
            utterance
            for name in open_classes
            for utterance in everyone.only([g for c, g in candidates[speaker] if c == name])
        )
        usable, by_class = selector.check_speaker(speaker, wanted), defaultdict(list)
        for checked in usable:
            by_class[labeling.label(checked.attributes)].append(checked)
        taken.update(by_class.keys())
        groups += [_capped(group, speech) for group in by_class.values()]
    return groups


def _capped(spoken: list[CheckedUtterance], speech: Speech) -> list[CheckedUtterance]:
    """Taking the longest clips picks for slow speech, and lets the duration tell the class."""

    def by_length(u: CheckedUtterance) -> tuple[float, str]:
        return -u.recording.seconds, u.recording.digest

    order = sorted(spoken, key=by_length) if speech.longest else _shuffled(spoken, speech.seed)
    return sorted(order[: speech.max_per_speaker], key=by_length)


def _shuffled(spoken: Sequence[CheckedUtterance], seed: int) -> list[CheckedUtterance]:
    return sorted(spoken, key=lambda utterance: digest(seed, utterance.recording.digest))


def _split(
    speech: Speech, classes: Sequence[str], labels: np.ndarray, sides: list[list[Sample]]
) -> splits.Split:
    shadows, speakers = speech.shadows, np.array([sample.speaker for sample in chain(*sides)])
    if shadows.corpus:
        return splits.given_sides(speakers, np.arange(len(speakers)) < len(sides[0]))
    if shadows.split == "loso":
        return splits.leave_one_speaker_out(speakers)
    if shadows.split == "kfold":
        return splits.k_fold(labels, speakers, shadows.folds, speech.seed)
    only = [classes.index(name) for name in shadows.only]
    return splits.hold_out(labels, speakers, shadows.holdout, speech.seed, shadows.per_class, only)


def _check_speakers(
    labeled: Sequence[_Label], classes: Sequence[str], speech: Speech, skipped: Sequence[Skipped]
) -> None:
    problems, shadows = Problems(), speech.shadows
    for name in set(shadows.only) - set(classes):
        problems.add(f"shadow-only names {name!r}, which is not among: {listing(classes)}.")
    counts = {name: len({s for s, label in labeled if label == name}) for name in classes}
    for name, count in counts.items():
        needed = max(MIN_SPEAKERS_PER_CLASS, (shadows.per_class or 0) + 1)
        needed -= name in shadows.only
        if (count := min(count, speech.max_per_class or count)) < needed:
            causes = [f" Skipped {s.path}: {s.reason}." for s in skipped if s.label == name]
            problems.add(
                f"Too few speakers: {name!r} has {count} and needs {needed}. Add speakers, or pick "
                f"other --classes from: {listing(f'{c} ({n})' for c, n in counts.items())}."
                + "".join(causes[:1])
            )
    problems.raise_any()


def check_cohort(split: splits.Split, cohort: int) -> None:
    smallest = min(len(set(split.speakers[split.blocks == b])) for b in set(split.blocks))
    # A cohort as large as its stratified fold would have the same makeup every time.
    if cohort > max(smallest // 2, 1):
        raise InputError(
            f"A cohort of {cohort} needs {2 * cohort} speakers in each fold, and the "
            f"smallest has {smallest}. Use fewer folds or a smaller cohort."
        )
