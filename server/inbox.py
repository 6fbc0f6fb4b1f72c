"""Where replies arrive: cohorts are summed, and the attacks' features go to the store."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from attacks.attack import Attack
from attacks.catalog import are_built_in
from attacks.extraction import BadUpdate, extract_features
from fedasr.hardware.machine import Hardware
from fedasr.models.weights import RunningMean, Weights
from fedasr.progress import Progress
from fedasr.storage.store import Store
from fedasr.training.global_model import GlobalModel
from fedasr.training.task import Reply
from server.schedule import Upload, in_key_order, tasks_for

TRAINING = "training updates"


class Inbox:
    """The uploads that are due from one global model. An engine runs its `tasks` and fills it."""

    def __init__(
        self,
        model: GlobalModel,
        uploads: Iterable[Upload],
        featurizers: Mapping[str, Attack],
        progress: Progress,
        averaged: Sequence[Upload] = (),
    ) -> None:
        """`averaged` are the single updates whose FedAvg the engine returns."""
        self.model, self._featurizers, self._progress = model, featurizers, progress
        # Cohorts first, so that their members come in a row and few sums are open at once.
        uploads = sorted(in_key_order(uploads), key=lambda upload: len(upload.samples) == 1)
        members = [member for upload in uploads for member in upload.members]
        self.tasks = tasks_for([*averaged, *members])
        self.averaged = frozenset(update.key for update in averaged)
        self.has_only_built_in_attacks = are_built_in(featurizers)
        self.failures: dict[str, str] = {}
        """Reasons, by the key of an upload or of a client's update."""
        self._due = len(uploads)
        self._losses: dict[str, list[float | None]] = {upload.key: [] for upload in uploads}
        """For each upload that is still open, of the members who have replied."""
        self._sums: dict[str, RunningMean] = {}
        self._holders = defaultdict(list)
        for upload in uploads:
            for member in upload.members:
                self._holders[member.key].append(upload)

    def receive(self, reply: Reply, before: Weights) -> None:
        """`before` is W_g, on the device where the features are to be computed."""
        for upload in self._holders[reply.key]:
            if (losses := self._losses.get(upload.key)) is None:
                continue
            losses.append(reply.loss)
            if len(upload.samples) == 1:
                self._read(upload.key, before, reply.weights, reply.loss)
                continue
            # Secure aggregation, simulated as ideal: the attacks get only the cohort's mean.
            mean = self._sums.setdefault(upload.key, RunningMean(before))
            mean.add(reply.weights, reply.examples)
            if len(losses) == len(upload.samples):
                loss = sum(filter(None, losses)) / len(losses)
                self._read(upload.key, before, mean.finish(), loss)

    def fail(self, key: str, reason: str) -> None:
        """A client's failure is that of its whole cohort."""
        self.failures[key] = reason
        for upload in self._holders[key]:
            if upload.key in self._losses:
                self.failures[upload.key] = reason
                self._close(upload.key)

    def _read(self, key: str, before: Weights, after: Weights, loss: float | None) -> None:
        layout, trained = self.model.layout, self.model.trained
        try:
            features = extract_features(self._featurizers, layout, before, after, trained)
        except BadUpdate as error:
            self.failures[key] = str(error)
        else:
            Store().put(key, features, loss)
        self._close(key)

    def _close(self, key: str) -> None:
        del self._losses[key]
        self._sums.pop(key, None)
        self._progress(self._due - len(self._losses), self._due, TRAINING)


class Engine(Protocol):
    def hardware(self) -> Hardware:
        """What the clients train on."""

    def run(self, inbox: Inbox) -> Weights | None:
        """Deliver or fail every reply that is due, and return the FedAvg, if there is one."""
