"""Whether an audit fits on the disk and in memory. If not, it is refused before it trains."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from attacks.attack import Attack
from attacks.catalog import FEATURIZERS
from attacks.extraction import extract_features
from attacks.fitting import sharing_features
from attacks.linear import Linear
from fedasr.errors import InputError, counted, listing
from fedasr.models.layout import Layout
from fedasr.questions.attribute import AttributeQuestion
from fedasr.questions.speaker import SpeakerQuestion
from fedasr.storage.store import Store
from server.preparation import Audit

_FEWER = "use fewer updates (--max-per-class, --max-per-speaker)"
_FILE_BYTES = 4096
# Beside the fitting: the libraries, W_g, the client's network, and the round's mean.
_PROCESS_BYTES, _MODELS_HELD = 10**9, 3
# Bytes for each pair of updates that are compared, while a ridge is fitted and once it is.
_FITTING, _FITTED, _EMBEDDING, _MATCHING = 30, 4, 16, 64


def check_disk(updates: int, featurizers: Mapping[str, Attack], layout: Layout) -> None:
    root = Store().root
    free = shutil.disk_usage(next(path for path in root.parents if path.exists())).free
    if updates * _generous_bytes(layout) < free:
        return
    sizes = feature_bytes(featurizers, layout)
    if (needed := updates * sum(size + _FILE_BYTES for size in sizes.values())) > free:
        largest = max(sizes, key=sizes.__getitem__)
        raise InputError(
            f"The attacks need {needed / 1e9:.1f} GB for {counted(updates, 'update')}, and {root} "
            f"has room for {free / 1e9:.1f}. Move the store with FEDASR_CACHE, {_FEWER}, or leave "
            f"attacks out of --attack: {largest.partition('.')[0]} takes the most, "
            f"{updates * sizes[largest] / 1e9:.1f} GB."
        )


def check_memory(audit: Audit) -> None:
    limit, layout = memory_limit(), audit.model.layout
    generous = dict.fromkeys(audit.attacks.featurizers, _generous_bytes(layout))
    if max(memory_needed(audit, generous).values()) < limit:
        return
    needs = memory_needed(audit, feature_bytes(audit.attacks.featurizers, layout))
    if too_large := [name for name, need in needs.items() if need > limit]:
        attacks = "" if len(too_large) == len(needs) else f", or leave out {listing(too_large)}"
        raise InputError(
            f"Fitting the attacks on {counted(len(audit.plan.samples), 'update')} needs about "
            f"{max(needs.values()) / 1e9:.1f} GB of memory, and this machine has "
            f"{limit / 1e9:.1f}. To fit, {_FEWER}{attacks}."
        )


def memory_needed(audit: Audit, sizes: Mapping[str, int]) -> dict[str, int]:
    """The peak while each attack is fitted, from the bytes of one update's features."""
    split, attacks, question = audit.plan.split, audit.attacks, audit.question
    held = _PROCESS_BYTES + _MODELS_HELD * _model_bytes(audit.model.layout)
    # Noise-free shadows are other updates than the targets, and cohorts add a row for each member.
    rows = len(audit.plan.samples) * (2 if audit.is_obscured else 1)
    shadows = max(len(f.shadows) for f in split.folds) * (2 if audit.channel.cohort > 1 else 1)
    pairs = shadows * (shadows + max(len(fold.targets) for fold in split.folds))
    needs: dict[str, int] = {}
    for names in sharing_features(attacks):
        ids = {id_ for name in names for id_ in attacks.members[name]}
        streamed = {id_ for id_ in ids if isinstance(attacks.featurizers[id_], Linear)}
        features = [4 * rows**2 if id_ in streamed else rows * sizes[id_] for id_ in ids]
        if isinstance(question, AttributeQuestion):
            scores = 4 * len(question.classes) * len(split.targets) * (question.permutations + 1)
            work = (_FITTING + _FITTED * len(ids)) * pairs + len(names) * scores
        elif isinstance(question, SpeakerQuestion):
            # A kernel for each fold, featurizer and layer, and a copy of one attack's.
            layers = len(set(map(audit.model.layout.layer_of, audit.model.layout.shapes)))
            work = 16 * (len(attacks.featurizers) + 1) * layers * len(audit.plan.samples) ** 2
        else:
            work = _MATCHING * len(split.targets) ** 2
        # A fold's rows are a copy.
        peak = max(sum(features) + max(features) + work, _EMBEDDING * rows**2 * len(streamed))
        needs |= dict.fromkeys(names, held + peak)
    return needs


def feature_bytes(featurizers: Mapping[str, Attack], layout: Layout) -> dict[str, int]:
    """Of one update. A user's attack is not tried on a made-up update, and counts as nothing."""
    zeros = {name: torch.zeros(()).expand(shape) for name, shape in layout.shapes.items()}
    built_in = {id_: each for id_, each in featurizers.items() if id_ in FEATURIZERS}
    features = extract_features(built_in, layout, zeros, {}).features
    return dict.fromkeys(featurizers, 0) | {id_: f.values.nbytes for id_, f in features.items()}


def memory_limit() -> int:
    """The machine's, or its container's."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _generous_bytes(layout: Layout) -> int:
    """More than an update's features take. Most audits fit even so, and need no measuring."""
    size = _model_bytes(layout)
    return min(size, size // 8 + 2**24) + len(FEATURIZERS) * _FILE_BYTES


def _model_bytes(layout: Layout) -> int:
    return 4 * sum(torch.Size(shape).numel() for shape in layout.shapes.values())
