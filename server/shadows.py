"""Shadows for a W_g of the user's own, trained by our recipe or by their code."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from attacks.extraction import BadUpdate
from attacks.live.alignment import likeness_to
from attacks.live.replies import ReplyReader
from fedasr.corpora.audio import read_audio
from fedasr.errors import AuditError, InputError, first_line, listing
from fedasr.models.layout import Layout
from fedasr.models.sends import Sends
from fedasr.models.weights import Weights
from fedasr.options.audit import AuditConfig
from fedasr.planning.plan import Sample
from fedasr.plugins.loading import load_plugin
from fedasr.progress import Progress
from fedasr.storage.digests import derive_seed, digest
from fedasr.training.global_model import GlobalModel
from fedasr.training.loop import seeded
from fedasr.training.task import Reply
from server.inbox import Inbox
from server.local_engine import LocalEngine
from server.preparation import Audit
from server.rounds import missing
from server.schedule import Conditions


class ShadowTrainer:
    def __init__(self, audit: Audit, trainer: str | None, progress: Progress, sends: Sends) -> None:
        self.audit, self._progress, self._sends = audit, progress, sends
        self._engine = LocalEngine(audit.config)
        plugin = load_plugin(trainer) if trainer else None
        self._trainer: Callable[..., Any] | None = plugin.value if plugin else None
        self._identity = plugin and [trainer, plugin.source, sends]
        self._likeness = likeness_to(audit.model)
        self.failures: dict[int, str] = {}

    @cached_property
    def stock(self) -> GlobalModel:
        return self.audit.global_model()

    def reader(self, sent: Weights) -> ReplyReader:
        return ReplyReader(self.audit.model.layout, sent, self._sends, self._likeness)

    def train(
        self, reader: ReplyReader, samples: Collection[int], read: Layout | None = None
    ) -> tuple[GlobalModel, dict[int, str]]:
        """The model as the attacks read it, and the store's key for each sample that trained.

        `read` says which tensors the targets' features are of, where that is settled.
        """
        audit, plan = self.audit, self.audit.plan
        model = self._model(reader, read)
        conditions = Conditions.of(audit, model, self._engine.hardware()).without_cohorts()
        if self._identity or model.layout != self.stock.layout:
            tensors = sorted(model.layout.front_end), sorted(model.layout.deep)
            extras = digest(conditions.model_settings, self._identity, tensors)
            conditions = replace(conditions, model_settings=extras)
        uploads = conditions.uploads(plan, samples)
        due = missing(uploads.values(), audit.attacks)
        inbox = Inbox(model, due, audit.attacks.featurizers, self._progress)
        if due and not self._trainer:
            self._engine.run(inbox)
        for upload in due if self._trainer else ():
            try:
                after = self._call_trainer(reader, upload.samples[0])
            except BadUpdate as error:
                inbox.fail(upload.key, str(error))
            else:
                inbox.receive(Reply(upload.key, after, 1, None), reader.before)
        failures = inbox.failures
        self.failures |= {s: failures[u.key] for s, u in uploads.items() if u.key in failures}
        keys = {sample: u.key for sample, u in uploads.items() if sample not in self.failures}
        if set(map(audit.question.group_of, keys)) != set(audit.question.classes):
            cause = next(iter(self.failures.values()), "all of its speakers are targets")
            raise AuditError(f"A class is left without shadows: {cause}.")
        return model, keys

    def _model(self, reader: ReplyReader, read: Layout | None) -> GlobalModel:
        before = {name: tensor.float() for name, tensor in reader.before.items()}
        if self._trainer:
            layout = reader.layout
            if read is None:
                try:
                    after = self._call_trainer(reader, self.audit.plan.samples[0])
                except BadUpdate as error:
                    raise InputError(f"The trainer's reply is no update: {error}.") from error
                layout = layout.following(reader.changed(after))
            # What its code freezes is not known, so no tensor counts as lost to rounding.
            model = GlobalModel(before, layout, trained=frozenset())
        elif reader.unknown:
            raise InputError(
                f"W_g has tensors that {self.audit.config.model} lacks, such as "
                f"{reader.unknown[0]}. Train the shadows with your own code: --trainer."
            )
        else:
            model = self.stock.moved_to(
                {n: t for n, t in before.items() if n in self.stock.weights}
            )
        return replace(model, layout=model.layout.reading_as(read)) if read else model

    def _call_trainer(self, reader: ReplyReader, sample: Sample) -> Weights:
        assert self._trainer
        rate = self.audit.model.sample_rate
        speech = [(read_audio(u).at_rate(rate), u.text) for u in sample.utterances]
        weights = {name: tensor.clone() for name, tensor in reader.sent.items()}
        seed = derive_seed(self.audit.config.seed, sample.content)
        try:
            with seeded(seed, self._engine.hardware()):
                reply = _as_weights(self._trainer(weights, speech))
        except Exception as error:
            raise AuditError(
                f"The trainer failed: {type(error).__name__}: {first_line(error)}"
            ) from error
        return reader.read(reply).after


def with_trainer(config: AuditConfig) -> AuditConfig:
    """The user's code does the training, so options of our own recipe would do nothing."""
    steps = () if config.steps == config.utterances else ("steps",)
    if idle := config.changed("optimizer", "lr", "mode", "precision", "defense", *steps):
        raise InputError(f"--trainer does its own training, so leave out {listing(idle)}.")
    return config.but(steps=config.utterances)


def _as_weights(trained: Mapping[str, Any] | Sequence[Any]) -> Weights:
    pairs = trained.items() if isinstance(trained, Mapping) else enumerate(trained)
    return {str(name): torch.as_tensor(values).detach().cpu() for name, values in pairs}
