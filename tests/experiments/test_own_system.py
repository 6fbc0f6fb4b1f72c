"""Captures, fitted attacks and fine-tuned models."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

import fedasr
from attacks.live.attack_file import FittedAttack
from clients.client import SimulatedClient
from experiments.studies.offline import fit_attack
from fedasr.corpora.reading import read_corpus
from fedasr.defenses.specs import Defenses, parse_defenses
from fedasr.flower.messages import as_weights
from fedasr.models.families import open_model
from fedasr.progress import silent
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.task import Task
from tests import speech
from tests.grid import DirectGrid

pytestmark = pytest.mark.usefixtures("no_figures", "quick_loading")


@pytest.fixture
def clients(options):
    """W_g, and a function from a speaker's number and a global model to the update."""

    def clients(spec=""):
        config = fedasr.AuditConfig(**options)
        utterances = read_corpus(options["corpus"]).utterances
        client = SimulatedClient(config.clients, utterances)
        start = GlobalModel.build(open_model(config.model), parse_defenses(spec), 0)

        def update(number, weights):
            handles = (utterances[number].handle,)
            task = Task(
                handles, config.model, LocalTraining(lr=1e-3), 1, {"reply": parse_defenses(spec)}
            )
            (reply,) = client.run(task, {**start.weights, **weights})
            return {name: tensor.clone() for name, tensor in reply.weights.items()}

        return start, update

    return clients


@pytest.fixture
def captured(clients, options, tmp_path):
    def capture(spec="", speakers=12, rounds=1, **sampling):
        start, update = clients(spec)

        def client(message, context):
            weights = update(context.node_id - 1, as_weights(message.content["arrays"]))
            content = {"arrays": ArrayRecord(weights), "metrics": MetricRecord({"num-examples": 1})}
            return Message(RecordDict(content), reply_to=message)

        adversary = fedasr.PassiveAdversary(
            FedAvg(fraction_evaluate=0, **sampling),
            model=options["model"],
            attack="gram,signs",
            out=tmp_path / "capture",
            identify=lambda reply: f"Speaker{reply.metadata.src_node_id - 1}",
        )
        sent = {name: tensor for name, tensor in start.weights.items() if name in start.trained}
        adversary.start(DirectGrid(client, nodes=speakers), ArrayRecord(sent), num_rounds=rounds)
        return tmp_path / "capture"

    return capture


@pytest.mark.parametrize(("spec", "fraction"), [("", 0.9), ("freeze", 1), ("lora", 1)])
def test_a_capture_gets_its_verdict(captured, run, manifest, spec, fraction):
    folder = captured(spec, speakers=24, rounds=1 if spec else 2, fraction_train=fraction)
    assert run("evaluate", folder, labels=manifest, attribute="gender").code == 0
    result = fedasr.Result.load(folder)
    assert result.verdict == "leaks"
    assert not any("empty" in cause for cause in result.attacks["gram"].causes)


def test_a_capture_is_scored_with_shadows_that_are_not_its_speakers(
    captured, run, manifest, tmp_path
):
    shadows = speech.write_manifest(tmp_path / "shadows", speakers=12, prefix="shadow")
    shadows.write_text(shadows.read_text().replace(",shadow0,", ",speaker0,"))
    folder, options = captured(), {"labels": manifest, "attribute": "gender", "lr": 1e-3}
    assert run("evaluate", folder, shadow_corpus=shadows, **options).code == 0
    result = fedasr.Result.load(folder)
    assert (result.verdict, result.classes["female"].shadow_speakers) == ("leaks", 5)
    assert "is a target" in result.skipped[0].reason


def test_labels_that_do_not_fit_a_capture_are_explained(captured, run, manifest, tmp_path):
    folder, labels = captured(speakers=2), tmp_path / "labels.csv"
    cases = {
        "speaker,gender\na,f\nb,m": "must use the ids that identify= gave",
        "speaker,gender\nspeaker0,f\nSpeaker0,m": "already given another class",
    }
    for text, cause in cases.items():
        labels.write_text(text)
        refused = run("evaluate", folder, labels=labels, attribute="gender")
        assert (refused.code, cause in refused.text) == (2, True), refused.text
    (tmp_path / "empty").mkdir()
    assert "holds no capture" in run("evaluate", tmp_path / "empty", labels=labels).text


def test_a_damaged_capture_is_refused_with_the_cause(captured, run, manifest):
    folder = captured(speakers=4)
    for pattern in ("global.safetensors", "signs*", "entry.json", "run.json"):
        whole = {path: path.read_bytes() for path in folder.rglob(pattern)}
        for path, content in whole.items():
            path.write_bytes(content[:-20] + bytes(20))
        refused = run("evaluate", folder, labels=manifest, attribute="gender")
        assert (refused.code, "damaged" in refused.text) == (2, True), refused.text
        assert pattern.replace("signs*", "features") in refused.text
        for path, content in whole.items():
            path.write_bytes(content)


