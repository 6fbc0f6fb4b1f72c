"""A Flower grid whose nodes are simulated devices, so that any strategy can lead the rounds.

Import it only where a strategy is given, as the local engine otherwise runs without Flower.
"""

import pkgutil
import random
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any, cast

import torch
from flwr.app import ArrayRecord, Error, Message, MessageType, MetricRecord, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from attacks.live.traffic import arrays_in, pack, unpack
from fedasr.defenses.after_training import length
from fedasr.defenses.specs import parse_defenses
from fedasr.errors import AuditError, InputError, counted, explain, failing_as, first_line, listing
from fedasr.flower.messages import EXAMPLES, METRICS, as_record, category
from fedasr.models.weights import LazyWeights, Weights
from fedasr.planning.plan import Sample
from fedasr.plugins import Choice, load_plugin
from fedasr.reasons import Code
from fedasr.training.global_model import GlobalModel
from fedasr.training.loop import seeded
from fedasr.training.task import Reply
from fedasr.version import check_flower_engine
from server.federation.loop import Federation, Observer, Round
from server.federation.runtime import PROCESS_BYTES, memory_limit
from server.federation.uploads import Conditions, Inbox, Upload, Wanted

_READ = {"server-round", "lr", "proximal-mu", "clipping_norm"}
_MINIMA = ("min_available_nodes", "min_train_nodes", "min_evaluate_nodes")
_ABSENT, _TOO_FEW = "the device is not connected", "too few devices replied for secure aggregation"
_MOST_POLLS, _PATIENCE_SECONDS = 10, 15
# Beside the replies, a stock round holds about so many models.
_MODELS_HELD = 6

_Answers = dict[int, tuple[Weights, dict[str, Any]] | str]
"""Each node has its weights and metrics, or the reason why it sends none."""


def load_strategy(choice: Choice) -> Strategy:
    """Returns an instance as it is, and makes a new one from a class or a function."""
    check_flower_engine()
    name = str(choice)
    with failing_as(f"The strategy {name} could not be made without arguments", Exception):
        # Flower's own modules are not watched for edits, as a user's are.
        is_stock = name.startswith("flwr.")
        value = pkgutil.resolve_name(name) if is_stock else load_plugin(choice).value
        strategy = value if isinstance(value, Strategy) else value()
    if not isinstance(strategy, Strategy):
        raise InputError(f"{name} is not a flwr.serverapp.strategy.Strategy.")
    return strategy


