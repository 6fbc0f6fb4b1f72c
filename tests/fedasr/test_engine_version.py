from importlib.metadata import version

import pytest

from fedasr.version import versions


@pytest.mark.parametrize("installed", ["1.25.0", "1.9.0"])
def test_an_older_flower_is_told_to_use_the_local_engine(run, options, monkeypatch, installed):
    versions()  # These are cached, and must not keep the pretended one.
    monkeypatch.setattr(
        "fedasr.version.version", lambda name: installed if name == "flwr" else version(name)
    )
    done = run("audit", **options | {"engine": "flower"})
    assert done.code == 2
    assert f"needs Flower 1.42, and {installed} is installed. Use --engine local" in done.text
