"""Results in plain sentences."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedasr.defenses.guarantee import Guarantee
from fedasr.errors import counted
from fedasr.options.lists import join_commas
from fedasr.results.findings import ADAPTIVE, Findings, Result, Score, SpeakerResult, TextResult
from fedasr.statistics.verdict import MARGIN, SIGNIFICANCE

BASELINES = {
    "duration": "duration alone",
    "transcript": "transcript alone",
    "loss": "loss alone",
    "audio": "audio itself",
}
_NOT_THE_VOICE = ("duration", "transcript", "loss")
_AS_WELL_WITHIN, _NEARLY_WITHIN = 0.02, 0.1
LOST_TO_ROUNDING = "update zero, or mostly lost to rounding"
FAILED = "of the clients failed"
FAINT = "of the updates were zero, or mostly lost to rounding"
ONE_QUESTION = (
    "This result does not test who spoke or what was said. An audit without --attribute asks both."
)
SAME_SESSION = (
    "If a speaker's recordings share a session, the microphone or the room may be what is linked."
)
SYNTHETIC = "The voices are synthetic: this shows the audit at work, not real risk."
_READABLE = 0.5
"""The WER up to which the text counts as read, and not just as recognized."""
LEGIBLE = 0.95
"""The ceiling from which an update counts as legible."""
_NO_BOUND = 0.995


def headline(result: Findings) -> str:
    sentences = [_finding(result), *_beyond_the_attacks(result), *_other_explanations(result)]
    if result.synthetic:
        sentences.append(SYNTHETIC)
    return " ".join(sentences)


def limits(result: Findings) -> list[str]:
    """The proven bound with what it assumes, and the measured ceiling."""
    lines = []
    if (terms := result.guarantee) and result.bound:
        proof = _proof(terms, result.bound, isinstance(result, Result))
        lines.append(f"{proof} It assumes that {'; '.join(terms.assumes)}.")
    if result.ceiling is not None:
        lines.append(
            f"Measured ceiling: a server that knows two recordings tells them apart "
            f"{result.ceiling:.0%} of the time through this channel."
        )
    return lines


def cautions(result: Findings, about_run: bool = True) -> list[str]:
    """All that a reader should know before trusting the headline."""
    lines = list(result.warnings)
    for kind, counts in result.incidents.items():
        by_class = ", ".join(f"{label} ({count})" for label, count in counts.items())
        lines.append(f"{kind.capitalize()}: {by_class}.")
    if isinstance(result, Result) and result.makeup_correlation is not None:
        lines.append(f"Scores and cohorts' makeup correlate at {result.makeup_correlation:.2f}.")
    if about_run and result.run.stored:
        lines.append(
            f"{counted(result.run.stored, 'update')} came from the store and not from a client, "
            "so this run has no true aggregate."
        )
    return lines


def causes(result: Findings) -> list[str]:
    doubtful = {name: attack.causes for name, attack in result.attacks.items() if attack.causes}
    return [f"{name} is inconclusive: {'; '.join(some)}." for name, some in doubtful.items()]


def span(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.2f}-{interval[1]:.2f}"


def rate(value: float, interval: tuple[float, float]) -> str:
    return f"{value:.2f} ({span(interval)})"


def with_interval(attack: Score) -> str:
    return rate(attack.balanced_accuracy, attack.ci95)


def command_line(command: Sequence[str], *options: Mapping[str, Any]) -> str:
    """`options` are those that differ from their defaults."""
    words = list(command)
    for name, value in (pair for some in options for pair in some.items()):
        text = join_commas(value) if isinstance(value, list | tuple) else str(value)
        words += [f"--{name.replace('_', '-')}", text]
    return shlex.join(words)


def unit(metric: str) -> str:
    """What an error rate counts."""
    return "character" if metric == "CER" else "word"


def claim(result: Findings) -> str:
    """The verdict as one plain sentence."""
    if isinstance(result, SpeakerResult):
        leak, subject = "tell that two updates are one person's", "the speaker"
    elif isinstance(result, TextResult):
        leak, subject = "pick what was said out of a list of sentences", "the text"
        leak = "read what was said" if is_read(result) else leak
    else:
        leak, subject = f"infer {result.attribute} from the model updates", result.attribute
    return {
        "leaks": f"The server can {leak}.",
        "not detected": f"No leak of {subject} was detected.",
        "inconclusive": f"The attacks cannot tell whether {subject} leaks.",
    }[result.verdict]


def is_read(result: TextResult) -> bool:
    return result.verdict == "leaks" and result.wer <= min(_READABLE, result.guess_wer)


def _finding(result: Findings) -> str:
    finding = f"{claim(result)} {_score(result)}"
    if result.verdict == "leaks":
        return f"{finding} {SAME_SESSION}" if SAME_SESSION in result.warnings else finding
    if result.verdict == "not detected":
        limit = result.chance + MARGIN
        caveat = "" if (result.bound or 1) < limit else "; a stronger one may still succeed"
        between = "" if isinstance(result, Result) else " on a choice between two"
        return f"{finding} That puts these attacks below {limit:.0%}{between}{caveat}."
    doubtful = next(n for n in [result.best_attack, *result.attacks] if result.attacks[n].causes)
    return f"{finding} As for {doubtful}: {'; '.join(result.attacks[doubtful].causes)}."


def _score(result: Findings) -> str:
    def within(interval: tuple[float, float]) -> str:
        return f"(95% interval {interval[0]:.0%} to {interval[1]:.0%})"

    best, speakers = result.best, f"{result.n_speakers} speakers"
    shadows = "" if best.shadows == ADAPTIVE else f", with {best.shadows} shadows"
    attack = f"The best attack ({result.best_attack}{shadows})"
    if isinstance(result, SpeakerResult):
        return (
            f"{attack} has an equal error rate of {result.eer:.0%} {within(best.eer_ci95)} on "
            f"{speakers} that it had not seen, where guessing gives 50%. It ranks the right one "
            f"first among {result.candidates} in {result.top1:.0%} of cases."
        )
    if isinstance(result, TextResult):
        reading = "No words could be read off the updates."
        if result.examples:
            reading = (
                f"What was read off the updates of {speakers} has a {unit(result.metric)} error "
                "rate of "
                f"{result.wer:.0%} {within(result.wer_ci95)}, against {result.guess_wer:.0%} for "
                "the best guess without them."
            )
        picking = f" {attack} picks the right one of {result.candidates} sentences"
        picking += f" {result.top1:.0%} of the time {within(best.top1_ci95)}."
        return reading + picking if result.candidates > 1 else reading
    return (
        f"{attack} was right {best.balanced_accuracy:.0%} of the time {within(best.ci95)} on "
        f"{speakers} that it had not seen, where guessing gives {result.chance:.0%}."
    )


def _beyond_the_attacks(result: Findings) -> Iterator[str]:
    if result.guarantee and result.bound:
        yield _proof(result.guarantee, result.bound, isinstance(result, Result))
        if result.best.balanced_accuracy > result.bound:
            yield "The score above that is chance: the measured ceiling found the guarantee intact."
    if result.verdict != "leaks" and (result.ceiling or 0) >= LEGIBLE:
        yield (
            f"The update is still legible, and only these attacks failed: a server tells two known "
            f"recordings apart {result.ceiling:.0%} of the time."
        )


def _proof(terms: Guarantee, bound: float, of_classes: bool) -> str:
    level = f"epsilon {terms.epsilon:g} and delta {terms.delta:g}"
    scope = f"{terms.unit} with {counted(terms.updates, 'update')}"
    if bound >= _NO_BOUND:
        return f"The guarantee of {level}, for {scope}, is too weak to rule out any attack."
    limit = f"{bound:.0%}" if of_classes else f"{bound:.0%} on a choice between two"
    return f"No attack can exceed {limit}: that is proven at {level}, for {scope}."


def _other_explanations(result: Findings) -> Iterator[str]:
    best = result.best.balanced_accuracy
    for name in _NOT_THE_VOICE:
        baseline = result.baselines.get(name)
        if not baseline or baseline.p_value >= SIGNIFICANCE:
            continue
        score = baseline.balanced_accuracy
        if score >= min(best - _NEARLY_WITHIN, result.best.ci95[0]):
            how = "as well" if score >= best - _AS_WELL_WITHIN else "nearly as well"
            so = ", so the attacks may be reading that and not the voice"
            yield (
                f"Note that the {BASELINES[name]} does {how} ({score:.0%})"
                f"{so if result.verdict == 'leaks' else ''}."
            )
    for doubt in result.doubts:
        if doubt.endswith(FAINT):
            advice = "Check that the learning rate is one that trains the model."
            yield advice if doubt in _finding(result) else f"Note that {doubt}. {advice}"
