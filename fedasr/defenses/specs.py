"""From a spec such as `clip:norm=1+topk` to the defenses that it names."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError

from fedasr.defenses.after_training import Clip, DistributedDp, LocalDp, Quantize, Summing, TopK
from fedasr.defenses.defense import BuiltIn, Defense, Encoding, Guarding, Update
from fedasr.defenses.grammar import Step, parse_spec
from fedasr.defenses.guarantee import BROKEN_SUMS, ENROLLED, BrokenSum, Guarantee, Proof
from fedasr.defenses.in_training import Biases, Freeze, Lora, Perturb, Subspace
from fedasr.errors import InputError, NotFinite, Problems, UnusableUtterance, failing_as, listing
from fedasr.models.layout import Layout
from fedasr.models.weights import all_finite
from fedasr.plugins import load_plugin

MUTED = "~"
"""Marks a muted stage in the spec that a simulated client is sent."""


@dataclass(frozen=True)
class Stage:
    spec: str
    """It has every option spelled out."""
    defense: Defense = field(compare=False)
    source: str = ""
    """A digest of a user's own code. It is empty for a built-in defense."""
    muted: bool = False
    """It acts in training, but leaves the update alone."""

    def __str__(self) -> str:
        return MUTED + self.spec if self.muted else self.spec

    def acts_on(self, *steps: str) -> bool:
        """Whether it alters any of these: "audio", "model" or "update"."""
        methods = [f"alter_{step}" for step in steps if not (self.muted and step == "update")]
        return any(getattr(type(self.defense), m) is not getattr(Defense, m) for m in methods)

    def adds_noise(self, layout: Layout) -> bool:
        """Whether it treats the same update differently each time. A user's own is tried out."""
        if isinstance(self.defense, BuiltIn) or not self.acts_on("update"):
            return isinstance(self.defense, LocalDp)
        generator = torch.Generator().manual_seed(0)
        probe = {n: torch.randn(shape, generator=generator) for n, shape in layout.shapes.items()}
        try:
            one = self.defense.alter_update(dict(probe), np.random.default_rng(0))
            other = self.defense.alter_update(dict(probe), np.random.default_rng(1))
            return not all(torch.equal(one[name], other[name]) for name in probe)
        except Exception:
            # The attacker is free to do without it, and its clients will report a true fault.
            return True


