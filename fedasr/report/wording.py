"""The phrases that several pages share, and the terms that they use, in plain words."""

from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

from fedasr.defenses.grammar import Step, parse_spec
from fedasr.defenses.guarantee import Guarantee
from fedasr.errors import counted
from fedasr.results.base import Priced
from fedasr.results.findings import Findings, Notes
from fedasr.results.recommendation import LEAST_SPEAKERS, LEAST_WORDS
from fedasr.results.summaries import PAPERS_ATTACK
from fedasr.statistics.verdict import Score

SYNTHETIC = "The voices are synthetic: this shows the audit at work, not real risk."
NO_BOUND = 0.995
"""A bound from here up rules out nothing."""
LOWER_LEAKS = "lower means more leakage"
TERMS = {
    "Update": "What a device sends after it has trained the model on its owner's speech.",
    "Leaks": "An attack beats chance at p < 0.05, corrected for the number of attacks.",
    "Not detected": "Every attack that was tried stays near chance. A better one may exist.",
    "Inconclusive": "Neither a leak nor its absence was shown.",
    "Target": "A speaker about whom the server tries to learn something.",
    "Shadow": "An update that the server makes from other people's speech, to train its attacks. "
    "Adaptive shadows go through the defense, noise-free ones through all but its noise, and "
    "stale ones through none of it.",
    "Baseline": "A classifier that sees no update, but only the duration, the transcript, the "
    "device's training loss or the audio.",
    "Confounder": "Something other than the voice that predicts the class, such as clip length.",
    "Balanced accuracy": "The mean of the classes' recalls.",
    "AUC": "The area under the ROC curve (chance: 0.50).",
    "Brier score": "The mean squared error of an attack's probabilities.",
    "Equal error rate": f"The error rate of speaker verification (chance: 50%; {LOWER_LEAKS}).",
    "WER": "Word error rate: the share of words that are wrong, missing or extra.",
    "CER": "Character error rate: the share of characters that are wrong, missing or extra.",
    "Differential privacy": "Noise on the device, with a proof of how little any attack can learn.",
    "Local DP": "Differential privacy in which each device adds all of the noise itself.",
    "Distributed DP": "Differential privacy in which the devices of a cohort share the noise.",
    "Secure aggregation": "A protocol that shows the server only the sum of a cohort's updates.",
    "Cohort": "The devices whose updates are aggregated together.",
    "Clipping norm": "The greatest L2 norm that an update may have. The noise is set from it.",
    "Epsilon": "The privacy loss under differential privacy. Lower is more private.",
    "Delta": "The small probability with which the limit of epsilon may fail.",
    "Bound": "The highest balanced accuracy that any attack can have, by proof.",
    "Worst-case distinguishing test": "The server knows two recordings, and says which of them a "
    "device trained on. result.json has its accuracy as ceiling.",
    "Ledger": "A device's own record of the privacy budget that it has spent.",
    "W_g": "The global model, which the server sends. W_s is a device's, after it has trained.",
}
ATTACKS = {
    "centroid": "four statistics of each tensor of the returned model",
    "centroid-delta": "the paper's four statistics of each tensor of the update",
    "channels": "how strongly each layer's input channels moved",
    "gram": "how the channels nearest the audio moved together",
    "vectors": "the direction in which each bias moved",
    "signs": "which weights rose or fell together, in the layers nearest the audio",
    "deep-signs": "which weights rose or fell together, in each encoder layer",
    "cross": "products of different channels, which noise does not shift",
    "linear": "every weight of the update, which holds up under noise",
    "auto": "what channels, vectors, signs and deep-signs read, together",
    "voice": "what signs and deep-signs read, to compare two updates",
    "reading": "the words in order, off the decoder's embeddings",
    "label-set": "which tokens were said, off the output layer",
}
_QUESTIONS = {"speaker": "Who spoke", "text": "What was said", "audio": "The voice itself"}
_DEFENSES = {
    "clip": "clipping",
    "local-dp": "local DP",
    "distributed-dp": "distributed DP",
    "secure-agg": "secure aggregation",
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


def marked(attack: str, shadows: str = "") -> str:
    """Returns an attack's name for a page, as in "centroid (paper's attack, stale)"."""
    marks = ["paper's attack"] if attack == PAPERS_ATTACK else []
    if shadows:
        marks.append(shadows)
    return f"{attack} ({', '.join(marks)})" if marks else attack


def rate(value: float, interval: tuple[float, float]) -> str:
    return f"{value:.2f} ({interval[0]:.2f}-{interval[1]:.2f})"


def with_interval(attack: Score | None) -> str:
    return rate(attack.balanced_accuracy, attack.ci95) if attack else ""


def within(interval: tuple[float, float]) -> str:
    return f"(95% interval {interval[0]:.0%} to {interval[1]:.0%})"


def percent(value: float, interval: Sequence[float] = (), sign: str = "") -> str:
    """An interval has no width, and is left out, where all speakers have the same errors."""
    figure, *ends = (f"{100 * each:{sign}z.1f}" for each in (value, *interval))
    return f"{figure} ({' to '.join(ends)})" if len(set(ends)) > 1 else figure


def unit(metric: str) -> str:
    return "character" if metric == "CER" else "word"


def tested_on(result: Priced) -> str:
    words = f"{result.test_words:,} {unit(result.metric)}s"
    return f"{words} of {counted(result.test_speakers, 'held-out speaker')}"


def title_of(question: str) -> str:
    return _QUESTIONS.get(question, question.capitalize())


def proviso_of(confounders: Sequence[str]) -> str:
    return f"possible confounder: {' or '.join(confounders)}" if confounders else ""


def with_proviso(words: str, proviso: str) -> str:
    """As in "gender (possible confounder: duration)"."""
    return f"{words} ({proviso})" if proviso else words


def qualified(words: str, result: Findings) -> str:
    return with_proviso(words, proviso_of(result.confounders))


def cautions(notes: Notes) -> list[str]:
    lines = [f"An attack's failure is weak evidence here: {doubt}." for doubt in notes.doubts]
    lines += notes.warnings
    for kind, counts in notes.incidents.items():
        by_class = ", ".join(f"{label} ({count})" for label, count in counts.items())
        lines.append(f"{kind.capitalize()}: {by_class}.")
    if (correlation := getattr(notes, "makeup_correlation", None)) is not None:
        lines.append(f"Scores correlate with the cohorts' class shares at {correlation:.2f}.")
    return lines


def grouped(pairs: Iterable[tuple[Hashable, object]]) -> dict[Any, list[object]]:
    """Returns where each line holds, from pairs of a line and a place such as a round."""
    places: dict[Hashable, list[object]] = {}
    for line, place in dict.fromkeys(pairs):
        places.setdefault(line, []).append(place)
    return places


def guaranteed(terms: Guarantee, bound: float) -> str:
    return (
        f"User-level differential privacy at epsilon {terms.epsilon:g} and delta {terms.delta:g}, "
        f"over up to {terms.updates:,} updates a device. No attack on a balanced binary attribute "
        f"can exceed {bound:.1%} accuracy. It assumes that {'; '.join(terms.assumes)}."
    )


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


def too_little_speech(words: int, speakers: int) -> str:
    """This is said before the training, and again with the result."""
    return (
        f"The test speech is {counted(words, 'word')} of {counted(speakers, 'speaker')}, and it "
        f"takes {LEAST_WORDS:,} of {LEAST_SPEAKERS} to price a recipe. Unless a recipe gains "
        "clearly even so, the result is inconclusive: give a larger --corpus."
    )
