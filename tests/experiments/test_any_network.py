"""Apps that fedasr was told nothing about, and models that are not from transformers."""

import random
from copy import deepcopy

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from torch import nn

import clients.app
import fedasr
from attacks.activations import Signs
from attacks.live.folder import CaptureFolder
from fedasr.models.families import open_model
from fedasr.models.layout import FRONT_END, Layout, infer_layout
from fedasr.models.weights import shapes_of, weights_of
from fedasr.progress import silent
from server.audit.preparation import prepare
from server.engines.flower import FlowerEngine
from tests import speech
from tests.grid import DirectGrid
from tests.running import audited

pytestmark = pytest.mark.usefixtures("no_figures", "example_plugins", "quick_loading")

OWN = "my_model:TinyConformer"
STRONG = ("gram", "signs", "deep-signs", "cross", "channels", "vectors")
TRAINER = """
import torch
from my_model import TinyConformer

def train(weights, speech):
    model = TinyConformer()
    network = model.build()
    network.load_state_dict(weights)
    model.loss(network, model.example(speech[0][0], "a")).backward()
    torch.optim.SGD(network.head.parameters(), 1e-2).step()
    return network.state_dict()
"""


def voice_of(number):
    """The planted leak: as in the manifest, every other speaker's pitch is high."""
    return speech.voice(number, list(speech.PITCHES.values())[number % 2])


def step(network, loss):
    loss.backward()
    torch.optim.SGD([p for p in network.parameters() if p.requires_grad], 1e-2).step()


def as_list(tensors):
    return [tensor.detach().numpy() for tensor in tensors]


class FedDifferences(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        self.sent = arrays.to_torch_state_dict()
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        mean, metrics = super().aggregate_train(server_round, replies)
        mean = mean.to_torch_state_dict()
        return ArrayRecord({n: t + mean[n].to(t.dtype) for n, t in self.sent.items()}), metrics


@pytest.fixture
def federate(tmp_path):
    """`train` takes a speaker's number and the arrays that were sent, and gives the reply's."""

    def federate(sent, train, strategy=FedAvg, speakers=12, **options):
        def client(message, context):
            arrays = ArrayRecord(train(context.node_id - 1, message.content["arrays"]))
            content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}
            return Message(RecordDict(content), reply_to=message)

        random.seed(0)
        torch.manual_seed(0)
        fedasr.PassiveAdversary(
            strategy(fraction_evaluate=0),
            out=tmp_path / "capture",
            identify=lambda reply: f"speaker{reply.metadata.src_node_id - 1}",
            **options,
        ).start(DirectGrid(client, nodes=speakers), ArrayRecord(sent), num_rounds=1)
        return CaptureFolder.latest(tmp_path / "capture").path

    return federate


@pytest.fixture
def finds_the_leak(run, manifest):
    def check(folder, **options):
        done = run("evaluate", folder, labels=manifest, attribute="gender", folds=2, **options)
        assert done.code == 0, done.text
        result = fedasr.Result.load(folder)
        assert (result.verdict, result.skipped) == ("leaks", [])
        assert not [c for name in STRONG for c in result.attacks[name].causes if "empty" in c]
        return result

    return check


@pytest.fixture
def conformer(federate):
    """It sends its whole `state_dict()`, or the difference in it."""
    model = open_model(OWN)

    def capture(**options):
        def train(number, arrays):
            network, before = model.load(0), arrays.to_torch_state_dict()
            network.load_state_dict(before)
            step(network, model.loss(network, model.example(voice_of(number), "a")))
            after = network.state_dict()
            return {n: after[n] - before[n] for n in after} if "sends" in options else after

        strategy = FedDifferences if "sends" in options else FedAvg
        return federate(model.load(0).state_dict(), train, strategy, **options)

    return capture


def test_a_head_on_a_frozen_encoder_leaks(federate, finds_the_leak, models):
    """As in Flower's Whisper example: a convolution across the frames, then a very wide matrix."""
    whisper = open_model(models["whisper"])
    encoder = whisper.load(0).get_encoder()
    torch.manual_seed(0)
    head = nn.Sequential(nn.Conv1d(100, 128, 1), nn.ReLU(), nn.Flatten(), nn.Linear(128 * 16, 12))

    def train(number, arrays):
        local = deepcopy(head)
        with torch.no_grad():
            heard = 30 * encoder(**whisper.inputs(voice_of(number))).last_hidden_state
        step(local, nn.functional.cross_entropy(local(heard), torch.tensor([3])))
        return as_list(local.parameters())

    result = finds_the_leak(federate(as_list(head.parameters()), train, attack=STRONG))
    assert result.config["model"] == "not given"


