"""Write the folder of this version, once, as it is released: python -m tests.releases.pin"""

import json
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import safetensors
import torch

import fedasr
from attacks.catalog import FEATURIZERS, choose_attacks
from attacks.live.attack_file import AttackFileHeader, FittedAttack, fingerprints
from attacks.live.folder import CaptureFolder, RunRecord
from experiments.studies.finetuning import finetune
from experiments.studies.paper.reproduce import PaperStudy, run_study
from fedasr.capture import Entry
from fedasr.defenses.ledger import create_or_describe
from fedasr.defenses.specs import parse_defenses
from fedasr.flower.node import FOLDER_KEY, pay
from fedasr.models.layout import Layout
from fedasr.models.provenance import FILE_NAME
from fedasr.options.studies import ReproduceConfig
from fedasr.progress import silent
from fedasr.storage.files import quiet
from fedasr.storage.store import Features, UpdateFeatures
from server.captures.verification import verify_capture
from tests import speech, tiny, tones
from tests.releases.test_formats import BUDGETED, MATRIX, SHAPES, featurize
from tests.releases.test_surface import offered

ZEROS = {name: torch.zeros(shape) for name, shape in SHAPES.items()}


def results(scratch):
    """One of each kind, as small as it comes."""
    (scratch / "model").mkdir()
    model, pairs = tiny.save_ctc(scratch / "model", "wav2vec2"), speech.write_pairs(scratch / "c")
    every = {"corpus": pairs, "model": model, "out": scratch / "out", "progress": False}
    small = every | {"attack": "gram", "max_per_class": 4, "engine": "local"}
    gender = small | {"attribute": "gender"}
    training = {"training_rounds": 1, "clients_per_round": 2, "test_utterances": 3}
    yield fedasr.audit(**small, defense="local-dp:epsilon=1")
    yield from (
        fedasr.Result.load(scratch / "out" / name) for name in ("gender", "speaker", "text")
    )
    yield fedasr.audit(**gender, seeds=[0, 1])
    yield fedasr.train(**gender, rounds=2, per_round=2, test_utterances=3)
    (scratch / "wide").mkdir()
    wide = tiny.save_whisper(scratch / "wide", width=128)
    sound = small | {"model": wide, "attribute": "audio", "attack": "", "max_per_class": 1}
    yield fedasr.audit(**sound)
    yield fedasr.audit(**sound, defense="guard:corpus=none")
    write_capture(scratch / "verified")
    yield verify_capture(scratch / "verified", BUDGETED, scratch / "out")
    yield fedasr.compare(**gender, **training, defense="local-dp:epsilon=1", server_rates=[1])
    sung = {"corpus": tones.write_corpus(scratch / "tones"), "model": "tests.tones:Recognizer"}
    deployment = {"devices": 5000, "per_round": 500, "rounds": 200}
    yield fedasr.recommend(**every | sung, **deployment, train="all", simulated_updates=64)
    ravdess = speech.write_ravdess(scratch / "ravdess", actors=8)
    paper = ReproduceConfig(out=scratch / "paper", ravdess=ravdess, model=[model])
    study = PaperStudy(paper, ["table1"], {"engine": "local"})
    reproduction = run_study(study, "fedasr reproduce table1", silent, quiet)
    ran = next(cell for cell in reproduction.cells if cell.audit)
    yield reproduction.model_copy(update={"cells": [reproduction.cells[0], ran]})
    tuning = {"corpus": pairs, "attribute": "gender", "model": model, "max_per_class": 2}
    finetune(fedasr.AuditConfig(**tuning, out=scratch / "tuned"), 1, silent)


def write_capture(folder):
    capture, rng = CaptureFolder(folder), np.random.default_rng(0)
    capture.put_record(RunRecord(model=None, attacks={"gram": ("gram.1",)}, front_end=[MATRIX]))
    capture.put_global(1, ZEROS)
    capture.put_count(24)
    for number in range(24):
        values = rng.normal(12 * (number % 2), 4, size=(1, 15)).round().astype(np.float32)
        update = UpdateFeatures({"gram.1": Features(values, {MATRIX: 15})}, 1.0)
        entry = Entry(key=f"round-1/{number + 1}", round=1, senders=[f"s{number}"], moved=1.0)
        capture.put(entry, update)


def write_attack(folder):
    id_ = "centroid-delta.1"
    header = AttackFileHeader(
        model="a/b",
        attribute="direction",
        classes=["down", "up"],
        attacks={"centroid-delta": (id_,)},
        labels=[0, 1],
        groups=[0, 1],
        widths={id_: dict.fromkeys(SHAPES, 4)},
        layout=Layout(SHAPES, frozenset([MATRIX]), SHAPES),
        fingerprints=fingerprints(ZEROS),
    )
    shadows = {id_: np.outer([-1.0, 1.0], [1, 0, 1, 1] * 2)}
    fitted = FittedAttack(header, choose_attacks(["centroid-delta"]), shadows)
    fitted.save(folder / "attack.safetensors")


def write_budget(folder):
    create_or_describe(folder)
    pay(parse_defenses(BUDGETED).privacy, SimpleNamespace(node_config={FOLDER_KEY: str(folder)}))


def spelled_out(path):
    """As `unpack` in test_formats.py takes it."""
    if path.suffix != ".safetensors":
        return path.read_text()
    with safetensors.safe_open(path, "numpy") as file:
        arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        tensors = {name: [array.tolist(), str(array.dtype)] for name, array in arrays.items()}
        return {"tensors": tensors, "metadata": file.metadata()}


def contents(scratch):
    yield "surface.txt", "\n".join(sorted(offered()))
    for result in results(scratch):
        yield f"{result.kind}.json", result.model_dump_json()
    yield FILE_NAME, json.dumps(json.loads((scratch / "tuned" / FILE_NAME).read_text()))
    features = {id_: featurize(kind()) for id_, kind in FEATURIZERS.items()}
    rounded = {
        id_: [float(f"{v:.6g}") for v in values] for id_, values in features.items() if values
    }
    yield "features.json", json.dumps(rounded)
    for name, write in {
        "capture": write_capture,
        "attack": write_attack,
        "budget": write_budget,
    }.items():
        write(folder := scratch / name)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        spelled = {path.relative_to(folder).as_posix(): spelled_out(path) for path in files}
        yield f"{name}.json", json.dumps(spelled)


if __name__ == "__main__":
    release = Path(__file__).parent / fedasr.__version__
    release.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        os.environ["FEDASR_CACHE"] = str(scratch / "cache")
        for file_name, text in contents(scratch):
            (release / file_name).write_text(text.replace(str(scratch), "/data") + "\n")
