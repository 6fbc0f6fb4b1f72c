"""The lines that `recommend` prints, and the snippets of docs/protect.md, run as printed."""

import re
from types import SimpleNamespace

import pytest
import torch
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

import fedasr
from fedasr.defenses.deployment import Deployment
from fedasr.defenses.specs import parse_defenses
from fedasr.flower import deadline
from fedasr.plugins import ROOT
from fedasr.report.recipes import app_lines
from tests.secure_sum import fleet

TERMS = "epsilon=1e6,norm=0.1"
SNIPPETS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/protect.md").read_text(), re.DOTALL)


@pytest.fixture
def toy(monkeypatch):
    """A user's app and model, under the names that the snippets use. No reply waits."""
    monkeypatch.setattr(deadline.Deadline, "wait", lambda *_: None)
    model, app = torch.nn.Linear(1, 1), ClientApp()
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)

    @app.train()
    def train(message: Message, context: Context):
        """One step on the loss (bias - 9) ** 2, from a client that returns its whole state."""
        sent = message.content["arrays"].to_torch_state_dict()
        state = model.state_dict() | {"bias": sent["bias"] - 0.1 * (sent["bias"] - 9)}
        return Message(RecordDict({"arrays": ArrayRecord(state)}), reply_to=message)

    return {"fedasr": fedasr, "model": model, "app": app}


@pytest.mark.parametrize(
    ("spec", "colluding", "prefix"),
    [
        (f"local-dp:{TERMS}", 0.2, ""),
        (f"secure-agg:cohort=4,enrolled=true+distributed-dp:{TERMS},cohort=3", 0.2, ""),
        (f"distributed-dp:{TERMS},cohort=3", 0.2, "secure-agg:cohort=4+"),
    ],
)
def test_the_printed_lines_run_a_round(toy, spec, colluding, prefix):
    deployment = Deployment(devices=5, per_round=5, rounds=4, dropouts=0.2, colluding=colluding)
    exec(app_lines(deployment, "biases", spec, parse_defenses(spec).guarantee.cohort, rate=16), toy)
    assert toy["SPEC"] == prefix + spec
    assert [p.requires_grad for p in toy["model"].parameters()] == [False, True]
    result = toy["strategy"].start(fleet(toy["app"], 5), ArrayRecord(toy["model"].state_dict()), 1)
    assert result.arrays.to_numpy_ndarrays() == [0, pytest.approx(16 * 0.1, abs=0.01)]


@pytest.mark.parametrize("snippet", SNIPPETS, ids=lambda code: str(SNIPPETS.index(code)))
def test_each_snippet_of_the_page_lowers_a_toy_models_loss(toy, snippet, monkeypatch):
    """A snippet that sets no strategy or no spec goes with the first one's."""

    def start(strategy, grid, arrays, num_rounds):
        started.append((strategy, arrays))

    started = []
    with monkeypatch.context() as patch:
        for kind in (fedasr.RoundRobinFedAvg, fedasr.SecureAggregation):
            patch.setattr(kind, "start", start)
        given = toy | {"grid": SimpleNamespace(), "ArrayRecord": ArrayRecord}
        if "SPEC =" not in snippet:
            exec(SNIPPETS[0], first := dict(given))
            given["SPEC"] = first["SPEC"]
        exec(snippet, given)
    strategy, arrays = started[-1]
    grid = fleet(given["app"], strategy.min_train_nodes)
    bias = strategy.start(grid, arrays, 1).arrays["bias"].numpy()
    assert 0 < bias < 9
