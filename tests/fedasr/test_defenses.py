import math
from functools import cache

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, RecordDict
from scipy.optimize import brentq
from scipy.stats import norm

import fedasr
from attacks.catalog import choose_attacks
from attacks.featurizer import extract_features
from clients.client import SimulatedClient
from fedasr.corpora.reading import read_corpus
from fedasr.defenses.after_training import noise_multiplier
from fedasr.defenses.specs import BUILT_IN, parse_defenses
from fedasr.errors import InputError, UnusableUtterance
from fedasr.flower.messages import weights_in
from fedasr.models.weights import hash_weights
from fedasr.options.base import ClientSetup
from fedasr.plugins import load_plugin
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.task import Task
from tests.grid import simulated_node

pytestmark = pytest.mark.usefixtures("quick_loading")

ON_UPDATE = [
    "clip:norm=0.001",
    "clip:norm=0.0001,per-layer=true",
    "local-dp:epsilon=8,norm=0.01",
    "distributed-dp:epsilon=8,cohort=1",
    "topk:fraction=0.1",
    "quantize:bits=1",
    "quantize:bits=4",
    "clip:norm=0.001+topk+quantize",
]
IN_TRAINING = ["freeze", "freeze:train=encoder.layers.1", "lora:rank=2", "perturb:snr=20"]
EVERY = ON_UPDATE + IN_TRAINING


def applied(spec, update, seed=0):
    return parse_defenses(spec).alter_update(update, np.random.default_rng(seed))


def length(update):
    return torch.cat([tensor.flatten() for tensor in update.values()]).double().norm().item()


@pytest.fixture
def update():
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "encoder.layers.0.w": (30, 20),
        "encoder.layers.1.w": (20, 30),
        "bias": (40,),
        "gain": (),
    }
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


@pytest.fixture(scope="module")
def client(models, manifest):
    """From a spec to W_g and one client's reply."""
    utterance = read_corpus(str(manifest)).utterances[0]
    device = SimulatedClient(ClientSetup(threads=1), [utterance])

    @cache
    def reply(spec, model=models["wav2vec2"], steps=1, round_=1):
        start = GlobalModel.build(device.model(model), parse_defenses(spec), 0)
        training = LocalTraining(steps=steps, mode="eval")
        task = Task((utterance.handle,), model, training, round_, {"reply": parse_defenses(spec)})
        before = start.hash
        (reply,) = device.run(task, start.weights)
        assert hash_weights(start.weights) == before
        return start, {name: tensor.clone() for name, tensor in reply.weights.items()}

    return reply


def through_mod(mod, before, after, context=None):
    def train(message, context):
        return Message(RecordDict({"model": ArrayRecord(after)}), reply_to=message)

    message = Message(RecordDict({"arrays": ArrayRecord(before)}), 1, "train")
    return mod(message, context or simulated_node(), train)


