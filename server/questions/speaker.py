"""The question of who spoke: how it is put, and how the attacks' links are scored."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from sklearn.metrics import roc_curve
from sklearn.preprocessing import MultiLabelBinarizer

from fedasr.corpora.utterances import Corpus
from fedasr.errors import AuditError, InputError, Skipped, counted
from fedasr.options.audit import FOR_ATTRIBUTES, AuditConfig
from fedasr.planning import speakers as picking
from fedasr.planning.plan import Plan, Selector, into_samples
from fedasr.planning.sources import Source
from fedasr.planning.speakers import LEAST_PAIRS, NO_GENDER
from fedasr.report.tables import Table
from fedasr.results.speaker import SpeakerResult
from fedasr.statistics.matching import Matcher, judge_matchers, share_beaten, shuffles, top1
from fedasr.statistics.metrics import interval
from fedasr.statistics.scores import LinkResult
from fedasr.statistics.splits import Fold, Observations, Split
from fedasr.storage.digests import speaker_order
from server.questions.baselines import baseline_features
from server.questions.evidence import Evidence
from server.questions.question import Answer, Planner, Posed, Question, Replies

Links = Sequence[np.ndarray]
"""For each fold, how alike its targets are: (target, target)."""

_Name = TypeVar("_Name")
_FALSE_LINKS = 0.01
_SAME_SPEECH = (
    "If a client trained on the same speech twice, or always through one microphone, that may be "
    "what is linked."
)
_SENT_OTHERWISE = "only speakers whose last updates started from the same weights were compared"


@dataclass(frozen=True)
class SpeakerQuestion(Question):
    """This question asks whether two updates are one speaker's.

    It alone knows which targets are one speaker's. Each speaker has two samples.
    """

    attacks = "speaker"
    unused_options = FOR_ATTRIBUTES
    rounds_needed = 2

    split: Split
    pairs: np.ndarray
    """For each speaker, the first sample and the second."""
    genders: np.ndarray
    """Of each sample, or "" where it is not known. Only speakers of one gender are compared."""
    contents: Sequence[Sequence[str]]
    """Of each sample's utterances, such as their texts. Samples that share one are not compared."""
    permutations: int
    seed: int
    uploads: np.ndarray | None = None
    """Nor are those that reached the server in one sum."""
    starts: np.ndarray | None = None
    """The weights that each sample started from. Only second samples of the same are compared."""
    may_be_the_room: bool = False

    @classmethod
    def planner(cls, config: AuditConfig, source: Source) -> Planner:
        return partial(_plan, config, picking.filtered_corpus(config, source))

    @classmethod
    def of_capture(cls, config: AuditConfig, labels: Path | None, replies: Replies) -> Posed:
        """Each speaker's first round is set against its last. `labels` may give genders."""
        config.refuse("max_per_speaker", *([] if labels else ["where", "columns"]))
        rows, left_out = picking.described(labels, config) if labels else ([], set())
        genders = {row.speaker: row.attributes.get("gender", NO_GENDER) for row in rows}
        speakers = replies.choose(dict.fromkeys(replies.ids, NO_GENDER) | genders, left_out)
        keys: dict[int, dict[int, str]] = defaultdict(dict)
        for number, pairs in speakers.rounds.items():
            for speaker, key in pairs:
                keys[speaker][number] = key
        samples = [(s, end(own)) for s, own in keys.items() if len(own) > 1 for end in (min, max)]
        if len(samples) < 2 * LEAST_PAIRS:
            raise InputError(
                f"Who spoke takes {LEAST_PAIRS} speakers who replied in two rounds, and the "
                f"capture has {len(samples) // 2}."
            )
        question = cls.of(
            [speakers.ids[speaker] for speaker, _ in samples],
            [speakers.labels[speaker] for speaker, _ in samples],
            [[f"round {number:09}"] for _, number in samples],
            config,
        )
        alone = (speakers.ids[speaker] for speaker, own in keys.items() if len(own) < 2)
        skipped = [Skipped(speaker, "it replied in one round only") for speaker in alone]
        sources = [keys[speaker][number] for speaker, number in samples]
        # Updates from like weights look alike, whoever spoke.
        starts = np.array([speakers.starts[key] for key in sources])
        if (question := replace(question, starts=starts)).flaw():
            raise InputError(
                "Who spoke cannot be asked: too few speakers were sent the same weights in their "
                "last round. The weights would link their updates, whoever spoke."
            )
        doubts = [_SENT_OTHERWISE] * (len(set(starts[question.pairs[:, 1]])) > 1)
        seen = list(enumerate(sources))
        observations = [Observations(seen, [seen])]
        return Posed(question, observations, sources, skipped, [_SAME_SPEECH], doubts)

    @classmethod
    def of(
        cls,
        speakers: Sequence[str],
        genders: Sequence[str],
        contents: Sequence[Sequence[str]],
        config: AuditConfig,
    ) -> "SpeakerQuestion":
        """Each half of the speakers serves as the other half's shadows."""
        samples = defaultdict(list)
        for sample, speaker in enumerate(speakers):
            samples[speaker].append(sample)
        order = sorted(speaker_order(samples, config.seed), key=lambda s: genders[samples[s][0]])
        # Which comes first follows the content, so that all pairs are alike in it.
        pairs = np.array([sorted(samples[s], key=lambda i: " ".join(contents[i])) for s in order])
        blocks = np.zeros(len(speakers), int)
        blocks[pairs[1::2]] = 1
        sides = [np.flatnonzero(blocks == half) for half in (0, 1)]
        split = Split(np.array(speakers), (Fold(*sides[::-1]), Fold(*sides)), blocks)
        arrays = pairs, np.array(genders), contents
        question = cls(split, *arrays, config.permutations, config.seed)
        if flaw := question.flaw():
            raise InputError(f"Who spoke cannot be asked: {flaw}.")
        return question

    @property
    def folds(self) -> list[tuple[Fold, np.ndarray]]:
        """Each with the speakers of its shadows: all that an attack is told."""
        return [(fold, self.split.speakers[fold.shadows]) for fold in self.split.folds]

    @property
    def candidates(self) -> int:
        return round(1 + float(self._wrong.sum(1).mean()))

    def group_of(self, sample: int) -> str | None:
        return str(self.genders[sample]) or None

    def flaw(self) -> str | None:
        if len(self.split.folds) < 2 or not self._wrong.any():
            return "too few speakers of one gender are left to compare"
        return None

    def without(self, failures: Mapping[int, str]) -> "SpeakerQuestion":
        lost = np.isin(self.pairs, list(failures)).any(1)
        split = self.split.without(self.pairs[lost].flatten().tolist())
        left = replace(self, pairs=self.pairs[~lost], split=split)
        if failures and (flaw := left.flaw()):
            failed, cause = counted(len(failures), "client"), next(iter(failures.values()))
            raise AuditError(f"{failed} failed, and now {flaw}. The first: {cause}.")
        return left

    def working_bytes(self, attacks: int, featurizers: int, layers: int, copies: int) -> int:
        """A kernel for each fold, featurizer and layer, also of the other attacks, and a copy."""
        return 16 * (featurizers + 3) * layers * len(self.genders) ** 2

    def answer(self, evidence: Evidence) -> Answer:
        adversary, circumstances = evidence.adversary, evidence.circumstances
        uploads = [adversary.uploads.get(sample, "") for sample in range(len(self.genders))]
        asked, linked = replace(self, uploads=np.array(uploads)), adversary.link(self.folds)
        # An attack links in several forms, and the p-value allows for all of them.
        linkers = {
            (kind, name, form): links
            for kind in linked
            for name, by_fold in linked[kind].items()
            for form, links in enumerate(zip(*by_fold, strict=True))
        }
        scores = asked.score(linkers, circumstances.doubts, circumstances.bound)
        best = {key[:2]: key for key in sorted(scores, key=lambda key: scores[key].rank)}
        features = baseline_features(evidence)
        result = SpeakerResult.of(
            circumstances,
            {kind: {name: scores[best[kind, name]] for name in linked[kind]} for kind in linked},
            attribute="speaker",
            chance=self.chance,
            n_targets=self.pairs.size,
            n_speakers=len(self.pairs),
            candidates=asked.candidates,
            may_be_the_room=self.may_be_the_room,
            baselines={
                name: asked._best_form(adversary.link_plain(self.folds, features[name]))
                for name in ("duration", "audio")
                if features
            },
        )
        links = linkers[best[result.best.shadows, result.best_attack]]
        return Answer(result, asked._predictions(evidence.sources, links))

    def score(
        self, linkers: Mapping[_Name, Links], doubts: Sequence[str], bound: float | None = None
    ) -> dict[_Name, LinkResult]:
        """Under the null, speakers of one kind trade their second samples."""
        count, kinds = len(self.pairs), self._kinds
        groups = [np.flatnonzero(kinds == kind)[:, None] for kind in dict.fromkeys(kinds)]
        right, matchers, figures = self._scored.diagonal(), {}, {}
        for name, links in linkers.items():
            scores = self._by_pair(links)
            same, others = scores.diagonal()[right], scores[self._wrong]
            eer, linked = _error_rates(same, others)
            wins = np.where(self._scored, share_beaten(scores, scores[self._scored]), np.nan)
            empty = [] if np.ptp(scores[self._scored]) > 1e-9 else ["all updates look alike to it"]
            matchers[name] = Matcher(wins, 1 - eer, [*empty, *doubts])
            ranked = right & self._wrong.any(1)
            figures[name] = {"eer": eer, "linked": linked}
            figures[name]["top1"] = float(top1(scores, self._wrong)[ranked].mean())
        columns = shuffles(groups, count, self.permutations, self.seed)
        judged, speakers = judge_matchers(matchers, columns, int(right.sum()), bound), right.sum()
        return {
            name: LinkResult.model_validate(
                judged[name]
                | rates
                | {f"{k}_ci95": interval(v, speakers) for k, v in rates.items()}
            )
            for name, rates in figures.items()
        }

    def _best_form(self, by_fold: Sequence[np.ndarray]) -> LinkResult:
        scores = self.score(dict(enumerate(zip(*by_fold, strict=True))), [])
        return max(scores.values(), key=lambda each: each.rank)

    def _predictions(self, sources: Sequence[str], links: Links) -> Table:
        """For each speaker's first update, whose second one it looked most like."""
        scores = np.where(self._scored, self._by_pair(links), -np.inf)
        speakers = self.split.speakers[self.pairs[:, 0]].tolist()
        return Table(
            ["path", "speaker", "predicted", "score"],
            [
                [sources[first], speaker, speakers[row.argmax()], float(f"{row.max():.4g}")]
                for (first, _), speaker, row in zip(self.pairs, speakers, scores, strict=True)
                if np.isfinite(row).any()
            ],
        )

    def _by_pair(self, links: Links) -> np.ndarray:
        """Each speaker's first sample against each one's second."""
        scores = np.zeros((len(self.genders),) * 2)
        for fold, likeness in zip(self.split.folds, links, strict=True):
            scores[np.ix_(fold.targets, fold.targets)] = likeness
        return scores[np.ix_(*self.pairs.T)].round(9)

    @cached_property
    def _kinds(self) -> np.ndarray:
        """Speakers of one kind share their half, their gender and their second sample's start."""
        traits = [self.split.blocks, self.genders, *([] if self.starts is None else [self.starts])]
        return np.array([" ".join(str(each[i]) for each in traits) for i in self.pairs[:, 1]])

    @cached_property
    def _scored(self) -> np.ndarray:
        first, second = self.pairs.T
        said = MultiLabelBinarizer(sparse_output=True).fit_transform(self.contents)
        unlike = (said[first] @ said[second].T).toarray() == 0
        apart = True if self.uploads is None else self.uploads[first, None] != self.uploads[second]
        alike = self._kinds[:, None] == self._kinds
        # One who is alone of their kind has no rival, and might be linked by the kind alone.
        return alike & (alike.sum(1) > 1) & unlike & apart

    @property
    def _wrong(self) -> np.ndarray:
        return self._scored & ~np.eye(len(self.pairs), dtype=bool)


