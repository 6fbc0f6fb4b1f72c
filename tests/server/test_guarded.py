"""The guard as a defense of simulated devices."""

import pytest

import clients.app
import fedasr
from fedasr.defenses.guard import Guard
from fedasr.results.base import Report
from server.audit.audit import audit_job
from server.engines.flower import FlowerEngine
from server.federation.runtime import runtime_for
from tests.grid import DirectGrid

pytestmark = pytest.mark.usefixtures("no_figures")
REFUSED = "the device's guard refused the weights"
GUARD = "guard:corpus=none"


@pytest.fixture
def options(options):
    return options | {"max_per_class": 2}


@pytest.fixture
def listening(options, pairs, wide_whisper):
    return options | {"corpus": pairs, "model": wide_whisper, "attribute": "audio", "attack": ""}


@pytest.fixture
def checks(monkeypatch):
    calls, refusal = [], Guard.refusal
    monkeypatch.setattr(Guard, "refusal", lambda *args: calls.append(1) or refusal(*args))
    return calls


def test_a_trap_is_stopped_though_the_store_has_its_updates(listening, run, checks):
    listening |= {"max_per_class": 3}
    assert fedasr.audit(**listening).verdict == "leaks"
    ended = run("audit", **listening, defense=GUARD)
    result = Report.load(listening["out"])
    assert (ended.code, result.verdict, result.passes, checks) == (0, "inconclusive", False, [1])
    assert result.reason.startswith(REFUSED)
    assert "guard stopped this server" in ended.text
    assert "only differential privacy proves anything" in result.headline


def test_the_overview_says_that_the_guard_stopped_the_server_that_cheats(listening):
    fedasr.audit(**listening | {"attribute": "", "attack": "gram"}, defense=GUARD)
    overview = Report.load(listening["out"])
    assert (overview.cheating.kind, "audio" in overview.not_tested) == ("stopped", False)
    assert "guard stopped this server" in (listening["out"] / "report.html").read_text()


def test_flower_devices_refuse_to_be_silenced(options, checks):
    config = fedasr.AuditConfig(**options, server="isolate", cohort=3, defense=f"biases+{GUARD}")
    engine = FlowerEngine(config.clients, DirectGrid(clients.app.app, 2, config.to_run_config()))
    with runtime_for(config, engine) as runtime:
        (result,) = audit_job(config, runtime).run()
    assert (result.kind, result.reason.startswith(REFUSED), len(checks)) == ("stopped", True, 2)


def test_an_honest_audit_has_the_same_updates_and_result_with_a_guard(options):
    plain, guarded = (fedasr.audit(**options, defense=spec) for spec in ("none", "guard"))
    assert (guarded.run.trained, guarded.run.stored) == (0, plain.run.trained)
    own = {"run", "config", "command"}
    assert guarded.model_dump(exclude=own) == plain.model_dump(exclude=own)


def test_a_refusal_after_the_first_round_is_not_called_a_stop(options):
    fedasr.audit(**options, rounds=2)
    with pytest.raises(fedasr.AuditError, match=f"In round 2, {REFUSED}.*--rounds 1"):
        fedasr.audit(**options, rounds=2, defense=f"{GUARD},drift=1e-9")


@pytest.mark.parametrize(
    ("spec", "refused"), [("lora+guard:corpus={}", []), (f"{GUARD},drift=1e-9", [4])]
)
def test_a_training_counts_the_updates_that_were_refused(options, pairs, checks, spec, refused):
    quick = {"rounds": 3, "per_round": 2, "test_utterances": 4, "max_per_class": None}
    own = {"corpus": pairs, "attribute": "none", "attack": "", "defense": spec.format(pairs)}
    warnings = fedasr.train(**options | quick | own).warnings
    assert [int(w.split()[0]) for w in warnings if f"updates failed: {REFUSED}" in w] == refused
    assert len(checks) == (2 if refused else 3)


def test_a_stop_is_reported_under_several_seeds(options):
    stops = fedasr.audit(**options, server="isolate", cohort=3, defense=GUARD, seeds=[0, 1])
    assert [run.kind for run in stops.runs.values()] == ["stopped", "stopped"]


@pytest.mark.parametrize("command", [["audit"], ["train", "--rounds=1", "--per-round=1"]])
def test_a_guards_missing_corpus_is_bad_input(options, run, command):
    refused = run(*command, **options, defense="guard:corpus=/nowhere.csv")
    assert (refused.code, "/nowhere.csv does not exist" in refused.text) == (2, True)
