"""Audits of many updates, scaled down."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fedasr
from attacks.catalog import choose_attacks
from attacks.featurizer import BadUpdate, extract_features
from fedasr.models.layout import Layout
from fedasr.models.weights import RunningMean
from fedasr.storage.store import Store
from server.audit import capacity
from server.audit.preparation import prepare
from tests.measurements.sizes import fit_made_up

pytestmark = pytest.mark.usefixtures("no_figures")


def traced_peak(updates, split, attacks):
    tracemalloc.start()
    try:
        answer = fit_made_up(updates, split, attacks, permutations=19)
        return tracemalloc.get_traced_memory()[1], answer
    finally:
        tracemalloc.stop()


def test_fitting_keeps_only_one_folds_matrices(monkeypatch):
    """Those of all six folds and five attacks would take 200 bytes for each pair of updates."""
    monkeypatch.setattr("fedasr.statistics.permutations.MOST_STUDIED", 100)
    peak, answer = traced_peak(600, "kfold", ["auto", "linear"])
    assert peak < 50 * 600**2
    assert min(answer["auto"].balanced_accuracy, answer["linear"].balanced_accuracy) > 0.8


def test_the_memory_of_leaving_one_speaker_out_grows_no_faster_than_one_kernel():
    small, large = (traced_peak(speakers, "loso", ["cross"])[0] for speakers in (40, 80))
    assert large < 4 * small


def test_layers_are_studied_on_a_share_of_many_shadows_and_the_attack_on_all(monkeypatch):
    whole = fit_made_up(120, "kfold", ["gram"], permutations=19)["gram"]
    monkeypatch.setattr("fedasr.statistics.permutations.MOST_STUDIED", 10)
    thinned = fit_made_up(120, "kfold", ["gram"], permutations=19)["gram"]
    assert (thinned.confusion, thinned.by_shadows) == (whole.confusion, whole.by_shadows)
    assert all(thinned.by_layer[layer] < score for layer, score in whole.by_layer.items())


def test_a_store_without_room_is_refused_before_training(options, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(fedasr.InputError, match=r"for 24 updates.*linear takes the most"):
        fedasr.audit(**options | {"attack": "gram,linear"})
    assert not list(Store().root.glob("updates/*"))


def test_room_on_the_disk_counts_every_round_and_the_questions_that_follow(
    options, pairs, run, monkeypatch
):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=400_000))
    options |= {"corpus": pairs, "attack": "gram"}
    assert "for 480 updates" in run("audit", **options, rounds=10).text
    refused = run("audit", **options | {"attribute": "speaker,text", "attack": "gram,text"})
    assert (refused.code, "for 48 updates" in refused.text) == (2, True)


def test_an_audit_past_the_memory_is_refused_with_the_attacks_to_leave_out(options, monkeypatch):
    options |= {"attack": "gram,auto", "max_per_class": 3}
    audit = prepare(fedasr.AuditConfig(**options))
    sizes = capacity.feature_bytes(audit.attacks.featurizers, audit.model.layout)
    monkeypatch.setattr(
        capacity, "memory_limit", lambda: capacity.memory_needed(audit, sizes)["gram"]
    )
    with pytest.raises(fedasr.InputError, match=r"6 updates needs about .* leave out auto\.$"):
        fedasr.audit(**options)
    assert not list(Store().root.glob("updates/*"))
    assert fedasr.audit(**options | {"attack": "gram"}).run.trained == 6
    key = next(Store().root.glob("updates/*")).name
    assert Store().features([key], "gram.1").values.nbytes == sizes["gram.1"]


def test_sharing_the_cores_changes_no_feature_and_no_mean():
    generator = torch.Generator().manual_seed(0)
    before, after = (
        {f"w{n}": torch.randn(4500, 64, generator=generator) for n in range(4)} for _ in range(2)
    )
    layout = Layout({name: tuple(t.shape) for name, t in before.items()}, frozenset(["w0"]))
    featurizers, outcomes = choose_attacks([]).featurizers, []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        mean = RunningMean(before)
        mean.add(after, 2)
        features = extract_features(featurizers, layout, before, after).features.values()
        outcomes.append([*(each.values for each in features), *mean.change().values()])
        assert torch.get_num_threads() == threads
    assert all(np.array_equal(*pair) for pair in zip(*outcomes, strict=True))
    with pytest.raises(BadUpdate, match="w2 is not finite"):
        extract_features(featurizers, layout, before, after | {"w2": after["w2"] / 0})