def _plan(config: AuditConfig, corpus: Corpus, selector: Selector) -> tuple[Plan, SpeakerQuestion]:
    if config.max_per_speaker and config.max_per_speaker < 2 * config.utterances:
        raise InputError(f"Who spoke takes {2 * config.utterances} utterances of each speaker.")
    content, note = picking.what_sets_apart(corpus.utterances)
    size = 2 * config.utterances
    groups = [
        group[:size] for group in picking.by_speaker(config, corpus, selector, content, least=size)
    ]
    if len(groups) < LEAST_PAIRS:
        raise InputError(
            f"Who spoke takes {LEAST_PAIRS} speakers with {size} different utterances each, "
            f"and the corpus has {len(groups)}."
        )
    samples = into_samples(groups, config.utterances, selector)
    question = SpeakerQuestion.of(
        [sample.speaker for sample in samples],
        [picking.gender_of(sample.utterances[0]) for sample in samples],
        [list(map(content, sample.utterances)) for sample in samples],
        config,
    )
    # RAVDESS was recorded in one studio.
    shares_room = corpus.synthetic or config.corpus.startswith("ravdess:")
    plan = picking.plan_of(samples, question.split, corpus, selector, [note] if note else [])
    return plan, replace(question, may_be_the_room=not shares_room)


def _error_rates(same: np.ndarray, others: np.ndarray) -> tuple[float, float]:
    """The equal error rate, and the share that is linked at few false links."""
    truth = np.arange(len(same) + len(others)) < len(same)
    false, true, _ = roc_curve(truth, np.concatenate([same, others]))
    return float(np.interp(1, false + true, false)), float(true[false <= _FALSE_LINKS].max())
