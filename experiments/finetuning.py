"""Diverse fine-tuning: train W_g on speakers of every class, before any federation."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fedasr.audio import read_audio
from fedasr.config import AuditConfig
from fedasr.corpora.reading import check_columns
from fedasr.digests import derive_seed, digest
from fedasr.errors import AuditError, InputError, Problems, Skipped, UnusableUtterance
from fedasr.files import check_writable
from fedasr.models.families import open_model
from fedasr.models.huggingface import HuggingFaceModel
from fedasr.models.model import Example
from fedasr.models.provenance import FILE_NAME, Provenance, read_provenance
from fedasr.planning.plan import CheckedUtterance, Selector
from fedasr.planning.sources import Files
from fedasr.progress import Progress
from fedasr.questions.stratification import label_corpus, select_by_class
from fedasr.training.hardware import detect_hardware, prepare_process
from fedasr.training.loop import train


def finetune(
    config: AuditConfig, epochs: int, progress: Progress
) -> tuple[Provenance, list[Skipped]]:
    """Write a model folder. The same request again finds it done."""
    problems = Problems()
    if not config.attribute:
        raise InputError("--attribute is required.")
    with problems.gather():
        check_writable(config.out, "The model folder")
    with problems.gather():
        check_columns(config.columns, [config.corpus])
        corpus = Files().corpus(config.corpus, config.columns)
        labeled = label_corpus(corpus, config.where, config.attribute, config.classes)
    with problems.gather():
        model = open_model(config.model, config.language)
        model.check()
    problems.raise_any()
    selector = Selector(model, config.seed)
    utterances = [u for group in select_by_class(labeled, selector, config) for u in group]
    skipped = corpus.skipped + [Skipped(str(u.path), reason) for u, reason in selector.skipped]
    if not utterances:
        raise InputError(f"No utterance can be used. The first: {skipped[0].reason}.")
    provenance = _provenance(config, epochs, utterances)
    if read_provenance(str(config.out)) != provenance:
        if config.out.exists() and any(config.out.iterdir()):
            raise InputError(f"{config.out} holds other files. Give a new folder.")
        _train_and_save(config, epochs, model, utterances, provenance, progress)
    return provenance, skipped


def _provenance(
    config: AuditConfig, epochs: int, utterances: Sequence[CheckedUtterance]
) -> Provenance:
    earlier = read_provenance(config.model)
    speakers = {utterance.speaker for utterance in utterances}
    recordings = {utterance.recording.digest for utterance in utterances}
    recipe = config.recipe
    return Provenance(
        base_model=config.model,
        speakers=sorted(speakers.union(earlier.speakers if earlier else ())),
        recordings=sorted(recordings.union(earlier.recordings if earlier else ())),
        settings={
            "optimizer": recipe.optimizer,
            "lr": recipe.lr,
            "mode": recipe.mode,
            "epochs": epochs,
            "seed": config.seed,
        },
    )


def _train_and_save(
    config: AuditConfig,
    epochs: int,
    model: HuggingFaceModel,
    utterances: Sequence[CheckedUtterance],
    provenance: Provenance,
    progress: Progress,
) -> None:
    prepare_process(config.threads)
    hardware = detect_hardware(config.precision, config.device)
    network = model.load(config.seed).to(hardware.device)
    order = [
        utterance
        for epoch in range(epochs)
        for utterance in sorted(
            utterances, key=lambda u: digest(config.seed, epoch, u.recording.digest)
        )
    ]

    def examples() -> Iterator[Example]:
        for done, utterance in enumerate(order):
            progress(done, len(order))
            samples = read_audio(utterance).at_rate(model.sample_rate)
            yield model.example(samples, utterance.text)

    recipe = replace(config.recipe, steps=len(order))
    try:
        train(model, network, examples(), recipe, hardware, derive_seed(config.seed, "finetune"))
    except UnusableUtterance as error:
        raise AuditError(f"Fine-tuning failed: {error}. Try a lower --lr.") from error
    progress(len(order), len(order))
    # Whole or not at all: a model without its list of speakers would pass for untouched.
    config.out.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=config.out.parent, prefix="."))
    try:
        model.save(network.cpu(), draft)
        (draft / FILE_NAME).write_text(provenance.model_dump_json(indent=2), encoding="utf-8")
        draft.replace(config.out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
