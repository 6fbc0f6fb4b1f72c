"""One ledger for each device, whatever the spec, the run and the node's other settings."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from flwr.app import ArrayRecord, Context, Message, RecordDict

import fedasr
from fedasr.defenses.ledger import create_or_describe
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


def with_ledger(folder):
    create_or_describe(folder)
    return {"fedasr-budget": str(folder)}


@pytest.fixture
def node(tmp_path):
    return with_ledger(tmp_path / "budget")


@pytest.fixture
def supernode(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/bin/flwr-clientapp"])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "fedasr" / "budgets"


def test_each_folder_has_a_budget_of_its_own(node, tmp_path):
    assert [sent(node), sent(with_ledger(tmp_path / "other")), sent(node)] == [2, 2, 0]


@pytest.mark.parametrize(
    "other",
    [f"{SPEC},norm=2", "distributed-dp:epsilon=1,updates=2,cohort=1", "local-dp:epsilon=9"],
)
def test_another_spec_does_not_renew_it(node, other):
    assert [sent(node), sent(node, other)] == [2, 0]
    state, simulated = RecordDict(), {"partition-id": 0}
    assert [sent(simulated, SPEC, state), sent(simulated, other, state)] == [2, 0]


def test_another_node_config_does_not_renew_it(supernode):
    create_or_describe(supernode)
    assert [sent({"a": 1}), sent({"a": 2})] == [2, 0]
    assert "epsilon was spent on 2 updates" in reply({}, "local-dp:epsilon=9").error.reason


@pytest.mark.parametrize("config", [{}, {"fedasr-epsilon": 8}, {"fedasr-budget": "new"}])
def test_a_node_without_a_ledger_sends_nothing_and_makes_none(config, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert "`fedasr ledger FOLDER`" in reply(config).error.reason
    assert list(tmp_path.iterdir()) == []


def test_a_supernode_with_a_partition_is_real_under_any_name(supernode, monkeypatch):
    assert sent({"partition-id": 0}) == 0
    monkeypatch.setattr(sys, "argv", ["launcher.py"])
    monkeypatch.setitem(sys.modules, "flwr.supernode.runtime.run_clientapp", sys)
    assert sent({"partition-id": 0}) == 0


def test_the_specs_updates_hold_under_a_higher_cap(node, tmp_path):
    assert sent(node | {"fedasr-epsilon": 8}) == 2
    assert sent(node | {"fedasr-epsilon": 8}, f"{SPEC},norm=2") == 0
    assert not reply(
        piloted := with_ledger(tmp_path / "b"), "local-dp:epsilon=30,updates=99"
    ).has_error()
    assert sent(piloted) == 2


def test_a_payment_is_on_the_disk_under_its_name_before_the_client_runs(
    node, tmp_path, monkeypatch
):
    folder, events = tmp_path / "budget", []

    def note(handle):
        is_paid = "[]" not in (folder / "ledger.json").read_text()
        events.append((os.path.samestat(os.fstat(handle), folder.stat()), is_paid))

    monkeypatch.setattr(os, "fsync", note)
    message = Message(RecordDict({"arrays": ArrayRecord(ZERO)}), 1, "train")
    context = Context(1, 1, node, RecordDict(), {})
    fedasr.defense_mod(SPEC)(message, context, lambda *_: events.append("client"))
    assert events == [(False, False), (True, True), "client"]


def test_the_command_creates_a_ledger_once_and_then_shows_it(run, tmp_path):
    assert "Created a ledger" in run("ledger", tmp_path).text
    assert sent({"fedasr-budget": str(tmp_path)}) == 2
    assert "Spent: epsilon 1 at delta 1e-05, on 2 updates" in run("ledger", tmp_path).text
    assert sent({"fedasr-budget": str(tmp_path)}) == 0
    (tmp_path / "ledger.json").write_text("{")
    assert (run("ledger", tmp_path).code, (tmp_path / "ledger.json").read_text()) == (2, "{")


def test_the_updates_of_different_specs_add_up(node):
    assert not reply(node).has_error()
    assert sent(node, "local-dp:epsilon=1,updates=8") == 4


def test_only_the_nodes_config_moves_the_cap(node):
    context = Context(1, 1, node, RecordDict(), {"fedasr-epsilon": 9})
    assert [sent(node | {"fedasr-epsilon": 0.5}), sent(node)] == [0, 2]
    assert through_mod(fedasr.defense_mod(SPEC), ZERO, ZERO, context).has_error()
    # Epsilon 1 and 2 take noise of 3.73 and 1.99, so 1 - 1 / 3.5 of epsilon 2 is left.
    assert sent(node | {"fedasr-epsilon": 2}, "local-dp:epsilon=2,updates=9") == 6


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
    assert "1 update under fedasr 0.2.0" in create_or_describe(supernode)
    assert sent({}, spec) == left


def test_nothing_is_sent_where_it_cannot_be_kept(node, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda handle: os.stat("/no/such/disk"))  # noqa: PTH116
    assert "cannot be kept" in reply(node).error.reason


def test_a_damaged_ledger_is_no_new_budget(node, tmp_path):
    reply(node)
    (tmp_path / "budget" / "ledger.json").write_text("")
    assert "damaged" in reply(node).error.reason
