"""Small files that unpack to huge ones."""

import gzip

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedasr.corpora.arrow_files import arrow_records, decompressed_bytes
from fedasr.corpora.headers import Header
from fedasr.corpora.reading import read_corpus
from fedasr.errors import InputError

# A pool has to outlive whatever was allocated from it.
COUNTING_POOL = pa.proxy_memory_pool(pa.default_memory_pool())


@pytest.mark.parametrize(
    ("count", "length", "options"),
    [
        (20_000, 10**6, {"dictionary_pagesize_limit": 2**21}),
        (1, 4 * 10**7, {"use_dictionary": False}),
        (2 * 10**6, 1, {}),
        (40, 10**6, {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}),
    ],
    ids=["repeated", "compressed", "many rows", "prefixes"],
)
def test_a_small_table_that_unpacks_to_a_huge_one_is_refused(tmp_path, count, length, options):
    def column(text):
        return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])

    table = pa.table({"path": column("a"), "text": column("a" * length), "speaker": column("s")})
    path = tmp_path / "m.parquet"
    options = options | {"store_schema": False, "write_statistics": False}
    pq.write_table(table, path, compression="zstd", **options)
    with pytest.raises(InputError, match="over the limit of 32 MiB"):
        read_corpus(str(path))


def test_small_cuts_that_unpack_to_huge_ones_are_refused(tmp_path):
    (path := tmp_path / "cuts.jsonl.gz").write_bytes(gzip.compress(b" " * 2**20) * 64)
    with pytest.raises(InputError, match="over the limit of 32 MiB"):
        read_corpus(f"lhotse:{path}")


def arrow_stream(path, text, compression=None):
    names = pa.DictionaryArray.from_arrays(np.zeros(len(text), np.int8), ["a"])
    table = pa.table({"path": names, "text": text, "speaker": names})
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(str(path), table.schema, options=options) as stream:
        stream.write_table(table)
    return path


@pytest.mark.parametrize("compression", ["zstd", "lz4"])
@pytest.mark.parametrize("as_dictionary", [False, True])
def test_an_arrow_streams_size_is_known_without_unpacking_it(tmp_path, compression, as_dictionary):
    text = pa.array(["a" * 4 * 10**7])
    text = text.dictionary_encode() if as_dictionary else text
    path = arrow_stream(tmp_path / "m.arrow", text, compression)
    assert decompressed_bytes(path) == pytest.approx(4 * 10**7, abs=100)
    assert decompressed_bytes(arrow_stream(tmp_path / "plain.arrow", text)) == 0
    with pytest.raises(InputError, match="over the limit of 32 MiB"):
        next(arrow_records(Header(path, ["path", "text"], {})))


def test_a_saved_dataset_is_refused_before_it_is_unpacked(tmp_path):
    datasets.Dataset.from_dict({"path": ["a"], "text": ["a"], "speaker": ["s"]}).save_to_disk(
        tmp_path
    )
    arrow_stream(next(tmp_path.glob("*.arrow")), pa.array(["a" * 4 * 10**7]), "zstd")
    usual = pa.default_memory_pool()
    pa.set_memory_pool(COUNTING_POOL)
    try:
        with pytest.raises(InputError, match="over the limit of 32 MiB"):
            read_corpus(f"hf:{tmp_path}")
    finally:
        pa.set_memory_pool(usual)
    assert COUNTING_POOL.max_memory() < 10**6
