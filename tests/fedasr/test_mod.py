"""The mod in a real app: it fails closed, keeps its budget, and leaves the model usable."""

import sys

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common import recorddict_compat as compat

import fedasr
from fedasr.defenses.specs import defend_model
from fedasr.errors import AuditError, InputError
from fedasr.flower.messages import weights_in
from fedasr.flower.mod import secret_generator
from fedasr.flower.secagg import secagg_settings
from tests.fedasr.test_defenses import through_mod
from tests.secure_sum import secure_round

SPEC = "distributed-dp:epsilon=8,norm=0.001,cohort=4"
ZERO = {"w": torch.zeros(9)}


def legacy_app(mods, arrays):
    class Client(NumPyClient):
        def fit(self, parameters, config):
            return arrays, 7, {}

    return ClientApp(lambda context: Client().to_client(), mods=mods)


def summed(mods, clients=4, **settings):
    update = np.full(20_000, 1e-5, np.float32)
    return secure_round(legacy_app(mods, [update]), [np.ones_like(update)], clients, settings)


class TestUnderSecAgg:
    def test_the_mean_has_the_clipped_update_and_the_stated_noise(self):
        mods = [secaggplus_mod, fedasr.defense_mod(SPEC, sends="differences")]
        (mean,) = summed(mods, **secagg_settings(SPEC))
        assert mean.std() == pytest.approx(2 * 0.001 * 0.6002 / 4, rel=0.03)
        assert mean.mean() == pytest.approx(0.001 / np.sqrt(20_000), abs=1.2e-5)

    def test_listed_first_it_sends_nothing(self, caplog):
        mods = [fedasr.defense_mod(SPEC, sends="differences"), secaggplus_mod]
        assert summed(mods, **secagg_settings(SPEC)) is None
        assert "List it last" in caplog.text

    @pytest.mark.parametrize(
        ("clients", "settings", "cause"),
        [
            (3, secagg_settings(SPEC), "the round has 3 clients, and the noise needs 4"),
            (4, {"num_shares": 1.0, "reconstruction_threshold": 1.0}, "secagg_settings"),
            (4, secagg_settings(SPEC) | {"clipping_range": 0.001}, "secagg_settings"),
        ],
    )
    def test_a_round_that_would_lose_the_noise_is_refused(self, clients, settings, cause):
        mods = [secaggplus_mod, fedasr.defense_mod(SPEC, sends="differences")]
        with pytest.raises(AuditError, match=cause):
            summed(mods, clients, **settings)

    @pytest.mark.parametrize("clients", [2, 500, 1023, 1024, 100_000])
    def test_the_sum_never_wraps_around(self, clients):
        settings = secagg_settings(f"distributed-dp:epsilon=3,cohort={clients}")
        assert clients * settings["quantization_range"] < settings["modulus_range"]

    def test_the_threshold_keeps_enough_clients_in_the_sum(self):
        settings = secagg_settings(
            "distributed-dp:epsilon=3,cohort=450", per_round=500, dropouts=0.1
        )
        assert 0.9 <= settings["reconstruction_threshold"] < 0.91
        with pytest.raises(InputError, match="needs 450 clients"):
            secagg_settings("distributed-dp:epsilon=3,cohort=450", per_round=500, dropouts=0.2)


@pytest.mark.parametrize("arrays", [{}, {"arrays": ArrayRecord()}])
def test_an_update_that_another_mod_has_packed_away_is_withheld(arrays):
    def packed(message, context):
        return Message(RecordDict({**arrays, "zip": ConfigRecord({"b": b"1"})}), reply_to=message)

    message = Message(RecordDict({"arrays": ArrayRecord(ZERO)}), 1, "train")
    reply = fedasr.defense_mod("clip")(message, Context(1, 1, {}, RecordDict(), {}), packed)
    assert "sees no arrays" in reply.error.reason


class TestBudget:
    def replies(self, *node_configs):
        """Each from a node that has just started, in a new run and under a new id."""
        return [
            through_mod(
                fedasr.defense_mod("local-dp:epsilon=1,updates=2"),
                ZERO,
                ZERO,
                Context(number, number, config, RecordDict(), {}),
            )
            for number, config in enumerate(node_configs)
        ]

    def test_it_is_kept_in_the_folder_that_the_node_names(self, tmp_path):
        one, other = ({"fedasr-budget": str(tmp_path / name)} for name in "ab")
        errors = [reply.has_error() for reply in self.replies(one, one, other, one)]
        assert errors == [False, False, False, True]

    def test_a_supernode_keeps_it_unasked(self, tmp_path, monkeypatch):
        monkeypatch.setattr(sys, "argv", ["/bin/flwr-clientapp"])
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
        assert "epsilon was spent on 2 updates" in self.replies({}, {}, {})[2].error.reason

    def test_nothing_is_sent_where_it_cannot_be_kept(self, tmp_path):
        (tmp_path / "file").touch()
        (reply,) = self.replies({"fedasr-budget": str(tmp_path / "file")})
        assert "cannot be kept" in reply.error.reason


def test_a_real_client_draws_its_noise_from_a_cipher(monkeypatch):
    generator, twin = secret_generator(), secret_generator()
    assert generator.bit_generator.state["bit_generator"].endswith("ChaCha")
    twin.bit_generator.state = generator.bit_generator.state
    monkeypatch.setattr("fedasr.flower.mod.secret_generator", lambda: generator)
    sent = weights_in(through_mod(fedasr.defense_mod("local-dp:epsilon=1,norm=0.5"), ZERO, ZERO))
    np.testing.assert_allclose(sent["w"], 3.7306 * twin.standard_normal(9), rtol=1e-4)


@pytest.mark.parametrize("spec", ["local-dp:epsilon=8", "quantize:bits=1"])
@pytest.mark.parametrize("as_list", [False, True])
def test_batch_norm_statistics_go_back_as_they_came(spec, as_list):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.BatchNorm1d(64))
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    network(torch.randn(9, 4)).pow(3).sum().backward()
    torch.optim.SGD(network.parameters(), 1e-3).step()
    after, mod = network.state_dict(), fedasr.defense_mod(spec)
    if as_list:
        app = legacy_app([mod], [tensor.numpy() for tensor in after.values()])
        asked = FitIns(ndarrays_to_parameters([t.numpy() for t in before.values()]), {})
        message = Message(compat.fitins_to_recorddict(asked, True), 1, "train")
        reply = app(message, Context(1, 1, {}, RecordDict(), {}))
        arrays = parameters_to_ndarrays(compat.recorddict_to_fitres(reply.content, True).parameters)
        sent = dict(zip(before, map(torch.from_numpy, arrays), strict=True))
    else:
        sent = weights_in(through_mod(mod, before, after))
    same = {name for name in before if torch.equal(sent[name], before[name])}
    assert same == {"1.running_mean", "1.running_var", "1.num_batches_tracked"}
    network.load_state_dict(sent)
    assert network.eval()(torch.randn(9, 4)).isfinite().all()


def test_a_users_network_takes_the_defenses_that_act_on_a_model():
    network = torch.nn.ModuleDict({"a": torch.nn.Linear(2, 2), "b": torch.nn.Linear(2, 2)})
    defend_model(network, "freeze:train=b")
    assert [n for n, p in network.named_parameters() if p.requires_grad] == ["b.weight", "b.bias"]
    with pytest.raises(InputError, match="Give it to defense_mod"):
        defend_model(network, "clip")
