"""What any server has to do, so that an audit against it means something."""

from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np

from attacks.servers.catalog import NamedServer, choose_server
from attacks.servers.server import Broadcast, Server
from experiments.contracts.clauses import (
    CPU,
    TEXT,
    AnyModel,
    StandIn,
    enforce,
    opened,
    require,
    tone,
)
from fedasr.defenses.channel import Channel
from fedasr.models.weights import Weights, all_finite, hash_weights, trainable_weights
from fedasr.plugins.objects import choices
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import train


@dataclass(frozen=True)
class _Subject:
    server: NamedServer
    broadcast: Broadcast

    def sent(self) -> list[GlobalModel]:
        return list(filter(None, self.server.sends(self.broadcast)))

    def update(self, sent: GlobalModel) -> Weights:
        model, network = self.broadcast.model, sent.network(self.broadcast.model, Channel(), 0)
        train(
            model,
            network,
            cycle([model.example(tone(model.sample_rate), TEXT)]),
            LocalTraining(),
            CPU,
            0,
        )
        return {name: t - sent.weights[name] for name, t in trainable_weights(network).items()}


def check_server(server: str | Server | type[Server], *, model: AnyModel = StandIn) -> None:
    """Run the contract suite that every server has to pass.

    Args:
        server: An object, a class, or a name as `--server` takes it.
        model: That it serves. The default is a tiny one: give yours if the server looks for
            tensors by name.

    Raises:
        AssertionError: With each clause that it breaks.
        InputError: If it is no server at all.
    """
    named, recognizer = choose_server(choices(server)[0]), opened(model)
    broadcast = Broadcast(
        GlobalModel.build(recognizer, Channel(), 0), recognizer, LocalTraining(), 1
    )
    clauses = (
        _it_leaves_the_broadcast_alone,
        _it_sends_the_same_model_each_time,
        _devices_can_train_on_what_it_sends,
        _it_rebuilds_finite_mono_sound_or_none,
    )
    enforce(named.name, _Subject(named, broadcast), clauses)


def _it_leaves_the_broadcast_alone(subject: _Subject) -> None:
    start, server = subject.broadcast.start, subject.server.server
    own = replace(start, weights={name: tensor.clone() for name, tensor in start.weights.items()})
    for send in (server.to_target, server.to_others):
        send(replace(subject.broadcast, start=own))
    require(hash_weights(own.weights) == start.hash, "it changed a tensor in place")


def _it_sends_the_same_model_each_time(subject: _Subject) -> None:
    first, again = ([sent.hash for sent in subject.sent()] for _ in range(2))
    require(first == again, "two calls gave other weights")


def _devices_can_train_on_what_it_sends(subject: _Subject) -> None:
    for sent in subject.sent():
        require(all_finite(subject.update(sent).values()), "an update was not finite")


def _it_rebuilds_finite_mono_sound_or_none(subject: _Subject) -> None:
    sound = subject.server.server.rebuild(subject.update(subject.sent()[0]))
    is_sound = isinstance(sound, np.ndarray) and sound.ndim == 1 and np.isfinite(sound).all()
    require(sound is None or is_sound, "it gave something else")
