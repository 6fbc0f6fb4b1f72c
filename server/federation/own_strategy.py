"""A federation whose rounds a Flower strategy leads. It picks the devices, and gets each reply."""

import pkgutil
import random
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch

from fedasr.defenses.after_training import length
from fedasr.defenses.specs import parse_defenses
from fedasr.errors import AuditError, InputError, counted, explain, first_line, listing
from fedasr.models.weights import LazyWeights, Weights
from fedasr.planning.plan import Sample
from fedasr.plugins import Choice, load_plugin
from fedasr.training.global_model import GlobalModel
from fedasr.training.loop import seeded
from fedasr.training.task import Reply
from fedasr.version import check_flower_engine
from server.federation.loop import Federation, Observer, Round
from server.federation.runtime import PROCESS_BYTES, memory_limit
from server.federation.uploads import Conditions, Inbox, Upload, Wanted

if TYPE_CHECKING:
    from fedasr.flower.grid import Answer, Request

_READ = {"server-round", "lr", "proximal-mu", "clipping_norm"}
_TOO_FEW = "too few devices replied for a secure sum"
# Beside the replies, a stock round holds about so many models.
_MODELS_HELD = 6


def load_strategy(choice: Choice) -> Any:
    """Returns an instance as it is, and makes a new one from a class or a function."""
    check_flower_engine()
    # Only now, as most runs of the local engine have no use for Flower.
    from fedasr.flower.grid import Strategy

    name = str(choice)
    try:
        # Flower's own modules are not watched for edits, as a user's are.
        is_stock = name.startswith("flwr.")
        value = pkgutil.resolve_name(name) if is_stock else load_plugin(choice).value
        strategy = value if isinstance(value, Strategy) else value()
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The strategy {name} could not be made: {first_line(error)}. Name an instance, or a "
            "class or function that takes no arguments."
        ) from error
    if not isinstance(strategy, Strategy):
        raise InputError(f"{name} is not a flwr.serverapp.strategy.Strategy.")
    return strategy


