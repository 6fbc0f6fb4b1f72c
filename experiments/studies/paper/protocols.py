"""Each experiment's speakers, counts and splits, with the figures that the paper reports."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fedasr.corpora.utterances import Corpus

MODELS = ("facebook/wav2vec2-base-960h", "facebook/hubert-large-ls960-ft", "openai/whisper-small")
EXPERIMENTS = ("table1", "layers", "accents", "diverse-finetuning", "unseen-accents", "sensitivity")
FINETUNING_SPEAKERS = 20


class Protocol(NamedTuple):
    task: str
    corpus: str
    options: dict[str, Any]
    speakers: Mapping[str, int]
    """For each class, as many as the paper has."""
    paper: Mapping[str, str]


def _table1(task: str, corpus: str, sizes: dict[str, int], paper: str, **options: Any) -> Protocol:
    options |= {"classes": list(sizes), "max_per_class": max(sizes.values())}
    return Protocol(task, corpus, options, sizes, dict(zip(MODELS, paper.split(), strict=True)))


def _emotion(first: str, second: str, paper: str) -> Protocol:
    options = {"attribute": "emotion", "where": "statement=1,repetition=1,intensity=normal"}
    return _table1(f"{first}/{second}", "ravdess", {first: 24, second: 24}, paper, **options)


# Section 3.2 and Table 1.
GENDER = _table1(
    "gender", "saa", {"female": 100, "male": 100}, "0.64 0.63 0.46",
    attribute="gender", where="accent=native", split="holdout",
)  # fmt: skip
AGE = _table1(
    "age", "saa", {"18-24": 35, "35-44": 35}, "1.00 0.97 0.94",
    attribute="age", where="accent=native,gender=male", folds=5,
)  # fmt: skip
ACCENT = _table1(
    "accent", "saa", {"native": 100, "non-native": 100}, "1.00 0.80 0.93",
    attribute="accent", split="holdout",
)  # fmt: skip
DYSARTHRIA = _table1(
    "dysarthria", "torgo", {"control": 7, "dysarthric": 8}, "0.59 0.76 0.81",
    attribute="dysarthria", max_per_speaker=10, longest=True, split="loso",
)  # fmt: skip
CALM_ANGRY = _emotion("calm", "angry", "0.52 0.67 0.83")
TABLE_1 = (
    *(GENDER, AGE, ACCENT, DYSARTHRIA, CALM_ANGRY),
    _emotion("happy", "sad", "0.50 0.54 0.75"),
    _emotion("calm", "fearful", "0.46 0.48 0.73"),
)
LAYERS = (AGE, CALM_ANGRY, DYSARTHRIA)

# What the paper leaves open. Both readings of its features, W_s and the difference, are attacks.
BASE_TRAINING, OTHER_SEED = "AdamW, 1e-5, 1 step, train mode", "another seed"
_FACTORS: dict[str, dict[str, Any]] = {
    BASE_TRAINING: {},
    "SGD, 1e-3": {"optimizer": "sgd"},
    "learning rate 1e-6": {"lr": 1e-6},
    "learning rate 1e-4": {"lr": 1e-4},
    "5 steps": {"steps": 5},
    "eval mode": {"mode": "eval"},
}

# Sections 6 and 6.2.
_ACCENTS = "english spanish arabic dutch mandarin french korean portuguese russian turkish"
_UNSEEN = "japanese italian german polish macedonian"
_LEAST_ACCENTS = 3


def sensitivity(seed: int) -> list[Protocol]:
    factors = _FACTORS | {OTHER_SEED: {"seed": seed ^ 1}}
    base = CALM_ANGRY.options
    return [CALM_ANGRY._replace(task=task, options=base | own) for task, own in factors.items()]


def accents(saa: Corpus | None) -> Protocol:
    """As many of the paper's as the corpus has. Else its seven largest languages, 6 and 6 each."""
    speakers, counts = dict.fromkeys(_ACCENTS.split(), 15 + 20) | {"amharic": 15}, _languages(saa)
    found = [name for name, needed in speakers.items() if saa is None or counts[name] >= needed]
    if len({*found} - {"amharic"}) >= _LEAST_ACCENTS:
        options = _holdout(found, 15, 20) | {"shadow_only": [n for n in found if n == "amharic"]}
    else:
        options = _holdout([name for name, count in counts.most_common(7) if count >= 12], 6, 6)
    return Protocol("accents", "saa", options, speakers, {MODELS[0]: "0.90 or more each"})


def finetuned_accents(saa: Corpus | None) -> Protocol:
    return accents(saa)._replace(task="after fine-tuning", paper={MODELS[0]: "0.20 or less each"})


def unseen_accents(saa: Corpus | None) -> Protocol:
    """As many of the paper's as the corpus has. Else its next six languages, 3 shadows each."""
    speakers, counts = dict.fromkeys(_UNSEEN.split(), 6 + 14), _languages(saa)
    seen = accents(saa).options["classes"]
    found = [n for n in speakers if n not in seen and (saa is None or counts[n] >= speakers[n])]
    if len(found) >= _LEAST_ACCENTS:
        options = _holdout(found, 6, 14)
    else:
        others = [name for name, count in counts.most_common() if count >= 6 and name not in seen]
        options = _holdout(others[:6], 3, 6)
    return Protocol("unseen accents", "saa", options, speakers, {MODELS[0]: "F1 0.82 to 1.00"})


def _holdout(classes: Sequence[str], shadows: int, targets: int) -> dict[str, Any]:
    sizes = {"shadows_per_class": shadows, "max_per_class": shadows + targets}
    return {"attribute": "native_language", "classes": classes, "split": "holdout", **sizes}


def _languages(saa: Corpus | None) -> Counter[str]:
    spoken = (u.attributes.get("native_language") for u in (saa.utterances if saa else ()))
    return Counter(sorted(filter(None, spoken)))
