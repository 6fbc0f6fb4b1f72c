"""A demonstration of how a perfect accuracy can come from nothing.

The Wav2Vec2 checkpoint lacks `masked_spec_embed`, so each load draws it anew. If each class is
trained from a load of its own, the statistics of W_s tell the loads apart, whatever the labels.
"""

from dataclasses import replace

import numpy as np

from attacks.centroid import NearestCentroid
from fedasr.evaluation.trial import Trial
from fedasr.planning.selection import speaker_order
from fedasr.planning.splits import k_fold
from fedasr.reproduction import PAPERS_ATTACK
from fedasr.result import AttackResult
from fedasr.store import Store
from server.collection import Collector
from server.contenders import plain_contender
from server.local import LocalEngine
from server.preparation import Prepared
from server.status import silent


def loading_trap(first: Prepared, second: Prepared) -> dict[str, AttackResult]:
    """From two audits of the same samples that differ in their seed, and so in their load."""
    config, speakers = first.config, first.plan.design.speakers
    labels = np.isin(speakers, speaker_order(speakers, config.seed)[::2]).astype(int)
    design = k_fold(labels, speakers, config.folds, config.seed)
    (featurizer,) = first.arsenal.members[PAPERS_ATTACK]

    def keys(prepared: Prepared) -> list[str]:
        prepared = replace(prepared, plan=first.plan)
        shadows = Collector(prepared, LocalEngine(config), silent).collect().rounds[0].shadows
        return [shadows[sample] for sample in range(len(labels))]

    one, other = keys(first), keys(second)
    variants = {"one load": one, "a load for each class": np.where(labels, one, other).tolist()}
    trial = Trial(design, ["heads", "tails"], config.permutations, config.seed)
    contenders = {
        name: plain_contender(design, Store().features(chosen, featurizer), NearestCentroid())
        for name, chosen in variants.items()
    }
    return {name: trial.run({name: contender})[0][name] for name, contender in contenders.items()}
