"""The steps that a server and a device take, against their formulas."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

import fedasr
from fedasr.hardware.machine import Hardware
from fedasr.models.families import open_model
from fedasr.models.weights import RunningMean, weights_of
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import train
from server.federation.loop import TAU, Strategy
from server.training.training import STRATEGIES
from tests.grid import DirectGrid

CPU = Hardware("cpu", "fp32")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Strategy(), flower.FedAvg()),
        (Strategy(), flower.FedProx(proximal_mu=0.01)),
        (Strategy(STRATEGIES["fedadam"]), flower.FedAdam(eta=1e-4, tau=TAU)),
    ],
)
def test_a_strategy_steps_as_flowers_does(ours, theirs):
    grid, generator = DirectGrid(None, 3), torch.Generator().manual_seed(0)
    weights = {"w": torch.randn(50, generator=generator, dtype=torch.float64)}
    arrays = ArrayRecord(weights)
    for number in (1, 2, 3):
        mean, replies = RunningMean(weights), []
        for examples, message in enumerate(
            theirs.configure_train(number, arrays, ConfigRecord(), grid), 1
        ):
            trained = {"w": weights["w"] + 1e-3 * torch.randn(50, generator=generator)}
            mean.add(trained, examples)
            content = {"a": ArrayRecord(trained), "m": MetricRecord({"num-examples": examples})}
            replies.append(Message(RecordDict(content), reply_to=message))
        arrays = theirs.aggregate_train(number, replies)[0]
        weights = {"w": weights["w"] + ours.step(mean.change(), number)["w"]}
        np.testing.assert_allclose(weights["w"], arrays["w"].numpy(), rtol=0, atol=1e-9)


def test_batches_and_the_proximal_term_follow_their_formulas(models):
    model, rng = open_model(models["wav2vec2"]), np.random.default_rng(0)
    examples = [
        model.example(rng.normal(size=8000).astype("f") / 9, t) for t in ("a", "be", "sea", "d")
    ]
    ours, plain = model.load(0), model.load(0).eval()
    train(model, ours, examples, LocalTraining("sgd", 0.01, 2, "eval", 2, proximal=5), CPU, 0)
    start, optimizer = (
        [p.detach().clone() for p in plain.parameters()],
        torch.optim.SGD(plain.parameters(), 0.01),
    )
    for batch in (examples[:2], examples[2:]):
        distance = sum(
            (p - s).square().sum() for p, s in zip(plain.parameters(), start, strict=True)
        )
        (sum(model.loss(plain, each) for each in batch) / 2 + 5 / 2 * distance).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights_of(ours), weights_of(plain), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("given", "expected"),
    [({"batch_size": 4}, (4, 1)), ({"utterances": 6, "batch_size": 4, "epochs": 2}, (6, 3))],
)
def test_the_steps_follow_from_the_batch_size_and_the_epochs(options, given, expected):
    config = fedasr.AuditConfig(**options | given)
    assert (config.utterances, config.steps) == expected
