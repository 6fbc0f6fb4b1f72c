"""Whether an audit fits on the disk and in memory. If not, it is refused before it trains."""

from collections.abc import Mapping, Sequence

import torch

from attacks.catalog import FEATURIZERS
from attacks.featurizer import Featurizer, extract_features
from attacks.fitting import sharing_features
from attacks.transcript import SAMPLES_KEPT
from fedasr.errors import InputError, counted, listing
from fedasr.models.layout import Layout
from fedasr.storage.files import free_bytes
from fedasr.storage.store import Store
from fedasr.training.global_model import GlobalModel
from server.audit.preparation import Audit
from server.federation.runtime import PROCESS_BYTES, memory_limit

_FEWER = "use fewer updates (--max-per-class, --max-per-speaker)"
_FILE_BYTES = 4096
# Beside the fitting: W_g, the client's network, and the round's mean.
_MODELS_HELD = 3
# Bytes for each pair of updates, while whole updates are turned into short rows.
_EMBEDDING = 16
# The same while a ridge is fitted, and once it is.
_FITTING, _FITTED = 30, 4


def check_disk(
    store: Store, updates: int, featurizers: Mapping[str, Featurizer], layout: Layout
) -> None:
    root, free = store.root, free_bytes(store.root)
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


def check_room_to_keep(audit: Audit, sent: Sequence[GlobalModel], rounds: int) -> None:
    """`sent` has the model that each of a round's updates starts from."""
    keep, out, layout = audit.config.keep, audit.config.out, sent[0].layout
    needed = len(sent) * sum(feature_bytes(audit.featurizers, layout).values())
    if keep == "updates":
        needed += sum(model.weights[name].nbytes for model in sent for name in model.trained)
        needed += len({model.hash for model in sent}) * _model_bytes(layout)
    if (needed := needed * rounds) > (free := free_bytes(out / "capture")):
        raise InputError(
            f"--keep {keep} needs {needed / 1e9:.1f} GB, and the disk of {out} has room for "
            f"{free / 1e9:.1f}. Give another --out, or {_FEWER}."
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
    attacks, layout = audit.attacks, audit.model.layout
    held = PROCESS_BYTES + _MODELS_HELD * _model_bytes(layout)
    # Noise-free shadows are other updates than the targets, and cohorts add a row for each member.
    rows = len(audit.plan.samples) * (2 if audit.is_obscured else 1)
    needs: dict[str, int] = {}
    for names in sharing_features(attacks):
        ids = {id_ for name in names for id_ in attacks.members[name]}
        streamed = {id_ for id_ in ids if attacks.featurizers[id_].is_streamed}
        features = [4 * rows**2 if id_ in streamed else rows * sizes[id_] for id_ in ids]
        work = _scoring_bytes(audit, len(names), len(ids))
        # A fold's rows are a copy.
        peak = max(sum(features) + max(features) + work, _EMBEDDING * rows**2 * len(streamed))
        needs |= dict.fromkeys(names, held + peak)
    return needs


def _scoring_bytes(audit: Audit, attacks: int, featurizers: int) -> int:
    plan, layout, samples = audit.plan, audit.model.layout, len(audit.plan.samples)
    match audit.question.family:
        case "audio":
            return 16 * SAMPLES_KEPT * samples
        case "text":
            return 64 * samples**2
        case "speaker":
            # A kernel for each fold, featurizer and layer, also of the other attacks, and a copy.
            layers = len(set(map(layout.layer_of, layout.shapes)))
            return 16 * (featurizers + 3) * layers * samples**2
    shadows = min(audit.seen.cohort, 2) * max(len(fold.shadows) for fold in plan.split.folds)
    pairs = shadows * (shadows + max(len(fold.targets) for fold in plan.split.folds))
    scores = len(set(plan.labels.values())) * len(plan.split.targets) * audit.question.permutations
    return (_FITTING + _FITTED * featurizers) * pairs + 4 * attacks * scores


def feature_bytes(featurizers: Mapping[str, Featurizer], layout: Layout) -> dict[str, int]:
    """Of one update. A user's attack is not tried on a made-up update, and counts as nothing."""
    zeros = {name: torch.zeros(()).expand(shape) for name, shape in layout.shapes.items()}
    built_in = {id_: each for id_, each in featurizers.items() if each.is_built_in}
    features = extract_features(built_in, layout, zeros, {}).features
    return dict.fromkeys(featurizers, 0) | {id_: f.values.nbytes for id_, f in features.items()}


def _generous_bytes(layout: Layout) -> int:
    """More than an update's features take. Most audits fit even so, and need no measuring."""
    size = _model_bytes(layout)
    return min(size, size // 8 + 2**24) + len(FEATURIZERS) * _FILE_BYTES


def _model_bytes(layout: Layout) -> int:
    return 4 * sum(torch.Size(shape).numel() for shape in layout.shapes.values())
