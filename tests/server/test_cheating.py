"""Servers that cheat, and the question of the sound."""

import numpy as np
import pytest
import soundfile
import torch

import clients.app
import fedasr
from attacks.servers.catalog import SERVERS
from fedasr.defenses.after_training import LocalDp
from fedasr.defenses.specs import parse_defenses
from fedasr.models.weights import hash_weights
from fedasr.report.findings import summarize
from server.audit.preparation import prepare
from server.engines.flower import FlowerEngine
from tests import speech, tiny
from tests.grid import DirectGrid
from tests.running import audited

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def listening(options, pairs, wide_whisper, monkeypatch):
    monkeypatch.setattr("server.audit.audit._VOICES", 6)
    chosen = {"corpus": pairs, "model": wide_whisper, "attribute": "audio", "attack": ""}
    return options | chosen | {"max_per_class": 4}


@pytest.mark.parametrize("server", ["isolate", "fake-devices", "my_server:Silencing"])
def test_a_secure_sum_alone_hides_nothing(options, example_plugins, shared_store, server):
    options |= {"max_per_class": 6}
    plain = fedasr.audit(**options)
    opened = fedasr.audit(**options, cohort=8, server=server)
    assert (opened.server, opened.verdict, opened.ceiling) == (server, "leaks", 1)
    assert opened.best.balanced_accuracy == plain.best.balanced_accuracy


def test_both_engines_isolate_alike(options, tmp_path, monkeypatch):
    options |= {"max_per_class": 2, "server": "isolate", "cohort": 3}
    options["defense"] = "distributed-dp:epsilon=1e5,norm=0.01"
    fedasr.audit(**options)
    monkeypatch.setenv("FEDASR_CACHE", str(tmp_path / "flower"))
    config = fedasr.AuditConfig(**options | {"out": tmp_path / "by-flower"})
    audited(
        prepare(config),
        FlowerEngine(config.clients, DirectGrid(clients.app.app, 2, config.to_run_config())),
    )
    one, other = (speech.read_rows(out / "predictions.csv") for out in (options["out"], config.out))
    assert one == other


def test_the_bound_is_the_one_that_holds_against_the_server(options):
    options |= {"max_per_class": 2, "cohort": 4}
    spec = "distributed-dp:epsilon=1,norm=1e-4,cohort=4"
    isolated, faked = (
        fedasr.audit(**options, defense=spec, server=s) for s in ("isolate", "fake-devices")
    )
    # mu is 0.268 at epsilon 1, and twice that with a quarter of the noise's variance.
    assert (isolated.bound, faked.bound) == pytest.approx((0.5533, 0.6057), abs=2e-4)
    assert (faked.guarantee.cohort, isolated.ceiling < faked.ceiling < faked.bound) == (1, True)


def test_among_enrolled_devices_the_bound_against_fake_ones_is_the_honest_one(options):
    spec = "secure-agg:cohort=4,enrolled=true+distributed-dp:epsilon=1,norm=1e-4,cohort=3"
    result = fedasr.audit(**options | {"max_per_class": 2}, defense=spec, server="fake-devices")
    assert (result.bound, result.guarantee.enrolled) == (pytest.approx(0.5533, abs=2e-4), True)
    assert 0.5 < result.ceiling <= result.bound
    assert any("cannot fake any" in warning for warning in result.warnings)


def test_enrollment_without_noise_is_no_guarantee_and_still_leaks(options, shared_store):
    options |= {"max_per_class": 6, "defense": "secure-agg:cohort=8,enrolled=true"}
    result = fedasr.audit(**options, server="fake-devices")
    assert (result.verdict, result.guarantee) == ("leaks", None)


def test_one_device_of_the_readmes_recipe_has_epsilon_220():
    spec = "distributed-dp:epsilon=3.24,updates=20,cohort=500"
    assert parse_defenses(spec).proof(fakes_devices=True).guarantee.epsilon == pytest.approx(
        220, rel=0.01
    )


@pytest.mark.parametrize("name", [*(n for n in SERVERS if "trap" not in n), "my_server:Silencing"])
def test_every_server_keeps_the_contract(name, example_plugins):
    fedasr.check_server(name)


@pytest.mark.parametrize("name", [name for name in SERVERS if "trap" in name])
def test_every_trap_keeps_the_contract_on_weights_that_it_has_altered(name, tmp_path):
    sent = []

    class Noting(SERVERS[name]):
        def to_target(self, broadcast):
            sent.append((broadcast.weights, super().to_target(broadcast)))
            return sent[-1][1]

    # A quiet trap needs room in the model.
    fedasr.check_server(Noting, model=tiny.save_whisper(tmp_path, width=160))
    assert {hash_weights(before) != hash_weights(after) for before, after in sent} == {True}


