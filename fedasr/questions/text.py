"""The question of what was said: can the server read it, or pick it out of a list?"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from fedasr.errors import AuditError
from fedasr.models.model import Model
from fedasr.report.tables import Table
from fedasr.results.findings import PickResult
from fedasr.statistics.matching import Matcher, judge_matchers, share_beaten, shuffles, top1
from fedasr.statistics.metrics import interval
from fedasr.statistics.splits import Fold, Split
from fedasr.statistics.wer import count_errors, words_of

_EXAMPLES = 5


@dataclass(frozen=True)
class TextQuestion:
    """It alone holds the transcripts. Attacks hand it words, or evidence for each label."""

    split: Split
    texts: Sequence[Sequence[str]]
    """Of each sample's utterances."""
    model: Model
    permutations: int
    seed: int

    chance = 0.5

    @classmethod
    def of(
        cls,
        speakers: Sequence[str],
        texts: Sequence[Sequence[str]],
        model: Model,
        permutations: int,
        seed: int,
    ) -> "TextQuestion":
        """Nothing is fitted. All count as shadows only so that the ceiling has clean updates."""
        everyone = np.arange(len(speakers))
        split = Split(np.array(speakers), (Fold(everyone, everyone),), 0 * everyone)
        return cls(split, texts, model, permutations, seed)

    @cached_property
    def said(self) -> list[str]:
        """By each target."""
        return [" ".join(self.texts[sample]) for sample in self.split.targets]

    @property
    def candidates(self) -> int:
        return len(set(self._sentences))

    def group_of(self, sample: int) -> None:
        return None

    def without(self, failures: Mapping[int, str]) -> "TextQuestion":
        if not (split := self.split.without(list(failures))).folds:
            raise AuditError(f"Every client failed. The first: {next(iter(failures.values()))}.")
        return replace(self, split=split)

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

    def answer(
        self, matches: Mapping[str, np.ndarray], doubts: Sequence[str], bound: float | None = None
    ) -> dict[str, PickResult]:
        """Under the null, speakers with equally many samples trade their transcripts."""
        samples, by_count = defaultdict(list), defaultdict(list)
        for position, speaker in enumerate(self._speakers):
            samples[speaker].append(position)
        for positions in samples.values():
            by_count[len(positions)].append(positions)
        sentences = np.array(self._sentences)
        firsts = np.unique(sentences, return_index=True)[1]
        wrong = (sentences[:, None] != sentences) & np.isin(np.arange(len(sentences)), firsts)
        matchers, picked = {}, {}
        for name, scores in matches.items():
            scores = scores.round(9)
            # A sentence's share includes its tie with itself, which this takes out.
            shares = np.array([share_beaten(row, row[firsts]) for row in scores])
            wins = 0.5 + (shares - 0.5) * len(firsts) / max(len(firsts) - 1, 1)
            causes = [] if scores.any() else ["it finds nothing to read in these updates"]
            causes = causes if len(firsts) > 1 else ["everyone says the same text"]
            matchers[name] = Matcher(wins, float(wins.diagonal().mean()), [*causes, *doubts])
            picked[name] = float(top1(scores, wrong).mean())
        groups = [np.array(group) for group in by_count.values()]
        columns = shuffles(groups, len(sentences), self.permutations, self.seed)
        judged = judge_matchers(matchers, columns, len(samples), bound)
        return {
            name: PickResult(**judged[name], top1=rate, top1_ci95=interval(rate, len(samples)))
            for name, rate in picked.items()
        }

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

    def predictions(self, sources: Sequence[str], read: Sequence[str]) -> Table:
        paths = [sources[sample] for sample in self.split.targets]
        rows = zip(paths, self._speakers, self.said, read, strict=True)
        return Table(["path", "speaker", "said", "read"], list(rows))

    @cached_property
    def _speakers(self) -> list[str]:
        return self.split.speakers[self.split.targets].tolist()

    @cached_property
    def _sentences(self) -> list[str]:
        return list(map(self._words, self.said))

    def _words(self, text: str) -> str:
        return words_of(text, self.model.language)
