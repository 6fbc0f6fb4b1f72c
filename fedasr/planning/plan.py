"""The plan of an audit: its samples and their split, fixed before any training."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedasr.config import AuditConfig
from fedasr.corpora.catalog import NODES
from fedasr.corpora.records import Corpus, Skipped, Utterance
from fedasr.corpora.values import canonical
from fedasr.digests import digest
from fedasr.errors import InputError, Problems, listing
from fedasr.models.family import Family
from fedasr.models.provenance import read_provenance
from fedasr.planning import splits
from fedasr.planning.labels import Labeling, apply_filters, choose_labeling
from fedasr.planning.selection import Clip, Selector
from fedasr.planning.sources import Source

MIN_SPEAKERS_PER_CLASS = 2


@dataclass(frozen=True)
class Sample:
    """What one speaker trains on for one update."""

    clips: tuple[Clip, ...]

    @property
    def speaker(self) -> str:
        return self.clips[0].utterance.speaker

    @property
    def label(self) -> str:
        return self.clips[0].label

    @property
    def content(self) -> list[tuple[str, str]]:
        return [(clip.recording.digest, clip.utterance.text) for clip in self.clips]


@dataclass(frozen=True)
class Plan:
    labeling: Labeling
    samples: list[Sample]
    design: splits.Design
    skipped: list[Skipped]
    notes: list[str]
    synthetic: bool

    @property
    def classes(self) -> tuple[str, ...]:
        return self.labeling.classes


@dataclass(frozen=True)
class Pool:
    """A corpus after the filters, with the classes checked against it."""

    corpus: Corpus
    utterances: list[Utterance]
    labeling: Labeling


def open_pool(corpus: Corpus, where: Sequence[str], attribute: str, classes: Sequence[str]) -> Pool:
    problems = Problems()
    utterances = corpus.utterances
    with problems.gather():
        utterances = apply_filters(utterances, where)
    with problems.gather():
        labeling = choose_labeling([u.attributes for u in utterances], attribute, classes)
    problems.raise_any()
    return Pool(corpus, utterances, labeling)


def open_pools(config: AuditConfig, source: Source) -> list[Pool]:
    """The targets' pool, then the shadows' if they have their own. Opens no audio and no model."""
    corpus = source.corpus(config.corpus, config.columns)
    pool = open_pool(corpus, config.where, config.attribute, config.classes)
    pools = [pool]
    if spec := config.shadow_corpus:
        try:
            corpus = source.corpus(spec, config.columns)
            pools.append(open_pool(corpus, (), config.attribute, pool.labeling.classes))
        except InputError as error:
            raise InputError(*(f"Shadow corpus: {problem}" for problem in error.problems)) from None
    labeled = [(u.speaker, pool.labeling.label(u.attributes)) for u in pool.utterances]
    _check_speakers(labeled, pool.labeling.classes, config, [])
    return pools


def make_plan(config: AuditConfig, pools: Sequence[Pool], family: Family, source: Source) -> Plan:
    classes = pools[0].labeling.classes
    selector = Selector(family, config.seed, config.max_per_class, config.max_per_speaker, source)
    if config.shadows_per_class:
        selector.caps = dict.fromkeys(_shadow_only(config), config.shadows_per_class)
    if provenance := read_provenance(config.model):
        selector.bar(provenance)

    sides = []
    for pool in pools:
        clips = selector.select(pool.utterances, pool.labeling)
        sides.append(_samples(clips, config, selector.skipped))
        _check_speakers(
            [(s.speaker, s.label) for s in sides[-1]], classes, config, selector.skipped
        )
        speakers = (clip.utterance.speaker for clip in clips)
        selector.barred |= dict.fromkeys(speakers, "this speaker is a target, so not a shadow")

    samples = [sample for side in sides for sample in side]
    design = _split(config, classes, samples, len(sides[0]))
    _check_design(design, config)
    return Plan(
        labeling=pools[0].labeling,
        samples=samples,
        design=design,
        skipped=[skip for pool in pools for skip in pool.corpus.skipped] + selector.skipped,
        notes=[note for pool in pools for note in pool.corpus.notes],
        synthetic=any(pool.corpus.synthetic for pool in pools),
    )


def check_split_options(config: AuditConfig) -> None:
    problems = Problems()
    if (config.shadows_per_class or config.shadow_only) and config.split != "holdout":
        problems.add("shadows-per-class and shadow-only need split=holdout.")
    if config.shadow_corpus and config.split != "kfold":
        problems.add("With a shadow corpus there is nothing to split: leave split out.")
    if config.cohort > 1 and config.split == "loso":
        problems.add("A cohort needs several target speakers, so it cannot go with split=loso.")
    if config.corpus == NODES and (config.cohort > 1 or config.shadow_corpus):
        problems.add(f"The corpus {NODES} goes with neither a cohort nor a shadow corpus.")
    if 0 < config.steps < config.utterances:
        problems.add(f"A step takes one utterance, so steps must be at least {config.utterances}.")
    problems.raise_any()


def _samples(clips: Sequence[Clip], config: AuditConfig, skipped: list[Skipped]) -> list[Sample]:
    """In an order that follows from content alone."""
    groups = defaultdict(list)
    for clip in sorted(clips, key=lambda clip: digest(config.seed, clip.recording.digest)):
        groups[clip.utterance.speaker, clip.label].append(clip)
    samples, size = [], config.utterances
    for group in groups.values():
        whole = len(group) - len(group) % size
        samples += [Sample(tuple(group[i : i + size])) for i in range(0, whole, size)]
        reason = f"left over, as an update takes {size} utterances"
        skipped += [Skipped(str(clip.utterance.path), reason, clip.label) for clip in group[whole:]]
    return sorted(samples, key=lambda sample: digest(sample.content))


def _split(
    config: AuditConfig, classes: Sequence[str], samples: Sequence[Sample], n_targets: int
) -> splits.Design:
    labels = np.array([classes.index(sample.label) for sample in samples])
    speakers = np.array([sample.speaker for sample in samples])
    if config.shadow_corpus:
        return splits.given_sides(labels, speakers, np.arange(len(samples)) < n_targets)
    if config.split == "loso":
        return splits.leave_one_speaker_out(labels, speakers)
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


def _check_design(design: splits.Design, config: AuditConfig) -> None:
    if lacking := design.flaw():
        raise InputError(f"Too few speakers for this split: {lacking}.")
    smallest = min(len(set(design.speakers[design.blocks == b])) for b in set(design.blocks))
    # A cohort as large as its stratified fold would have the same makeup every time.
    if config.cohort > max(smallest // 2, 1):
        raise InputError(
            f"A cohort of {config.cohort} needs {2 * config.cohort} speakers in each fold, and the "
            f"smallest has {smallest}. Use fewer folds or a smaller cohort."
        )
