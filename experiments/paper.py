"""The attack of "Personal Attribute Leakage in Federated Speech Models", from W_g to equation 1.

    python -m experiments.paper public.csv targets.csv --attribute gender

It is the slow reference for this audit, which makes the same predictions:

    fedasr audit --shadow-corpus public.csv --corpus targets.csv --attribute gender \\
      --attack centroid --mode eval --precision fp32 --out results/paper
"""

import argparse
import copy
import sys

import numpy as np
import torch

from fedasr.corpora.audio import read_audio
from fedasr.corpora.reading import read_corpus
from fedasr.corpora.utterances import Utterance
from fedasr.errors import InputError, UnusableUtterance, printable
from fedasr.models.families import open_model
from fedasr.models.model import Model


def fine_tune(model: Model, w_g: torch.nn.Module, utterance: Utterance) -> torch.nn.Module:
    """Section 2.1: a device trains W_g on one utterance. The paper gives no optimizer or rate."""
    # Without dropout, the update does not depend on a seed.
    w_s = copy.deepcopy(w_g).eval()
    samples = read_audio(utterance).at_rate(model.sample_rate)
    optimizer = torch.optim.AdamW(w_s.parameters(), lr=1e-5, weight_decay=0)
    model.loss(w_s, model.example(samples, utterance.text)).backward()
    optimizer.step()
    return w_s


def features(w: torch.nn.Module) -> np.ndarray:
    """Section 2.2: z is the mean, standard deviation, minimum and maximum of each tensor."""
    z = []
    for parameter in w.parameters():
        # One step moves these by too little for float32.
        p = parameter.detach().double().numpy()
        z += [p.mean(), p.std(), p.min(), p.max()]
    return np.array(z)


def distance(z: np.ndarray, centroid: np.ndarray) -> float:
    """Equation 1 names the class whose centroid has the least of this distance."""
    return float(np.linalg.norm(z - centroid) / (np.linalg.norm(z) * np.linalg.norm(centroid)))


def attack(model_name: str, shadows: str, targets: str, attribute: str) -> dict[str, str]:
    """Returns the class that the server infers for each utterance of the corpus `targets`."""
    model = open_model(model_name)
    w_g = model.load(seed=0)

    # The attacker fine-tunes a shadow model on each labeled utterance of a public corpus.
    by_class: dict[str, list[np.ndarray]] = {}
    for utterance in read_corpus(shadows).utterances:
        if attribute not in utterance.attributes:
            raise InputError(f"The shadow {utterance.name} has no {attribute}.")
        z_i = features(fine_tune(model, w_g, utterance))
        by_class.setdefault(utterance.attributes[attribute], []).append(z_i)
    centroids = {label: np.mean(z, axis=0) for label, z in by_class.items()}

    # Of a target, the attacker sees only the weights W_s that the device sends back.
    predictions = {}
    for utterance in read_corpus(targets).utterances:
        z_s = features(fine_tune(model, w_g, utterance))
        predictions[utterance.name] = min(centroids, key=lambda c: distance(z_s, centroids[c]))
    return predictions


def main() -> None:
    parser = argparse.ArgumentParser(description="Infer an attribute from fine-tuned weights.")
    parser.add_argument("shadows", help="The attacker's corpus, which has the labels.")
    parser.add_argument("targets", help="A corpus of other speakers.")
    parser.add_argument("--attribute", default="gender")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    args = parser.parse_args()
    try:
        predictions = attack(args.model, args.shadows, args.targets, args.attribute)
    except (InputError, UnusableUtterance) as error:
        sys.exit(printable(f"Error: {error}"))
    for name, label in predictions.items():
        print(printable(f"{name}\t{label}"))


if __name__ == "__main__":
    main()
