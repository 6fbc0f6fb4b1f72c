"""The page of one question: its verdict, what to do about it, and what it rests on."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fedasr.defenses.guarantee import Guarantee
from fedasr.errors import counted, listing
from fedasr.report import figures, questions
from fedasr.report.page import Page, Section
from fedasr.report.questions import BASELINES, Words
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import NO_BOUND, SYNTHETIC, cautions, proviso_of, title_of, with_proviso
from fedasr.results.findings import Findings, RoundResult, Stopped
from fedasr.skips import by_cause
from fedasr.statistics.verdict import MARGIN

_AS_WELL_WITHIN = 0.02
_KINDS: dict[str, tuple[Callable[[Any], Words], Callable[[Any], list[Section]]]] = {
    "audit": (questions.attribute_words, questions.attribute_sections),
    "speaker": (questions.speaker_words, questions.speaker_sections),
    "text": (questions.text_words, questions.text_sections),
    "audio": (questions.audio_words, questions.audio_sections),
}


def words(result: Findings) -> Words:
    return _KINDS[result.kind][0](result)


def headline(result: Findings) -> str:
    return " ".join([claim(result), advice(result), *_grounds(result)])


def page(result: Findings) -> Page:
    title = f"fedasr audit: {result.attribute}, {result.config['model']}"
    if result.server != "honest":
        title += f", against the server {result.server}"
    if result.synthetic:
        title += ", synthetic voices"
    scores, *details = _KINDS[result.kind][1](result)
    rounds = [rounds_section(result.rounds, known=cautions(result))] if result.rounds else []
    sections = [scores, *_limits(result), *rounds, *details, _data(result), _rerun(result)]
    lead = f"{claim(result)} {advice(result)}"
    return Page(title, lead, sections, result.verdict, " ".join(_grounds(result)))


def stopped_headline(result: Stopped) -> str:
    return (
        f"The devices' guard stopped this server ({result.server}): no target sent an update. "
        "Another server may get past a guard, and only differential privacy proves anything."
    )


def stopped_page(result: Stopped) -> Page:
    sections = [
        Section("Why", f"For every target, {result.reason}.", in_terminal=True),
        Section("Reproduce it", code=result.command),
    ]
    title = f"fedasr audit: {result.config['model']}, against the server {result.server}"
    return Page(title, result.headline, sections, result.verdict)


def claim(result: Findings) -> str:
    own = words(result)
    if lacking := result.speakers_lacking:
        return f"Too few speakers to tell whether {own.subject} leaks: add about {lacking}."
    server = "The server" if result.server == "honest" else "A server that cheats"
    but = f", but {proviso_of(result.confounders)}" if result.confounders else ""
    return {
        "leaks": f"{server} can {own.leak}{but}.",
        "not detected": f"No leak of {own.subject} was detected.",
        "inconclusive": f"This audit cannot tell whether {own.subject} leaks.",
    }[result.verdict]


def advice(result: Findings) -> str:
    if result.is_proven():
        return (
            f"Rely on the proof that no attack exceeds {result.bound:.0%}, and check with "
            "`fedasr verify` that your app adds the noise."
        )
    if result.speakers_lacking:
        return "Until then, treat it as if it leaks."
    if result.verdict == "inconclusive" and result.guarantee:
        return "Treat it as if it leaks, or lower epsilon until the proof rules that out."
    noise = "differential privacy" if result.server == "honest" else "local DP"
    remedy = "lower epsilon" if result.guarantee else f"turn on {noise}"
    return {
        "leaks": f"To stop that, {remedy}: `fedasr recommend` finds a recipe for your devices.",
        "not detected": f"For a guarantee against better attacks, {remedy}.",
        "inconclusive": "Treat it as if it leaks, until the cause below is removed.",
    }[result.verdict]


def rounds_section(
    rounds: Sequence[RoundResult], metric: str = "WER", known: Sequence[str] = ()
) -> Section:
    """Each round's notes stand below its figures, unless they are `known` from elsewhere."""

    def cell(each: RoundResult, question: str) -> str:
        if question not in each.leakage:
            return "failed" if question in each.failures else ""
        found = f"{each.leakage[question]:.0%}, {each.verdicts[question]}"
        return with_proviso(found, each.provisos.get(question, ""))

    wer = {each.round: each.wer for each in rounds if each.wer is not None}
    questions = list(dict.fromkeys(q for each in rounds for q in (*each.leakage, *each.failures)))
    leakage = {q: {r.round: r.leakage[q] for r in rounds if q in r.leakage} for q in questions}
    rows: list[list[Cell]] = [[r.round, *(cell(r, q) for q in questions)] for r in rounds]
    header = ["Round", *questions]
    if wer:
        header.insert(1, metric)
        for row, each in zip(rows, rounds, strict=True):
            row.insert(1, f"{each.wer:.1%}")
    text = "What the updates leak was not measured."
    if any(leakage.values()):
        text = (
            "Leakage is the balanced accuracy of the best attack on the updates of that round "
            "alone. The best of several attacks leans high, so go by the verdict beside it."
        )
    figure, tables = figures.by_round(wer, leakage, metric), {"rounds": Table(header, rows)}
    points = notes_by_round(rounds, known)
    return Section("Round by round", text, [figure], tables, points, in_terminal=True)