class TestContract:
    def test_it_covers_every_defense(self):
        # These have their own tests. Biases leave no matrix for gram and signs to read.
        others = {"secure-agg", "subspace", "guard", "biases"}
        assert {spec.partition(":")[0] for spec in EVERY} | others == set(BUILT_IN)

    @pytest.mark.parametrize("spec", EVERY)
    def test_a_zero_update_stays_zero_or_is_pure_noise(self, client, spec):
        start, weights = client(spec, steps=0)
        change = length({name: weights[name] - start.weights[name] for name in weights})
        assert (0 < change < math.inf) if "dp" in spec else change == 0

    @pytest.mark.parametrize("scale", [1e-42, 1e30])
    @pytest.mark.parametrize("spec", ON_UPDATE)
    def test_a_tiny_or_huge_update_stays_finite(self, update, spec, scale):
        sent = applied(spec, {name: scale * tensor for name, tensor in update.items()})
        assert all(tensor.isfinite().all() for tensor in sent.values())

    @pytest.mark.parametrize("spec", EVERY)
    def test_it_keeps_the_public_contract(self, models, spec):
        # What a defense does to an update does not depend on the model.
        fedasr.check_defense(spec, **{"model": models["whisper"]} if spec in IN_TRAINING else {})

    @pytest.mark.parametrize("spec", EVERY)
    def test_frozen_tensors_are_not_sent_and_tied_ones_only_once(self, client, models, spec):
        start, weights = client(spec, models["whisper"])
        assert set(weights) == start.trained
        assert not {"model.encoder.embed_positions.weight", "proj_out.weight"} & set(weights)

    @pytest.mark.parametrize("model", ["wav2vec2", "whisper"])
    @pytest.mark.parametrize("spec", EVERY)
    def test_it_has_an_effect_and_leaves_the_attacks_something_to_read(
        self, client, models, spec, model
    ):
        start, weights = client(spec, models[model])
        assert hash_weights(weights) != hash_weights(client("", models[model])[1])
        featurizers = choose_attacks(["gram", "signs", "channels"]).featurizers
        update = extract_features(featurizers, start.layout, start.weights, weights)
        assert update.features["gram.1"].values.any()
        assert update.features["signs.1"].values.any()

    @pytest.mark.parametrize("spec", ON_UPDATE)
    def test_as_a_mod_it_keeps_ties_types_and_counters(self, update, spec):
        old, new = update["encoder.layers.0.w"], update["encoder.layers.1.w"].reshape(30, 20).half()
        before = {"embed": old.half(), "head": old.half(), "steps": torch.tensor(3)}
        after = {"embed": new, "head": new, "steps": torch.tensor(4)}
        network = torch.nn.ParameterDict(dict.fromkeys(["embed", "head"], torch.nn.Parameter(old)))
        network.register_buffer("steps", before["steps"])
        sent = weights_in(through_mod(fedasr.defense_mod(spec, network=network), before, after))
        assert torch.equal(sent["embed"], sent["head"])
        assert not torch.equal(sent["embed"], after["embed"])
        assert (sent["embed"].dtype, sent["steps"].item()) == (torch.float16, 3)

    @pytest.mark.parametrize("spec", IN_TRAINING)
    def test_a_mod_refuses_what_it_cannot_do(self, spec):
        with pytest.raises(InputError, match="belongs in your training"):
            fedasr.defense_mod(spec)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_an_update_that_is_not_finite_is_never_sent(update, value):
    update["bias"][3] = value
    with pytest.raises(UnusableUtterance, match="not finite"):
        applied("local-dp:epsilon=1", update)


def test_clip_bounds_the_whole_or_each_layer_and_leaves_a_small_update_alone(update):
    assert length(applied("clip:norm=2", update)) == pytest.approx(2)
    per_layer = applied("clip:norm=2,per-layer=true", update)
    assert per_layer["encoder.layers.1.w"].norm().item() == pytest.approx(2)
    torch.testing.assert_close(applied("clip:norm=1e+3", update), update)


def test_topk_keeps_the_largest():
    kept = applied("topk:fraction=0.5", {"w": torch.tensor([1.0, -4.0, 2.0, 3.0])})
    assert kept["w"].tolist() == [0, -4, 0, 3]


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_quantize_leaves_so_many_values(bits):
    values = torch.linspace(-1, 1, 1000)
    sent = applied(f"quantize:bits={bits}", {"w": values})["w"]
    assert len(sent.unique()) == 2**bits
    assert (sent - values).abs().max() <= 2**-bits + 1e-3


def test_bytes_follow_the_encoding():
    specs = ["", "quantize:bits=1", "topk:fraction=0.01", "topk+local-dp:epsilon=1"]
    assert [parse_defenses(spec).encoding.size(8000) for spec in specs] == [
        32_000,
        1000,
        640,
        32_000,
    ]


def test_perturb_moves_pitch_and_speed_apart():
    tone = np.sin(2 * np.pi * 400 * np.arange(16_000) / 16_000).astype(np.float32)

    def altered(spec):
        samples = parse_defenses(spec).alter_audio(tone, 16_000, np.random.default_rng(4))
        return np.abs(np.fft.rfft(samples, 16_000)).argmax(), len(samples) / 16_000

    first, second = np.random.default_rng(4).uniform(-1, 1, 2)
    assert altered("perturb:pitch=6,speed=0") == pytest.approx(
        (400 * 2 ** (first / 2), 1), rel=0.02
    )
    assert altered("perturb:pitch=0,speed=0.5") == pytest.approx(
        (400, 1 / (1 + second / 2)), rel=0.02
    )


