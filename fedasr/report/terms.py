"""The terms that pages use, in plain words. Each page explains those that it has."""

import re
from collections.abc import Iterable

_TERMS = {
    "Update": "What a device sends after it has trained the model on its owner's speech.",
    "Leaks": "An attack does better than luck, even allowing for how many were tried.",
    "Not detected": "Every attack that was tried stays near guessing. A better one may exist.",
    "Inconclusive": "Neither a leak nor its absence was shown.",
    "Target": "A speaker about whom the server tries to learn something.",
    "Shadow": "An update that the server makes from other people's speech, to learn from. "
    "Adaptive shadows go through the defense, noise-free ones through all but its noise, and "
    "stale ones through none of it.",
    "Baseline": "A classifier that sees no update, but only the duration, the transcript, the "
    "device's training loss or the audio.",
    "Balanced accuracy": "The share of correct guesses, with each class counting the same.",
    "AUC": "How often the scores put two cases of different classes in the right order. Guessing "
    "gives 0.50.",
    "Brier score": "The mean squared error of an attack's probabilities. Lower is better.",
    "Equal error rate": "How often a pair of updates is misjudged as one person's or as two "
    "people's. Guessing gives 50%.",
    "Word error rate": "The share of words that are wrong, missing or extra.",
    "WER": "Word error rate: the share of words that are wrong, missing or extra.",
    "CER": "Character error rate: the share of characters that are wrong, missing or extra.",
    "Differential privacy": "Noise on the device, with a proof of how little any attack can learn.",
    "Local DP": "Differential privacy in which each device adds all of the noise itself.",
    "Distributed DP": "Differential privacy in which the devices of a secure sum share the noise.",
    "Secure sum": "A protocol that shows the server only the sum of many devices' updates.",
    "Cohort": "The devices whose updates are in one secure sum.",
    "Clipping norm": "The greatest length that an update may have. The noise is set from it.",
    "Epsilon": "The strength of differential privacy. Lower is more private.",
    "Delta": "The small chance that the promise of epsilon does not hold.",
    "Bound": "The highest score that any attack can have, by proof.",
    "Ceiling": "How often a server tells which of two known recordings a device trained on.",
    "Ledger": "A device's own record of the privacy budget that it has spent.",
    "W_g": "The global model, which the server sends. W_s is a device's, after it has trained.",
}
_ATTACKS = {
    "centroid": "four statistics of each tensor of the returned model, as in the paper",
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


def explained(prose: str, cells: Iterable[str]) -> list[str]:
    """The terms in this prose or these cells. An attack counts only where a cell names it."""
    cells = list(cells)
    text, named = " ".join([prose, *cells]), {cell.partition(" ")[0] for cell in cells}
    used = (term for term in _TERMS if re.search(rf"\b{term}s?\b", text, re.IGNORECASE))
    return [
        *(f"{term}: {_TERMS[term]}" for term in used),
        *(f"The attack {name} reads {what}." for name, what in _ATTACKS.items() if name in named),
    ]
