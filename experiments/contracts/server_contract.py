"""What any server has to do, so that an audit against it means something."""

from dataclasses import dataclass, replace

import numpy as np

from attacks.servers.catalog import NamedServer, choose_server
from attacks.servers.server import Broadcast, Server
from experiments.contracts.clauses import (
    TEXT,
    AnyModel,
    StandIn,
    enforce,
    opened,
    require,
    step,
    tone,
)
from fedasr.defenses.channel import Channel
from fedasr.models.weights import Weights, all_finite, hash_weights, trainable_weights
from fedasr.plugins.loading import choices
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining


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
    start = GlobalModel.build(recognizer, Channel(), 0)
    enforce(_Contract(named, Broadcast(start, recognizer, LocalTraining(), 1)), named.name)


@dataclass(frozen=True)
class _Contract:
    server: NamedServer
    broadcast: Broadcast

    def _sent(self) -> list[GlobalModel]:
        return list(filter(None, self.server.sends(self.broadcast)))

    def _update(self, sent: GlobalModel) -> Weights:
        model, network = self.broadcast.model, sent.network(self.broadcast.model, Channel(), 0)
        step(model, network, model.example(tone(model.sample_rate), TEXT))
        return {name: t - sent.weights[name] for name, t in trainable_weights(network).items()}

    def it_leaves_the_broadcast_alone(self) -> None:
        start, server = self.broadcast.start, self.server.server
        own = replace(start, weights={name: t.clone() for name, t in start.weights.items()})
        for send in (server.to_target, server.to_others):
            send(replace(self.broadcast, start=own))
        require(hash_weights(own.weights) == start.hash, "it changed a tensor in place")

    def it_sends_the_same_model_each_time(self) -> None:
        first, again = ([sent.hash for sent in self._sent()] for _ in range(2))
        require(first == again, "two calls gave other weights")

    def devices_can_train_on_what_it_sends(self) -> None:
        for sent in self._sent():
            require(all_finite(self._update(sent).values()), "an update was not finite")

    def it_rebuilds_finite_mono_sound_or_none(self) -> None:
        sound = self.server.server.rebuild(self._update(self._sent()[0]))
        is_sound = isinstance(sound, np.ndarray) and sound.ndim == 1 and np.isfinite(sound).all()
        require(sound is None or is_sound, "it gave something else")
