"""The contract of a defense."""

from dataclasses import dataclass

import numpy as np
import torch

from experiments.contracts.clauses import (
    CPU,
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
from fedasr.defenses.defense import Defense, Update
from fedasr.defenses.specs import parse_channel
from fedasr.hardware.machine import Hardware, detect_hardware
from fedasr.models.model import Model
from fedasr.models.weights import all_finite, hash_weights, trainable_weights
from fedasr.options.base import spec_of
from fedasr.training.global_model import GlobalModel
from fedasr.training.loop import seeded


def check_defense(defense: str | Defense | type[Defense], *, model: AnyModel = StandIn) -> None:
    """Test a defense against what audits rely on. Whether it protects, only an audit can tell.

    Args:
        defense: An object, a class, or a spec as `--defense` takes it.
        model: That it defends. The default is a tiny one: give yours if the defense looks for
            tensors or modules by name.

    Raises:
        AssertionError: With each clause that it breaks.
        InputError: If it is no defense at all, or none for this model.
    """
    recognizer = opened(model)
    channel = parse_channel(defense, layout=recognizer.layout)
    # That it does not fit this model is said once, and not by every clause.
    GlobalModel.build(recognizer, channel, 0)
    enforce(_Contract(channel, recognizer), spec_of(defense))


@dataclass(frozen=True)
class _Contract:
    channel: Channel
    model: Model

    def _update(self, scale: float = 1.0) -> Update:
        start, generator = self._start(), torch.Generator().manual_seed(0)
        shapes = {name: t.shape for name, t in start.weights.items() if name in start.trained}
        return {n: scale * torch.randn(shape, generator=generator) for n, shape in shapes.items()}

    def _start(self) -> GlobalModel:
        return GlobalModel.build(self.model, self.channel, 0)

    def _defended(self, update: Update) -> Update:
        return self.channel.alter_update(update, np.random.default_rng(0))

    def _heard(self, samples: np.ndarray) -> np.ndarray:
        return self.channel.alter_audio(samples, self.model.sample_rate, np.random.default_rng(0))

    def _sent(self, hardware: Hardware = CPU) -> Update:
        """What a client sends after one step."""
        network = self._start().network(self.model, self.channel, 0).to(hardware.device)
        before = {name: tensor.clone() for name, tensor in trainable_weights(network).items()}
        example = self.model.example(self._heard(tone(self.model.sample_rate)), TEXT)
        step(self.model, network, example, hardware, mode="eval")
        return self._defended({n: t - before[n] for n, t in trainable_weights(network).items()})

    def it_leaves_its_arguments_alone(self) -> None:
        """One training serves several defenses."""
        rate = self.model.sample_rate
        update, samples = self._update(), tone(rate)
        expected = hash_weights(update)
        self._defended(update)
        self._heard(samples)
        require(hash_weights(update) == expected, "it changed the update in place")
        require(np.array_equal(samples, tone(rate)), "it changed the samples in place")

    def it_returns_mono_float32_audio(self) -> None:
        samples = self._heard(tone(self.model.sample_rate))
        form = f"it returned {samples.dtype} of shape {samples.shape}"
        require(samples.dtype == np.float32 and samples.ndim == 1 and samples.size, form)
        require(np.isfinite(samples).all(), "the samples are not finite")

    def any_finite_update_stays_finite_and_float32(self) -> None:
        for scale in (0, 1e-42, 1, 1e6):
            sent = self._defended(self._update(scale)).values()
            require(all_finite(sent), f"one with values near {scale:g} is not finite afterwards")
            require({tensor.dtype for tensor in sent} == {torch.float32}, "it changed the type")

    def all_its_randomness_comes_from_rng(self) -> None:
        """Otherwise a seed would not repeat an audit, nor a server and its clients agree."""
        outcomes = []
        for seed in (0, 1):
            with seeded(seed, CPU):
                outcomes.append(
                    {
                        "alter_audio": self._heard(tone(self.model.sample_rate)).tobytes(),
                        "alter_model": self._start().hash,
                        "alter_update": hash_weights(self._defended(self._update())),
                    }
                )
        for method, outcome in outcomes[0].items():
            require(outcome == outcomes[1][method], f"{method} gave two results for one input")

    def a_client_trains_under_it_and_sends_something_else(self) -> None:
        sent, plain = self._sent(), _Contract(Channel(), self.model)._sent()
        # A threshold may lie above anything that one step does.
        large = self._update()
        acts = hash_weights(self._defended(large)) != hash_weights(large)
        require(all_finite(sent.values()), "the update is not finite")
        require(acts or hash_weights(sent) != hash_weights(plain), "it changes nothing")

    def it_works_on_a_gpu(self) -> None:
        if (gpu := detect_hardware("fp32")).device == "cuda":
            require(all(t.is_cuda for t in self._sent(gpu).values()), "the update left the GPU")
