"""The Python functions: objects as options, several seeds, and results as rows."""

import math
import statistics
from types import ModuleType

import pandas as pd
import pytest

import fedasr
from experiments.contracts.model import StandIn
from fedasr.storage.store import Store
from tests import tones

pytestmark = pytest.mark.usefixtures("blank_figures")

CELL = """
import fedasr

class Scale(fedasr.Defense):
    def __init__(self, factor=1):
        self.factor = factor

    def alter_update(self, update, rng):
        return {name: FACTOR * self.factor * delta for name, delta in update.items()}

class Norms:
    def featurize(self, tensor):
        if tensor.front_end:
            return FACTOR * tensor.delta.transpose(0, 1).flatten(1).norm(dim=1)

    def classifier(self):
        return None
"""
QUICK = {"training_rounds": 1, "clients_per_round": 2, "server_rates": "1", "test_utterances": 3}


@pytest.fixture
def cell():
    """As in a notebook, its code is in no file."""
    module = ModuleType("__main__")
    module.FACTOR = 1
    exec(CELL, vars(module))
    return module


@pytest.fixture
def options(options, shallow_models):
    return options | {"model": shallow_models["wav2vec2"]}


@pytest.fixture
def small(options):
    return options | {"max_per_class": 2, "attack": "gram"}


def test_objects_run_with_the_default_engine_and_never_meet_the_store(
    options, cell, capsys, no_figures
):
    del options["engine"]
    options |= {"max_per_class": 6, "folds": 2}
    outcomes = []
    for cell.FACTOR in (1, 0):
        result = fedasr.audit(**options | {"attack": ["gram", cell.Norms]}, defense=cell.Scale())
        outcomes.append((result.verdict, result.run.stored))
    assert outcomes == [("leaks", 0), ("inconclusive", 0)]
    assert list(result.attacks) == ["gram", "object:Norms"]
    assert "takes no update from the store" in capsys.readouterr().err
    assert not list(Store().root.glob("**/updates"))


def test_a_model_that_is_defined_anew_is_audited_anew(small, no_figures):
    doubts = []
    for factor in (1, 0):

        class Mine(StandIn):
            def loss(self, network, example, factor=factor):
                return factor * super().loss(network, example)

        result = fedasr.audit(**small | {"model": Mine()}, progress=False)
        doubts.append(bool(result.doubts))
    assert (doubts, result.config["model"]) == ([False, True], "object:Mine")


def test_objects_that_look_alike_are_told_apart_in_a_comparison(small, cell, no_figures):
    zero, hidden = cell.Scale(0), cell.Scale(0)
    hidden.alter_update = lambda update, rng: update
    defenses = [zero, hidden, [cell.Scale, "clip"]]
    comparison = fedasr.compare(**small | QUICK, defense=defenses, progress=False)
    specs = ["object:Scale(factor=0)", "object:Scale_2(factor=0)", "object:Scale+clip"]
    assert [row["defense"] for row in comparison.rows()] == ["none", *specs]
    doubts = [bool(each.audits["gender"].doubts) for each in comparison.defenses]
    assert doubts == [True, False, False]


def test_seeds_give_each_run_with_the_mean_and_the_spread(small, run, capsys):
    repeats = fedasr.audit(
        **small | {"attribute": "coin", "max_per_class": 3}, seeds=range(3), progress=False
    )
    assert capsys.readouterr() == ("", "")
    out = small["out"]
    assert repeats.runs == {seed: fedasr.Result.load(out / f"seed-{seed}") for seed in range(3)}
    assert [run.config["seed"] for run in repeats.runs.values()] == [0, 1, 2]
    aucs = [run.best.auc for run in repeats.runs.values()]
    gram = repeats.summary()[0]
    assert (gram["attack"], gram["seeds"], gram["inconclusive"]) == ("gram", 3, 3)
    assert gram["auc_mean"] == pytest.approx(statistics.mean(aucs))
    assert gram["auc_std"] == pytest.approx(statistics.stdev(aucs))
    assert gram["auc_std"] > 0
    frame = pd.DataFrame(repeats.rows())
    assert frame[frame.attack == "gram"].auc.tolist() == aucs
    assert {"auc", "p_value", "ci95_low", "seed"} <= set(frame.select_dtypes("number"))
    assert f"{gram['auc_mean']:.3f} ± {gram['auc_std']:.3f}" in repeats._repr_html_()
    assert fedasr.Result.load(out).runs == repeats.runs
    assert run("report", out).code == 0
    assert r"$\pm$" in (out / "tables" / "summary.tex").read_text()


def test_a_recipe_is_recommended_for_a_model_object_under_each_seed(tmp_path, no_figures):
    repeats = fedasr.recommend(
        corpus=tones.write_corpus(tmp_path / "tones", speakers=8, utterances=2),
        model=tones.Recognizer(),
        **{"devices": 5000, "per_round": 500, "rounds": 200, "out": tmp_path / "out"},
        **{"train": "all", "simulated_updates": 16, "precision": "fp32", "seeds": [0, 1]},
    )
    rates = [run.recommended.wer for run in repeats.runs.values()]
    summary = {row["training"]: row for row in repeats.summary()}
    assert summary["recommended"]["wer_mean"] == pytest.approx(statistics.mean(rates))
    assert summary["recommended"]["wer_mean"] < summary["none"]["wer_mean"]
    assert fedasr.Result.load(tmp_path / "out").runs == repeats.runs
    repeats.runs[1].recommended = None
    assert f"{rates[0]:.3f} (1 of 2 seeds)" in repeats._repr_html_()


def test_one_seed_has_no_spread(small, no_figures):
    assert math.isnan(fedasr.audit(**small, seeds=[4]).summary()[0]["auc_std"])


@pytest.mark.parametrize(
    ("function", "change", "cause"),
    [
        ("audit", {"seeds": [1, 1]}, "each of them once"),
        ("audit", {"seeds": []}, "one or more"),
        ("audit", {"seeds": 3}, "valid list"),
        ("audit", {"seeds": [0, -1]}, "greater than or equal to 0"),
        ("audit", {"seeds": [0], "seed": 1}, "not both"),
        ("audit", {"progress": print}, "True or False"),
        ("audit", {"defense": fedasr.Defense, "engine": "flower"}, "Leave engine out"),
        ("audit", {"defense": len}, "subclass of fedasr.Defense"),
        ("audit", {"defense": "object:Scale"}, "Pass the object again"),
        ("compare", {}, "Name the defenses"),
        ("compare", {"defense": "clip", "cohort": 2}, "secure-agg:cohort=N"),
        ("compare", {"defense": "clip", "passes": 2}, "Unknown config key 'passes'"),
    ],
)
def test_a_bad_call_is_refused_before_it_trains(options, function, change, cause):
    with pytest.raises(fedasr.InputError, match=cause):
        getattr(fedasr, function)(**options | change)
    assert not options["out"].exists()


def test_evaluate_refuses_an_option_that_it_has_no_use_for(tmp_path):
    with pytest.raises(fedasr.InputError, match="no option rounds"):
        fedasr.evaluate(tmp_path, rounds=2)
