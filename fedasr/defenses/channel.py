"""What becomes of an update on its way to the server: the client's defenses, then aggregation."""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import torch

from fedasr.defenses.built_in import BuiltIn, Encoding, Guarding
from fedasr.defenses.defense import Defense, Update
from fedasr.defenses.grammar import Step
from fedasr.defenses.guarantee import BrokenSum, Guarantee, Proof, VoidClaim
from fedasr.defenses.privacy import LocalDp
from fedasr.errors import InputError, NotFinite, UnusableUtterance
from fedasr.models.layout import Layout
from fedasr.models.weights import all_finite

MUTED = "~"
"""Marks a muted stage in the spec that a simulated client is sent."""


@dataclass(frozen=True)
class Stage:
    """A stage is a step of a spec that has been built."""

    spec: str
    """It has every option spelled out."""
    defense: Defense = field(compare=False)
    source: str = ""
    """A digest of a user's own code. It is empty for a built-in defense."""
    muted: bool = False
    """It acts in training, but leaves the update alone."""

    def __str__(self) -> str:
        return MUTED + self.spec if self.muted else self.spec

    def acts_on(self, step: str) -> bool:
        if self.muted and step == "update":
            return False
        return getattr(type(self.defense), f"alter_{step}") is not getattr(Defense, f"alter_{step}")

    @property
    def acts_in_training(self) -> bool:
        return self.acts_on("audio") or self.acts_on("model")

    def adds_noise(self, layout: Layout) -> bool:
        """Whether it treats the same update differently each time. A user's own is tried out."""
        if isinstance(self.defense, BuiltIn) or not self.acts_on("update"):
            return isinstance(self.defense, LocalDp)
        generator = torch.Generator().manual_seed(0)
        probe = {n: torch.randn(shape, generator=generator) for n, shape in layout.shapes.items()}
        try:
            one, other = (
                self.defense.alter_update(dict(probe), np.random.default_rng(seed))
                for seed in (0, 1)
            )
            return not all(torch.equal(one[name], other[name]) for name in probe)
        except Exception:
            # The attacker is free to do without it, and its clients will report a true fault.
            return True


@dataclass(frozen=True)
class Channel:
    """A channel is all that happens to an update on its way to the server.

    `parse_channel("biases+local-dp:epsilon=3")` has two stages. Simulated devices and the mods
    apply it the same way.
    """

    stages: tuple[Stage, ...] = ()
    cohort: int = 1
    """The server sees only the mean of so many speakers' updates."""
    guard: Guarding | None = field(default=None, compare=False)
    """It decides whether a device trains, and has no part in what it then sends."""

    @property
    def spec(self) -> str:
        """Returns the spec of what one client does, and so without `secure-agg`."""
        return "+".join(spec for spec, _ in self.identity)

    @property
    def identity(self) -> list[tuple[str, str]]:
        guards = [(self.guard.spelled("guard"), "")] if self.guard else []
        return [(str(stage), stage.source) for stage in self.stages] + guards

    @property
    def privacy(self) -> LocalDp | None:
        """Returns the defense that claims the lowest epsilon. `proof` says what is proven."""
        private = [stage.defense for stage in self.stages if isinstance(stage.defense, LocalDp)]
        return min(private, key=lambda defense: defense.epsilon, default=None)

    def proof(
        self, *, fakes_devices: bool = False, updates: int = 1, broken_sum: BrokenSum | None = None
    ) -> Proof:
        """Returns what is proven. It takes no credit for sampling, as this server picks devices.

        Args:
            fakes_devices: Whether the server sees each reply with only its own share of the noise.
            updates: The most that one speaker sent.
            broken_sum: How a secure sum fell short of its cohort, if one did.
        """
        proven, void = [], []
        for position, stage in enumerate(self.stages):
            if not isinstance(stage.defense, LocalDp):
                continue
            if flaw := _undone_by(Channel(self.stages[position + 1 :]), stage.defense.guarantee):
                void.append(flaw)
            else:
                proven.append(stage.defense.guarantee)
        if not proven:
            return Proof(None, void)
        best = min(proven, key=lambda guarantee: guarantee.epsilon)
        if fakes_devices:
            best = best.alone()
        if updates > best.updates:
            return Proof(None, [*void, VoidClaim(best.epsilon, "more-updates", updates)])
        if broken_sum and best.cohort > 1:
            return Proof(None, [*void, VoidClaim(best.epsilon, broken_sum)])
        return Proof(best, void)

    @property
    def guarantee(self) -> Guarantee | None:
        """Returns what `proof` gives where the server and all devices follow the protocol."""
        return self.proof().guarantee

    @property
    def encoding(self) -> Encoding:
        built_in = (stage.defense for stage in self.stages if isinstance(stage.defense, BuiltIn))
        return reduce(lambda before, defense: defense.encoding(before), built_in, Encoding())

    def on(self, *steps: str) -> "Channel":
        """Returns the stages that act on "audio", "model" or "update"."""
        stages = (stage for stage in self.stages if any(map(stage.acts_on, steps)))
        return Channel(tuple(replace(s, muted=s.muted and "update" in steps) for s in stages))

    def without_noise(self, layout: Layout) -> "Channel":
        """The same training, and of the rest only what is the same each time. No cohorts."""
        stages = (replace(stage, muted=stage.adds_noise(layout)) for stage in self.stages)
        return Channel(tuple(s for s in stages if not s.muted or s.acts_in_training))

    def alter_audio(self, samples: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
        for stage in self.stages:
            samples = stage.defense.alter_audio(samples, rate, rng)
        return samples

    def alter_model(self, network: Any, seed: int) -> None:
        """New tensors, such as adapters, come out the same on the server and on every client."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for stage in self.stages:
                stage.defense.alter_model(network)
        if not any(parameter.requires_grad for parameter in network.parameters()):
            raise InputError(f"The defense {self.spec!r} leaves nothing to train.")

    @torch.no_grad()
    def alter_update(self, update: Update, rng: np.random.Generator) -> Update:
        # NaN passes through any clipping and noise, so nothing is sent at all.
        if not all_finite(update.values()):
            raise NotFinite
        shapes = {name: tensor.shape for name, tensor in update.items()}
        for stage in self.on("update").stages:
            update = stage.defense.alter_update(update, rng)
            if {name: tensor.shape for name, tensor in update.items()} != shapes:
                raise UnusableUtterance(f"the defense {stage.spec} changed the names or shapes")
        return update


def _undone_by(later: Channel, claim: Guarantee) -> VoidClaim | None:
    for stage in later.on("update").stages:
        name = stage.spec if stage.source else Step(stage.spec).name
        if claim.cohort > 1:
            return VoidClaim(claim.epsilon, "altered-share", name)
        if stage.acts_in_training:
            return VoidClaim(claim.epsilon, "after-noise", name)
    return None
