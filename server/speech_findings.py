"""Who spoke and what was said, from what the server received. Audits and captures share it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from attacks.catalog import SPEAKER_ATTACKS, TEXT_ATTACKS, AttackSuite
from attacks.fitting import Loader, Observations
from attacks.linking import link_plain, link_updates
from attacks.transcript import Reading, choices_in
from fedasr.corpora.values import tidy
from fedasr.hardware.machine import serial_operations
from fedasr.models.layout import Layout
from fedasr.options.audit import SPEAKER, TEXT
from fedasr.questions.speaker import Links, SpeakerQuestion
from fedasr.questions.text import TextQuestion
from fedasr.report.tables import Table
from fedasr.report.wording import headline
from fedasr.results.findings import ADAPTIVE, LinkResult, SpeakerResult, TextResult
from server.findings import common_findings


@serial_operations()
def conclude_speaker(
    question: SpeakerQuestion,
    attacks: AttackSuite,
    observations: Mapping[str, Sequence[Observations]],
    load: Loader,
    layout: Layout,
    baselines: Mapping[str, np.ndarray],
    sources: Sequence[str],
    warnings: Sequence[str],
    **facts: Any,
) -> tuple[SpeakerResult, Table]:
    """`baselines` have a row of features for each sample. `facts` are the result's other fields."""
    first = dict(observations[ADAPTIVE][0].targets)
    uploads = np.array([first.get(sample, "") for sample in range(len(sources))])
    question = replace(question, uploads=uploads)
    linkers: dict[tuple[str, str, int], Links] = {}
    linked: dict[str, dict[str, list[np.ndarray]]] = {}
    for kind, rounds in observations.items():
        alike = next((linked[other] for other in linked if observations[other] == rounds), None)
        linked[kind] = alike or link_updates(attacks, rounds, load, layout, question.folds)
        for name, by_fold in linked[kind].items():
            linkers |= {(kind, name, form): links for form, links in enumerate(_forms(by_fold))}
    results = question.answer(linkers, facts["doubts"], facts.get("bound"))
    by_kind: dict[str, dict[str, LinkResult]] = {kind: {} for kind in observations}
    chosen = {}
    for key in sorted(results, key=lambda key: results[key].rank):
        by_kind[key[0]][key[1]], chosen[key[:2]] = results[key], linkers[key]
    by_kind = {kind: {n: some[n] for n in attacks.members} for kind, some in by_kind.items()}
    common = common_findings(by_kind, SPEAKER_ATTACKS, warnings)
    best = common["attacks"][common["best_attack"]]
    result = SpeakerResult(
        **common,
        **facts,
        attribute=SPEAKER,
        chance=question.chance,
        n_targets=question.pairs.size,
        n_speakers=len(question.pairs),
        eer=best.eer,
        top1=best.top1,
        candidates=question.candidates,
        baselines={name: _baseline(question, values) for name, values in baselines.items()},
    )
    result.headline = headline(result)
    return result, question.predictions(sources, chosen[best.shadows, result.best_attack])


@serial_operations()
def conclude_text(
    question: TextQuestion,
    attacks: AttackSuite,
    rounds: Sequence[Observations],
    load: Loader,
    sources: Sequence[str],
    warnings: Sequence[str],
    **facts: Any,
) -> tuple[TextResult, Table]:
    """Evidence adds up over the rounds. The text that is shown is that of the first."""
    targets = question.split.targets
    matches = {name: np.zeros((len(targets),) * 2) for name in attacks.members}
    read = [""] * len(targets)
    for observed in reversed(rounds):
        keys = dict(observed.targets)
        for name, (id_,) in attacks.members.items():
            rows = load([keys[sample] for sample in targets], id_).values
            if isinstance(attacks.featurizers[id_], Reading):
                read = [tidy(question.model.text_of(choices_in(row))) for row in rows]
                matches[name] += question.match_words(read)
            else:
                matches[name] += question.match_labels(rows)
    results = question.answer(matches, facts["doubts"], facts.get("bound"))
    result = TextResult(
        **common_findings({ADAPTIVE: results}, TEXT_ATTACKS, warnings),
        **question.score_reading(read),
        **facts,
        attribute=TEXT,
        chance=question.chance,
        n_targets=len(targets),
        n_speakers=len(set(question.split.speakers[targets])),
        top1=max(results.values(), key=lambda each: each.rank).top1,
        candidates=question.candidates,
    )
    result.headline = headline(result)
    return result, question.predictions(sources, read)


def _forms(by_fold: Sequence[np.ndarray]) -> list[Links]:
    return list(zip(*by_fold, strict=True))


def _baseline(question: SpeakerQuestion, values: np.ndarray) -> LinkResult:
    forms = dict(enumerate(_forms(link_plain(values, question.folds))))
    return max(question.answer(forms, []).values(), key=lambda each: each.rank)
