"""Shadows for a W_g of the user's own, trained by our code or by theirs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from attacks.extraction import BadUpdate
from attacks.live.alignment import likeness_to
from attacks.live.replies import ReplyReader
from fedasr.corpora.audio import read_audio
from fedasr.corpora.reading import takes_columns
from fedasr.errors import AuditError, InputError, Skipped, first_line, listing
from fedasr.models.layout import Layout
from fedasr.models.opaque import OpaqueModel
from fedasr.models.sends import Sends
from fedasr.models.weights import Weights
from fedasr.options.audit import AuditConfig
from fedasr.planning.labels import speaker_key
from fedasr.planning.plan import Sample
from fedasr.plugins.loading import load_plugin
from fedasr.plugins.objects import Choice, Given
from fedasr.progress import Progress
from fedasr.statistics.splits import Observations, given_sides
from fedasr.storage.digests import derive_seed, digest
from fedasr.training.global_model import GlobalModel
from fedasr.training.loop import seeded
from fedasr.training.task import Reply
from server.audit.preparation import Audit, prepare_attribute
from server.audit.schedule import uploads_of
from server.captures.replies import CapturedReplies
from server.engines.local import LocalEngine
from server.federation.inbox import Inbox, Wanted
from server.federation.runtime import Runtime, runtime_for
from server.federation.uploads import in_key_order
from server.questions.attribute import AttributeQuestion
from server.questions.question import Posed


class ShadowTrainer:
    """A shadow trainer makes shadows from a user's own W_g, with our code or with theirs."""

    def __init__(
        self, audit: Audit, trainer: Choice | None, runtime: Runtime, sends: Sends
    ) -> None:
        self.audit, self.store, self._runtime, self._sends = audit, runtime.store, runtime, sends
        self._trainer: Callable[..., Any] | None = load_plugin(trainer).value if trainer else None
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
        audit, model = self.audit, self._model(reader, read)
        conditions = audit.conditions(model, self._runtime.engine.hardware())
        conditions = replace(conditions, channel=replace(conditions.channel, cohort=1))
        if self._trainer or model.layout != self.stock.layout:
            tensors = sorted(model.layout.front_end), sorted(model.layout.deep)
            conditions = replace(
                conditions, model_settings=digest(conditions.model_settings, tensors)
            )
        uploads, featurizers = uploads_of(audit, conditions, samples), audit.attacks.featurizers
        due = [u for u in in_key_order(uploads.values()) if not self.store.has(u.key, featurizers)]
        inbox = Inbox(Wanted(due, featurizers, self.store), (), self._runtime.progress)
        if due and not self._trainer:
            self._runtime.engine.run(inbox)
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
            known = {name: t for name, t in before.items() if name in self.stock.weights}
            model = replace(self.stock, weights={**self.stock.weights, **known})
        return replace(model, layout=model.layout.reading_as(read)) if read else model

    def _call_trainer(self, reader: ReplyReader, sample: Sample) -> Weights:
        assert self._trainer
        rate = self.audit.model.sample_rate
        speech = [(read_audio(u).at_rate(rate), u.text) for u in sample.utterances]
        weights = {name: tensor.clone() for name, tensor in reader.sent.items()}
        seed = derive_seed(self.audit.config.seed, sample.content)
        try:
            with seeded(seed, self._runtime.engine.hardware()):
                reply = _as_weights(self._trainer(weights, speech))
        except Exception as error:
            raise AuditError(
                f"The trainer failed: {type(error).__name__}: {first_line(error)}"
            ) from error
        return reader.read(reply).after


@contextmanager
def shadow_trainer(
    audit: Audit, trainer: Choice | None, sends: Sends, progress: Progress
) -> Iterator[ShadowTrainer]:
    engine = LocalEngine(audit.config)
    with runtime_for(audit.config, engine, progress, has_own_code=bool(trainer)) as runtime:
        yield ShadowTrainer(audit, trainer, runtime, sends)


