"""What devices send, the keys that name it by its content, and the inbox where it arrives."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property

import torch

from attacks.catalog import ATTACKS
from attacks.featurizer import BadUpdate, Featurizer, extract_features
from fedasr.defenses.specs import Defenses
from fedasr.hardware.machine import Hardware
from fedasr.models.model import Model
from fedasr.models.weights import RunningMean, Weights
from fedasr.options.base import Options
from fedasr.planning.plan import Sample
from fedasr.plugins import Choice
from fedasr.progress import Progress, silent
from fedasr.storage.digests import store_key
from fedasr.storage.store import Store, UpdateFeatures
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.task import Failure, Reply, Task

TRAINING = "training updates"


@dataclass(frozen=True, eq=False)
class Conditions:
    """The conditions are all that decides an update, apart from the speech."""

    sent: GlobalModel
    model: Choice
    model_settings: str
    local_training: LocalTraining
    defenses: Defenses
    hardware: Hardware
    seed: int
    round: int = 1
    draw: int = 0
    """Another number gives other noise."""
    common: GlobalModel | None = None
    """This is W_g, where the devices of a round are sent different weights."""

    @classmethod
    def of(
        cls,
        config: Options,
        model: Model,
        sent: GlobalModel,
        local_training: LocalTraining,
        defenses: Defenses,
        hardware: Hardware,
    ) -> "Conditions":
        settings = model.settings_digest
        return cls(sent, config.model, settings, local_training, defenses, hardware, config.seed)

    @property
    def sends_loss(self) -> bool:
        """A loss in the reply would void a guarantee, or single a device out of a sum."""
        return not self.defenses.privacy and self.defenses.cohort == 1

    def key(self, *content: object) -> str:
        training, hardware = asdict(self.local_training), asdict(self.hardware)
        facts = self.sent.hash, self.model_settings, training, hardware
        chance = self.seed, self.round, self.draw
        return store_key("update", facts, chance, self.defenses.identity, content)


@dataclass(frozen=True, eq=False)
class Upload:
    """An upload is what reaches the server: one speaker's update, or the mean of a cohort's."""

    conditions: Conditions
    samples: tuple[Sample, ...]
    mates: tuple["Upload", ...] = ()
    """Updates from other weights, which a server that isolates cannot keep out of the sum."""

    @cached_property
    def key(self) -> str:
        content = [sample.content for sample in self.samples]
        return self.conditions.key(content, [mate.key for mate in self.mates])

    @cached_property
    def members(self) -> list["Upload"]:
        """Returns what its own speakers send, before any aggregation."""
        return [Upload(self.conditions, (sample,)) for sample in self.samples]

    @property
    def parts(self) -> list["Upload"]:
        return [*self.mates, *self.members]


def in_key_order(uploads: Iterable[Upload]) -> list[Upload]:
    """Returns each upload once. Keys are hashes of content, so the order owes nothing to labels."""
    by_key = {upload.key: upload for upload in uploads}
    return [by_key[key] for key in sorted(by_key)]


def _tasks_for(updates: Iterable[Upload]) -> list[tuple[Task, GlobalModel]]:
    """Returns one task for all updates that differ only in what is done after the training."""
    tasks: dict[str, tuple[Task, GlobalModel]] = {}
    for update in updates:
        given, (sample,) = update.conditions, update.samples
        training = replace(given, defenses=given.defenses.on("audio", "model"))
        handles = tuple(utterance.handle for utterance in sample.utterances)
        task = Task(handles, given.model, given.local_training, given.round, {}, given.draw)
        task, _ = tasks.setdefault(training.key(sample.content), (task, given.sent))
        task.defenses[update.key] = given.defenses
    return list(tasks.values())


@dataclass(frozen=True)
class Wanted:
    uploads: Sequence[Upload] = ()
    featurizers: Mapping[str, Featurizer] = field(default_factory=dict)
    store: Store | None = None
    keep: Callable[[str, GlobalModel, Weights], None] | None = None
    """It is handed each update's key, the model that was sent, and W_s."""


@dataclass
class _Sum:
    mean: RunningMean = field(default_factory=lambda: RunningMean({}))
    start: Weights = field(default_factory=dict)
    """What its own speakers were sent."""
    loss: float = 0.0


