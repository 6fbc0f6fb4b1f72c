"""Planning the audit of an attribute: who takes part for each class, and on which side."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedasr.corpora.reading import NODES
from fedasr.corpora.utterances import Corpus, Group, Utterances
from fedasr.corpora.values import canonical
from fedasr.errors import InputError, Problems, Skipped, listing
from fedasr.options.audit import AuditConfig
from fedasr.planning.labels import Labeling, apply_filters, choose_labeling
from fedasr.planning.plan import CheckedUtterance, Plan, Sample, Selector, into_samples
from fedasr.planning.sources import Source
from fedasr.statistics import splits
from fedasr.storage.digests import digest, speaker_order

MIN_SPEAKERS_PER_CLASS = 2


@dataclass(frozen=True)
class LabeledCorpus:
    """This is a corpus after the filters, with the classes checked against it."""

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


def open_corpora(config: AuditConfig, source: Source) -> list[LabeledCorpus]:
    """The targets' corpus, then the shadows' if they have their own. Opens no audio."""
    corpus = source.corpus(config.corpus, config.columns)
    targets = label_corpus(corpus, config.where, config.attribute, config.classes)
    corpora = [targets]
    if spec := config.shadow_corpus:
        try:
            corpus = source.corpus(spec, config.columns)
            corpora.append(label_corpus(corpus, (), config.attribute, targets.labeling.classes))
        except InputError as error:
            raise InputError(*(f"Shadow corpus: {problem}" for problem in error.problems)) from None
    labeled = [(g.speaker, targets.labeling.label(g.attributes)) for g in targets.utterances.groups]
    _check_speakers(labeled, targets.labeling.classes, config, [])
    return corpora


def plan_attribute(
    config: AuditConfig, corpora: Sequence[LabeledCorpus], selector: Selector
) -> tuple[Plan, np.ndarray]:
    """The plan, and for each of its samples an index into the classes."""
    labeling, sides = corpora[0].labeling, []
    labels: list[int] = []
    unread = [skip for labeled in corpora for skip in labeled.corpus.skipped]
    for labeled in corpora:
        label_of = labeled.labeling.label
        groups = select_by_class(labeled, selector, config)
        shuffled = (
            sorted(g, key=lambda u: digest(config.seed, u.recording.digest)) for g in groups
        )
        sides.append(into_samples(shuffled, config.utterances, selector))
        skipped = [*unread, *selector.skips]
        classes = [(s.speaker, label_of(s.utterances[0].attributes)) for s in sides[-1]]
        _check_speakers(classes, labeling.classes, config, skipped)
        labels += [labeling.classes.index(label) for _, label in classes]
        speakers = (group[0].speaker for group in groups)
        selector.barred |= dict.fromkeys(speakers, "this speaker is a target, so not a shadow")

    samples = [sample for side in sides for sample in side]
    split = _split(config, labeling.classes, np.array(labels), samples, len(sides[0]))
    notes = [note for labeled in corpora for note in labeled.corpus.notes]
    return Plan(samples, split, skipped, notes, corpora[0].corpus.synthetic), np.array(labels)


def select_by_class(
    labeled: LabeledCorpus, selector: Selector, config: AuditConfig
) -> list[list[CheckedUtterance]]:
    """The utterances of each speaker and class, within the config's caps."""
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

    caps: dict[str | None, int | None] = dict.fromkeys(labeling.classes, config.max_per_class)
    if config.shadows_per_class:
        caps |= dict.fromkeys(_shadow_only(config), config.shadows_per_class)
    groups = []
    taken: Counter[str | None] = Counter()
    for speaker in speaker_order(candidates, config.seed):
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
        groups += [_capped(group, config) for group in by_class.values()]
    return groups


def _capped(spoken: list[CheckedUtterance], config: AuditConfig) -> list[CheckedUtterance]:
    """Taking the longest clips picks for slow speech, and lets the duration tell the class."""

    def by_length(u: CheckedUtterance) -> tuple[float, str]:
        return -u.recording.seconds, u.recording.digest

    shuffled = sorted(spoken, key=lambda u: digest(config.seed, u.recording.digest))
    order = sorted(spoken, key=by_length) if config.longest else shuffled
    return sorted(order[: config.max_per_speaker], key=by_length)


def check_split_options(config: AuditConfig, cohort: int) -> None:
    problems = Problems()
    if (config.shadows_per_class or config.shadow_only) and config.split != "holdout":
        problems.add("shadows-per-class and shadow-only need split=holdout.")
    if config.changed("folds") and (config.split != "kfold" or config.shadow_corpus):
        problems.add("folds needs split=kfold, and no shadow corpus. Leave it out.")
    if config.changed("holdout") and (config.split != "holdout" or config.shadows_per_class):
        problems.add("holdout needs split=holdout, and no shadows-per-class. Leave it out.")
    if config.shadow_corpus and config.split != "kfold":
        problems.add("With a shadow corpus there is nothing to split: leave split out.")
    if cohort > 1 and config.split == "loso":
        problems.add("A cohort needs several target speakers, so it cannot go with split=loso.")
    if config.corpus == NODES and (cohort > 1 or config.shadow_corpus):
        problems.add(f"The corpus {NODES} goes with neither a cohort nor a shadow corpus.")
    problems.raise_any()


def _split(
    config: AuditConfig,
    classes: Sequence[str],
    labels: np.ndarray,
    samples: Sequence[Sample],
    n_targets: int,
) -> splits.Split:
    speakers = np.array([sample.speaker for sample in samples])
    if config.shadow_corpus:
        return splits.given_sides(speakers, np.arange(len(samples)) < n_targets)
    if config.split == "loso":
        return splits.leave_one_speaker_out(speakers)
    if config.split == "kfold":
        return splits.k_fold(labels, speakers, config.folds, config.seed)
    shadow_only = [classes.index(name) for name in _shadow_only(config)]
    return splits.hold_out(
        labels, speakers, config.holdout, config.seed, config.shadows_per_class, shadow_only
    )


def _shadow_only(config: AuditConfig) -> list[str]:
    return [canonical(config.attribute, name) for name in config.shadow_only]


def _check_speakers(
    labeled: Sequence[tuple[str, str | None]],
    classes: Sequence[str],
    config: AuditConfig,
    skipped: Sequence[Skipped],
) -> None:
    problems = Problems()
    for name in set(_shadow_only(config)) - set(classes):
        problems.add(f"shadow-only names {name!r}, which is not among: {listing(classes)}.")
    counts = {name: len({s for s, label in labeled if label == name}) for name in classes}
    for name, count in counts.items():
        needed = max(MIN_SPEAKERS_PER_CLASS, (config.shadows_per_class or 0) + 1)
        needed -= name in _shadow_only(config)
        if (count := min(count, config.max_per_class or count)) < needed:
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
