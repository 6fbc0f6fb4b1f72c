"""The first stage: run an audit's federation, and give what the server saw and what is true."""

from collections.abc import Iterator
from dataclasses import replace

from fedasr.capture import Capture
from fedasr.defenses.guarantee import BrokenSum
from fedasr.errors import AuditError, counted
from fedasr.planning.plan import Plan
from fedasr.reasons import Reason, because
from fedasr.results.findings import Circumstances
from server.audit.ceiling import measure_ceiling
from server.audit.listener import Listener, Recorded
from server.audit.preparation import Audit
from server.federation.runtime import Runtime


def simulate(audit: Audit, runtime: Runtime, with_ceiling: bool = True) -> tuple[Capture, Plan]:
    """Each speaker trains on what the server sends, and the attacks' features go to the store."""
    listener, store, config = Listener(audit, runtime), runtime.store, audit.config
    recorded, start = listener.listen(), listener.federation.start
    failures = recorded.failures
    heard = {int(sender) for entry in recorded.entries for sender in entry.senders}
    if failures.keys() >= heard:
        raise AuditError(f"Every client failed. The first: {next(iter(failures.values()))}.")
    proof = audit.defenses.proof(
        fakes_devices=audit.server.fakes_devices,
        updates=audit.updates_a_speaker,
        broken_sum=_broken_sum(audit, recorded),
    )
    circumstances = Circumstances(
        server=audit.server.name,
        guarantee=proof.guarantee,
        reasons=[*audit.doubts, *_doubts(listener, recorded)],
        warnings=[*proof.void, *config.notes, *audit.server.notes],
        **config.stamp(),
        model_hash=start.sent.hash,
        device=start.hardware.device,
        precision=start.hardware.precision,
        run=recorded.run,
    )
    circumstances.warnings += recorded.warnings
    if absent := len(audit.plan.split.targets) - len(heard):
        circumstances.caveats.append(because("never-picked", devices=counted(absent, "device")))
    if with_ceiling:
        circumstances.ceiling = measure_ceiling(listener, recorded, runtime, proof.guarantee)
    capture = Capture(
        recorded.entries,
        audit.attacks.loader(store.features_path),
        audit.model.layout,
        circumstances,
        shadows=recorded.shadows,
        store=store,
    )
    keys = {int(sender): e.key for e in reversed(recorded.entries) for sender in e.senders}
    keys |= recorded.first_keys()
    notes = (store.notes(keys.get(sample, "")) for sample in range(len(audit.plan.samples)))
    losses = [(each.loss or 0) if each else 1 for each in notes]
    return capture, replace(audit.plan, losses=losses, failures=failures)


def _broken_sum(audit: Audit, recorded: Recorded) -> BrokenSum | None:
    if recorded.failures:
        return "lost-share"
    for entry in recorded.entries:
        if len({audit.plan.speakers[sender] for sender in entry.senders}) < len(entry.senders):
            return "speaker-twice"
    return None


def _doubts(listener: Listener, recorded: Recorded) -> Iterator[Reason]:
    audit, config = listener.audit, listener.audit.config
    if audit.server.alters and not listener.is_altered:
        yield because("no-trap", server=audit.server.name)
    if audit.updates_allowed > audit.updates_a_speaker:
        yield because("fewer-updates", seen=audit.updates_a_speaker, allowed=audit.updates_allowed)
    starts = {(entry.round, f"{entry.sent} {entry.settings}") for entry in recorded.entries}
    if len(starts) > len(dict(starts)):
        yield because("other-weights")
    if config.shadow_training != config.local_training:
        yield because("other-training")
    if config.shadow_corpus:
        yield because("other-corpus")
