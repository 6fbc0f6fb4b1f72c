import pytest

import fedasr
from experiments.launcher import launch
from fedasr.hardware.machine import Hardware

HEAD, CPUS, GPUS = (0, 0), (16, 0), (16, 2)


@pytest.fixture
def federation(options, monkeypatch):
    def federation(machines=None, **changes):
        if machines:
            monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
            monkeypatch.setattr(launch, "_cluster_machines", lambda: machines)
        return launch.federation_for(fedasr.AuditConfig(**options | {"threads": 4} | changes))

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
    assert (chosen.workers, chosen.gpu_share) == (workers, share)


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
    assert federation(workers=4, gpu_share=0.25).workers == 4
    with pytest.raises(fedasr.InputError, match="1 worker on 1 GPU at --gpu-share 1,"):
        federation(workers=4)