def test_the_contract_names_what_a_server_breaks():
    class Sloppy(fedasr.Server):
        def to_target(self, broadcast):
            return {
                n: t.add_(np.random.default_rng().normal()) for n, t in broadcast.weights.items()
            }

    with pytest.raises(
        AssertionError, match=r"(?s)leaves the broadcast alone.*same model each time"
    ):
        fedasr.check_server(Sloppy)


def test_a_server_that_sends_no_model_is_refused(options):
    class Short(fedasr.Server):
        def to_target(self, broadcast):
            return {"w": torch.ones(1)}

    with pytest.raises(fedasr.InputError, match="does not give a model"):
        fedasr.audit(**options, server=Short)


def test_a_trap_rebuilds_the_sound_which_is_played_only_on_request(listening, run, shared_store):
    result, out = fedasr.audit(**listening), listening["out"]
    assert (result.kind, result.server, result.verdict) == ("audio", "trap", "leaks")
    # This small model takes in only 16 bands.
    assert result.correlation > result.correlation_other + 0.4
    sounds = list(out.glob("sound/*.wav"))
    assert {(soundfile.info(f).samplerate, f.stat().st_mode & 0o77) for f in sounds} == {
        (16_000, 0)
    }
    assert len(sounds) == 2 * result.n_speakers == 16
    hidden = (out / "report.html").read_text()
    assert not any(word in hidden for word in ("<audio", *(clip.said for clip in result.examples)))
    assert run("report", out, "--show-speech").code == 0
    assert (out / "report.html").read_text().count("data:audio/wav;base64,UklG") == 6


def test_an_honest_server_hears_nothing_and_clears_nothing(listening):
    result = fedasr.audit(**listening | {"server": "honest", "max_per_class": 1})
    assert (result.verdict, result.examples) == ("inconclusive", [])


def test_under_a_weak_guarantee_the_advice_is_more_noise_and_not_less(listening):
    result = fedasr.audit(**listening | {"defense": "local-dp:epsilon=8", "max_per_class": 1})
    assert (result.verdict, result.is_proven()) == ("inconclusive", False)
    assert "lower epsilon" in result.headline


def test_a_model_without_a_trap_is_never_cleared(options, models):
    result = fedasr.audit(
        **options | {"model": models["hubert"]}, server="quiet-trap", max_per_class=2
    )
    assert any("no way to alter this model" in doubt for doubt in result.doubts)


def test_the_server_that_was_asked_for_is_asked_for_the_sound_and_counts(listening, shared_store):
    quick = {"attribute": "", "attack": "gram", "max_per_class": 2}
    overview = fedasr.audit(**listening | quick, server="Trap")
    assert (overview.questions["audio"].verdict, overview.cheating) == ("leaks", None)


def test_a_trap_that_a_sum_stops_does_not_stand_in_for_the_worst_server(listening, shared_store):
    quick = {"attribute": "", "attack": "gram", "cohort": 2, "folds": 2}
    overview = fedasr.audit(**listening | quick, server="trap")
    assert (overview.cheating.server, overview.cheating.verdict) == ("trap+fake-devices", "leaks")


def test_an_overview_does_not_outlive_a_false_guarantee(listening, monkeypatch):
    deviation = LocalDp.deviation.fget
    monkeypatch.setattr(LocalDp, "deviation", property(lambda self: deviation(self) / 10))
    monkeypatch.setattr("server.audit.audit._VOICES", 2)
    listening |= {"attribute": "", "attack": "gram", "optimizer": "sgd", "max_per_class": 2}
    with pytest.raises(fedasr.AuditError, match="The guarantee is false"):
        fedasr.audit(**listening, defense="local-dp:epsilon=1")
    assert (listening["out"] / "gender" / "result.json").exists()


def test_an_overview_does_not_credit_a_curious_server_with_what_took_cheating(
    options, shared_store
):
    options |= {"max_per_class": 6, "cohort": 8, "server": "isolate"}
    overview = summarize(fedasr.AuditConfig(**options), 8, [fedasr.audit(**options)], {}, None)
    assert overview.headline.startswith("A malicious server can learn this from the updates")


def test_the_overview_says_what_a_server_hears_that_cheats(listening, shared_store):
    quick = {"attribute": "", "attack": "gram", "max_per_class": 2, "show_speech": True}
    overview = fedasr.audit(**listening | quick)
    assert (overview.cheating.verdict, "audio" in overview.questions) == ("leaks", False)
    assert (listening["out"] / "report.html").read_text().count("data:audio/wav;base64,UklG") == 2
