"""Fitting an attack once, and scoring saved updates with it. Neither needs Flower."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from attacks.featurizer import BadUpdate, extract_features
from attacks.live.attack_file import AttackFileHeader, FittedAttack, fingerprints
from attacks.live.replies import ReplyReader
from fedasr.errors import InputError, Problems, counted
from fedasr.models.families import open_model
from fedasr.models.model import OpaqueModel
from fedasr.models.weights import Sends, Weights, open_weights
from fedasr.options.audit import AuditConfig
from fedasr.plugins import Choice
from fedasr.progress import Progress
from fedasr.report.tables import Table, inference_table
from fedasr.skips import total
from fedasr.storage.files import check_writable
from fedasr.storage.store import Store
from server.audit.preparation import prepare_attribute
from server.captures.shadows import shadow_trainer, with_trainer
from server.questions.attribute import labeling_of


def fit_attack(
    config: AuditConfig,
    global_file: Path | None,
    trainer: Choice | None,
    progress: Progress,
    sends: Sends = "weights",
) -> tuple[FittedAttack, int]:
    """Every speaker is a shadow. `config.out` is the file. Also counts what could not be used."""
    if config.out.is_dir():
        raise InputError(f"{config.out} is a folder. Give the attack a file name.")
    check_writable(config.out.parent, "The attack's folder")
    if config.out.exists():
        # Only an earlier attack may be replaced.
        AttackFileHeader.read(config.out)
    if trainer:
        config = with_trainer(config)
    elif sends != "weights":
        raise InputError(
            "--sends says what --trainer returns. For saved updates, give it to infer."
        )
    sent = open_weights(global_file) if global_file else None
    is_opaque = bool(trainer) and sent is not None and not _knows(config, sent)
    # No result is written, so whatever else lies beside the file is in nobody's way.
    audit = prepare_attribute(
        config.but(attack=config.attack or "auto", out=Store().root),
        OpaqueModel() if is_opaque else None,
    )
    if audit.defenses.cohort > 1:
        raise InputError("Shadows are fitted one by one, so leave secure-agg out of --defense.")
    with shadow_trainer(audit, trainer, sends, progress) as shadows:
        if sent is None and trainer:
            # A user's code loads a whole state_dict, with its buffers and tied tensors' two names.
            sent = audit.model.load(config.seed).state_dict()
        reader, plan = shadows.reader(sent or shadows.stock.weights), audit.plan
        model, keys = shadows.train(reader, range(len(plan.samples)))
        stored = list(keys.values())
        features = {id_: shadows.store.features(stored, id_) for id_ in audit.attacks.featurizers}
    classes = list(labeling_of(plan).classes)
    header = AttackFileHeader(
        model="another network" if is_opaque else str(config.model),
        attribute=config.attribute,
        classes=classes,
        attacks=dict(audit.attacks.members),
        labels=[classes.index(plan.labels[str(sample)] or "") for sample in keys],
        groups=np.unique(plan.split.speakers[list(keys)], return_inverse=True)[1].tolist(),
        widths={id_: dict(matrix.widths) for id_, matrix in features.items()},
        layout=model.layout,
        fingerprints=fingerprints(model.weights),
    )
    fitted = FittedAttack(header, audit.attacks, {id_: f.values for id_, f in features.items()})
    fitted.save(config.out)
    return fitted, total(plan.skipped) + len(shadows.failures)


def _knows(config: AuditConfig, sent: Weights) -> bool:
    """Whether the model was chosen, or else the default is the one that W_g is of."""
    if config.changed("model"):
        return True
    try:
        return not ReplyReader(open_model(config.model).layout, sent).is_foreign
    except InputError:
        return False


def infer(
    fitted: FittedAttack, global_file: Path, updates: Sequence[Path], sends: Sends = "weights"
) -> tuple[Table, list[str]]:
    reader = fitted.reader(open_weights(global_file), sends)
    warnings = list(filter(None, [fitted.check(reader)]))
    problems, features = Problems(), []
    for path in updates:
        with problems.gather():
            try:
                after, unread = reader.read(open_weights(path))
                featurizers = fitted.attacks.featurizers
                features.append(extract_features(featurizers, reader.layout, reader.before, after))
            except BadUpdate as error:
                raise InputError(f"{path} is not an update of this W_g: {error}.") from error
            if unread:
                tensors = counted(len(unread), "tensor")
                warnings.append(f"{path} has {tensors} that W_g lacks, unread: {unread[0]}.")
            if not features[-1].moved:
                warnings.append(f"{path} is the same as W_g, so it gets no prediction.")
    problems.raise_any()
    rows = [[str(path)] for path in updates]
    scores = fitted.scores(features)
    return inference_table(["update"], rows, fitted.header.classes, scores), warnings
