"""Results in plain sentences."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from fedasr.errors import counted
from fedasr.result import AttackResult, Result
from fedasr.statistics.verdict import MARGIN, SIGNIFICANCE

BASELINES = {
    "duration": "duration alone",
    "transcript": "transcript alone",
    "loss": "loss alone",
    "audio": "audio itself",
}
_NOT_THE_VOICE = ("duration", "transcript", "loss")
_AS_WELL_WITHIN = 0.02


def headline(result: Result) -> str:
    sentences = [_finding(result)]
    for name in _NOT_THE_VOICE:
        baseline = result.baselines.get(name)
        if baseline and baseline.p_value < SIGNIFICANCE and _does_as_well(baseline, result.best):
            sentences.append(
                f"Note that the {BASELINES[name]} does as well ({baseline.balanced_accuracy:.0%}), "
                "so the attacks may be reading that and not the voice."
            )
    if result.synthetic:
        sentences.append("The voices are synthetic: this shows the audit at work, not real risk.")
    return " ".join(sentences)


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
    if result.verdict == "leaks" and best.verdict != "leaks":
        stale = result.stale_attacks
        name = max(stale, key=lambda name: stale[name].balanced_accuracy)
        name, best = f"{name} with stale shadows", stale[name]
    score = (
        f"The best attack ({name}) was right {best.balanced_accuracy:.0%} of the time "
        f"(95% interval {best.ci95[0]:.0%} to {best.ci95[1]:.0%}) on {result.n_speakers} speakers "
        f"that it had not seen, where guessing gives {result.chance:.0%}."
    )
    if result.verdict == "leaks":
        return f"The server can infer {result.attribute} from the model updates. {score}"
    if result.verdict == "not detected":
        return (
            f"No leak of {result.attribute} was detected. {score} That puts these attacks below "
            f"{result.chance + MARGIN:.0%}; a stronger one may still succeed."
        )
    doubtful = name if best.causes else next(n for n, a in result.attacks.items() if a.causes)
    return (
        f"The audit cannot tell whether {result.attribute} leaks. {score} "
        f"As for {doubtful}: {'; '.join(result.attacks[doubtful].causes)}."
    )


def _does_as_well(baseline: AttackResult, best: AttackResult) -> bool:
    return baseline.balanced_accuracy >= best.balanced_accuracy - _AS_WELL_WITHIN
