"""One audit: run the federation, gather the evidence, and put the question to it."""

from collections.abc import Iterator
from pathlib import Path

from attacks.adversary import Adversary
from attacks.catalog import LINEAR
from fedasr.errors import AuditError, Skipped
from fedasr.hardware.machine import serial_operations
from fedasr.report.output import write_report
from fedasr.results.circumstances import Circumstances
from fedasr.results.findings import Findings
from fedasr.results.stopped import Stopped
from fedasr.statistics.scores import ADAPTIVE
from fedasr.storage.store import Store
from server import doubts
from server.audit.ceiling import Limits, measured_limits, proven_limits
from server.audit.listener import Listener, Received, StoppedByGuard
from server.audit.preparation import Audit
from server.federation.runtime import Runtime
from server.questions.evidence import Evidence, count_by_class
from server.questions.question import Answer, Question


def run_audit(audit: Audit, runtime: Runtime) -> Findings:
    return written(answer_audit(audit, runtime), audit.config.out)


def run_or_stop(audit: Audit, runtime: Runtime) -> Findings | Stopped:
    """As `run_audit`, but it is a result too if the devices' guard stops the server."""
    try:
        return run_audit(audit, runtime)
    except StoppedByGuard as stop:
        result = Stopped(
            server=audit.server.name,
            reason=stop.reason,
            config=audit.config.record(),
            command=audit.config.command_line(),
        )
        return write_report(audit.config.out, result)


def answer_audit(audit: Audit, runtime: Runtime, with_ceiling: bool = True) -> Answer:
    # Each speaker trains on what the server sends, and the attacks' features of what reaches the
    # server go to the store.
    listener = Listener(audit, runtime)
    received = listener.listen()
    if set(audit.plan.split.targets) <= set(received.failures):
        raise AuditError(
            f"Every client failed. The first: {next(iter(received.failures.values()))}."
        )
    question = audit.question.without(received.failures)
    limits = proven_limits(audit, received)
    if with_ceiling:
        limits = measured_limits(limits, listener, received, runtime)
    # The attacks see only those features. The question alone holds the truth, and scores them.
    store, samples = runtime.store, audit.plan.samples
    seen, keys = received.observations(), received.shadows[ADAPTIVE][0][0] | received.targets[0]
    notes = (store.notes(keys[sample]) for sample in range(len(samples)))
    evidence = Evidence(
        Adversary(
            audit.attacks, seen, store.features_path, audit.model.layout, store, runtime.progress
        ),
        _circumstances(listener, received, question, limits, store),
        ["; ".join(utterance.name for utterance in sample.utterances) for sample in samples],
        samples,
        [(each.loss or 0) if each else 1 for each in notes],
    )
    with serial_operations():
        return question.answer(evidence)


def written(answer: Answer, folder: Path) -> Findings:
    return write_report(
        folder, answer.result, {"predictions.csv": answer.predictions.to_csv(), **answer.files}
    )


def _circumstances(
    listener: Listener, received: Received, question: Question, limits: Limits, store: Store
) -> Circumstances:
    audit, start = listener.audit, listener.federation.start
    config, plan, group_of = audit.config, audit.plan, question.group_of
    failed = [
        Skipped(utterance.name, f"the client failed: {reason}", group_of(sample))
        for sample, reason in received.failures.items()
        for utterance in plan.samples[sample].utterances
    ]
    cut = [i for i, sample in enumerate(plan.samples) for u in sample.utterances if u.cut]
    # A trap leaves most weights without a gradient on purpose.
    unmoved = set() if listener.is_altered else _unmoved(audit, received, store)
    incidents = [
        *(("skipped before training", s.label) for s in plan.skipped for _ in range(s.count)),
        *(("the client failed", skip.label) for skip in failed),
        *(("cut to the model's length", group_of(sample)) for sample in cut),
        *((doubts.LOST_TO_ROUNDING, group_of(sample)) for sample in unmoved),
    ]
    untrained = doubts.loss_doubts(len(unmoved), len(plan.samples), doubts.UNMOVED)
    return Circumstances(
        server=audit.server.name,
        bound=limits.guarantee and limits.guarantee.bound(question.chance),
        guarantee=limits.guarantee,
        ceiling=limits.ceiling,
        doubts=[*_doubts(listener, received), *untrained],
        hardly_trained=bool(untrained),
        warnings=[
            *(*limits.warnings, *plan.notes, *config.notes),
            *filter(None, [audit.server.server.note]),
            *audit.attacks.warnings(question.attacks),
        ],
        skipped=plan.skipped + failed,
        incidents=count_by_class(incidents),
        synthetic=plan.synthetic,
        config=config.record(),
        command=config.command_line(),
        model_hash=start.sent.hash,
        device=start.hardware.device,
        precision=start.hardware.precision,
        run=received.run,
    )


def _doubts(listener: Listener, received: Received) -> Iterator[str]:
    audit, server = listener.audit, listener.audit.server
    config, targets = audit.config, set(audit.plan.split.targets)
    if server.alters and not listener.is_altered:
        yield f"the server {server.name} found no way to alter this model for this training"
    if audit.updates_allowed > audit.updates_a_speaker:
        yield (
            f"it saw {audit.updates_a_speaker:,} of the {audit.updates_allowed:,} updates that the "
            "defense lets a device send"
        )
    if config.shadow_training != config.local_training:
        yield "its shadows were trained otherwise than the targets"
    if config.shadow_corpus:
        yield doubts.OTHER_CORPUS
    if audit.is_obscured and not audit.question.learns_from_shadows:
        yield "the updates are noisy or averaged, and these attacks are not built for that"
    elif audit.is_obscured and LINEAR not in audit.attacks.members:
        yield doubts.WITHOUT_LINEAR
    yield from doubts.loss_doubts(
        len(targets & set(received.failures)), len(targets), doubts.FAILED
    )


def _unmoved(audit: Audit, received: Received, store: Store) -> set[int]:
    """The samples whose update hardly moved. Noise would hide that."""
    least = doubts.LEAST_MOVED * audit.noise_free.encoding.fraction
    pairs = {*received.targets[0].items(), *received.clearest.items()}
    return {sample for sample, key in pairs if (notes := store.notes(key)) and notes.moved < least}
