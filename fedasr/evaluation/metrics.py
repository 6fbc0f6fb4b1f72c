"""Metrics for many labelings at once: truth is (labeling, target), scores add a class axis."""

import numpy as np
from scipy.stats import rankdata


def balanced_accuracy(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The mean recall over the classes that have targets."""
    correct = predicted == truth
    members = [truth == label for label in np.unique(truth[0])]
    return np.mean([(correct & member).sum(1) / member.sum(1) for member in members], axis=0)


def auc(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The mean area under each class's ROC curve against the rest, from the Mann-Whitney U."""
    areas = []
    # With two classes both curves have the same area.
    for label in [1] if scores.shape[2] == 2 else np.unique(truth[0]):
        member = truth == label
        positives, negatives = member.sum(1), (~member).sum(1)
        rank_sum = (rankdata(scores[:, :, label], axis=1) * member).sum(1)
        areas.append((rank_sum - positives * (positives + 1) / 2) / (positives * negatives))
    return np.mean(areas, axis=0)


def balanced_weights(truth: np.ndarray) -> np.ndarray:
    """Each target's share in the balanced accuracy of one labeling."""
    return 1 / np.bincount(truth)[truth] / len(set(truth))
