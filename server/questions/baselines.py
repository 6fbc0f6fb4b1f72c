"""The dull explanations: what a classifier could go by without any update."""

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer

from server.questions.evidence import Evidence


def baseline_features(evidence: Evidence) -> dict[str, np.ndarray]:
    """What could explain a leak without the voice, and the audio itself as a reference."""
    if not (samples := evidence.samples):
        return {}
    seconds = [sum(u.recording.seconds for u in sample.utterances) for sample in samples]
    texts = [" ".join(u.text for u in sample.utterances) for sample in samples]
    letters = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 4), n_features=2**12)
    return {
        "duration": np.log(seconds)[:, None],
        "transcript": letters.transform(texts).astype(np.float32).toarray(),
        "loss": np.log(np.maximum(evidence.losses, 1e-6))[:, None],
        "audio": np.stack([np.mean([u.spectrum for u in s.utterances], axis=0) for s in samples]),
    }
