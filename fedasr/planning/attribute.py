"""Planning the audit of an attribute: who takes part for each class, and on which side."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedasr.corpora.utterances import Corpus, Group, Utterances
from fedasr.corpora.values import canonical
from fedasr.errors import InputError, Problems, Skipped, listing
from fedasr.options.base import Shadows, Speech
from fedasr.planning.labels import Labeling, apply_filters, choose_labeling
from fedasr.planning.plan import CheckedUtterance, Plan, Sample, Selector, into_samples
from fedasr.planning.sources import Source
from fedasr.statistics import splits
from fedasr.storage.digests import digest, speaker_order

MIN_SPEAKERS_PER_CLASS = 2


@dataclass(frozen=True)
class LabeledCorpus:
    corpus: Corpus
    utterances: Utterances
    labeling: Labeling


def label_corpus(
    corpus: Corpus, where: Sequence[str], attribute: str, classes: Sequence[str]
) -> LabeledCorpus:
    problems = Problems()
    utterances = Utterances.of(corpus.utterances)
    with problems.gather():
        utterances = apply_filters(utterances, where)
    with problems.gather():
        labeling = choose_labeling([g.attributes for g in utterances.groups], attribute, classes)
    problems.raise_any()
    return LabeledCorpus(corpus, utterances, labeling)


def open_corpora(speech: Speech, shadows: Shadows, source: Source) -> list[LabeledCorpus]:
    corpus = source.corpus(speech.corpus, speech.columns)
    targets = label_corpus(corpus, speech.where, speech.attribute, speech.classes)
    corpora = [targets]
    if shadows.corpus:
        try:
            corpus = source.corpus(shadows.corpus, speech.columns)
            corpora.append(label_corpus(corpus, (), speech.attribute, targets.labeling.classes))
        except InputError as error:
            raise InputError(*(f"Shadow corpus: {problem}" for problem in error.problems)) from None
    labeled = [(g.speaker, targets.labeling.label(g.attributes)) for g in targets.utterances.groups]
    _check_speakers(labeled, targets.labeling.classes, speech, shadows, [])
    return corpora


def plan_attribute(
    speech: Speech, shadows: Shadows, corpora: Sequence[LabeledCorpus], selector: Selector
) -> Plan:
    labeling, sides, labels = corpora[0].labeling, [], list[str]()
    unread = [skip for labeled in corpora for skip in labeled.corpus.skipped]
    for labeled in corpora:
        groups = select_by_class(labeled, selector, speech, shadows)
        shuffled = (_shuffled(group, speech.seed) for group in groups)
        sides.append(into_samples(shuffled, speech.utterances, selector))
        own = [(s.speaker, labeled.labeling.label(s.utterances[0].attributes)) for s in sides[-1]]
        _check_speakers(own, labeling.classes, speech, shadows, [*unread, *selector.skips])
        labels += [str(label) for _, label in own]
        speakers = (group[0].speaker for group in groups)
        selector.barred |= dict.fromkeys(speakers, "this speaker is a target, so not a shadow")
    samples = [sample for side in sides for sample in side]
    indices = np.array([labeling.classes.index(label) for label in labels])
    split = _split(speech, shadows, labeling.classes, indices, samples, len(sides[0]))
    if flaw := flaw_of(split, indices, len(labeling.classes)):
        raise InputError(f"Too few speakers for this split: {flaw}.")
    read = [labeled.corpus for labeled in corpora]
    return Plan.of(samples, labels, read, selector, split=split, labeling=labeling)


def flaw_of(split: splits.Split, labels: np.ndarray, classes: int) -> str | None:
    if not split.folds or len(set(labels[split.targets])) < 2:
        return "the targets are of fewer than two classes"
    if any(len(set(labels[fold.shadows])) < classes for fold in split.folds):
        return "a fold lacks shadows of some class"
    return None


def select_by_class(
    labeled: LabeledCorpus, selector: Selector, speech: Speech, shadows: Shadows | None = None
) -> list[list[CheckedUtterance]]:
    labeling, everyone = labeled.labeling, labeled.utterances
    selector.class_of = lambda utterance: labeling.label(utterance.attributes)
    candidates: dict[str, list[tuple[str, Group]]] = defaultdict(list)
    unlabeled = f"its {labeling.attribute} is not given"
    for group in everyone.groups:
        if label := labeling.label(group.attributes):
            candidates[group.speaker].append((label, group))
        elif not labeling.is_known(group.attributes):
            selector.skips.add_all(
                unlabeled, len(group.rows), (u.name for u in everyone.only([group]))
            )

    caps: dict[str | None, int | None] = dict.fromkeys(labeling.classes, speech.max_per_class)
    if shadows and shadows.per_class:
        caps |= dict.fromkeys(_shadow_only(speech, shadows), shadows.per_class)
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
    speech: Speech,
    shadows: Shadows,
    classes: Sequence[str],
    labels: np.ndarray,
    samples: Sequence[Sample],
    n_targets: int,
) -> splits.Split:
    speakers = np.array([sample.speaker for sample in samples])
    if shadows.corpus:
        return splits.given_sides(speakers, np.arange(len(samples)) < n_targets)
    if shadows.split == "loso":
        return splits.leave_one_speaker_out(speakers)
    if shadows.split == "kfold":
        return splits.k_fold(labels, speakers, shadows.folds, speech.seed)
    shadow_only = [classes.index(name) for name in _shadow_only(speech, shadows)]
    return splits.hold_out(
        labels, speakers, shadows.holdout, speech.seed, shadows.per_class, shadow_only
    )


def _shadow_only(speech: Speech, shadows: Shadows) -> list[str]:
    return [canonical(speech.attribute, name) for name in shadows.only]


def _check_speakers(
    labeled: Sequence[tuple[str, str | None]],
    classes: Sequence[str],
    speech: Speech,
    shadows: Shadows,
    skipped: Sequence[Skipped],
) -> None:
    problems = Problems()
    for name in set(_shadow_only(speech, shadows)) - set(classes):
        problems.add(f"shadow-only names {name!r}, which is not among: {listing(classes)}.")
    counts = {name: len({s for s, label in labeled if label == name}) for name in classes}
    for name, count in counts.items():
        needed = max(MIN_SPEAKERS_PER_CLASS, (shadows.per_class or 0) + 1)
        needed -= name in _shadow_only(speech, shadows)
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
