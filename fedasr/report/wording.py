"""The phrases that several pages share."""

from collections.abc import Sequence
from pathlib import Path

from fedasr.defenses.grammar import Step, parse_spec
from fedasr.results.findings import Findings, Notes
from fedasr.results.summaries import Overview
from fedasr.statistics.verdict import Score

SYNTHETIC = "The voices are synthetic: this shows the audit at work, not real risk."
NO_BOUND = 0.995
"""A bound from here up rules out nothing."""
_QUESTIONS = {"speaker": "Who spoke", "text": "What was said", "audio": "The voice itself"}
_DEFENSES = {
    "clip": "clipping",
    "local-dp": "local DP",
    "distributed-dp": "distributed DP",
    "secure-agg": "secure sum",
    "topk": "largest values only",
    "quantize": "quantization",
    "freeze": "frozen layers",
    "biases": "biases only",
    "lora": "LoRA",
    "subspace": "subspace",
    "perturb": "altered voice",
    "guard": "guard",
    "finetuned": "fine-tuned model",
}


def span(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.2f}-{interval[1]:.2f}"


def rate(value: float, interval: tuple[float, float]) -> str:
    return f"{value:.2f} ({span(interval)})"


def with_interval(attack: Score) -> str:
    return rate(attack.balanced_accuracy, attack.ci95)


def within(interval: tuple[float, float]) -> str:
    return f"(95% interval {interval[0]:.0%} to {interval[1]:.0%})"


def unit(metric: str) -> str:
    return "character" if metric == "CER" else "word"


def title_of(question: str) -> str:
    return _QUESTIONS.get(question, question.capitalize())


def proviso_of(confounders: Sequence[str]) -> str:
    return f"perhaps only by the {' or the '.join(confounders)}" if confounders else ""


def with_proviso(words: str, proviso: str) -> str:
    """As in "gender (perhaps only by the duration)"."""
    return f"{words} ({proviso})" if proviso else words


def qualified(words: str, result: Findings) -> str:
    return with_proviso(words, proviso_of(result.confounders))


def cautions(notes: Notes) -> list[str]:
    """Returns all that a reader should know before trusting an audit's figure."""
    lines = [f"An attack that fails here shows little: {doubt}." for doubt in notes.doubts]
    lines += notes.warnings
    for kind, counts in notes.incidents.items():
        by_class = ", ".join(f"{label} ({count})" for label, count in counts.items())
        lines.append(f"{kind.capitalize()}: {by_class}.")
    if (correlation := getattr(notes, "makeup_correlation", None)) is not None:
        lines.append(f"Scores and cohorts' makeup correlate at {correlation:.2f}.")
    return lines


def may_show_speech(result: Findings | Overview) -> bool:
    """What real people said stays in the owner's files, unless it is asked for."""
    return result.synthetic or bool(result.config.get("show_speech"))


def in_words(spec: str) -> str:
    """A defense as a reader would name it: `local-dp:epsilon=1` is "local DP (epsilon 1)"."""

    def worded(step: Step) -> str:
        if step.code or not (name := _DEFENSES.get(step.name)):
            return str(step)
        settings = [
            Path(value).name if key in ("model", "file") else f"{key.replace('_', '-')} {value}"
            for key, value in step.options.items()
        ]
        return f"{name} ({', '.join(settings)})" if settings else name

    return " + ".join(map(worded, parse_spec(spec).steps)) or "no defense"