class SimulatedGrid:
    """Each batch of messages to train is one round of the federation."""

    def __init__(
        self,
        federation: Federation,
        samples: Callable[[int], Mapping[int, Sample]],
        observers: Sequence[Observer],
        budget: int | None,
    ) -> None:
        """`samples` gives a round's connected nodes and their speech. Each stops at `budget`."""
        self._federation, self._start, self._samples = federation, federation.start, samples
        self._observers, self._budget, self._model = observers, budget, federation.start.sent
        self.number, self.doubts = 0, set[Code]()
        """The doubts are of any audit that takes W_g and the options for what devices were sent."""
        self._updates, self._refusals = Counter[int](), Counter[str]()
        self._unread, self._sent_eval_loss = set[str](), False
        self._ids, self._replies, self._polls = count(), dict[str, Message](), list[float]()
        self._open: Inbox | None = None

    def follow(self, choice: Choice) -> GlobalModel:
        """Runs the strategy's own loop, and returns the last W_g."""
        strategy, outer = load_strategy(choice), random.getstate()
        self._check_minima(strategy)
        _enter_a_task()
        # Flower's strategies sample with `random`, and draw their noise from NumPy.
        random.seed(self._start.seed)
        try:
            with seeded(self._start.seed, self._start.hardware.nearest()):
                last = strategy.start(
                    grid=cast(Grid, self),
                    initial_arrays=as_record(_trained(self._model)),
                    num_rounds=self._federation.rounds,
                    evaluate_fn=self._end_round,
                ).arrays
        except Exception as error:
            if explain(error):
                raise
            raise self._failure(choice, error) from error
        finally:
            random.setstate(outer)
        if not self._updates:
            raise InputError(f"The strategy {choice} had no device train.")
        self._end_round(self.number, last)
        return self._model

    def notes(self) -> Iterator[str]:
        if self._unread:
            yield f"The devices do not read these settings: {listing(sorted(self._unread))}."
        if self._sent_eval_loss:
            yield "The strategy also got each device's eval_loss, which no attack read."
        for reason, times in self._refusals.items():
            yield f"{counted(times, 'request')} of the strategy got no update: {reason}."

    def get_node_ids(self) -> list[int]:
        """Flower's strategies wait for more nodes by asking once a second, for ever."""
        self._polls.append(time.monotonic())
        if len(self._polls) > _MOST_POLLS and self._polls[-1] - self._polls[0] > _PATIENCE_SECONDS:
            raise self._too_few("keeps waiting for more nodes")
        return list(self._samples(self.number + 1))

    def send_and_receive(self, messages: Iterable[Message], **options: Any) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        batch, self._polls = list(messages), []
        sent = {message.metadata.dst_node_id: message for message in batch}
        kinds = {category(message.metadata.message_type) for message in batch}
        is_known = kinds <= {MessageType.TRAIN} or kinds == {MessageType.EVALUATE}
        if not is_known or len(sent) < len(batch):
            raise InputError(
                "Simulated devices take one message each at a time, all of the type train or all "
                "of the type evaluate. The strategy sent others."
            )
        if any(len(message.content.array_records) != 1 for message in batch):
            raise InputError(
                "A simulated device takes one array record in each message, and the strategy sent "
                "none or several. For secure aggregation, give --defense secure-agg."
            )
        answers = self._train(sent) if MessageType.TRAIN in kinds else self._evaluate(sent)
        replies = {str(next(self._ids)): _reply(message, answers) for message in batch}
        self._replies |= replies
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(id_) for id_ in message_ids if id_ in self._replies]

    def _end_round(self, number: int, arrays: ArrayRecord) -> None:
        self._model, self.number = self._as_model(unpack(pack(arrays))), max(number, self.number)
        if inbox := self._open:
            self._open = None
            for observer in self._observers:
                observer.sees(self.number, self._model, inbox)

    def _train(self, sent: Mapping[int, Message]) -> _Answers:
        # A loop of the strategy's own need not say when a round ends.
        if self._open:
            (arrays,) = next(iter(sent.values())).content.array_records.values()
            self._end_round(self.number, arrays)
        self._check_memory(sent)
        self.number += 1
        samples, refused = self._samples(self.number), _Answers()
        for node in sent:
            if node not in samples:
                refused[node] = _ABSENT
            elif self._updates[node] == self._budget:
                refused[node] = "the device has spent its privacy budget"
        self._refusals.update(map(str, refused.values()))
        if not (picked := self._conditions({n: m for n, m in sent.items() if n not in refused})):
            return refused
        if not self._updates:
            for observer in self._observers:
                observer.starts(self._start.sent)
        self._updates.update(picked.keys())
        if any(each.sent is not self._model for each in picked.values()):
            self.doubts.add("other-weights")
        if any(each.local_training.lr != self._start.local_training.lr for each in picked.values()):
            self.doubts.add("other-training")
        round_ = Round(next(iter(picked.values())), picked=picked)
        wanted = round_.wanted_by(self._observers)
        uploads = {node: Upload(given, (samples[node],)) for node, given in picked.items()}
        inbox = Inbox(wanted, list(uploads.values()), self._federation.stage(self.number, wanted))
        answers = self._exchange(inbox, uploads, sent, "train_loss")
        if self._start.defenses.cohort > 1:
            answers |= self._summed(inbox, uploads)
        inbox.mean, self._open = None, inbox
        return refused | answers

    def _evaluate(self, sent: Mapping[int, Message]) -> _Answers:
        samples, start = self._samples(self.number + 1), self._start
        sent = {node: message for node, message in sent.items() if node in samples}
        if not (sent and start.sends_loss):
            return {node: ({}, {EXAMPLES: 1}) for node in sent}
        scoring = replace(start.local_training, steps=0, mode="eval")
        undefended = replace(start.defenses.on("model"), guard=start.defenses.guard)
        uploads, self._sent_eval_loss = {}, True
        for node, given in self._conditions(sent).items():
            own = replace(given, local_training=scoring, defenses=undefended)
            uploads[node] = Upload(own, (samples[node],))
        return self._exchange(Inbox(Wanted(), list(uploads.values())), uploads, sent, "eval_loss")

    def _conditions(self, sent: Mapping[int, Message]) -> dict[int, Conditions]:
        """Returns what each device makes of its message. Equal arrays become one model."""
        model_of, picked = cache(lambda arrays: self._as_model(unpack(arrays))), {}
        common = self._model if len(set(map(arrays_in, sent.values()))) > 1 else None
        start = replace(self._start, common=common, round=self.number)
        for node, message in sent.items():
            settings, defenses = _settings_in(message), start.defenses
            self._unread |= set(settings) - _READ
            lr, mu = settings.get("lr", start.local_training.lr), settings.get("proximal-mu", 0)
            training = replace(start.local_training, lr=float(lr), proximal=float(mu))
            if "clipping_norm" in settings:
                # First, as clipping a share of the noise would void a guarantee.
                clip = parse_defenses(f"clip:norm={settings['clipping_norm']:.30f}").stages
                defenses = replace(defenses, stages=(*clip, *defenses.stages))
            model = model_of(arrays_in(message))
            picked[node] = replace(start, sent=model, local_training=training, defenses=defenses)
        return picked

    def _exchange(
        self, inbox: Inbox, uploads: Mapping[int, Upload], sent: Mapping[int, Message], loss: str
    ) -> _Answers:
        nodes, answers = {upload.key: node for node, upload in uploads.items()}, _Answers()

        def answer(reply: Reply) -> None:
            given = uploads[node := nodes[reply.key]].conditions
            weights, metrics = {}, dict[str, Any]({EXAMPLES: 1})
            if loss == "train_loss" and given.defenses.cohort == 1:
                weights = {name: t.to("cpu", copy=True) for name, t in reply.weights.items()}
            if given.sends_loss:
                metrics |= {EXAMPLES: reply.examples, loss: reply.loss}
            # Adaptive clipping asks whether the update was clipped, which another defense hides.
            limit = _settings_in(sent[node]).get("clipping_norm")
            if weights and limit and len(given.defenses.on("update").stages) == 1:
                norm = length({name: t - given.sent.weights[name] for name, t in weights.items()})
                metrics["norm_bit"] = int(norm > 0.99 * limit)
            answers[node] = weights, metrics

        inbox.forward = answer
        self._federation.engine.run(inbox)
        inbox.forward = lambda reply: None
        return {nodes[key]: why.text for key, why in inbox.failed.items() if key in nodes} | answers

    def _summed(self, inbox: Inbox, uploads: Mapping[int, Upload]) -> _Answers:
        """Each device seems to have sent the round's mean update."""
        starts = {n: u.conditions.sent for n, u in uploads.items() if u.key not in inbox.failed}
        if not inbox.mean or inbox.replies < self._start.defenses.cohort:
            inbox.replies = 0
            self._refusals[_TOO_FEW] += len(starts)
            return dict.fromkeys(starts, _TOO_FEW)
        mean = inbox.mean.change()

        def moved(sent: GlobalModel) -> Weights:
            return LazyWeights(_trained(sent), lambda name: sent.weights[name] + mean[name].cpu())

        return {node: (moved(sent), {EXAMPLES: 1}) for node, sent in starts.items()}

    def _as_model(self, weights: Weights) -> GlobalModel:
        model, own = self._model, {name: tensor.float() for name, tensor in weights.items()}
        for name, tensor in own.items():
            if name not in model.trained or tensor.shape != model.weights[name].shape:
                raise InputError(
                    f"The strategy gave an array {name!r} of shape {tuple(tensor.shape)}, and the "
                    "devices train no such tensor."
                )
        is_same = all(torch.equal(tensor, model.weights[name]) for name, tensor in own.items())
        return model if is_same else model.moved_to(own)

    def _check_minima(self, strategy: Strategy) -> None:
        while isinstance(wrapped := vars(strategy).get("strategy"), Strategy):
            strategy = wrapped
        for name in _MINIMA:
            if (least := getattr(strategy, name, 0)) > len(self._samples(1)):
                raise self._too_few(f"has {name}={least}")

    def _too_few(self, demand: str) -> InputError:
        connected = len(self._samples(self.number + 1))
        return InputError(f"The strategy {demand}, and only {connected} are connected in a round.")

    def _check_memory(self, sent: Mapping[int, Message]) -> None:
        size = sum(tensor.nbytes for tensor in _trained(self._model).values())
        # Weights that travel are held twice: as tensors, and as Flower's bytes.
        models = 2 * (len(sent) + len(set(map(arrays_in, sent.values())))) + _MODELS_HELD
        if (needed := PROCESS_BYTES + models * size) > memory_limit():
            raise InputError(
                f"A strategy holds all replies of a round at once. {len(sent):,} of them need "
                f"about {needed / 1e9:.1f} GB of memory, and this machine has "
                f"{memory_limit() / 1e9:.1f}. Have the strategy pick fewer devices."
            )

    def _failure(self, choice: Choice, error: Exception) -> Exception:
        place = traceback.extract_tb(error.__traceback__)[-1]
        text = (
            f"The strategy {choice} failed at {place.filename}, line {place.lineno}: "
            f"{type(error).__name__}: {first_line(error)}"
        )
        if self._updates and not self._start.sends_loss:
            text += " Under this defense, the devices send no metric but num-examples."
        return InputError(text) if self.number <= 1 else AuditError(text)


def _enter_a_task() -> None:
    """Flower makes messages only inside a task, and the local engine runs in none."""
    from flwr.supercore.task_identity import TaskIdentity  # Older Flowers lack it.

    for name in ("task_id", "run_id", "node_id"):
        if getattr(TaskIdentity, f"_{name}") is None:
            setattr(TaskIdentity, name, 1)


def _trained(model: GlobalModel) -> Weights:
    return {name: tensor for name, tensor in model.weights.items() if name in model.trained}


def _settings_in(message: Message) -> dict[str, Any]:
    return {k: v for config in message.content.config_records.values() for k, v in config.items()}


def _reply(message: Message, answers: _Answers) -> Message:
    """It takes the answer out, so that a round's weights are not all held a third time."""
    if isinstance(answer := answers.pop(message.metadata.dst_node_id, _ABSENT), str):
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, answer), reply_to=message)
    weights, metrics = answer
    content = RecordDict({METRICS: MetricRecord(metrics)})
    if weights:
        content[next(iter(message.content.array_records))] = as_record(weights)
    return Message(content, reply_to=message)
