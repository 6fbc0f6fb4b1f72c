"""Results in plain sentences."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedasr.errors import counted
from fedasr.guarantee import Guarantee
from fedasr.result import ADAPTIVE, AttackResult, Result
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
LEGIBLE = 0.95
"""The ceiling from which an update counts as legible."""
_NO_BOUND = 0.995


def headline(result: Result) -> str:
    sentences = [_finding(result), *_beyond_the_attacks(result), *_other_explanations(result)]
    if result.synthetic:
        sentences.append("The voices are synthetic: this shows the audit at work, not real risk.")
    return " ".join(sentences)


def limits(result: Result) -> list[str]:
    """The proven bound with what it assumes, and the measured ceiling."""
    lines = []
    if (terms := result.guarantee) and result.bound:
        lines.append(f"{_proof(terms, result.bound)} It assumes that {'; '.join(terms.assumes)}.")
    if result.ceiling is not None:
        lines.append(
            f"Measured ceiling: a server that knows two recordings tells them apart "
            f"{result.ceiling:.0%} of the time through this channel."
        )
    return lines


def cautions(result: Result, about_run: bool = True) -> list[str]:
    """All that a reader should know before trusting the headline."""
    lines = list(result.warnings)
    for kind, counts in result.incidents.items():
        by_class = ", ".join(f"{label} ({count})" for label, count in counts.items())
        lines.append(f"{kind.capitalize()}: {by_class}.")
    if result.makeup_correlation is not None:
        lines.append(f"Scores and cohorts' makeup correlate at {result.makeup_correlation:.2f}.")
    if about_run and result.run.stored:
        lines.append(
            f"{counted(result.run.stored, 'update')} came from the store and not from a client, "
            "so this run has no true aggregate."
        )
    return lines


def span(attack: AttackResult) -> str:
    return f"{attack.ci95[0]:.2f}-{attack.ci95[1]:.2f}"


def with_interval(attack: AttackResult) -> str:
    return f"{attack.balanced_accuracy:.2f} ({span(attack)})"


def command_line(command: Sequence[str], *options: Mapping[str, Any]) -> str:
    """`options` are those that differ from their defaults."""
    words = list(command)
    for name, value in (pair for some in options for pair in some.items()):
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        words += [f"--{name.replace('_', '-')}", text]
    return shlex.join(words)


def _finding(result: Result) -> str:
    name, best = result.best_attack, result.best
    shadows = "" if best.shadows == ADAPTIVE else f", with {best.shadows} shadows"
    score = (
        f"The best attack ({name}{shadows}) was right {best.balanced_accuracy:.0%} of the time "
        f"(95% interval {best.ci95[0]:.0%} to {best.ci95[1]:.0%}) on {result.n_speakers} speakers "
        f"that it had not seen, where guessing gives {result.chance:.0%}."
    )
    if result.verdict == "leaks":
        return f"The server can infer {result.attribute} from the model updates. {score}"
    if result.verdict == "not detected":
        limit = result.chance + MARGIN
        caveat = "" if (result.bound or 1) < limit else "; a stronger one may still succeed"
        return (
            f"No leak of {result.attribute} was detected. {score} That puts these attacks below "
            f"{limit:.0%}{caveat}."
        )
    doubtful = name if best.causes else next(n for n, a in result.attacks.items() if a.causes)
    return (
        f"The attacks cannot tell whether {result.attribute} leaks. {score} "
        f"As for {doubtful}: {'; '.join(result.attacks[doubtful].causes)}."
    )


def _beyond_the_attacks(result: Result) -> Iterator[str]:
    if result.guarantee and result.bound:
        yield _proof(result.guarantee, result.bound)
        if result.best.balanced_accuracy > result.bound:
            yield "The score above that is chance: the measured ceiling found the guarantee intact."
    if result.verdict != "leaks" and (result.ceiling or 0) >= LEGIBLE:
        yield (
            f"The update is still legible, and only these attacks failed: a server tells two known "
            f"recordings apart {result.ceiling:.0%} of the time."
        )


def _proof(terms: Guarantee, bound: float) -> str:
    claim = f"epsilon {terms.epsilon:g} and delta {terms.delta:g}"
    scope = f"{terms.unit} with {counted(terms.updates, 'update')}"
    if bound >= _NO_BOUND:
        return f"The guarantee of {claim}, for {scope}, is too weak to rule out any attack."
    return f"No attack can exceed {bound:.0%}: that is proven at {claim}, for {scope}."


def _other_explanations(result: Result) -> Iterator[str]:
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
