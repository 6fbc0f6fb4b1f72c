"""The mod in a real app: it fails closed, and leaves the model usable."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common import recorddict_compat as compat
from flwr.serverapp.strategy import FedAvg

import fedasr
from fedasr.defenses.own_app import defend_model
from fedasr.errors import InputError
from fedasr.flower.arrays import GlobalArrays
from fedasr.flower.messages import weights_in
from fedasr.flower.protection import secret_generator
from fedasr.models.weights import contradiction
from tests.fedasr.test_defenses import through_mod
from tests.grid import simulated_node
from tests.secure_sum import fleet, record, stepping_app

SPEC = "distributed-dp:epsilon=8,norm=0.001,cohort=4"
ZERO = {"w": torch.zeros(9)}


def legacy_app(mods, arrays):
    class Client(NumPyClient):
        def fit(self, parameters, config):
            return arrays, 7, {}

    return ClientApp(lambda context: Client().to_client(), mods=mods)


@pytest.mark.parametrize("arrays", [{}, {"arrays": ArrayRecord()}])
def test_an_update_that_another_mod_has_packed_away_is_withheld(arrays):
    def packed(message, context):
        return Message(RecordDict({**arrays, "zip": ConfigRecord({"b": b"1"})}), reply_to=message)

    message = Message(RecordDict({"arrays": ArrayRecord(ZERO)}), 1, "train")
    reply = fedasr.defense_mod("clip")(message, simulated_node(), packed)
    assert "sees no arrays" in reply.error.reason


def test_a_share_of_the_noise_is_never_sent_outside_a_sum():
    with pytest.raises(InputError, match=r"Use fedasr\.secure_mod"):
        fedasr.defense_mod(SPEC)


@pytest.mark.parametrize(("size", "dtype"), [(1, torch.float16), (1e4, torch.float32)])
def test_rounding_leaves_the_noise_whole(size, dtype):
    weights = {"w": torch.full((20_000,), size, dtype=dtype)}
    mod = fedasr.defense_mod("local-dp:epsilon=1,norm=1e-5")
    noise = weights_in(through_mod(mod, weights, weights))["w"].double() - size
    assert noise.std().item() == pytest.approx(2e-5 * 3.7306, rel=0.03)
    assert (noise == 0).double().mean() < 0.01


@pytest.mark.parametrize(("value", "cause"), [(1e30, "rounding"), (np.nan, "not finite")])
def test_weights_that_could_not_carry_noise_are_refused(value, cause):
    weights = {"w": torch.full((3,), value)}
    reply = through_mod(fedasr.defense_mod("local-dp:epsilon=1"), weights, weights)
    assert cause in reply.error.reason


def test_a_client_that_fails_is_named_in_the_devices_own_log(caplog):
    reply = through_mod(fedasr.defense_mod("local-dp:epsilon=1"), ZERO, {"w": ZERO["w"] / 0})
    assert weights_in(reply)["w"].isfinite().all()
    assert "sends noise alone" in caplog.text
    assert "not finite" in caplog.text


def test_stock_fedavg_runs_and_gets_only_what_the_owner_allows():
    def metrics(**options):
        app = stepping_app(fedasr.defense_mod("local-dp:epsilon=1", **options))
        result = FedAvg().start(fleet(app, 2), record(w=np.ones(3, "f4")), num_rounds=1)
        assert result.arrays["w"].numpy().std() > 0
        found = (result.train_metrics_clientapp, result.evaluate_metrics_clientapp)
        return [dict(each.get(1, {})) for each in found]

    assert metrics() == [{}, {}]
    assert metrics(allow=["loss", "evaluate"]) == [{"loss": 0.25}, {"wer": 0.5}]


@pytest.mark.parametrize(("allow", "examples"), [((), 1), (["num-examples"], 7)])
def test_a_legacy_reply_tells_its_count_only_if_allowed(allow, examples):
    arrays = [np.ones(3, "f4")]
    app = legacy_app([fedasr.defense_mod("local-dp:epsilon=1", allow=allow)], arrays)
    asked = compat.fitins_to_recorddict(FitIns(ndarrays_to_parameters(arrays), {}), True)
    reply = app(Message(asked, 1, "train"), simulated_node())
    assert compat.recorddict_to_fitres(reply.content, True).num_examples == examples


@pytest.mark.parametrize("name", ["train", "train.tune"])
def test_training_cannot_be_allowed_to_pass_whole(name):
    with pytest.raises(InputError, match="cannot pass whole"):
        fedasr.defense_mod("local-dp:epsilon=1", allow=[name])


def test_a_real_client_draws_its_noise_from_a_cipher(monkeypatch):
    generator, twin = secret_generator(), secret_generator()
    assert generator.bit_generator.state["bit_generator"].endswith("ChaCha")
    twin.bit_generator.state = generator.bit_generator.state
    monkeypatch.setattr("fedasr.flower.protection.secret_generator", lambda: generator)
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
    after, mod = (
        network.state_dict(),
        fedasr.defense_mod(spec, network=network if as_list else None),
    )
    if as_list:
        app = legacy_app([mod], [tensor.numpy() for tensor in after.values()])
        asked = FitIns(ndarrays_to_parameters([t.numpy() for t in before.values()]), {})
        message = Message(compat.fitins_to_recorddict(asked, True), 1, "train")
        reply = app(message, simulated_node())
        arrays = parameters_to_ndarrays(compat.recorddict_to_fitres(reply.content, True).parameters)
        sent = dict(zip(before, map(torch.from_numpy, arrays), strict=True))
    else:
        sent = weights_in(through_mod(mod, before, after))
    same = {name for name in before if torch.equal(sent[name], before[name])}
    assert same == {"1.running_mean", "1.running_var", "1.num_batches_tracked"}
    network.load_state_dict(sent)
    assert network.eval()(torch.randn(9, 4)).isfinite().all()


@pytest.mark.parametrize("size", [0.7, 2, 30])
def test_a_difference_along_weights_that_started_at_zero_is_not_taken_for_weights(size):
    learned = {"w": torch.linspace(0.001, 0.002, 999)}
    step = {"w": size * learned["w"]}
    reply = through_mod(fedasr.defense_mod("clip:norm=9", sends="differences"), learned, step)
    assert torch.allclose(weights_in(reply)["w"], step["w"])
    assert contradiction("differences", learned, step) is None


def test_weights_that_are_called_differences_are_refused_after_a_long_step_too():
    start, step = torch.from_numpy(np.random.default_rng(0).normal(size=(2, 9999)))
    mod = fedasr.defense_mod("clip", sends="differences")
    assert "holds weights" in through_mod(mod, {"w": start}, {"w": start + step / 2}).error.reason


def test_weights_in_float64_that_start_as_round_numbers_are_trained():
    start = {"w": torch.linspace(0, 1, 9), "gain": torch.tensor(10.0), "mix": torch.eye(3)}
    start = {name: tensor.double() for name, tensor in start.items()}
    assert GlobalArrays.of(start, None).names == list(start)


def test_under_a_guarantee_a_second_array_record_is_dropped_and_the_update_kept():
    def client(message, context):
        content = {"arrays": record(w=np.full(9, 0.25, "f4")), "moments": record(m=np.ones(99))}
        return Message(RecordDict(content), reply_to=message)

    message = Message(RecordDict({"arrays": ArrayRecord(ZERO)}), 1, "train")
    mod = fedasr.defense_mod("local-dp:epsilon=1e6")
    reply = mod(message, simulated_node(), client)
    assert list(reply.content.array_records) == ["arrays"]
    assert weights_in(reply)["w"].mean().item() == pytest.approx(0.25, abs=0.01)


def test_a_users_network_takes_the_defenses_that_act_on_a_model():
    network = torch.nn.ModuleDict({"a": torch.nn.Linear(2, 2), "b": torch.nn.Linear(2, 2)})
    defend_model(network, "freeze:train=b")
    assert [n for n, p in network.named_parameters() if p.requires_grad] == ["b.weight", "b.bias"]
    with pytest.raises(InputError, match="Give it to defense_mod"):
        defend_model(network, "clip")


@pytest.mark.parametrize("spec", ["clip", "local-dp:epsilon=1"])
def test_a_guards_refusal_comes_before_the_client_and_spends_nothing(spec):
    mod = fedasr.defense_mod(spec, guard=fedasr.Guard(ZERO, ZERO))
    app, context = stepping_app(mod), simulated_node()
    far, decoy = record(w=np.ones(9, "f")), record(w=np.zeros(9))
    for kind, others in (("train", {}), ("train", {"decoy": decoy}), ("evaluate", {})):
        reply = app(Message(RecordDict({"arrays": far, **others}), 1, kind), context)
        assert "the device's guard refused the weights" in reply.error.reason
    assert app(Message(RecordDict({"arrays": ArrayRecord(ZERO)}), 1, "train"), context).content


def test_a_guard_in_a_mods_spec_is_not_silently_left_out():
    with pytest.raises(InputError, match="guard=fedasr"):
        fedasr.defense_mod("clip+guard")
    with pytest.raises(InputError, match="guard does not act on a model"):
        defend_model(torch.nn.Linear(2, 2), "biases+guard")
