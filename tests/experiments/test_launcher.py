from pathlib import Path

import pytest

import fedasr
from experiments.launcher import launch
from fedasr.defenses.grammar import parse_sweeps
from fedasr.defenses.specs import parse_defenses, restore_defenses
from fedasr.hardware.machine import Hardware
from fedasr.models.layout import Layout
from fedasr.options.base import ClientSetup
from fedasr.options.studies import CompareConfig, from_run_config

HEAD, CPUS, GPUS = (0, 0), (16, 0), (16, 2)


@pytest.fixture
def federation(monkeypatch):
    def federation(machines=None, **changes):
        if machines:
            monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
            monkeypatch.setattr(launch, "_cluster_machines", lambda: machines)
        return launch.workers_for(ClientSetup(threads=4, **changes))

    monkeypatch.setattr("os.cpu_count", lambda: 8)
    return federation


@pytest.mark.parametrize(
    ("machines", "asked", "workers", "share"),
    [
        ([HEAD, CPUS, GPUS], {}, 2, 1),
        ([HEAD, CPUS, GPUS], {"gpu_share": 0.4}, 4, 0.4),
        ([HEAD, CPUS, GPUS], {"device": "cpu"}, 8, 0),
        ([HEAD, CPUS], {}, 4, 0),
        ([HEAD, CPUS], {"workers": 3}, 3, 0),
    ],
)
def test_a_cluster_is_used_as_far_as_it_goes(federation, machines, asked, workers, share):
    chosen = federation(machines, **asked)
    assert (chosen.count, chosen.gpu_share) == (workers, share)


@pytest.mark.parametrize(
    ("machines", "asked", "message"),
    [
        ([HEAD, CPUS], {"device": "cuda"}, "cluster has no GPU"),
        ([HEAD, GPUS], {"workers": 3}, "room for 2 workers .* not for 3"),
        ([HEAD], {}, "room for 0 workers"),
        (None, {"workers": 13, "device": "cpu"}, "at most 12 workers"),
    ],
)
def test_workers_that_flower_would_not_run_are_refused(federation, machines, asked, message):
    with pytest.raises(fedasr.InputError, match=message):
        federation(machines, **asked)


def test_more_workers_than_this_machines_gpus_take_are_refused(federation, monkeypatch):
    monkeypatch.setattr(launch, "detect_hardware", lambda *_: Hardware("cuda", "bf16"))
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    assert federation(workers=4, gpu_share=0.25).count == 4
    with pytest.raises(fedasr.InputError, match="1 worker on 1 GPU at --gpu-share 1,"):
        federation(workers=4)


@pytest.mark.parametrize("name", ["plain", "asr+fl", "a,b", "100%2C", "lr=1|2"])
def test_paths_inside_a_defense_reach_flowers_processes_whole(tmp_path, monkeypatch, name):
    (here := tmp_path / name / "tuned").mkdir(parents=True)
    monkeypatch.chdir(here := here.parent)
    typed = "guard:drift=1,corpus=a.csv+Subspace:file=b.safetensors+clip:norm=1e+3"
    candidates = ["finetuned:model=tuned", "guard:corpus=none", "subspace:file=~/c"]
    config = CompareConfig(corpus="demo", out="out", defense=typed, candidates=candidates)
    run_config = config.to_run_config()
    monkeypatch.chdir(tmp_path)

    arrived = from_run_config(run_config)
    on_a_client = restore_defenses(parse_defenses(arrived.defense).spec, Layout())
    assert (on_a_client.guard.corpus, on_a_client.guard.drift) == (str(here / "a.csv"), 1)
    subspace, clip = (stage.defense for stage in on_a_client.stages)
    assert (subspace.file, clip.norm) == (str(here / "b.safetensors"), 1000)
    tuned, guard, at_home = parse_sweeps(arrived.candidates, most=3)
    assert (tuned.model, str(guard)) == (str(here / "tuned"), "guard:corpus=none")
    assert at_home.steps[0].options == {"file": str(Path.home() / "c")}


@pytest.mark.parametrize("address", ["", "local"])
def test_flower_gets_the_users_paths_and_stays_on_this_machine(tmp_path, monkeypatch, address):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "HF_HOME", "./hf")
    for name, value in {"RAY_ADDRESS": address, "HF_HUB_CACHE": "~/hub", "TMPDIR": "t"}.items():
        monkeypatch.setenv(name, value)
    environment = launch.private_environment(tmp_path)
    paths = [Path(environment[name]) for name in ("HF_HOME", "HF_HUB_CACHE", "TMPDIR")]
    assert paths == [tmp_path / "hf", Path.home() / "hub", tmp_path / "t"]
    assert environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