def test_centering_alters_the_gradient_and_no_output(example_plugins):
    standardized = load_plugin("centering:standardized").value
    torch.manual_seed(0)
    layer, inputs, error = torch.nn.Linear(3, 2), torch.randn(1, 50, 3) + 7, torch.randn(1, 50, 2)
    expected = layer(inputs).detach()
    parse_defenses("centering:Center").alter_model(layer, 0)
    (outputs := layer(inputs)).backward(error)
    torch.testing.assert_close(outputs, expected)
    torch.testing.assert_close(layer.weight.grad, error[0].T @ standardized(inputs[0]))
    torch.testing.assert_close(
        standardized(inputs[0] + 5), standardized(inputs[0]), atol=1e-4, rtol=0
    )


class TestPrivacy:
    @pytest.mark.parametrize(
        ("epsilon", "delta", "updates", "pinned"),
        [
            (0.5, 1e-5, 1, 7.0318),
            (1, 1e-5, 1, 3.7306),
            (8, 1e-5, 1, 0.6002),
            (1, 1e-5, 100, 37.306),
        ],
    )
    def test_the_noise_solves_the_exact_gaussian_bound(self, epsilon, delta, updates, pinned):
        """Balle and Wang (2018), Theorem 8, solved here without the accounting library."""

        def excess(sigma):
            mu = math.sqrt(updates) / sigma
            tails = norm.cdf(-epsilon / mu + mu / 2), norm.cdf(-epsilon / mu - mu / 2)
            return tails[0] - math.exp(epsilon) * tails[1] - delta

        assert brentq(excess, 0.01, 1000) == pytest.approx(pinned, rel=1e-4)
        assert noise_multiplier(epsilon, delta, updates) == pytest.approx(pinned, rel=1e-4)

    @pytest.mark.parametrize(
        ("spec", "deviation"),
        [
            ("local-dp:epsilon=1,norm=0.5", 3.7306),
            ("local-dp:epsilon=8,norm=2,updates=4", 8 * 0.6002),
            ("distributed-dp:epsilon=1,norm=0.5,cohort=1", 3.7306),
        ],
    )
    def test_what_a_mod_sends_carries_that_noise(self, spec, deviation):
        before, after = {"w": torch.zeros(400_000)}, {"w": torch.ones(400_000)}
        sent = weights_in(through_mod(fedasr.defense_mod(spec), before, after))["w"]
        assert sent.std().item() == pytest.approx(deviation, rel=0.01)
        assert abs(sent.mean()) < 0.1

    def test_a_simulated_client_sends_that_noise_and_new_noise_each_round(self, client):
        (start, first), (_, second) = (
            client("local-dp:epsilon=1,norm=0.5", round_=n) for n in (1, 2)
        )
        noises = [
            torch.cat([(w[n] - start.weights[n]).flatten() for n in w]) for w in (first, second)
        ]
        assert noises[0].std().item() == pytest.approx(3.7306, rel=0.03)
        assert abs(np.corrcoef(*noises)[0, 1]) < 0.05

    def test_a_mod_draws_fresh_noise_whatever_the_seeds_and_stops_when_epsilon_is_spent(self):
        mod, zero = fedasr.defense_mod("local-dp:epsilon=1,updates=2"), {"w": torch.zeros(9)}
        context, replies = simulated_node(), []
        for _ in range(3):
            torch.manual_seed(0)
            np.random.seed(0)
            replies.append(through_mod(mod, zero, zero, context))
        assert not torch.equal(weights_in(replies[0])["w"], weights_in(replies[1])["w"])
        assert "epsilon was spent" in replies[2].error.reason

    def test_a_mod_withholds_what_it_cannot_compare(self):
        reply = through_mod(fedasr.defense_mod("clip"), {"w": torch.zeros(2)}, {"v": torch.ones(2)})
        assert "withheld" in reply.error.reason

    def test_epsilon_is_spread_over_all_of_a_speakers_updates(self):
        assert parse_defenses("local-dp:epsilon=1", updates=6).privacy.updates == 6
        with pytest.raises(InputError, match="up to 6 updates"):
            parse_defenses("local-dp:epsilon=1,updates=2", updates=6)
        with pytest.raises(InputError, match="needs --cohort 8"):
            parse_defenses("distributed-dp:epsilon=1,cohort=8", cohort=1)


def test_every_fault_of_a_spec_is_named():
    with pytest.raises(InputError) as error:
        parse_defenses("blur+clip:nrom=1+local-dp:epsilon=nan+topk:0.1")
    assert len(error.value.problems) == 4
    assert "Its keys are: norm, per-layer" in str(error.value)
