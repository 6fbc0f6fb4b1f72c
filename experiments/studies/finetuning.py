"""Diverse fine-tuning: train W_g on speakers of every class, before any federation."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from fedasr.corpora.audio import read_audio
from fedasr.corpora.reading import check_columns
from fedasr.corpora.utterances import Utterance
from fedasr.errors import AuditError, InputError, NotFinite, Problems, Skipped, UnusableUtterance
from fedasr.hardware.machine import detect_hardware, prepare_process
from fedasr.models.families import open_model
from fedasr.models.huggingface import HuggingFaceModel
from fedasr.models.model import Example, Model
from fedasr.models.provenance import FILE_NAME, Provenance, pass_on_speakers, read_provenance
from fedasr.models.saving import check_saving, save_model
from fedasr.models.weights import first_not_finite, hash_weights, weights_of
from fedasr.options.audit import AuditConfig
from fedasr.planning.attribute import label_corpus, select_by_class
from fedasr.planning.plan import Selector
from fedasr.planning.sources import Source
from fedasr.progress import Progress
from fedasr.storage.digests import derive_seed, digest
from fedasr.storage.files import check_writable
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import train


def finetune(
    config: AuditConfig, epochs: int, progress: Progress
) -> tuple[Provenance, list[Skipped]]:
    """Write a model folder. The same request again finds it done."""
    problems, seed = Problems(), config.seed
    if not config.attribute:
        raise InputError("--attribute is required.")
    with problems.gather():
        check_writable(config.out, "The model folder")
    with problems.gather():
        check_columns(config.columns, [config.corpus])
        corpus, labeling = label_corpus(config.speech, Source())
    with problems.gather():
        model = open_model(config.model, config.language)
        if not isinstance(model, HuggingFaceModel) or model.base:
            raise InputError("finetune takes a whole Hugging Face checkpoint, as it writes one.")
        model.check()
    problems.raise_any()
    selector = Selector(model, seed)
    utterances = list(chain(*select_by_class(corpus, labeling, selector, config.speech)))
    skipped = [*corpus.skipped, *selector.skips]
    if not utterances:
        raise InputError(f"No utterance can be used. The first: {skipped[0].reason}.")
    network = model.load(seed)
    said = sorted((utterance.recording.digest, utterance.text) for utterance in utterances)
    earlier, training = read_provenance(str(config.model)), config.local_training
    speakers = {utterance.speaker for utterance in utterances}
    recordings = {utterance.recording.digest for utterance in utterances}
    settings = {"optimizer": training.optimizer, "lr": training.lr, "mode": training.mode}
    provenance = Provenance(
        base_model=str(config.model),
        speakers=sorted(speakers.union(earlier.speakers if earlier else ())),
        recordings=sorted(recordings.union(earlier.recordings if earlier else ())),
        settings=settings | {"epochs": epochs, "seed": seed},
        inputs=digest(hash_weights(weights_of(network)), model.settings_digest, said),
    )
    if not _is_done(config.out, provenance):
        check_saving(config.out, model, model.load(seed))
        for note in model.notes:
            logging.getLogger(__name__).warning(note)
        order = []
        for epoch in range(epochs):
            order += sorted(utterances, key=lambda u: digest(seed, epoch, u.recording.digest))
        _train(config, model, network, order, progress)
        pass_on_speakers(str(config.model), str(config.out))
        save_model(config.out, model, network, {FILE_NAME: provenance.model_dump_json(indent=2)})
    return provenance, skipped


def _is_done(folder: Path, wanted: Provenance) -> bool:
    """Refuses a folder that holds anything else, as a model that took hours is never replaced."""
    found = read_provenance(str(folder))
    if found == wanted:
        return True
    if found and found.model_copy(update={"schema_version": 2, "inputs": wanted.inputs}) == wanted:
        if found.inputs:
            raise InputError(
                f"{folder} holds a model that was fine-tuned before the transcripts, the language "
                "or the base model changed. Delete it, or give a new folder."
            )
        logging.getLogger(__name__).warning(
            "%s is kept. fedasr 0.1 made it, and did not note its transcripts or base weights. "
            "If those have changed, delete it.",
            folder,
        )
        return True
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} holds other files. Give a new folder.")
    return False


def _train(
    config: AuditConfig, model: Model, network: Any, order: Sequence[Utterance], progress: Progress
) -> None:
    prepare_process(config.threads)
    hardware = detect_hardware(config.precision, config.device)
    network.to(hardware.device)

    def example(utterance: Utterance) -> Example:
        return model.example(read_audio(utterance).at_rate(model.sample_rate), utterance.text)

    def examples() -> Iterator[Example]:
        for done, utterance in enumerate(order):
            progress(done, len(order))
            yield example(utterance)

    training = replace(config.local_training, steps=len(order))
    seed = derive_seed(config.seed, "finetune")
    try:
        train(model, network, examples(), training, hardware, seed)
        # Each step's loss tried the step before, and nothing has tried the last one.
        train(model, network, [example(order[0])], LocalTraining(steps=0, mode="eval"), hardware, 0)
        if broken := first_not_finite(weights_of(network)):
            raise NotFinite(broken)
    except NotFinite as error:
        raise AuditError(f"Fine-tuning diverged: {error}. Try a lower --lr.") from error
    except UnusableUtterance as error:
        raise AuditError(f"Fine-tuning failed: {error}.") from error
    progress(len(order), len(order))
