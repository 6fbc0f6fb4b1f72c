"""Shadows for a W_g of the user's own, trained by our code or by theirs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from attacks.catalog import AttackSuite
from attacks.featurizer import BadUpdate
from attacks.live.folder import CaptureFolder
from attacks.live.replies import ReplyReader, likeness_to
from fedasr.capture import Capture, Entry
from fedasr.corpora.audio import read_audio
from fedasr.corpora.reading import takes_columns
from fedasr.errors import AuditError, InputError, Skipped, failing_as, listing
from fedasr.models.layout import Layout
from fedasr.models.model import OpaqueModel
from fedasr.models.weights import Sends, Weights
from fedasr.options.audit import AuditConfig
from fedasr.planning.labels import Labeling, speaker_key
from fedasr.planning.plan import Sample, Truth
from fedasr.plugins import Choice, Given, load_plugin
from fedasr.progress import Progress
from fedasr.reasons import because
from fedasr.statistics.verdict import ADAPTIVE
from fedasr.storage.digests import derive_seed, digest
from fedasr.training.global_model import GlobalModel
from fedasr.training.loop import seeded
from fedasr.training.task import Failure, Reply
from server.audit.listener import uploads_of
from server.audit.preparation import Audit, prepare_attribute
from server.engines.local import LocalEngine
from server.federation.runtime import Runtime, runtime_for
from server.federation.uploads import Inbox, Wanted, in_key_order
from server.questions.selection import Selection


class ShadowTrainer:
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
        conditions = replace(conditions, defenses=replace(conditions.defenses, cohort=1))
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
                inbox.fail(upload.key, Failure("unusable", str(error)))
            else:
                inbox.receive(Reply(upload.key, after, 1, None), reader.before)
        failed = inbox.failed
        self.failures |= {s: failed[u.key].text for s, u in uploads.items() if u.key in failed}
        keys = {sample: u.key for sample, u in uploads.items() if sample not in self.failures}
        if set(map(audit.plan.label_of, keys)) != set(audit.plan.labels.values()):
            cause = next(iter(self.failures.values()), "all of its speakers are targets")
            raise AuditError(f"A class is left without shadows: {cause}.")
        return model, keys

    def added_to(self, seen: Selection, folder: CaptureFolder) -> tuple[Capture, Truth]:
        """A user's capture and its truth, with shadows trained anew from each round's W_g."""
        plan, capture, keys = self.audit.plan, seen.capture, {}
        for index, sample in enumerate(plan.samples):
            if speaker_key(sample.speaker) in seen.positions:
                self.failures[index] = "this speaker is a target, so not a shadow"
        for number in seen.rounds:
            samples = [index for index in range(len(plan.samples)) if index not in self.failures]
            reader = self.reader(folder.global_weights(number))
            keys[number] = self.train(reader, samples, capture.layout)[1]
        # The senders' ids are in lower case, so none is one of these.
        ids = {i: f"Shadow {i}" for i in range(len(plan.samples)) if i not in self.failures}
        entries = [Entry(key=keys[n][i], round=n, senders=[ids[i]]) for n in keys for i in ids]

        def path_of(key: str, featurizer: str) -> Path:
            return (folder if key in seen.entries else self.store).features_path(key, featurizer)

        skipped = list(plan.skipped)
        for index, reason in self.failures.items():
            spoken = plan.samples[index].utterances
            skipped += [Skipped(u.name, reason, plan.label_of(index)) for u in spoken]
        truth = replace(
            seen.truth,
            labels={**seen.truth.labels, **{id_: plan.label_of(i) for i, id_ in ids.items()}},
            speakers={id_: plan.samples[i].speaker for i, id_ in ids.items()},
            skipped=skipped,
        )
        capture.circumstances.reasons.append(because("other-corpus"))
        load = self.audit.attacks.loader(path_of, fill=True)
        return replace(capture, load=load, shadows={ADAPTIVE: [entries]}), truth

    def _model(self, reader: ReplyReader, read: Layout | None) -> GlobalModel:
        before = {name: tensor.float() for name, tensor in reader.before.items()}
        if self._trainer:
            layout = reader.layout
            if read is None:
                with failing_as("The trainer's reply is no update", BadUpdate):
                    after = self._call_trainer(reader, self.audit.plan.samples[0])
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
        hardware = self._runtime.engine.hardware()
        with failing_as("The trainer failed", fault=AuditError), seeded(seed, hardware):
            reply = _as_weights(self._trainer(weights, speech))
        return reader.read(reply)[0]


@contextmanager
def shadow_trainer(
    audit: Audit, trainer: Choice | None, sends: Sends, progress: Progress
) -> Iterator[ShadowTrainer]:
    engine = LocalEngine(audit.config.clients)
    with runtime_for(audit.config, engine, progress, has_own_code=bool(trainer)) as runtime:
        yield ShadowTrainer(audit, trainer, runtime, sends)


def shadows_audit(
    config: AuditConfig,
    labeling: Labeling,
    attacks: AttackSuite,
    trainer: Choice | None,
    is_known: bool,
) -> Audit:
    if not (is_known or trainer):
        raise InputError("Shadows need the network, so give --model, or --trainer with your code.")
    if any(isinstance(attack, Given) for attack in config.attack):
        raise InputError(
            "The shadows need the very code that read the captured updates, and an object may have "
            "changed since. Put the attack in a module, and name it as MODULE:NAME."
        )
    corpus = str(config.shadow_corpus)
    own = config.but(
        corpus=corpus,
        shadow_corpus=None,
        attribute=labeling.attribute,
        classes=labeling.classes,
        columns=config.columns if takes_columns(corpus) else (),
    )
    model = None if is_known else OpaqueModel()
    audit = prepare_attribute(with_trainer(own) if trainer else own, model)
    return replace(audit, question=replace(audit.question, attacks=attacks))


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
