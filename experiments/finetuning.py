"""Diverse fine-tuning: train W_g on speakers of every class, before any federation."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fedasr.audio import read_audio
from fedasr.config import AuditConfig
from fedasr.corpora.records import Skipped
from fedasr.digests import derive_seed, digest
from fedasr.errors import AuditError, InputError, Problems, UnusableUtterance
from fedasr.files import check_writable
from fedasr.models.checkpoint import Checkpoint
from fedasr.models.family import Example
from fedasr.models.provenance import FILE_NAME, Provenance, read_provenance
from fedasr.planning.plan import open_pool
from fedasr.planning.selection import Clip, Selector
from fedasr.planning.sources import Files
from fedasr.training.hardware import detect_hardware, prepare_process
from fedasr.training.local import train
from server.status import Progress


def finetune(
    config: AuditConfig, epochs: int, progress: Progress
) -> tuple[Provenance, list[Skipped]]:
    """Write a model folder. The same request again finds it done."""
    problems = Problems()
    with problems.gather():
        check_writable(config.out, "The model folder")
    with problems.gather():
        corpus = Files().corpus(config.corpus, config.columns)
        pool = open_pool(corpus, config.where, config.attribute, config.classes)
    with problems.gather():
        checkpoint = Checkpoint(config.model, config.language)
        family = checkpoint.family
    problems.raise_any()
    selector = Selector(family, config.seed, config.max_per_class, config.max_per_speaker)
    selector.skipped += corpus.skipped
    if not (clips := selector.select(pool.utterances, pool.labeling)):
        raise InputError(f"No utterance can be used. The first: {selector.skipped[0].reason}.")
    provenance = _provenance(config, epochs, clips)
    if read_provenance(str(config.out)) != provenance:
        if config.out.exists() and any(config.out.iterdir()):
            raise InputError(f"{config.out} holds other files. Give a new folder.")
        _train_and_save(config, epochs, checkpoint, clips, provenance, progress)
    return provenance, selector.skipped


def _provenance(config: AuditConfig, epochs: int, clips: Sequence[Clip]) -> Provenance:
    earlier = read_provenance(config.model)
    speakers = {clip.utterance.speaker for clip in clips}
    recordings = {clip.recording.digest for clip in clips}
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
    checkpoint: Checkpoint,
    clips: Sequence[Clip],
    provenance: Provenance,
    progress: Progress,
) -> None:
    prepare_process(config.threads)
    family, hardware = checkpoint.family, detect_hardware(config.precision, config.device)
    network = checkpoint.load(config.seed).to(hardware.device)
    order = [
        clip
        for epoch in range(epochs)
        for clip in sorted(clips, key=lambda c: digest(config.seed, epoch, c.recording.digest))
    ]

    def examples() -> Iterator[Example]:
        for done, clip in enumerate(order):
            progress(done, len(order))
            samples = read_audio(clip.utterance).at_rate(family.sample_rate)
            yield family.example(samples, clip.utterance.text)

    recipe = replace(config.recipe, steps=len(order))
    try:
        train(network, examples(), recipe, hardware, derive_seed(config.seed, "finetune"))
    except UnusableUtterance as error:
        raise AuditError(f"Fine-tuning failed: {error}. Try a lower --lr.") from error
    progress(len(order), len(order))
    # Whole or not at all: a model without its list of speakers would pass for untouched.
    config.out.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=config.out.parent, prefix="."))
    try:
        checkpoint.save(network.cpu(), draft)
        (draft / FILE_NAME).write_text(provenance.model_dump_json(indent=2), encoding="utf-8")
        draft.replace(config.out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