def notes_by_round(rounds: Sequence[RoundResult], known: Sequence[str] = ()) -> list[str]:
    numbers = defaultdict(list)
    for each in rounds:
        for question, error in each.failures.items():
            numbers[question, f"The audit failed. {error}"].append(each.round)
        for question, notes in each.notes.items():
            for line in cautions(notes):
                numbers[question, line].append(each.round)
    return [
        f"{title_of(question)}, {'round' if len(some) == 1 else 'rounds'} {listing(some)}: {line}"
        for (question, line), some in numbers.items()
        if line not in known
    ]


def _grounds(result: Findings) -> Iterator[str]:
    yield words(result).evidence
    is_luck = result.best.balanced_accuracy > (result.bound or 1)
    if result.verdict == "not detected":
        caveat = "" if result.is_proven() else "; a stronger one may still succeed"
        yield f"That puts these attacks below {result.chance + MARGIN:.0%}{caveat}."
    elif result.speakers_lacking:
        yield "Luck could give that score, and so could a real leak."
    elif result.verdict == "inconclusive" and not is_luck:
        name = next(n for n in [result.best_attack, *result.attacks] if result.attacks[n].causes)
        yield f"The attack {name} is inconclusive: {'; '.join(result.attacks[name].causes)}."
    if result.guarantee and result.bound:
        yield _proof(result, result.guarantee, result.bound)
        if is_luck:
            yield "The score above that is luck: the measured ceiling found the noise intact."
    if result.verdict != "leaks" and result.is_distinguishable:
        yield (
            "The update still gives the speech away, and only these attacks failed: a server "
            f"tells two known recordings apart {result.ceiling:.0%} of the time."
        )
    if not result.is_proven():
        yield from _rivals(result)
        yield from words(result).explanations
    if result.hardly_trained:
        yield "Many updates hardly moved. Check that the learning rate trains the model."
    if result.synthetic:
        yield SYNTHETIC


def _proof(result: Findings, terms: Guarantee, bound: float) -> str:
    level = f"epsilon {terms.epsilon:.3g} and delta {terms.delta:g}"
    scope = f"{terms.unit} with {counted(terms.updates, 'update')}"
    if bound >= NO_BOUND:
        return f"The guarantee of {level}, for {scope}, is too weak to rule out any attack."
    task = " on a choice between two" if result.chance == 0.5 else ""
    return f"No attack can exceed {bound:.0%}{task}: that is proven at {level}, for {scope}."


def _rivals(result: Findings) -> Iterator[str]:
    clauses = []
    for name in result.rivals():
        score = result.baselines[name].balanced_accuracy
        is_lower = score < result.best.balanced_accuracy - _AS_WELL_WITHIN
        well = "nearly as well" if is_lower else "as well"
        clauses.append(f"the {BASELINES[name]} does {well} ({score:.0%})")
    so = ", so the attacks may be reading that and not the voice" if result.confounders else ""
    if clauses:
        yield f"Note that {' and '.join(clauses)}{so}."


def _limits(result: Findings) -> Iterator[Section]:
    lines = []
    if (terms := result.guarantee) and result.bound:
        lines.append(
            f"{_proof(result, terms, result.bound)} It assumes that {'; '.join(terms.assumes)}."
        )
    elif result.ceiling is not None:
        lines.append(
            "No differential privacy is proven here, so nothing limits what a better attack "
            "could learn."
        )
    if result.ceiling is not None:
        lines.append(
            "The measured ceiling is an easier test: a server that is given two recordings "
            f"tells which of them a device trained on {result.ceiling:.0%} of the time."
        )
        yield Section("What any attack could do", points=lines, in_terminal=True)


def _data(result: Findings) -> Section:
    rows: list[list[Cell]] = []
    for cause in by_cause(result.skipped):
        examples = (
            skip.path if skip.reason == cause.reason else f"{skip.path} ({skip.reason})"
            for skip in cause.examples
        )
        rows.append([cause.reason, cause.count, "; ".join(examples)])
    return Section(
        "Data and warnings",
        "" if cautions(result) or rows else "There are no warnings, and nothing was skipped.",
        tables={"skipped": Table(["Cause", "Skipped", "Examples"], rows)},
        points=cautions(result),
        in_terminal=True,
    )


def _rerun(result: Findings) -> Section:
    versions = ", ".join(f"{name} {number}" for name, number in result.versions.items())
    hardware = f"Trained on {result.device} in {result.precision}. " if result.device else ""
    text = f"{hardware}{versions}. The global model's SHA-256 is {result.model_hash}."
    return Section("Reproduce it", text, code=result.command)
