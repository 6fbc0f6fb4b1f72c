"""Everything that runs on a GPU, on a pretend one, within a budget of copies and waits."""

import threading
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

import clients.app
import fedasr
from attacks.catalog import FEATURIZERS, choose_attacks
from attacks.featurizer import extract_features
from clients.client import SimulatedClient
from fedasr.corpora.reading import read_corpus
from fedasr.defenses.grammar import Step
from fedasr.defenses.in_training import fit_bases
from fedasr.defenses.specs import Defenses, parse_defenses
from fedasr.errors import UnusableUtterance
from fedasr.hardware.machine import Hardware, values_at_once
from fedasr.models.ctc import WaveformCtc
from fedasr.models.families import open_model
from fedasr.models.weights import hash_weights, on_device, trainable_weights
from fedasr.statistics.wer import word_errors
from fedasr.storage.sealed import sealed
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import train
from fedasr.training.task import Task
from server.audit.preparation import prepare
from server.engines.flower import FlowerEngine
from server.engines.local import LocalEngine
from server.federation.uploads import TRAINING
from tests import speech
from tests.fedasr.test_defenses import EVERY
from tests.gpu import Launches, pretend_gpu
from tests.grid import DirectGrid
from tests.running import audited

pytestmark = pytest.mark.usefixtures("no_figures")

# One step uploads the audio, the labels and the masks of SpecAugment, and waits for the loss.
A_STEP = Counter(uploads=3, downloads=0, waits=5)


def assert_within(spent, budget):
    assert {kind: spent[kind] for kind in budget if spent[kind] > budget[kind]} == {}


def two_updates(options, spec="", training=None):
    """What the second one spends, its weights and W_g."""
    config, utterances = fedasr.AuditConfig(**options), read_corpus(options["corpus"]).utterances
    model = open_model(config.model)
    defenses = parse_defenses(spec, layout=model.layout)
    start = GlobalModel.build(model, defenses, config.seed)
    with pretend_gpu() as gpu:
        client = SimulatedClient(config.clients, utterances)
        for utterance in utterances[:2]:
            gpu.spent()
            task = Task(
                (utterance.handle,),
                config.model,
                training or LocalTraining(),
                1,
                {"": defenses},
            )
            (reply,) = client.run(task, start.weights)
        assert all(tensor.is_cuda for tensor in reply.weights.values())
        return gpu.spent(), on_device(reply.weights, "cpu"), start


def test_the_pretend_gpu_refuses_what_cuda_would_and_counts_its_waits():
    with pretend_gpu() as gpu:
        here = torch.ones(3)
        there = here.to("cuda")[:2] * torch.tensor(2)
        with pytest.raises(RuntimeError, match="two devices"):
            there + here[:2]
        with pytest.raises(TypeError):
            there.numpy()
        with pytest.raises(RuntimeError, match="generator"):
            there.normal_(generator=torch.Generator())
        assert (float(there.sum()), there.cpu().is_cuda) == (4, False)
        assert +gpu.spent() == Counter(uploads=1, downloads=1, bytes=20, waits=1)


@pytest.mark.parametrize(
    "training", [LocalTraining(), LocalTraining("sgd", 1e-3), LocalTraining(steps=2)], ids=str
)
@pytest.mark.parametrize("model", ["wav2vec2", "whisper"])
def test_training_uploads_no_weights_after_the_first_update(options, models, model, training):
    spent, after, start = two_updates(options | {"model": models[model]}, training=training)
    assert_within(spent, {kind: most * training.steps for kind, most in A_STEP.items()})
    assert any(not torch.equal(after[name], start.weights[name]) for name in after)


@pytest.mark.parametrize("spec", EVERY)
def test_a_defense_adds_no_copy_and_two_waits_at_most(options, models, spec):
    options |= {"model": models["wav2vec2"]}
    assert_within(two_updates(options, spec)[0], {**A_STEP, "waits": A_STEP["waits"] + 2})


def test_training_in_a_subspace_keeps_to_the_same_budget(options, tmp_path):
    bases = fit_bases([{"lm_head": torch.eye(32, 16)}], 2)
    (tmp_path / "bases").write_bytes(sealed(bases))
    spent, after, _ = two_updates(options, str(Step.of("subspace", file=tmp_path / "bases")))
    assert_within(spent, A_STEP)
    assert [bool(tensor.any()) for tensor in after.values()] == [True]


def test_a_client_starts_from_a_tensor_that_was_replaced_in_the_same_mapping(options):
    config = fedasr.AuditConfig(**options)
    weights = dict(GlobalModel.build(open_model(config.model), Defenses(), 0).weights)
    with pretend_gpu():
        client = SimulatedClient(config.clients, [])
        for value in (1.0, 2.0):
            weights["lm_head.bias"] = torch.full((32,), value)
            network = client.network(client.model(config.model), Defenses(), weights)
            assert network.lm_head.bias[0].item() == value