@dataclass(frozen=True)
class Defenses:
    """The defenses are all that happens to an update on its way to the server.

    `parse_defenses("biases+local-dp:epsilon=3")` has two stages. Simulated devices and the mods
    apply them the same way.
    """

    stages: tuple[Stage, ...] = ()
    cohort: int = 1
    """The server sees only the mean of so many speakers' updates."""
    guard: Guarding | None = field(default=None, compare=False)
    """It decides whether a device trains, and has no part in what it then sends."""
    enrolled: bool = False
    """Only devices with a certificate can join a sum."""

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

    @property
    def smallest_sum(self) -> int:
        return max(self.cohort, self.privacy.guarantee.cohort if self.privacy else 1)

    @property
    def colluders(self) -> int:
        """Returns how many devices of the smallest sum the shared noise can do without."""
        honest = self.privacy.guarantee.cohort if self.privacy else 1
        return self.smallest_sum - honest if honest > 1 else 0

    @property
    def privacy_spec(self) -> str:
        """Returns the part of the spec that the guarantee rests on, spelled in one way."""
        noisy = [stage.spec for stage in self.stages if isinstance(stage.defense, LocalDp)]
        summing = f"secure-agg:cohort={self.smallest_sum}{f',{ENROLLED}' if self.enrolled else ''}"
        return "+".join([summing, *noisy] if self.smallest_sum > 1 else noisy)

    def proof(
        self, *, fakes_devices: bool = False, updates: int = 1, broken_sum: BrokenSum | None = None
    ) -> Proof:
        """Returns what is proven. It takes no credit for sampling, as this server picks devices.

        Args:
            fakes_devices: Whether the server fills each sum with devices of its own, if it can.
            updates: The most that one speaker sent.
            broken_sum: How a secure sum fell short of its cohort, if one did.
        """
        proven, void = [], []
        for position, stage in enumerate(self.stages):
            if not isinstance(stage.defense, LocalDp):
                continue
            if flaw := _undone_by(Defenses(self.stages[position + 1 :]), stage.defense.guarantee):
                void.append(stage.defense.guarantee.voided(f"{flaw}. Put it first"))
            else:
                proven.append(stage.defense.guarantee)
        if not proven:
            return Proof(None, void)
        best = min(proven, key=lambda guarantee: guarantee.epsilon)
        if self.enrolled and best.cohort > 1:
            best = best.among_enrolled(self.colluders)
        if fakes_devices:
            best = best.alone()
        if updates > best.updates:
            why = f"a speaker sends {updates} updates in this audit"
            return Proof(None, [*void, best.voided(why)])
        if broken_sum and best.cohort > 1:
            return Proof(None, [*void, best.voided(BROKEN_SUMS[broken_sum])])
        return Proof(best, void)

    @property
    def guarantee(self) -> Guarantee | None:
        """Returns what `proof` gives where the server and all devices follow the protocol."""
        return self.proof().guarantee

    @property
    def encoding(self) -> Encoding:
        built_in = (stage.defense for stage in self.stages if isinstance(stage.defense, BuiltIn))
        return reduce(lambda before, defense: defense.encoding(before), built_in, Encoding())

    def on(self, *steps: str) -> "Defenses":
        stages = (stage for stage in self.stages if stage.acts_on(*steps))
        return Defenses(tuple(replace(s, muted=s.muted and "update" in steps) for s in stages))

    def without_noise(self, layout: Layout) -> "Defenses":
        """The same training, and of the rest only what is the same each time. No cohorts."""
        stages = (replace(stage, muted=stage.adds_noise(layout)) for stage in self.stages)
        return Defenses(tuple(s for s in stages if not s.muted or s.acts_on("audio", "model")))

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


def _undone_by(later: Defenses, claim: Guarantee) -> str | None:
    for stage in later.on("update").stages:
        name = stage.spec if stage.source else Step(stage.spec).name
        if claim.cohort > 1:
            return f"{name} alters each share of the noise before the sum"
        if stage.acts_on("audio", "model"):
            return f"{name} acts after the noise, and has seen the training"
    return None


BUILT_IN: dict[str, type[BuiltIn]] = {
    "clip": Clip,
    "local-dp": LocalDp,
    "distributed-dp": DistributedDp,
    "secure-agg": Summing,
    "topk": TopK,
    "quantize": Quantize,
    "freeze": Freeze,
    "biases": Biases,
    "lora": Lora,
    "subspace": Subspace,
    "perturb": Perturb,
    "guard": Guarding,
}


def parse_defenses(
    spec: Any,
    *,
    cohort: int | None = None,
    updates: int | None = None,
    layout: Layout | None = None,
) -> Defenses:
    """Builds the defenses of a spec, which is anything that `parse_spec` takes.

    A simulation knows the `cohort`, and how many `updates` a speaker sends. A client alone knows
    neither, and takes the spec's word for them.
    """
    problems, stages, enrolled = Problems(), [], False
    # Secure aggregation first, wherever it is written: the noise of the others depends on it.
    for step in sorted(parse_spec(spec).steps, key=lambda step: step.name != "secure-agg"):
        with problems.gather():
            stage = _stage(step, updates, cohort, layout)
            if not isinstance(stage.defense, Summing):
                stages.append(stage)
            elif cohort in (None, 1, stage.defense.cohort):
                cohort, enrolled = stage.defense.cohort, enrolled or stage.defense.enrolled
            else:
                problems.add(f"{stage.spec} contradicts the cohort of {cohort}. Give one of them.")
    problems.raise_any()
    return replace(_defenses(stages, cohort or 1), enrolled=enrolled)


