"""Numbers and commands as the reports write them."""

from pathlib import Path

from fedasr.defenses.grammar import parse_options, split_spec, stage_name
from fedasr.statistics.scores import Score

SYNTHETIC = "The voices are synthetic: this shows the audit at work, not real risk."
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
    """What an error rate counts."""
    return "character" if metric == "CER" else "word"


def title_of(question: str) -> str:
    return _QUESTIONS.get(question, question.capitalize())


def with_proviso(words: str, proviso: str) -> str:
    """As in "gender (perhaps only by the duration)"."""
    return f"{words} ({proviso})" if proviso else words


def in_words(spec: str) -> str:
    """A defense as a reader would name it: `local-dp:epsilon=1` is "local DP (epsilon 1)"."""

    def worded(stage: str) -> str:
        if not (name := _DEFENSES.get(stage_name(stage))):
            return stage
        settings = [
            Path(value).name if key in ("model", "file") else f"{key.replace('_', '-')} {value}"
            for key, value in parse_options(stage.partition(":")[2]).items()
        ]
        return f"{name} ({', '.join(settings)})" if settings else name

    return " + ".join(worded(str(stage)) for stage in split_spec(spec)) or "no defense"
