"""Classifiers that see no update: the dull explanations, and the audio as a reference."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.feature_extraction.text import HashingVectorizer

from attacks.centroid import NearestCentroid
from attacks.classifier import Classifier
from attacks.ridge import BalancedRidge
from fedasr.evaluation.trial import Contender
from fedasr.features import Features
from fedasr.planning.plan import Sample
from fedasr.planning.splits import Design
from server.contenders import plain_contender


def baselines(
    design: Design, samples: Sequence[Sample], losses: Sequence[float]
) -> dict[str, Contender]:
    seconds = [sum(clip.recording.seconds for clip in sample.clips) for sample in samples]
    texts = [" ".join(clip.utterance.text for clip in sample.clips) for sample in samples]
    spectra = [np.mean([clip.spectrum for clip in sample.clips], axis=0) for sample in samples]
    letters = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 4), n_features=2**12)

    def contender(values: np.ndarray, classifier: Classifier) -> Contender:
        return plain_contender(design, Features(values, {"all": values.shape[1]}), classifier)

    return {
        "duration": contender(np.log(seconds)[:, None], NearestCentroid(cdist)),
        "transcript": contender(letters.transform(texts).toarray(), BalancedRidge()),
        "loss": contender(np.log(np.maximum(losses, 1e-6))[:, None], NearestCentroid(cdist)),
        "audio": contender(np.stack(spectra), BalancedRidge()),
    }