def test_signs_bear_a_gradient_of_rank_one():
    generator = torch.Generator().manual_seed(0)
    for share in torch.linspace(0.05, 0.95, 19):
        active = (torch.rand(256, generator=generator) < share).float()
        tensor = fedasr.TensorUpdate("head", torch.zeros(1, 256), active[None], front_end=True)
        assert Signs().featurize(tensor).isfinite().all()


def test_lora_sent_as_a_list_leaks(federate, finds_the_leak, models):
    model = open_model(models["wav2vec2"])
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
    network = peft.get_peft_model(model.load(0), config).eval()

    def adapters(network):
        return as_list(
            peft.get_peft_model_state_dict(network, save_embedding_layers=False).values()
        )

    def train(number, arrays):
        local = deepcopy(network)
        step(local, model.loss(local, model.example(voice_of(number), "a")))
        return adapters(local)

    finds_the_leak(federate(adapters(network), train, speakers=16, attack=STRONG))


def test_a_network_of_ones_own_that_sends_differences_leaks(conformer, finds_the_leak):
    folder = conformer(sends="differences", attack=STRONG)
    result = finds_the_leak(folder)
    assert (result.doubts, len(result.attacks["channels"].by_layer)) == ([], 3)
    assert "front.0.weight" in CaptureFolder(folder).record.front_end


def test_batch_norm_statistics_are_read_also_when_the_model_is_given(federate, run, manifest):
    model = open_model(OWN)

    def listen(number, arrays):
        network = model.load(0).train()
        model.loss(network, model.example(voice_of(number), "a"))
        return network.state_dict()

    folder = federate(model.load(0).state_dict(), listen, model=model, attack="vectors")
    assert run("evaluate", folder, "--fail-on-leak", labels=manifest, attribute="gender").code == 3


def test_an_attack_is_taken_as_an_object_but_gets_no_shadows(federate, manifest):
    class Means:
        def featurize(self, tensor):
            return tensor.delta.mean()

        def classifier(self):
            return None

    def train(number, arrays):
        return [np.full(3, 1.1 + number % 2 / 10 + number / 9999)]

    folder, options = federate([np.ones(3)], train, attack=Means), {"attribute": "gender"}
    assert fedasr.evaluate(folder, labels=manifest, attack=Means, **options).verdict == "leaks"
    with pytest.raises(fedasr.InputError, match="may have changed"):
        fedasr.evaluate(
            folder, labels=manifest, attack=Means, shadow_corpus=manifest, trainer=train, **options
        )


def test_arrays_of_any_kind_are_captured(federate):
    rng = np.random.default_rng(0)
    shapes = [(), (0,), (3, 0), (1,), (1, 1), (5, 1, 3), (2, 2000), (4, 9, 2, 2)]
    sent = [rng.normal(size=s).astype(kind) for s in shapes for kind in ("f2", "f4", "f8")]
    sent = [*map(np.asarray, sent), np.arange(3)]

    def train(number, arrays):
        return [np.asarray(a + 0.1 * rng.normal(size=a.shape)).astype(a.dtype) for a in sent]

    entries = CaptureFolder(
        federate(sent, train, speakers=2, attack="auto,gram,cross,centroid,linear,text")
    ).entries()
    assert {(entry.failure, *entry.unread) for entry in entries} == {(None,)}


def test_shadows_come_from_a_trainer_or_a_model_that_is_named_again(
    conformer, run, manifest, tmp_path, monkeypatch
):
    (tmp_path / "trainer.py").write_text(TRAINER)
    monkeypatch.syspath_prepend(tmp_path)
    shadows = speech.write_manifest(tmp_path / "shadows", speakers=8, prefix="shadow")
    folder, options = conformer(model=OWN, attack="vectors,text"), {"labels": manifest}
    for asked in ({"attribute": "gender", "shadow_corpus": shadows}, {"attribute": "text"}):
        refused = run("evaluate", folder, **options, **asked)
        assert (refused.code, "give --model" in refused.text) == (2, True), refused.text
    for source in ({"model": OWN}, {"trainer": "trainer:train"}):
        done = run(
            "evaluate", folder, attribute="gender", shadow_corpus=shadows, **options, **source
        )
        assert done.code == 0, done.text
        assert fedasr.Result.load(folder).verdict == "leaks"