@pytest.mark.parametrize(("model", "waits"), [("wav2vec2", 3), ("whisper", 24)])
def test_every_attack_gives_the_cpus_features_in_one_download(options, models, model, waits):
    """An eigendecomposition waits, and so does each decision in reading a text."""
    _, after, start = two_updates(options | {"model": models[model]})
    featurizers = {id_: featurizer() for id_, featurizer in FEATURIZERS.items()}
    expected = extract_features(featurizers, start.layout, start.weights, after)
    with pretend_gpu() as gpu:
        both = on_device(start.weights, "cuda"), on_device(after, "cuda")
        gpu.spent()
        found = extract_features(featurizers, start.layout, *both)
        assert_within(
            gpu.spent(), {"uploads": 0, "downloads": len(featurizers) + 1, "waits": waits}
        )
    for id_, features in expected.features.items():
        np.testing.assert_allclose(found.features[id_].values, features.values, rtol=1e-6)


def test_the_default_attacks_read_wav2vec2_base_within_their_budget_of_launches(monkeypatch):
    """Its tensors are all there, at a 64th of their size. So are the stacks."""
    sizes = {"hidden_size": 96, "intermediate_size": 384, "conv_dim": [64] * 7}
    layout = WaveformCtc("", "en", transformers.Wav2Vec2Config(**sizes)).layout
    for module in ("fedasr.hardware.machine", "attacks.featurizer"):
        monkeypatch.setattr(f"{module}.values_at_once", lambda like: values_at_once(like) // 64)
    with pretend_gpu() as gpu:
        before = {name: torch.zeros(shape, device="cuda") for name, shape in layout.shapes.items()}
        after = {name: torch.randn_like(tensor) for name, tensor in before.items()}
        with Launches() as launches:
            extract_features(choose_attacks([]).featurizers, layout, before, after)
        assert_within(gpu.spent(), {"uploads": 0, "waits": 3})
    assert len(before) == 213
    assert launches.count <= 2000


@pytest.mark.parametrize("model", ["wav2vec2", "whisper"])
def test_decoding_hears_what_the_cpu_does(models, manifest, model):
    model, utterances = open_model(models[model]), read_corpus(str(manifest)).utterances[:2]
    expected = word_errors(model.load(0), model, utterances, Hardware("cpu", "fp32"))
    network = model.load(0)
    with pretend_gpu() as gpu:
        network.to("cuda")
        gpu.spent()
        assert word_errors(network, model, utterances, Hardware("cuda", "fp32")) == expected
        # Whisper waits at each of its ten tokens.
        assert_within(gpu.spent(), {"uploads": 30, "downloads": 4, "waits": 120})


@pytest.mark.parametrize("engine", ["local", "flower"])
def test_an_audit_sums_and_reads_its_updates_on_the_gpu(options, engine, monkeypatch, tmp_path):
    """Under Flower, an update comes down from its client and goes up to the server, once each."""
    options |= {"max_per_class": 4, "folds": 2, "mode": "eval", "precision": "fp32"}
    options |= {"defense": "secure-agg:cohort=2+distributed-dp:epsilon=1e6"}
    expected = fedasr.audit(**options), speech.read_rows(options["out"] / "predictions.csv")
    config, read, spent = fedasr.AuditConfig(**options | {"out": tmp_path / "gpu"}), [], Counter()

    def reading(featurizers, layout, before, after, trained):
        read.extend(tensor.is_cuda for tensor in (*before.values(), *after.values()))
        return extract_features(featurizers, layout, before, after, trained)

    def progress(done, due, stage=""):
        if stage == TRAINING:
            spent.update(gpu.spent())

    monkeypatch.setattr("server.federation.uploads.extract_features", reading)
    audit, grid = prepare(config), DirectGrid(clients.app.app, 2, config.to_run_config())
    with pretend_gpu() as gpu:
        result = audited(
            audit,
            LocalEngine(config.clients)
            if engine == "local"
            else FlowerEngine(config.clients, grid),
            progress,
        )
    assert (result.device, set(read)) == ("cuda", {True})
    assert result.ceiling == pytest.approx(expected[0].ceiling)
    assert speech.read_rows(tmp_path / "gpu/predictions.csv") == expected[1]
    # Eight trainings, each with and without noise. W_g goes up for the server and for the client.
    tensors, replies = len(audit.model.layout.shapes), 16 * (engine == "flower")
    uploads = (3 + replies) * tensors + 8 * A_STEP["uploads"]
    downloads = replies * tensors + 2 * result.run.trained
    assert_within(spent, {"uploads": uploads, "downloads": downloads, "waits": 8 * 11})


def test_the_next_client_trains_while_the_server_reads_a_reply(options, monkeypatch):
    """The first reply is held until the second training has ended. The third client fails."""
    options |= {"max_per_class": 4, "folds": 2, "mode": "eval", "precision": "fp32"}
    sent, read, second_has_ended = [], [], threading.Event()

    def training(model, network, *rest):
        loss = train(model, network, *rest)
        sent.append(hash_weights(trainable_weights(network)))
        if len(sent) == 2:
            second_has_ended.set()
        if len(sent) == 3:
            raise UnusableUtterance("it broke")
        return loss

    def reading(featurizers, layout, before, after, trained):
        assert second_has_ended.wait(60)
        read.append(hash_weights(after))
        return extract_features(featurizers, layout, before, after, trained)

    monkeypatch.setattr("clients.client.train", training)
    monkeypatch.setattr("server.federation.uploads.extract_features", reading)
    with pretend_gpu():
        result = fedasr.audit(**options)
    assert (result.run.trained, result.run.failed) == (7, 1)
    assert read == sent[:2] + sent[3:]
