"""Shadows for a W_g of the user's own, trained by our recipe or by their code."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from attacks.capture import BadUpdate
from attacks.reader import Reader
from fedasr.audio import read_audio
from fedasr.digests import derive_seed, digest
from fedasr.errors import AuditError, InputError, first_line
from fedasr.models.global_model import GlobalModel
from fedasr.models.weights import Weights
from fedasr.planning.plan import Sample
from fedasr.plugins import load_plugin, source_digest
from fedasr.store import Store
from fedasr.training.local import seeded
from server.jobs import Job
from server.local import LocalEngine
from server.preparation import Prepared, global_model
from server.schedule import Setting
from server.status import Progress


class ShadowTrainer:
    def __init__(self, prepared: Prepared, trainer: str | None, progress: Progress) -> None:
        self._prepared, self._progress = prepared, progress
        self._engine = LocalEngine(prepared.config)
        self._trainer: Callable[..., Any] | None = load_plugin(trainer) if trainer else None
        self._identity = trainer and [trainer, source_digest(self._trainer)]
        self.stock = global_model(prepared.checkpoint, prepared.defenses, prepared.config.seed)
        self.failures: dict[int, str] = {}

    def train(
        self, reader: Reader, samples: Collection[int], front_end: frozenset[str] | None = None
    ) -> tuple[GlobalModel, dict[int, str]]:
        """The model as the attacks read it, and the store's key for each sample that trained."""
        prepared, plan = self._prepared, self._prepared.plan
        model = self._model(reader, front_end)
        setting = Setting.of(prepared, model, self._engine.hardware())
        if self._identity or model.layout.front_end != self.stock.layout.front_end:
            extras = digest(setting.model_settings, self._identity, sorted(model.layout.front_end))
            setting = replace(setting, model_settings=extras)
        tasks, featurizers = setting.tasks(plan, samples), prepared.arsenal.featurizers
        due = {s: task for s, task in tasks.items() if not Store().has(task.id, featurizers)}
        job = Job(model, list(due.values()), featurizers, self._progress)
        if due and not self._trainer:
            self._engine.run(job)
        for sample, task in due.items() if self._trainer else ():
            try:
                after = reader.after(self._call_trainer(reader, plan.samples[sample]))
            except BadUpdate as error:
                job.fail(task.id, str(error))
            else:
                job.observe(task.id, reader.before, after)
        self.failures |= {s: job.failures[t.id] for s, t in due.items() if t.id in job.failures}
        keys = {sample: task.id for sample, task in tasks.items() if sample not in self.failures}
        if len({plan.samples[sample].label for sample in keys}) < len(plan.classes):
            cause = next(iter(self.failures.values()), "all of its speakers are targets")
            raise AuditError(f"A class is left without shadows: {cause}.")
        return model, keys

    def _model(self, reader: Reader, front_end: frozenset[str] | None) -> GlobalModel:
        before = {name: tensor.float() for name, tensor in reader.before.items()}
        if self._trainer:
            layout = reader.layout
            if front_end is None:
                after = reader.after(self._call_trainer(reader, self._prepared.plan.samples[0]))
                layout = layout.following(reader.changed(after))
            model = GlobalModel(before, layout, frozenset(before))
        elif reader.unknown:
            raise InputError(
                f"W_g has tensors that {self._prepared.config.model} lacks, such as "
                f"{reader.unknown[0]}. Train the shadows with your own code: --trainer."
            )
        else:
            model = self.stock.moved_to(before)
        return replace(
            model, layout=replace(model.layout, front_end=front_end or model.layout.front_end)
        )

    def _call_trainer(self, reader: Reader, sample: Sample) -> Weights:
        assert self._trainer
        rate = self._prepared.checkpoint.family.sample_rate
        speech = [(read_audio(c.utterance).at_rate(rate), c.utterance.text) for c in sample.clips]
        weights = {name: tensor.clone() for name, tensor in reader.sent.items()}
        seed = derive_seed(self._prepared.config.seed, sample.content)
        try:
            with seeded(seed, self._engine.hardware()):
                return _as_weights(self._trainer(weights, speech))
        except Exception as error:
            raise AuditError(
                f"The trainer failed: {type(error).__name__}: {first_line(error)}"
            ) from error


def _as_weights(trained: Mapping[str, Any] | Sequence[Any]) -> Weights:
    pairs = trained.items() if isinstance(trained, Mapping) else enumerate(trained)
    return {str(name): torch.as_tensor(values).detach().cpu() for name, values in pairs}
