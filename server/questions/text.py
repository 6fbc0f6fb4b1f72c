"""What was said? Attacks hand in words, or evidence for each label."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from fedasr.capture import Capture
from fedasr.corpora.values import tidy
from fedasr.errors import InputError, UnusableUtterance, failing_as, listing
from fedasr.models.model import Model
from fedasr.options.audit import FOR_ATTRIBUTES, FOR_SHADOWS
from fedasr.options.base import Speech
from fedasr.planning.plan import Plan, Truth
from fedasr.planning.sources import Source
from fedasr.planning.speakers import filtered_corpus, plan_targets, read_speakers
from fedasr.progress import Progress
from fedasr.reasons import because
from fedasr.report.tables import Table
from fedasr.results.questions import TextResult
from fedasr.statistics.matching import pick_among_sentences
from fedasr.statistics.verdict import ADAPTIVE
from fedasr.statistics.wer import count_errors, words_of
from server.questions.question import Answer, Planner, Question
from server.questions.selection import Selection

_EXAMPLES = 5


@dataclass(frozen=True)
class TextQuestion(Question):
    family = "text"
    unused_options = FOR_ATTRIBUTES + FOR_SHADOWS
    learns_from_shadows, needs_model = False, True

    @staticmethod
    def planner(speech: Speech, source: Source) -> Planner:
        return partial(plan_targets, speech, filtered_corpus(speech, source), updates=2)

    @staticmethod
    def read_truth(table: Speech, capture: Capture) -> Truth:
        if not table.corpus:
            raise InputError("Give --labels, with the columns speaker and text.")
        return read_speakers(table)

    def answer(self, seen: Selection, progress: Progress) -> Answer:
        assert self.model
        plan, ids = seen.plan, list(seen.positions)
        # A plan's samples say the same in each round, so their evidence adds up.
        rounds = list(seen.whole_rounds().values()) if plan else [seen.rows]
        senders = [ids[sender] for sender, _ in rounds[0]]
        speakers = seen.speakers[[sender for sender, _ in rounds[0]]].tolist()
        texts = _Texts(self.model, seen.truth, senders)
        matches: dict[str, Any] = defaultdict(float)
        read = [""] * len(senders)
        for rows in reversed(rounds):
            for name, found in self.read_off(seen, [key for _, key in rows]).items():
                if name == "reading":
                    read = [tidy(self.model.text_of(choices)) for choices in found]
                    matches[name] += texts.match_words(read)
                else:
                    matches[name] += texts.match_labels(found)
        if texts.is_choice:
            seen.caveats.append(because("several-sentences"))
        if numbers := seen.numbers(seen.rows):
            seen.caveats.append(because("unread-metrics", names=listing(numbers)))
        evidence = seen.evidence
        if texts.have_sentences_in_common():
            evidence = evidence.doubting(because("shared-sentences"))
        scores = pick_among_sentences(
            {name: texts.best_of_each(scores) for name, scores in matches.items()},
            speakers,
            texts.names,
            (self.permutations, self.seed),
            evidence,
            seen.bound(),
        )
        said = texts.nearest(read)
        result = seen.result(
            TextResult,
            {ADAPTIVE: scores},
            **_reading(texts, speakers, said, read),
            attribute="text",
            n_targets=len(senders),
            n_speakers=len(set(speakers)),
            top1=max(scores.values(), key=lambda each: each.rank).top1,
            candidates=len(set(texts.names)),
        )
        paths = [seen.source(*row) for row in rounds[0]]
        table = list(zip(paths, speakers, said, read, strict=True))
        return Answer(result, Table(["path", "speaker", "said", "read"], table))


class _Texts:
    """These are the texts that each update may be of.

    A plan knows the one. A user's table has a speaker's sentences, of which an update may be of any
    one, or of all.
    """

    def __init__(self, model: Model, truth: Truth, senders: Sequence[str]) -> None:
        self.model, self._options = model, list[Sequence[str]]()
        self._words = cache(partial(words_of, language=model.language))
        spans, names, self._sentences = {}, {}, {}
        for sender in dict.fromkeys(senders):
            own, start = truth.texts[sender], len(self._options)
            if not isinstance(truth, Plan) and len(set(own)) > 1:
                self._options += [[sentence] for sentence in dict.fromkeys(own)]
            self._options.append(own if isinstance(truth, Plan) else list(dict.fromkeys(own)))
            spans[sender] = range(start, len(self._options))
            words = sorted(self._words(" ".join(self._options[i])) for i in spans[sender])
            names[sender] = "\n".join(words)
            self._sentences[names[sender]] = set(map(self._words, own))
        self._spans = [spans[sender] for sender in senders]
        self.names = [names[sender] for sender in senders]
        """They are equal for updates that may be of the same texts."""
        self.is_choice = len(self._options) > len(spans)

    def match_words(self, read: Sequence[str], said: Sequence[str] = ()) -> np.ndarray:
        """(update, text): the F1 of the words that were read, as sets."""
        said = said or [" ".join(option) for option in self._options]
        vectorizer = CountVectorizer(analyzer=str.split, binary=True)
        words = vectorizer.fit_transform([*map(self._words, [*read, *said]), "-"])
        ours, theirs = words[: len(read)], words[len(read) : -1]
        sizes = np.asarray(ours.sum(1) + theirs.sum(1).T)
        return 2 * (ours @ theirs.T).toarray() / sizes.clip(min=1)

    def match_labels(self, evidence: np.ndarray) -> np.ndarray:
        """(update, text): how far the evidence leans toward what sets a text apart."""
        bags = [set().union(*map(self._labels, option)) for option in self._options]
        labels = sorted(set().union(*bags))
        if evidence.shape[1] <= labels[-1]:
            return np.zeros((len(evidence), len(bags)))
        traits = np.array([[label in bag for label in labels] for bag in bags], float)
        traits -= traits.mean(0)
        traits /= np.linalg.norm(traits, axis=1, keepdims=True).clip(min=1e-9)
        evidence = evidence[:, labels].astype(float)
        return (evidence - evidence.mean(1, keepdims=True)) @ traits.T

    def best_of_each(self, matches: np.ndarray) -> np.ndarray:
        """(update, update): a wrong sender gets the same choice among its texts as the right."""
        return np.stack([matches[:, span].max(1) for span in self._spans], axis=1)

    def nearest(self, read: Sequence[str]) -> list[str]:
        """For each update, the one of its own texts that these words match best."""
        rows = zip(self.match_words(read), self._spans, strict=True)
        return [" ".join(self._options[span[row[span].argmax()]]) for row, span in rows]

    def have_sentences_in_common(self) -> bool:
        """A perfect reading of one sentence would then fit a wrong text as well as the right."""
        sentences = self._sentences.values()
        return sum(map(len, sentences)) > len(set().union(*sentences))

    def _labels(self, text: str) -> set[int]:
        with failing_as("A text of the table cannot be scored", UnusableUtterance):
            return set(self.model.labels(text, seconds=1e4))


def _reading(
    texts: _Texts, speakers: list[str], said: Sequence[str], read: Sequence[str]
) -> dict[str, Any]:
    language = texts.model.language
    errors = count_errors(speakers, said, read, language)
    # Without the update, a server's best guess is the most typical sentence of the others.
    others = np.array(speakers)[:, None] != np.array(speakers)
    typical = texts.match_words(said, said) * others
    guessed = [said[guess] for guess in (others * (typical.sum(0) - typical + 1e-9)).argmax(1)]
    meant = texts.nearest(guessed)
    ranked = np.argsort(np.divide(errors.errors, np.maximum(errors.words, 1)), kind="stable")
    shown = ranked[np.linspace(0, len(ranked) - 1, _EXAMPLES).astype(int)] if any(read) else []
    return {
        "wer": errors.rate,
        "wer_ci95": errors.interval(),
        "metric": errors.metric,
        "word_f1": texts.match_words(read, said).diagonal().mean(),
        "guess_wer": min(count_errors(speakers, meant, guessed, language).rate, 1),
        "guess_word_f1": texts.match_words(guessed, meant).diagonal().mean(),
        "examples": [(said[i], read[i]) for i in dict.fromkeys(shown)],
    }
