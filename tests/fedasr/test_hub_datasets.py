"""Datasets on the Hugging Face Hub, against a stand-in for it."""

import gzip
import shutil
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest

from fedasr.corpora.reading import absolute_spec, read_corpus
from fedasr.errors import InputError
from tests.layouts import (
    hub_repository,
    lines,
)


@pytest.fixture(autouse=True)
def _own_datasets_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))


def test_a_datasets_splits_can_be_chosen(tmp_path):
    spec = hub_repository(tmp_path)
    assert [u.attributes["split"] for u in read_corpus(f"{spec}:split=test").utterances] == [
        "test"
    ] * 3
    with pytest.raises(InputError, match=r"no split 'dev'. It has: train, test"):
        read_corpus(f"{spec}:split=dev")


def test_a_packed_table_is_refused_with_its_cause(tmp_path):
    (tmp_path / "train.csv.gz").write_bytes(gzip.compress(b"path,text,speaker\na.wav,go,ann\n"))
    with pytest.raises(InputError, match="must be unpacked"):
        read_corpus(f"hf:{tmp_path}")


def test_a_dataset_with_several_configs_names_them(tmp_path):
    spec = hub_repository(tmp_path)
    configs = [f"- {{config_name: {n}, data_files: data/{n}-*}}" for n in ("train", "test")]
    lines(tmp_path / "README.md", ["---", "configs:", *configs, "---"])
    assert len(read_corpus(f"{spec}:config=test").utterances) == 3
    for choice in ("", ":config=dev"):
        with pytest.raises(InputError, match=r"'train', 'test'.*hf:ID:config=NAME"):
            read_corpus(spec + choice)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A dataset on the Hub, with a shard of a gigabyte for each split."""
    hub_repository(tmp_path)
    names = {split: f"data/{split}-00000-of-00001.parquet" for split in ("train", "test")}
    hub = SimpleNamespace(asked=[], fetched=[], free=3e9, is_online=True, cache=tmp_path / "hub")
    from_folder = datasets.load_dataset_builder

    def builder(name, config, **options):
        if name != "lab/set":
            return from_folder(name, config, **options)
        if not hub.is_online:
            raise ConnectionError("Couldn't reach the Hub")
        hub.asked.append((config, options))
        files = {split: [f"hf://datasets/lab/set@abc/{file}"] for split, file in names.items()}
        return SimpleNamespace(config=SimpleNamespace(data_files=files))

    def download(id_, name, revision, repo_type):
        hub.fetched.append((name.partition("-")[0], revision))
        return tmp_path / name

    info = SimpleNamespace(
        siblings=[SimpleNamespace(rfilename=n, size=1e9) for n in names.values()]
    )
    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", lambda *_, **__: info)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=hub.free))
    return hub


def test_of_an_id_only_the_chosen_split_and_revision_are_fetched(hub):
    spec = absolute_spec("HF:lab/set:config=de,split=test,revision=v2")
    assert len(read_corpus(spec).utterances) == 3
    assert (hub.asked, hub.fetched) == ([("de", {"revision": "v2"})], [("data/test", "abc")])


def test_a_missing_column_is_found_in_the_first_shard(hub):
    with pytest.raises(InputError, match="no column reader"):
        read_corpus("hf:lab/set", ["speaker=reader"])
    assert len(hub.fetched) == 1


def test_a_dataset_that_the_disk_cannot_hold_is_not_begun(hub):
    hub.free = 1.5e9
    with pytest.raises(InputError, match=r"takes 2\.0 GB more, .* has 1\.5 GB free"):
        read_corpus("hf:lab/set")
    assert hub.fetched == []


def test_a_dataset_that_was_read_once_is_read_offline(hub):
    online = list(read_corpus("hf:lab/set:split=test").utterances)
    hub.is_online = False
    assert list(read_corpus("hf:lab/set:split=test").utterances) == online


def test_a_dataset_that_another_program_cached_is_read_offline(hub, tmp_path):
    hub.is_online, repository = False, hub.cache / "datasets--lab--set"
    shutil.copytree(tmp_path / "data", repository / "snapshots" / ("a" * 40) / "data")
    lines(repository / "refs/main", []).write_text("a" * 40)
    corpus = read_corpus("hf:lab/set")
    assert (len(corpus.utterances), "could not be asked" in corpus.notes[0]) == (8, True)