def restore_defenses(spec: str, layout: Layout) -> Defenses:
    """Builds defenses from their own `spec`, which is what a simulated client is sent."""
    stages = []
    for text in map(str, parse_spec(spec).steps):
        stage = _stage(Step(text.removeprefix(MUTED)), None, None, layout)
        stages.append(replace(stage, muted=text.startswith(MUTED)))
    return _defenses(stages, 1)


def cohort_in_rounds(spec: Any, per_round: int) -> int:
    """Returns the size of a training's secure sums. Distributed DP sums the round by default."""
    spec = parse_spec(spec)
    summed = spec.find("secure-agg")
    cohort = parse_defenses(summed.written).cohort if summed else 1
    if spec.find("distributed-dp"):
        return cohort if cohort > 1 else max(per_round, spec.noise_cohort)
    if cohort > per_round:
        raise InputError(f"That defense needs --per-round {cohort} or more.")
    return cohort


def with_sums_of(defenses: Defenses, cohort: int) -> Defenses:
    """Each sum has the same noise, and so the same guarantee, but fewer speakers to hide among."""
    stages = list(defenses.stages)
    for place, stage in enumerate(stages):
        if isinstance(stage.defense, DistributedDp):
            smaller = stage.defense.model_copy(update={"cohort": min(cohort, stage.defense.cohort)})
            stages[place] = Stage(smaller.spelled("distributed-dp"), smaller)
    return replace(defenses, stages=tuple(stages), cohort=cohort)


def _defenses(stages: list[Stage], cohort: int) -> Defenses:
    guards = [stage.defense for stage in stages if isinstance(stage.defense, Guarding)]
    if len(guards) > 1:
        raise InputError("A device has one guard. Give it once.")
    rest = tuple(stage for stage in stages if not isinstance(stage.defense, Guarding))
    return Defenses(rest, cohort, next(iter(guards), None))


def _stage(step: Step, updates: int | None, cohort: int | None, layout: Layout | None) -> Stage:
    if step.name in BUILT_IN:
        return _built_in(step, updates, cohort, layout)
    if not step.code:
        raise InputError(
            f"Unknown defense {step.name!r}. Choose from: {listing(BUILT_IN)}, or MODULE:CLASS for "
            "your own."
        )
    plugin, spec = load_plugin(step.code), str(step)
    if isinstance(plugin.value, Defense) and not step.options:
        return Stage(spec, plugin.value, plugin.source)
    if not (isinstance(plugin.value, type) and issubclass(plugin.value, Defense)):
        raise InputError(f"Defense {spec!r} must be a subclass of fedasr.Defense.")
    with failing_as(f"Defense {spec!r} could not be built", Exception):
        defense = plugin.value(**{key: _typed(value) for key, value in step.options.items()})
    return Stage(spec, defense, plugin.source)


def _built_in(step: Step, updates: int | None, cohort: int | None, layout: Layout | None) -> Stage:
    if step.code:
        raise InputError(f"The options of {str(step)!r} should read key=value,key=value.")
    name, kind = step.name, BUILT_IN[step.name]
    known = {"updates": updates, "cohort": cohort}
    facts = {key: value for key, value in known.items() if value and key in kind.model_fields}
    try:
        defense = kind.model_validate({**facts, **step.options}, context=layout)
    except ValidationError as error:
        keys = listing(key.replace("_", "-") for key in kind.model_fields)
        faults = (f"{fault['loc'][0]}: {fault['msg']}" for fault in error.errors())
        raise InputError(f"Defense {name}: {'; '.join(faults)}. Its keys are: {keys}.") from None
    # Either would make the stated epsilon untrue.
    if isinstance(defense, LocalDp) and updates and defense.updates < updates:
        raise InputError(f"Defense {name}: a speaker sends up to {updates} updates here.")
    if isinstance(defense, DistributedDp) and cohort and defense.cohort > cohort:
        raise InputError(f"Defense {name}: its noise needs --cohort {defense.cohort} or more.")
    return Stage(defense.spelled(name), defense)


def _typed(value: str) -> Any:
    with suppress(ValueError):
        return json.loads(value)
    return value
