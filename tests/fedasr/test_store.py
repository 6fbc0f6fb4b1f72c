import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch

from fedasr.errors import InputError
from fedasr.storage.digests import store_key
from fedasr.storage.files import occupied
from fedasr.storage.store import (
    Features,
    Store,
    UpdateFeatures,
    is_intact,
    load_features,
    load_tensors,
    save_tensors,
)

FEATURES = Features(np.arange(1, 6, dtype=np.float32)[None], {"a": 2, "b": 3})


def put_update(store, key):
    store.put(key, UpdateFeatures({"gram.1": FEATURES}, 0.5), 1.5)


def has_measurement(store, key):
    computed = []
    assert store.remembered(key, list[float], lambda: computed.append(1) or [0.25]) == [0.25]
    return not computed


def has_update(store, key):
    return store.has(key, ["gram.1"])


KINDS = {
    "updates/{}/gram.1.safetensors": (put_update, has_update),
    "updates/{}/receipt.json": (put_update, has_update),
    "measurements/{}.json": (has_measurement, has_measurement),
    "tensors/{}.safetensors": (
        lambda store, key: save_tensors(
            store.tensors_path(key), key, {"w": torch.ones(2), "s": torch.tensor(2.0)}, "n"
        ),
        lambda store, key: load_tensors(store.tensors_path(key), key) is not None,
    ),
}


@pytest.mark.parametrize("file", KINDS)
def test_an_entry_with_any_byte_changed_or_missing_counts_as_absent(file):
    (put, has), store = KINDS[file], Store()
    put(store, "key")
    path = store.root / file.format("key")
    whole = path.read_bytes()
    assert has(store, "key")
    for at, byte in enumerate(whole):
        for rest in (
            b"",
            bytes([byte ^ 1]) + whole[at + 1 :],
            bytes([byte ^ 128]) + whole[at + 1 :],
        ):
            path.write_bytes(whole[:at] + rest)
            assert not has(store, "key"), path.read_bytes()


@pytest.mark.parametrize("file", KINDS)
def test_an_entry_under_another_key_counts_as_absent(file):
    (put, has), store = KINDS[file], Store()
    for key in ("mine", "other"):
        put(store, key)
    shutil.copy(store.root / file.format("other"), store.root / file.format("mine"))
    assert (has(store, "mine"), has(store, "other")) == (False, True)


def test_stored_tensors_keep_their_shapes():
    weights = {"matrix": torch.arange(6.0).view(2, 3).T, "scalar": torch.tensor(2.0)}
    save_tensors(path := Store().tensors_path("key"), "key", weights)
    torch.testing.assert_close(load_tensors(path, "key")[0], weights, atol=0, rtol=0)


def test_features_without_a_checksum_open_from_a_capture_but_are_not_trusted_in_the_store():
    store = Store()
    put_update(store, "key")
    path = store.features_path("key", "gram.1")
    for widths, is_whole in (('{"a": 2}', False), ("[", False), ('{"a": 2, "b": 3}', True)):
        metadata = {"version": "1", "widths": widths}
        safetensors.numpy.save_file({"values": FEATURES.values}, path, metadata)
        assert (is_intact(path), has_update(store, "key")) == (is_whole, False)
    np.testing.assert_array_equal(load_features([path]).values, FEATURES.values)


def test_only_an_updates_key_outlives_a_change_to_the_code(monkeypatch):
    before = store_key("update", "speech"), store_key("ceiling", "speech")
    monkeypatch.setattr("fedasr.storage.digests.code_digest", lambda: "edited")
    assert store_key("update", "speech") == before[0] != store_key("update", "other speech")
    assert store_key("ceiling", "speech") != before[1]


def test_of_a_captures_folder_only_the_adversarys_own_predictions_may_be_replaced(tmp_path):
    (run := tmp_path / "run-1").mkdir()
    (run / "run.json").write_text("{}")
    for folder in (run, tmp_path):
        (folder / "predictions.csv").write_text("id,round")
    with occupied(tmp_path):
        pass
    for name in ("report.html", "predictions.csv"):
        (tmp_path / name).write_text("the user's own")
        with pytest.raises(InputError, match=f"its own {name}"), occupied(tmp_path):
            pass
