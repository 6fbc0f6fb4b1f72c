"""The question of what was said: how it is put, and how what was read is scored."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from fedasr.corpora.values import tidy
from fedasr.errors import InputError, UnusableUtterance
from fedasr.models.families import open_model
from fedasr.models.model import Model
from fedasr.options.audit import FOR_ATTRIBUTES, FOR_SHADOWS, AuditConfig
from fedasr.planning.plan import Plan, Selector
from fedasr.planning.sources import Source
from fedasr.planning.speakers import NO_GENDER, described, filtered_corpus, plan_targets
from fedasr.report.tables import Table
from fedasr.results.text import TextResult
from fedasr.statistics.matching import pick_among_sentences
from fedasr.statistics.scores import ADAPTIVE
from fedasr.statistics.splits import Observations, Split, everyone_a_target
from fedasr.statistics.wer import count_errors, words_of
from server.questions.evidence import Evidence
from server.questions.question import Answer, Planner, Posed, Question, Replies

_EXAMPLES = 5
_SEVERAL_ROWS = "the table does not say which of a speaker's sentences each update was of"
_SHARED = "the texts that it had to choose between have sentences in common"


@dataclass(frozen=True)
class TextQuestion(Question):
    """This question asks what was said.

    It alone holds the transcripts. Attacks hand it words, or evidence for each label.
    """

    attacks = "text"
    unused_options = FOR_ATTRIBUTES + FOR_SHADOWS
    learns_from_shadows, needs_model = False, True

    split: Split
    texts: Sequence[Sequence[str]]
    """Of each sample's utterances."""
    model: Model
    permutations: int
    seed: int

    @classmethod
    def planner(cls, config: AuditConfig, source: Source) -> Planner:
        corpus = filtered_corpus(config, source)

        def plan(selector: Selector) -> tuple[Plan, Question]:
            plan, _ = plan_targets(config, corpus, selector, updates=2)
            texts = [[u.text for u in sample.utterances] for sample in plan.samples]
            return plan, cls(plan.split, texts, selector.model, config.permutations, config.seed)

        return plan

    @classmethod
    def of_capture(cls, config: AuditConfig, labels: Path | None, replies: Replies) -> Posed:
        """Each update is a sample, and is taken to be of all of its speaker's rows."""
        if not labels:
            raise InputError("Give --labels, with the columns speaker and text.")
        rows, left_out = described(labels, config)
        genders = {row.speaker: row.attributes.get("gender", NO_GENDER) for row in rows}
        speakers = replies.choose(genders, left_out)
        model, texts = open_model(config.model, config.language), defaultdict(list)
        for row in rows:
            try:
                model.labels(row.text, seconds=1e4)
            except UnusableUtterance as error:
                raise InputError(f"{row.path}, speaker {row.speaker!r}: {error}.") from error
            texts[row.speaker].append(row.text)
        updates = [(speakers.ids[s], key) for some in speakers.rounds.values() for s, key in some]
        ids, keys = map(list, zip(*updates, strict=True))
        said = [texts[speaker] for speaker in ids]
        split = everyone_a_target(np.array(ids))
        question = cls(split, said, model, config.permutations, config.seed)
        doubts = [_SEVERAL_ROWS] * any(len(set(own)) > 1 for own in said)
        return Posed(question, [Observations(list(enumerate(keys)), [])], keys, doubts=doubts)

    @cached_property
    def said(self) -> list[str]:
        """By each target."""
        return [" ".join(self.texts[sample]) for sample in self.split.targets]

    def without(self, failures: Mapping[int, str]) -> "TextQuestion":
        return replace(self, split=self.split.without(list(failures)))

    def working_bytes(self, attacks: int, featurizers: int, layers: int, copies: int) -> int:
        return 64 * len(self.split.targets) ** 2

    def answer(self, evidence: Evidence) -> Answer:
        """Evidence adds up over the rounds. The text that is shown is that of the first."""
        circumstances, targets = evidence.circumstances, self.split.targets.tolist()
        matches: dict[str, Any] = defaultdict(float)
        read: list[str] = []
        for readings in evidence.adversary.read(targets):
            for name, rows in readings.items():
                if name == "reading":
                    words = [tidy(self.model.text_of(choices)) for choices in rows]
                    matches[name] += self.match_words(words)
                    read = read or words
                else:
                    matches[name] += self.match_labels(rows)
        read = read or [""] * len(targets)
        scores = pick_among_sentences(
            matches,
            self._speakers,
            self._sentences,
            (self.permutations, self.seed),
            [*circumstances.doubts, *[_SHARED] * self._have_sentences_in_common()],
            circumstances.bound,
        )
        result = TextResult.of(
            circumstances,
            {ADAPTIVE: scores},
            **self.score_reading(read),
            attribute="text",
            chance=self.chance,
            n_targets=len(targets),
            n_speakers=len(set(self._speakers)),
            top1=max(scores.values(), key=lambda each: each.rank).top1,
            candidates=len(set(self._sentences)),
        )
        paths = [evidence.sources[sample] for sample in targets]
        rows = zip(paths, self._speakers, self.said, read, strict=True)
        return Answer(result, Table(["path", "speaker", "said", "read"], list(rows)))

    def match_words(self, read: Sequence[str]) -> np.ndarray:
        """(target, sentence): the F1 of the words that were read, as sets."""
        vectorizer = CountVectorizer(analyzer=str.split, binary=True)
        words = vectorizer.fit_transform([*map(self._words, read), *self._sentences, "-"])
        ours, theirs = words[: len(read)], words[len(read) : -1]
        sizes = np.asarray(ours.sum(1) + theirs.sum(1).T)
        return 2 * (ours @ theirs.T).toarray() / sizes.clip(min=1)

    def match_labels(self, evidence: np.ndarray) -> np.ndarray:
        """(target, sentence): how far the evidence leans toward what sets a sentence apart."""
        bags = [
            {label for text in self.texts[sample] for label in self.model.labels(text, 1e4)}
            for sample in self.split.targets
        ]
        labels = sorted(set().union(*bags))
        if evidence.shape[1] <= labels[-1]:
            return np.zeros((len(evidence), len(bags)))
        traits = np.array([[label in bag for label in labels] for bag in bags], float)
        traits -= traits.mean(0)
        traits /= np.linalg.norm(traits, axis=1, keepdims=True).clip(min=1e-9)
        evidence = evidence[:, labels].astype(float)
        return (evidence - evidence.mean(1, keepdims=True)) @ traits.T

    def score_reading(self, read: Sequence[str]) -> dict[str, Any]:
        """The fields of a `TextResult` that set what was read against what was said."""
        errors = count_errors(self._speakers, self.said, read, self.model.language)
        f1 = self.match_words(read).diagonal()
        # Without the update, a server's best guess is the most typical sentence of the others.
        others = np.array(self._speakers)[:, None] != np.array(self._speakers)
        typical = self.match_words(self.said) * others
        guesses = (others * (typical.sum(0) - typical + 1e-9)).argmax(1)
        guessed = [self.said[guess] for guess in guesses]
        guess_wer = count_errors(self._speakers, self.said, guessed, self.model.language).rate
        ranked = np.argsort(np.divide(errors.errors, np.maximum(errors.words, 1)), kind="stable")
        shown = ranked[np.linspace(0, len(ranked) - 1, _EXAMPLES).astype(int)]
        return {
            "wer": errors.rate,
            "wer_ci95": errors.interval(),
            "metric": errors.metric,
            "word_f1": f1.mean(),
            "guess_wer": min(guess_wer, 1),
            "guess_word_f1": typical[np.arange(len(f1)), guesses].mean(),
            "examples": [(self.said[i], read[i]) for i in dict.fromkeys(shown)]
            if any(read)
            else [],
        }

    @cached_property
    def _speakers(self) -> list[str]:
        return self.split.speakers[self.split.targets].tolist()

    @cached_property
    def _sentences(self) -> list[str]:
        return list(map(self._words, self.said))

    def _have_sentences_in_common(self) -> bool:
        """A perfect reading of one sentence would then fit a wrong text as well as the right."""
        parts = ({*map(self._words, self.texts[sample])} for sample in self.split.targets)
        texts = dict(zip(self._sentences, parts, strict=True)).values()
        return sum(map(len, texts)) > len(set().union(*texts))

    def _words(self, text: str) -> str:
        return words_of(text, self.model.language)