def own_shadows(
    config: AuditConfig,
    posed: Posed,
    trainer: Choice | None,
    is_known: bool,
    sends: Sends,
    progress: Progress,
) -> AbstractContextManager[ShadowTrainer]:
    """From the shadow corpus of an `evaluate`, for the classes and attacks of its question."""
    if not (is_known or trainer):
        raise InputError("Shadows need the network, so give --model, or --trainer with your code.")
    if any(isinstance(attack, Given) for attack in config.attack):
        raise InputError(
            "The shadows need the very code that read the captured updates, and an object may have "
            "changed since. Put the attack in a module, and name it as MODULE:NAME."
        )
    labeling, corpus = cast(AttributeQuestion, posed.question).labeling, str(config.shadow_corpus)
    own = config.but(
        corpus=corpus,
        shadow_corpus=None,
        attribute=labeling.attribute,
        classes=labeling.classes,
        columns=config.columns if takes_columns(corpus) else (),
    )
    audit = prepare_attribute(
        with_trainer(own) if trainer else own, None if is_known else OpaqueModel()
    )
    return shadow_trainer(audit, trainer, sends, progress)


def with_shadows(
    posed: Posed, replies: CapturedReplies, shadows: ShadowTrainer
) -> tuple[Posed, dict[tuple[str, str], Path]]:
    """Shadows are trained anew from each round's W_g. Also returns the files of their features."""
    shadows.audit = audit = replace(shadows.audit, attacks=replies.attacks)
    question, capture, plan = cast(AttributeQuestion, posed.question), replies.capture, audit.plan
    first, read = len(posed.sources), {row for seen in posed.observations for row in seen.targets}
    by_round = {n: [row for row in rows if row in read] for n, rows in replies.chosen.items()}
    rounds = {number: rows for number, rows in by_round.items() if rows}
    absent = {
        index: "this speaker is a target, so not a shadow"
        for index, sample in enumerate(plan.samples)
        if speaker_key(sample.speaker) in posed.sources
    }
    keys = {}
    for number in rounds:
        reader = shadows.reader(capture.global_weights(number))
        samples = [index for index in range(len(plan.samples)) if index not in absent]
        keys[number] = shadows.train(reader, samples, capture.layout())[1]
        absent |= shadows.failures
    skipped = list(plan.skipped)
    for index, reason in absent.items():
        label = audit.question.group_of(index)
        skipped += [Skipped(u.name, reason, label) for u in plan.samples[index].utterances]
    labels = np.concatenate([question.labels, audit.question.labels])
    speakers = np.concatenate([question.split.speakers, plan.split.speakers])
    split = given_sides(speakers, np.arange(len(labels)) < first)
    if posed.sent_alike is not None:
        split = split.within(np.pad(posed.sent_alike, (0, len(plan.samples))))
    split = split.without([first + i for i in absent])
    theirs = {
        n: [(first + s, key) for s, key in keys[n].items() if s not in absent] for n in rounds
    }
    observations = [Observations(rounds[n], [theirs[n]], like_targets=False) for n in rounds]
    files = {
        (key, id_): shadows.store.features_path(key, id_)
        for rows in theirs.values()
        for _, key in rows
        for id_ in audit.attacks.featurizers
    }
    question = replace(question, labels=labels, split=split)
    return Posed(question, observations, posed.sources, skipped, doubts=posed.doubts), files


def with_trainer(config: AuditConfig) -> AuditConfig:
    """The user's code does the training, so our own options for it would do nothing."""
    steps = () if config.steps == config.utterances else ("steps",)
    if idle := config.changed(
        "optimizer", "lr", "mode", "precision", "defense", "batch_size", *steps
    ):
        raise InputError(f"--trainer does its own training, so leave out {listing(idle)}.")
    return config.but(steps=config.utterances)


def _as_weights(trained: Mapping[str, Any] | Sequence[Any]) -> Weights:
    pairs = trained.items() if isinstance(trained, Mapping) else enumerate(trained)
    return {str(name): torch.as_tensor(values).detach().cpu() for name, values in pairs}
