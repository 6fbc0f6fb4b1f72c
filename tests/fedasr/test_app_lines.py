import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import fedasr
from fedasr.defenses.deployment import Deployment
from fedasr.defenses.specs import parse_defenses
from fedasr.report.wording import app_lines
from tests.secure_sum import fleet, record, stepping_app

TERMS = "epsilon=1e6,norm=0.1"


@pytest.mark.parametrize(
    ("spec", "colluding", "prefix"),
    [
        (f"local-dp:{TERMS}", 0.2, ""),
        (f"distributed-dp:{TERMS},cohort=4", 0, ""),
        (f"distributed-dp:{TERMS},cohort=3", 0.2, "secure-agg:cohort=4+"),
    ],
)
def test_the_printed_lines_run_a_round(spec, colluding, prefix):
    deployment = Deployment(devices=5, per_round=5, rounds=4, dropouts=0.2, colluding=colluding)
    names = {"fedasr": fedasr, "ClientApp": ClientApp, "model": torch.nn.Linear(2, 2)}
    names |= {"strategy": FedAvg(), "server_round": 3, "weights": {"w": 1}, "mean": {"w": 2}}
    exec(
        app_lines(deployment, "biases", spec, parse_defenses(spec).guarantee.cohort, rate=16), names
    )
    assert (names["SPEC"], names["weights"]) == (prefix + spec, {"w": 9})
    assert [p.requires_grad for p in names["model"].parameters()] == [False, True]
    assert isinstance(names["strategy"], FedAvg) == spec.startswith("local")
    grid = fleet(stepping_app(*names["app"]._mods), 5)
    result = names["strategy"].start(grid, record(w=np.ones(100, "f")), num_rounds=1)
    nodes = np.mean(list(grid.get_node_ids()))
    assert result.arrays["w"].numpy().mean() == pytest.approx(1 + nodes / 1000, abs=1e-4)
