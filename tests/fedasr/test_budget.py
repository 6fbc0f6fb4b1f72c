"""One ledger for each device, whatever the spec, the run and the node's other settings."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from flwr.app import Context, RecordDict

import fedasr
from fedasr.defenses.specs import parse_defenses
from fedasr.storage.digests import digest
from tests.fedasr.test_defenses import through_mod

SPEC = "local-dp:epsilon=1,updates=2"
ZERO = {"w": torch.zeros(9)}


def reply(config, spec=SPEC, state=None):
    """From a node that has just started, unless it is given a state."""
    context = Context(1, 1, config, RecordDict() if state is None else state, {})
    return through_mod(fedasr.defense_mod(spec), ZERO, ZERO, context)


def sent(config, spec=SPEC, state=None):
    """How many of ten updates leave."""
    return sum(not reply(config, spec, state).has_error() for _ in range(10))


@pytest.fixture
def node(tmp_path):
    return {"fedasr-budget": str(tmp_path / "budget")}


@pytest.fixture
def supernode(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/bin/flwr-clientapp"])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "fedasr" / "budgets"


def test_each_folder_has_a_budget_of_its_own(node, tmp_path):
    assert [sent(node), sent({"fedasr-budget": str(tmp_path / "other")}), sent(node)] == [2, 2, 0]


@pytest.mark.parametrize(
    "other",
    [f"{SPEC},norm=2", "distributed-dp:epsilon=1,updates=2,cohort=1", "local-dp:epsilon=9"],
)
def test_another_spec_does_not_renew_it(node, other):
    assert [sent(node), sent(node, other)] == [2, 0]
    state = RecordDict()
    assert [sent({}, SPEC, state), sent({}, other, state)] == [2, 0]


def test_another_node_config_does_not_renew_it(supernode):
    assert [sent({"a": 1}), sent({"a": 2})] == [2, 0]
    assert "epsilon was spent on 2 updates" in reply({}).error.reason


def test_the_updates_of_different_specs_add_up(node):
    assert not reply(node).has_error()
    assert sent(node, "local-dp:epsilon=1,updates=8") == 4


def test_only_the_nodes_config_moves_the_cap(node):
    context = Context(1, 1, node, RecordDict(), {"fedasr-epsilon": 9})
    assert [sent(node | {"fedasr-epsilon": 0.5}), sent(node)] == [0, 2]
    assert through_mod(fedasr.defense_mod(SPEC), ZERO, ZERO, context).has_error()
    # Epsilon 1 and 2 take noise of 3.73 and 1.99, so epsilon 2 pays for 3.5 times the updates.
    assert sent(node | {"fedasr-epsilon": 2}) == 5


@pytest.mark.parametrize("cap", ["lots", -1, float("nan"), float("inf")])
def test_nothing_is_sent_under_a_cap_that_is_no_epsilon(node, cap):
    assert "is no epsilon" in reply(node | {"fedasr-epsilon": cap}).error.reason


def test_messages_that_come_at_once_cannot_overspend(node):
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(sent, [node] * 4)) == 2


@pytest.mark.parametrize(("spec", "left"), [(SPEC, 1), (f"{SPEC},norm=2", 0)])
def test_what_an_earlier_release_counted_under_any_node_config_stays_spent(supernode, spec, left):
    old = digest("LocalDp", parse_defenses(SPEC).privacy.model_dump())[:16]
    (folder := supernode / digest({"a": 1})[:16] / old).mkdir(parents=True)
    (folder / "1").touch()
    assert sent({}, spec) == left


def test_nothing_is_sent_where_it_cannot_be_kept(tmp_path):
    (tmp_path / "file").touch()
    assert "cannot be kept" in reply({"fedasr-budget": str(tmp_path / "file")}).error.reason


def test_a_damaged_ledger_is_no_new_budget(node, tmp_path):
    reply(node)
    (tmp_path / "budget" / "ledger.json").write_text("")
    assert "damaged" in reply(node).error.reason
