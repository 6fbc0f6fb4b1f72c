"""Who spoke: are two updates one speaker's?"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from attacks.linking import link_plain, link_updates
from fedasr.capture import Capture
from fedasr.errors import InputError, Skipped, listing
from fedasr.options.audit import FOR_ATTRIBUTES
from fedasr.options.base import Speech
from fedasr.planning import speakers as picking
from fedasr.planning.labels import speaker_key
from fedasr.planning.plan import Plan, Truth
from fedasr.planning.sources import Source
from fedasr.planning.speakers import LEAST_PAIRS, NO_GENDER, NOT_COMPARABLE
from fedasr.progress import Progress
from fedasr.reasons import because
from fedasr.report.tables import Table
from fedasr.results.questions import SpeakerResult
from fedasr.statistics.matching import Links, Pairs
from fedasr.statistics.splits import Observations, Rows
from fedasr.statistics.verdict import LinkResult
from server.questions.confounds import baseline_features
from server.questions.question import Answer, Planner, Question
from server.questions.selection import Selection


@dataclass(frozen=True)
class SpeakerQuestion(Question):
    family = "speaker"
    unused_options = FOR_ATTRIBUTES
    rounds_needed = 2

    @staticmethod
    def planner(speech: Speech, source: Source) -> Planner:
        return partial(picking.plan_pairs, speech, picking.filtered_corpus(speech, source))

    @staticmethod
    def read_truth(table: Speech, capture: Capture) -> Truth:
        truth = picking.read_speakers(table) if table.corpus else Truth(labels={})
        senders = (speaker_key(sender) for entry in capture.entries for sender in entry.senders)
        return replace(truth, labels={**dict.fromkeys(senders, NO_GENDER), **truth.labels})

    def answer(self, seen: Selection, progress: Progress) -> Answer:
        capture, plan, draws = seen.capture, seen.plan, (self.permutations, self.seed)
        if plan:
            rounds = seen.whole_rounds()
            pairs = self._planned(seen, plan, dict(next(iter(rounds.values()))))
            if numbers := seen.numbers(seen.rows):
                seen.doubts.append(because("unread", names=listing(numbers)))
        else:
            pairs, rows = self._first_and_last(seen)
            rounds = {1: list(enumerate(key for _, key in rows))}
            ranks = seen.numbers(rows)
            plain = {name: link_plain(column, pairs.folds) for name, column in ranks.items()}
            by_name = {name: [forms[0] for forms in by_fold] for name, by_fold in plain.items()}
            seen.doubt_telling_metrics(pairs.test(by_name, draws, seen.evidence) if plain else {})

        def link(rounds: Sequence[Observations]) -> dict[str, list[np.ndarray]]:
            return link_updates(self.attacks, rounds, capture.load, capture.layout, pairs.folds)

        def best_form(by_fold: Sequence[np.ndarray]) -> LinkResult:
            scores = pairs.test(dict(enumerate(zip(*by_fold, strict=True))), draws, evidence)
            return max(scores.values(), key=lambda each: each.rank)

        linked, evidence = seen.with_each_kind(rounds, link), seen.evidence
        # An attack links in several forms, and the p-value allows for all of them.
        linkers = {
            (kind, name, form): links
            for kind in linked
            for name, by_fold in linked[kind].items()
            for form, links in enumerate(zip(*by_fold, strict=True))
        }
        scores = pairs.test(linkers, draws, evidence, seen.bound())
        best = {key[:2]: key for key in sorted(scores, key=lambda key: scores[key].rank)}
        result = seen.result(
            SpeakerResult,
            {kind: {name: scores[best[kind, name]] for name in linked[kind]} for kind in linked},
            attribute="speaker",
            n_targets=pairs.samples.size,
            n_speakers=len(pairs.samples),
            candidates=pairs.candidates,
            may_be_the_room=bool(plan and not plan.shares_room),
            baselines={
                name: best_form(link_plain(values, pairs.folds))
                for name, values in baseline_features(plan).items()
                if name in ("duration", "audio")
            },
        )
        sources = [seen.source(sample, key) for sample, key in enumerate(pairs.updates.tolist())]
        links = linkers[best[result.best.shadows, result.best_attack]]
        return Answer(result, _predictions(pairs, sources, links))

    def _planned(self, seen: Selection, plan: Plan, firsts: dict[int, str]) -> Pairs:
        pairs = Pairs.of(seen.speakers.tolist(), seen.labels, plan.contents, self.seed)
        updates = np.array([firsts.get(sample, "") for sample in range(len(seen.labels))])
        absent = np.flatnonzero(updates == "").tolist()
        pairs = replace(pairs.without(absent), updates=updates, are_sums_random=True)
        if not pairs.can_be_compared:
            raise plan.left_too_few(NOT_COMPARABLE)
        return pairs

    def _first_and_last(self, seen: Selection) -> tuple[Pairs, Rows]:
        """Each sender's first round is set against its last. Also returns each sample's row."""
        speakers, genders, keys = seen.speakers.tolist(), seen.labels, defaultdict(list)
        for sender, key in seen.rows:
            keys[sender].append(key)
        rows = []
        for sender, own in keys.items():
            if seen.entries[own[0]].round < seen.entries[own[-1]].round:
                rows += [(sender, own[0]), (sender, own[-1])]
            else:
                seen.unused.append(Skipped(speakers[sender], "it replied in one round only"))
        if len(rows) < 2 * LEAST_PAIRS:
            raise InputError(
                f"Who spoke takes {LEAST_PAIRS} speakers who replied in two rounds, and the "
                f"capture has {len(rows) // 2}."
            )
        entries = [seen.entries[key] for _, key in rows]
        pairs = Pairs.of(
            [speakers[sender] for sender, _ in rows],
            [genders[sender] for sender, _ in rows],
            [[f"round {entry.round:09}"] for entry in entries],
            self.seed,
        )
        if not pairs.can_be_compared:
            raise InputError(f"Who spoke cannot be asked: {NOT_COMPARABLE}.")
        # Updates from like weights look alike, whoever spoke.
        starts = np.array([entry.sent or f"round {entry.round}" for entry in entries])
        pairs = replace(pairs, starts=starts, updates=np.array([key for _, key in rows]))
        if not pairs.can_be_compared:
            raise InputError(
                "Who spoke cannot be asked: too few speakers were sent the same weights in their "
                "last round. The weights would link their updates, whoever spoke."
            )
        if len(set(starts[pairs.samples[:, 1]])) > 1:
            seen.doubts.append(because("sent-otherwise"))
        seen.caveats.append(because("same-speech"))
        return pairs, rows


def _predictions(pairs: Pairs, sources: Sequence[str], links: Links) -> Table:
    firsts = pairs.samples[:, 0]
    speakers = pairs.split.speakers[firsts].tolist()
    return Table(
        ["path", "speaker", "predicted", "score"],
        [
            [sources[first], speaker, speakers[row.argmax()], float(f"{row.max():.4g}")]
            for first, speaker, row in zip(firsts, speakers, pairs.compared(links), strict=True)
            if np.isfinite(row).any()
        ],
    )