@dataclass
class OwnStrategy:
    """This plays the devices behind the strategy's grid. Each batch that trains is a round."""

    choice: Choice
    federation: Federation
    samples: Callable[[int], Mapping[int, Sample]]
    """For a round's number, the speech of each device that is connected, by its node id."""
    most_updates: int | None
    """A device with a privacy budget stops after so many."""
    observers: Sequence[Observer]
    number: int = 0
    updates: Counter[int] = field(default_factory=Counter)
    refusals: Counter[str] = field(default_factory=Counter)
    unread: set[str] = field(default_factory=set)
    sent_other_weights: bool = False
    _open: Inbox | None = None

    def run(self) -> GlobalModel:
        strategy, start = load_strategy(self.choice), self.federation.start
        from fedasr.flower.grid import SimulatedGrid

        self.model, outer = start.sent, random.getstate()
        # Flower's strategies sample with `random`, and draw their noise from NumPy.
        random.seed(start.seed)
        try:
            with seeded(start.seed, start.hardware.nearest()):
                grid = SimulatedGrid(self)
                last = grid.start(strategy, _trained(start.sent), self.federation.rounds)
        except Exception as error:
            if explain(error):
                raise
            raise self._failure(error) from error
        finally:
            random.setstate(outer)
        if not self.updates:
            raise InputError(f"The strategy {self.choice} had no device train.")
        self.round_ended(self.number, last)
        return self.model

    def notes(self) -> Iterator[str]:
        if self.unread:
            yield f"The devices do not read these settings: {listing(sorted(self.unread))}."
        for reason, times in self.refusals.items():
            yield f"{counted(times, 'request')} of the strategy got no update: {reason}."

    def connected(self) -> list[int]:
        return list(self.samples(self.number + 1))

    def round_ended(self, number: int, weights: Weights) -> None:
        self.model, self.number = self._as_model(weights), max(number, self.number)
        if inbox := self._open:
            self._open = None
            for observer in self.observers:
                observer.sees(self.number, self.model, inbox)

    def train(self, requests: Sequence["Request"]) -> dict[int, "Answer"]:
        # A loop of the strategy's own need not say when a round ends.
        if self._open:
            self.round_ended(self.number, requests[0].weights)
        self._check_memory(requests)
        self.number += 1
        samples, refused, willing = self.samples(self.number), dict[int, "Answer"](), []
        for request in requests:
            if request.node not in samples:
                refused[request.node] = "the device is not connected"
            elif self.updates[request.node] == self.most_updates:
                refused[request.node] = "the device has spent its privacy budget"
            else:
                willing.append(request)
        self.refusals.update(map(str, refused.values()))
        if not (picked := self._conditions(willing)):
            return refused
        if not self.updates:
            for observer in self.observers:
                observer.starts(self.federation.start.sent)
        self.updates.update(request.node for request in willing)
        self.sent_other_weights |= any(each.sent is not self.model for each in picked.values())
        round_ = Round(next(iter(picked.values())), picked=picked)
        wanted = next(filter(None, (each.wants(round_) for each in self.observers)), Wanted())
        uploads = {node: Upload(given, (samples[node],)) for node, given in picked.items()}
        inbox = Inbox(wanted, list(uploads.values()), self.federation.stage(self.number, wanted))
        answers = self._exchange(inbox, uploads, requests, "train_loss")
        if round_.conditions.defenses.cohort > 1:
            answers |= self._summed(inbox, uploads)
        inbox.mean, self._open = None, inbox
        return refused | answers

    def evaluate(self, requests: Sequence["Request"]) -> dict[int, "Answer"]:
        samples, start = self.samples(self.number + 1), self.federation.start
        requests = [request for request in requests if request.node in samples]
        if not start.sends_loss:
            return {request.node: ({}, {"num-examples": 1}) for request in requests}
        scoring = replace(start.local_training, steps=0, mode="eval")
        undefended = replace(start.defenses.on("model"), guard=start.defenses.guard)
        uploads = {
            node: Upload(
                replace(own, local_training=scoring, defenses=undefended), (samples[node],)
            )
            for node, own in self._conditions(requests).items()
        }
        return self._exchange(
            Inbox(Wanted(), list(uploads.values())), uploads, requests, "eval_loss"
        )

    def _conditions(self, requests: Sequence["Request"]) -> dict[int, Conditions]:
        """Returns what each device makes of its message."""
        start, picked = self.federation.start, {}
        distinct = {id(request.weights): request.weights for request in requests}
        models = {key: self._as_model(weights) for key, weights in distinct.items()}
        common = self.model if len(models) > 1 else None
        for node, weights, settings in requests:
            self.unread |= set(settings) - _READ
            training, defenses = start.local_training, start.defenses
            lr, mu = settings.get("lr", training.lr), settings.get("proximal-mu", 0)
            if "clipping_norm" in settings:
                # First, as clipping a share of the noise would void a guarantee.
                clip = parse_defenses(f"clip:norm={settings['clipping_norm']:.30f}").stages
                defenses = replace(defenses, stages=(*clip, *defenses.stages))
            picked[node] = replace(
                start,
                sent=models[id(weights)],
                common=common,
                round=self.number,
                local_training=replace(training, lr=float(lr), proximal=float(mu)),
                defenses=defenses,
            )
        return picked

    def _exchange(
        self, inbox: Inbox, uploads: Mapping[int, Upload], requests: Sequence["Request"], loss: str
    ) -> dict[int, "Answer"]:
        nodes, answers = {u.key: node for node, u in uploads.items()}, dict[int, "Answer"]()
        norms = {request.node: request.settings.get("clipping_norm") for request in requests}

        def answer(reply: Reply) -> None:
            given = uploads[node := nodes[reply.key]].conditions
            weights, metrics = {}, dict[str, Any]({"num-examples": reply.examples})
            if loss == "train_loss" and given.defenses.cohort == 1:
                weights = {name: t.to("cpu", copy=True) for name, t in reply.weights.items()}
            if given.sends_loss:
                metrics[loss] = reply.loss
            # Adaptive clipping asks whether the update was clipped, which another defense hides.
            if weights and (limit := norms[node]) and len(given.defenses.on("update").stages) == 1:
                norm = length({name: t - given.sent.weights[name] for name, t in weights.items()})
                metrics["norm_bit"] = int(norm > 0.99 * limit)
            answers[node] = weights, metrics

        inbox.forward = answer
        self.federation.engine.run(inbox)
        inbox.forward = lambda reply: None
        failures = {nodes[key]: why.text for key, why in inbox.failed.items() if key in nodes}
        return failures | answers

    def _summed(self, inbox: Inbox, uploads: Mapping[int, Upload]) -> dict[int, "Answer"]:
        """Each device seems to have sent the round's mean update."""
        starts = {n: u.conditions.sent for n, u in uploads.items() if u.key not in inbox.failed}
        if not inbox.mean or inbox.replies < self.federation.start.defenses.cohort:
            inbox.replies = 0
            self.refusals[_TOO_FEW] += len(starts)
            return dict.fromkeys(starts, _TOO_FEW)
        mean = inbox.mean.change()

        def moved(sent: GlobalModel) -> Weights:
            return LazyWeights(_trained(sent), lambda name: sent.weights[name] + mean[name].cpu())

        return {node: (moved(sent), {"num-examples": 1}) for node, sent in starts.items()}

    def _as_model(self, weights: Weights) -> GlobalModel:
        model, own = self.model, {name: t.float() for name, t in weights.items()}
        for name, tensor in own.items():
            if name not in model.trained or tensor.shape != model.weights[name].shape:
                raise InputError(
                    f"The strategy gave an array {name!r} of shape {tuple(tensor.shape)}, and the "
                    "devices train no such tensor."
                )
        is_same = all(torch.equal(tensor, model.weights[name]) for name, tensor in own.items())
        return model if is_same else model.moved_to(own)

    def _check_memory(self, requests: Sequence["Request"]) -> None:
        size = sum(tensor.nbytes for tensor in _trained(self.model).values())
        # Weights that travel are held twice: as tensors, and as Flower's bytes.
        models = 2 * (len(requests) + len({id(each.weights) for each in requests})) + _MODELS_HELD
        if (needed := PROCESS_BYTES + models * size) > memory_limit():
            raise InputError(
                f"A strategy holds all replies of a round at once. {len(requests):,} of them need "
                f"about {needed / 1e9:.1f} GB of memory, and this machine has "
                f"{memory_limit() / 1e9:.1f}. Have the strategy pick fewer devices."
            )

    def _failure(self, error: Exception) -> Exception:
        place = traceback.extract_tb(error.__traceback__)[-1]
        text = (
            f"The strategy {self.choice} failed at {place.filename}, line {place.lineno}: "
            f"{type(error).__name__}: {first_line(error)}"
        )
        if self.updates and not self.federation.start.sends_loss:
            text += " Under this defense, the devices send no metric but num-examples."
        return InputError(text) if self.number <= 1 else AuditError(text)


def _trained(model: GlobalModel) -> Weights:
    return {name: tensor for name, tensor in model.weights.items() if name in model.trained}
