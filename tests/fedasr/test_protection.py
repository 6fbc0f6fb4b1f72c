"""With the noise fixed, nothing outside the defended arrays depends on the client's data."""

import itertools
from contextlib import contextmanager
from copy import deepcopy

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from hypothesis import given, settings
from hypothesis import strategies as st

import fedasr
from tests.grid import simulated_node
from tests.secure_sum import fleet, record

NORM = 0.01
LOCAL = f"local-dp:epsilon=2,norm={NORM},updates=2"
SHARED = f"distributed-dp:epsilon=2,norm={NORM},updates=2,cohort=2"
KINDS = ["train", "train.tune", "evaluate", "evaluate.x", "query", "get_parameters", "system"]


def _raise(error):
    raise error


# What a client might do with its arrays, each of which the speech could decide.
HABITS = {
    "moves": lambda w, x: {n: a + a.dtype.type(x) for n, a in w.items()},
    "moves one": lambda w, x: w | {n: w[n] + x for n in list(w)[-1:]},
    "explodes": lambda w, x: {n: np.full(a.shape, 3e38 / x, "f4") for n, a in w.items()},
    "diverges": lambda w, x: {n: a * np.nan for n, a in w.items()},
    "widens": lambda w, x: {n: a.astype("f8") + x for n, a in w.items()},
    "transposes": lambda w, x: {n: np.array(a, order="F") for n, a in w.items()},
    "reorders": lambda w, x: dict(reversed(w.items())),
    "drops": lambda w, x: dict(list(w.items())[x:]),
    "adds": lambda w, x: w | {f"said-{x}": np.ones(x)},
    "reshapes": lambda w, x: {n: np.ones(x) for n in w},
    "writes": lambda w, x: {n: np.full(a.shape, f"said {x}") for n, a in w.items()},
    "subtracts": lambda w, x: {n: a / 1000 for n, a in w.items()},
    "raises": lambda w, x: _raise(RuntimeError(f"said {x}")),
    "exits": lambda w, x: _raise(SystemExit(x)),
    "errs": None,
}
speech = st.tuples(st.sampled_from(sorted(HABITS)), st.integers(1, 3))


class Moody(fedasr.Defense):
    """A user's defense that fails on some updates, and on an update of 0."""

    def alter_update(self, update, rng):
        return {name: tensor / tensor.abs().sum() for name, tensor in update.items()}


@st.composite
def models(draw):
    kinds = st.sampled_from(["f2", "f4", "f8", "i8"])
    shapes = st.sampled_from([(), (0,), (3,), (2, 3)])
    more = draw(st.lists(st.builds(np.full, shapes, st.just(1.5), kinds), max_size=3))
    return {f"w{number}": array for number, array in enumerate([np.ones((2, 3), "f4"), *more])}


def client(habit, x):
    def answer(message, context):
        if not HABITS[habit]:
            return Message(Error(x, f"said {x}"), reply_to=message)
        sent = next(iter(message.content.array_records.values()))
        arrays = HABITS[habit]({name: array.numpy() for name, array in sent.items()}, x)
        records = {
            f"arrays-{x}": record(**arrays),
            "metrics": MetricRecord({"num-examples": x, "loss": x / 7, f"key-{x}": [x]}),
            f"config-{x}": ConfigRecord({"said": str(x)}),
        }
        return Message(RecordDict(records), reply_to=message, ttl=100.0 * x)

    return answer


@contextmanager
def fixed_noise():
    with pytest.MonkeyPatch.context() as patch:
        known = lambda: np.random.Generator(np.random.SFC64(0))  # noqa: E731
        patch.setattr("fedasr.flower.protection.secret_generator", known)
        yield


def outside_the_values(reply):
    """All that the server sees of a reply, but the numbers in its arrays and its ciphertexts."""
    if reply.has_error():
        return reply.error.code, reply.error.reason
    seen = [reply.metadata.ttl > 1000]
    for key, each in reply.content.items():
        if key in reply.content.array_records:
            headers = {n: (a.dtype, a.shape, a.data[:128], len(a.data)) for n, a in each.items()}
            seen.append((key, list(headers.items())))
        elif key == "fedasr-protocol":
            seen.append((key, [(name, len(value)) for name, value in each.items()]))
        else:
            seen.append((key, list(each.items())))
    return seen


def apart(one, other):
    pairs = zip(one, other, strict=True)
    return np.sqrt(sum(((a.astype(float) - b) ** 2).sum() for a, b in pairs))


@settings(max_examples=80)
@given(
    st.sampled_from([LOCAL, f"topk:fraction=0.5+{LOCAL}", f"{LOCAL}+quantize", [Moody(), LOCAL]]),
    st.sampled_from(["weights", "differences"]),
    st.lists(st.sampled_from(KINDS), max_size=3),
    st.sampled_from(["arrays", "fitins.parameters"]),
    models(),
    st.lists(speech, min_size=3, max_size=5),
)
def test_defense_mod_tells_nothing_else(spec, sends, kinds, key, model, speeches):
    mod, heard = fedasr.defense_mod(spec, sends=sends), []
    for said in speeches:
        context = simulated_node()
        asked = [Message(RecordDict({key: record(**model)}), 1, k) for k in ["train", *kinds]]
        with fixed_noise():
            heard.append([mod(message, context, client(*said)) for message in asked])
    assert not heard[0][0].has_error()
    for one, other in itertools.pairwise(heard):
        assert list(map(outside_the_values, one)) == list(map(outside_the_values, other))
        if spec != f"{LOCAL}+quantize":
            values = [next(iter(r[0].content.array_records.values())) for r in (one, other)]
            # Half precision rounds in steps of 0.001.
            for a, b in zip(*(each.to_numpy_ndarrays() for each in values), strict=True):
                assert apart([a], [b]) <= 2 * NORM + 0.003


def overheard(app):
    grid, heard = fleet(app, 2), []
    answer = grid.client

    def tapped(message, context):
        heard.append(outside_the_values(deepcopy(reply := answer(message, context))))
        return reply

    grid.client = tapped
    return grid, heard


@settings(max_examples=20)
@given(st.sampled_from([LOCAL, SHARED, f"topk+{SHARED}"]), models(), speech, speech)
def test_secure_mod_tells_nothing_else(spec, model, one, other):
    def run(said):
        app = ClientApp(mods=[fedasr.secure_mod(spec)])
        app.train()(client(*said))
        app.evaluate()(client(*said))
        grid, heard = overheard(app)
        with fixed_noise():
            secure = fedasr.SecureAggregation(FedAvg(), spec)
            mean = secure.start(grid, record(**model), num_rounds=1).arrays
        return heard, mean.to_numpy_ndarrays()

    (heard, mean), (other_heard, other_mean) = run(one), run(other)
    assert heard == other_heard
    assert all(apart([a], [b]) <= 2.001 * NORM for a, b in zip(mean, other_mean, strict=True))