class Inbox:
    """An engine runs the `tasks`. Each reply joins its sums, and only its features are kept."""

    def __init__(
        self, wanted: Wanted, averaged: Sequence[Upload] = (), progress: Progress = silent
    ) -> None:
        """`averaged` are the uploads whose mean the strategy needs."""
        self.wanted, self.averaged, self._progress = wanted, averaged, progress
        self._open = {upload.key: upload for upload in wanted.uploads}
        # The averaged come in their own order, so that their mean repeats exactly. Sums are next,
        # so that their parts come in a row and few are open at once.
        first = [self._open.get(upload.key, upload) for upload in averaged]
        parts = [part for u in first for part in (u.parts if u.key in self._open else u.members)]
        rest = sorted(wanted.uploads, key=lambda upload: len(upload.parts) == 1)
        self.tasks = _tasks_for([*parts, *(part for upload in rest for part in upload.parts)])
        self.failed: dict[str, Failure] = {}
        """By the key of an upload or of a device's update."""
        self.mean: RunningMean | None = None
        self.replies = 0
        """How many updates are in the mean."""
        self.forward: Callable[[Reply], None] = lambda reply: None
        """It is handed each reply that is averaged."""
        self._averaged = {member.key for upload in averaged for member in upload.members}
        self._sums: dict[str, _Sum] = {}
        self._holders = defaultdict(list)
        for upload in self._open.values():
            for part in upload.parts:
                self._holders[part.key].append(upload)

    def receive(self, reply: Reply, sent: Weights) -> None:
        """`sent` is what that device started from, on the device where features are computed."""
        if reply.key in self._averaged:
            self.mean = self.mean or RunningMean(sent)
            self.mean.add(reply.weights, reply.examples, sent)
            self.replies += 1
            self.forward(reply)
        for upload in self._holders[reply.key]:
            if upload.key in self._open:
                self._add(upload, reply, sent)

    def fail(self, key: str, failure: Failure) -> None:
        """A device's failure is that of its whole cohort."""
        self.failed[key] = failure
        for upload in self._holders[key]:
            if upload.key in self._open:
                self.failed[upload.key] = failure
                self._close(upload)

    def _add(self, upload: Upload, reply: Reply, sent: Weights) -> None:
        if len(upload.parts) == 1:
            self._read(upload, sent, reply.weights, reply.loss)
            return
        # Secure aggregation, simulated as ideal: the attacks get only the sum.
        total = self._sums.setdefault(upload.key, _Sum())
        if any(mate.key == reply.key for mate in upload.mates):
            # Mostly zeros, which would fill the memory while the target is yet to come.
            moved = {n: t for n, t in reply.weights.items() if not torch.equal(t, sent[n])}
            total.mean.add(moved, 1, sent)
        else:
            total.mean.add(reply.weights, 1, sent)
            total.start, total.loss = sent, total.loss + (reply.loss or 0) / len(upload.samples)
        if total.mean.total_weight == len(upload.parts):
            scale, start = len(upload.parts) / len(upload.samples), total.start
            after = {n: t.mul_(scale).add_(start[n]) for n, t in total.mean.change().items()}
            self._read(upload, start, after, total.loss)

    def _read(self, upload: Upload, before: Weights, after: Weights, loss: float | None) -> None:
        assert self.wanted.store
        try:
            features = self._features(upload.conditions, before, after)
        except BadUpdate as error:
            self.failed[upload.key] = Failure("unusable", str(error))
        else:
            self.wanted.store.put(upload.key, features, loss)
            if self.wanted.keep:
                self.wanted.keep(upload.key, upload.conditions.sent, after)
        self._close(upload)

    def _features(self, given: Conditions, before: Weights, after: Weights) -> UpdateFeatures:
        model, featurizers = given.sent, self.wanted.featurizers
        update = extract_features(featurizers, model.layout, before, after, model.trained)
        if not given.common:
            return update
        # The paper's attack reads W_s itself, in which a device's own start would drown its update.
        papers = {id_: each for id_, each in featurizers.items() if id_ in ATTACKS["centroid"]}
        start = given.common.weights
        moved = {
            name: start[name] + (t.to(before[name]) - before[name]).cpu()
            for name, t in after.items()
        }
        again = extract_features(papers, model.layout, start, moved)
        return replace(update, features={**update.features, **again.features})

    def _close(self, upload: Upload) -> None:
        del self._open[upload.key]
        self._sums.pop(upload.key, None)
        due = len(self.wanted.uploads)
        self._progress(due - len(self._open), due, TRAINING)