def test_an_attack_is_fitted_by_a_trainer_alone_and_predicts_live(
    conformer, run, models, tmp_path, monkeypatch
):
    (tmp_path / "trainer.py").write_text(TRAINER)
    monkeypatch.syspath_prepend(tmp_path)
    # The default model, which knows nothing of this W_g.
    monkeypatch.setattr(
        "experiments.studies.offline.open_model", lambda _: open_model(models["wav2vec2"])
    )
    shadows = speech.write_manifest(tmp_path / "shadows", speakers=8, prefix="shadow")
    start, attack = tmp_path / "start.safetensors", tmp_path / "attack.safetensors"
    safetensors.torch.save_file(open_model(OWN).load(0).state_dict(), start)
    options = {"corpus": shadows, "attribute": "gender", "global": start, "out": attack}
    done = run("fit", trainer="trainer:train", attack="channels", **options)
    assert done.code == 0, done.text
    rows = speech.read_rows(conformer(attack_file=attack) / "predictions.csv")
    right = [row["predicted"] == ("female", "male")[int(row["id"][7:]) % 2] for row in rows]
    assert (len(right), all(right)) == (12, True)


class TestOwnModel:
    def test_it_is_audited_and_its_batch_norm_is_noted(self, options):
        result = fedasr.audit(
            **options | {"model": OWN, "attack": "gram,deep-signs", "max_per_class": 6, "folds": 2}
        )
        assert {attack.verdict for attack in result.attacks.values()} == {"leaks"}
        assert any("BatchNorm" in warning for warning in result.warnings)

    def test_both_engines_predict_the_same(self, options, tmp_path, monkeypatch):
        options |= {"model": OWN, "attack": "vectors", "max_per_class": 2}
        local = fedasr.audit(**options)
        monkeypatch.setenv("FEDASR_CACHE", str(tmp_path / "flower"))
        config = fedasr.AuditConfig(**options | {"out": tmp_path / "by-flower"})
        engine = FlowerEngine(
            config.clients, DirectGrid(clients.app.app, 2, config.to_run_config())
        )
        flower = audited(prepare(config), engine, silent)
        assert flower.attacks == local.attacks

    @pytest.mark.parametrize(
        ("body", "cause"),
        [
            ("Mine = torch.nn.Linear(2, 2)", "is a Linear. It must be a subclass of fedasr.Model"),
            ("class Mine(fedasr.Model): pass", "could not be made: .*abstract"),
            ("class Mine(Base):\n def build(self): 1 / 0", "could not be built: ZeroDivisionError"),
            ("class Mine(Base):\n output_layer = 'top'", "output_layer must be one of: head"),
            (
                "class Mine(Base):\n def encode(self, t): return [{}[t[0]]]",
                "cannot spell.*KeyError",
            ),
            (
                "class Mine(Base):\n def encode(self, t): return [5]",
                "cannot spell the transcript: its labels lack",
            ),
            ("class Mine(Base):\n longest_seconds = 0.5", "longer than the 0.5 s"),
        ],
    )
    def test_its_faults_are_named_before_training(
        self, options, tmp_path, monkeypatch, body, cause
    ):
        module = f"mine_{tmp_path.name}"
        header = "import fedasr, torch\nfrom my_model import TinyConformer as Base\n"
        (tmp_path / f"{module}.py").write_text(header + body)
        monkeypatch.syspath_prepend(tmp_path)
        with pytest.raises(fedasr.InputError, match=cause):
            fedasr.audit(**options | {"model": f"{module}:Mine"})

    def test_a_network_that_it_hands_out_is_left_alone(self):
        with pytest.warns(FutureWarning):
            held = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2)))
        model = open_model(OWN)
        model.build = lambda: held
        loaded = model.load(0)
        loaded[0].bias.data += 1
        assert (loaded[0].bias - held[0].bias).tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize("family", ["wav2vec2", "whisper"])
def test_the_shapes_alone_give_the_layers_that_the_names_do(models, family):
    named = open_model(models[family]).layout
    inferred = infer_layout(named.shapes, named.shapes)
    pairs = {(named.layer_of(name), inferred.layer_of(name)) for name in named.shapes}
    blocks = {pair for pair in pairs if pair[0] not in (None, FRONT_END)}
    assert len(blocks) == len(dict(blocks)) == len({ours for _, ours in blocks} - {None})
    assert {ours for theirs, ours in pairs if theirs == FRONT_END} == {FRONT_END}
    assert all(inferred.is_output(name) == named.is_output(name) for name in named.shapes)


def test_an_adapter_on_a_wide_layer_is_read_where_it_moves_first():
    shapes = {f"{n}.lora_{h}": s for n in "qv" for h, s in (("A", (4, 768)), ("B", (768, 4)))}
    assert "q.lora_B" in Layout(shapes).following(shapes).front_end


def test_a_plain_stack_has_a_layer_for_each_matrix():
    network = nn.Sequential(*(nn.Linear(n, n + 1) for n in range(8, 12)))
    shapes = shapes_of(weights_of(network))
    layout = infer_layout(shapes, shapes)
    assert [layout.layer_of(f"{n}.bias") for n in range(4)] == [
        FRONT_END,
        "layer 1",
        "layer 2",
        None,
    ]