@pytest.fixture(scope="module")
def fitted_file(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    shadows = speech.write_manifest(folder, speakers=8, prefix="shadow")
    options = {"corpus": shadows, "attribute": "gender", "model": models["wav2vec2"], "lr": 1e-3}
    config = fedasr.AuditConfig(**options, threads=1, out=folder / "gender.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDASR_CACHE", str(folder / "cache"))
        fit_attack(config, None, None, silent)
    return config.out


class TestFitted:
    @pytest.fixture
    def attack(self, fitted_file, tmp_path):
        return Path(shutil.copy(fitted_file, tmp_path))

    @pytest.fixture
    def infer(self, run, attack, tmp_path):
        def infer(start, *updates):
            return run(
                "infer",
                *updates,
                attack_file=attack,
                out=tmp_path / "said.csv",
                **{"global": start},
            )

        return infer

    def test_it_scores_named_and_listed_updates(self, clients, infer, tmp_path):
        start, update = clients()
        safetensors.torch.save_file(start.weights, tmp_path / "g.safetensors")
        safetensors.torch.save_file(update(0, {}), tmp_path / "0.safetensors")
        np.savez(tmp_path / "1.npz", *update(1, {}).values())
        done = infer(
            *(
                tmp_path / name
                for name in ("g.safetensors", "0.safetensors", "1.npz", "g.safetensors")
            )
        )
        assert (done.code, "has moved" in done.text, "no prediction" in done.text) == (
            0,
            False,
            True,
        )
        assert [row["predicted"] for row in speech.read_rows(tmp_path / "said.csv")] == [
            "female",
            "male",
            "",
        ]

    def test_it_warns_of_a_moved_model_and_refuses_another(self, clients, infer, models, tmp_path):
        _, update = clients()
        safetensors.torch.save_file(update(0, {}), moved := tmp_path / "moved.safetensors")
        assert "W_g has moved" in infer(moved, moved).text
        assert "has moved" not in infer(models["wav2vec2"], moved).text
        for other in ("hubert", "whisper"):
            refused = infer(models[other], moved)
            assert (refused.code, "was fitted for" in refused.text) == (2, True)

    def test_it_never_unpickles_and_explains_damaged_files(self, infer, attack, models, tmp_path):
        (tmp_path / "update.pt").write_bytes(b"cos\nsystem\n(S'false'\ntR.")
        (tmp_path / "cut.safetensors").write_bytes(b"\x10")
        np.savez(tmp_path / "objects.npz", np.array([{}], dtype=object))
        refused = infer(
            models["wav2vec2"],
            *(tmp_path / n for n in ("update.pt", "cut.safetensors", "objects.npz")),
        )
        assert (refused.code, refused.text.count("Error: "), "never opened" in refused.text) == (
            2,
            3,
            True,
        )

    def test_its_file_cannot_name_code_to_run(self, infer, attack, models, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "planted.py").write_text("open('ran', 'w')")
        with safetensors.safe_open(attack, "pt") as file:
            header = json.loads(file.metadata()["fedasr-attack"]) | {
                "attacks": {"planted:X": ["x"]}
            }
        tensors = {name: t.clone() for name, t in safetensors.torch.load_file(attack).items()}
        safetensors.torch.save_file(tensors, attack, {"fedasr-attack": json.dumps(header)})
        assert infer(models["wav2vec2"], models["wav2vec2"]).code == 2
        assert not (tmp_path / "ran").exists()

    @pytest.mark.parametrize("damage", ["zeroed", "cut", "label", "version 1, short of a group"])
    def test_its_damaged_file_is_refused(self, infer, attack, models, damage):
        content = attack.read_bytes()
        if damage.startswith("version 1"):
            fitted = FittedAttack.load(attack)
            header = fitted.header.model_copy(update={"schema_version": 1, "groups": [0]})
            metadata = {"fedasr-attack": header.model_dump_json()}
            content = safetensors.numpy.save(fitted.shadows, metadata)
        labels = b'labels\\":['
        first = content.index(labels) + len(labels)
        damaged = {
            "zeroed": content[:-900] + bytes(900),
            "cut": content[:-9],
            "label": content[:first] + bytes([content[first] ^ 1]) + content[first + 1 :],
        }
        attack.write_bytes(damaged.get(damage, content))
        refused = infer(models["wav2vec2"], models["wav2vec2"])
        assert (refused.code, "is damaged" in refused.text) == (2, True), refused.text

    def test_it_is_fitted_beside_a_file_of_predictions(self, run, options, attack):
        (predictions := attack.with_name("predictions.csv")).write_text("mine")
        fit = {"corpus": options["corpus"], "attribute": "gender", "model": options["model"]}
        done = run("fit", **fit, attack="signs", max_per_class=2, out=attack)
        assert (done.code, predictions.read_text()) == (0, "mine"), done.text
        assert list(FittedAttack.load(attack).header.attacks) == ["signs"]

    def test_it_does_not_replace_another_kind_of_file(self, run, options, manifest, tmp_path):
        precious = shutil.copy(manifest, tmp_path / "precious.csv")
        assert (
            run(
                "fit", corpus=manifest, attribute="gender", model=options["model"], out=precious
            ).code
            == 2
        )
        assert precious.read_text() == manifest.read_text()


@pytest.mark.parametrize("model", ["wav2vec2", "whisper"])
def test_a_fine_tuned_model_keeps_its_speakers_out_of_audits(run, options, models, tmp_path, model):
    request = {
        "corpus": speech.write_manifest(tmp_path / "corpus", speakers=6),
        "attribute": "gender",
        "model": models[model],
        "max_per_class": 1,
    }
    assert run("finetune", out=tmp_path / "tuned", epochs=2, **request).code == 0
    options |= {"corpus": request["corpus"], "attack": "gram"}
    result = fedasr.audit(**options | {"model": tmp_path / "tuned", "stale_model": models[model]})
    assert result.n_targets == 4
    assert [skip.reason for skip in result.skipped] == [
        "the model was fine-tuned on this speaker"
    ] * 2
    assert result.model_hash != GlobalModel.build(open_model(models[model]), Defenses(), 0).hash
    assert set(result.stale_attacks) == {"gram"}
    assert "holds other files" in run("finetune", out=tmp_path / "tuned", **request).text


def test_a_fine_tuning_that_diverges_in_its_last_step_saves_no_model(run, models, tmp_path):
    corpus, out = speech.write_manifest(tmp_path, speakers=2), tmp_path / "out"
    rows = speech.read_rows(corpus)
    # Only the first can be read, so there is one step.
    (tmp_path / rows[1]["path"]).unlink()
    ended = run(
        "finetune", corpus=corpus, attribute="gender", model=models["hubert"], lr=1e30, out=out
    )
    assert (ended.code, "diverged" in ended.text, out.exists()) == (1, True, False), ended.text


class TestFineTuningAgain:
    @pytest.fixture
    def finetune(self, run, models, tmp_path):
        self.corpus = speech.write_manifest(tmp_path, speakers=4)
        self.base, self.out = shutil.copytree(models["hubert"], tmp_path / "base"), tmp_path / "out"
        return lambda: run(
            "finetune", corpus=self.corpus, attribute="gender", model=self.base, out=self.out
        )

    @pytest.mark.parametrize("changed", ["transcripts", "weights"])
    def test_it_is_done_until_its_inputs_change(self, finetune, changed):
        assert (finetune().code, finetune().code) == (0, 0)
        if changed == "transcripts":
            self.corpus.write_text(self.corpus.read_text().replace("red", "tan"))
        else:
            path = self.base / "model.safetensors"
            path.write_bytes(path.read_bytes()[:-8] + bytes([1] * 8))
        refused = finetune()
        assert (refused.code, "before the transcripts" in refused.text) == (2, True)

    def test_a_model_of_version_1_is_kept_with_a_warning(self, finetune, caplog):
        finetune()
        path = self.out / "fedasr-finetune.json"
        record = json.loads(path.read_text()) | {"schema_version": 1}
        path.write_text(json.dumps({key: v for key, v in record.items() if key != "inputs"}))
        assert (finetune().code, "did not note its transcripts" in caplog.text) == (0, True)

    def test_a_full_disk_is_named_and_leaves_no_half_model(self, finetune, monkeypatch, tmp_path):
        def full(*_, **__):
            raise safetensors.SafetensorError("I/O error: No space left on device (os error 28)")

        monkeypatch.setattr("transformers.PreTrainedModel.save_pretrained", full)
        refused = finetune()
        assert (refused.code, "No space left" in refused.text) == (2, True)
        with monkeypatch.context() as unchecked:
            unchecked.setattr("experiments.studies.finetuning.check_saving", lambda *_: None)
            failed = finetune()
        assert (failed.code, "No space left" in failed.text) == (1, True)
        assert not [path for path in tmp_path.iterdir() if path.name[0] == "." or path == self.out]
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
        assert "has 0 MB free" in finetune().text
