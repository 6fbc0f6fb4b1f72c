"""An audit: one request, its questions, and the three stages of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from attacks.catalog import choose_attacks, serves, spelled
from attacks.servers.catalog import HONEST
from fedasr.corpora.values import gender_in, kind_of
from fedasr.defenses.specs import Defenses
from fedasr.errors import AuditError, InputError, Problems, first_line, listing
from fedasr.options.audit import NAMED_ATTRIBUTES, AuditConfig
from fedasr.planning.sources import Source
from fedasr.report.findings import summarize
from fedasr.report.output import write_report
from fedasr.results.base import Report
from fedasr.results.findings import Findings, Stopped
from fedasr.results.questions import AudioResult
from server.audit.capacity import check_memory
from server.audit.ceiling import FalseGuarantee
from server.audit.kept import FOLDER, KeptCapture
from server.audit.listener import Listener, StoppedByGuard
from server.audit.preparation import Audit, prepare
from server.audit.simulation import simulate
from server.evaluation import evaluate, question_named
from server.federation.runtime import Job, Runtime
from server.questions.question import Answer

_VOICES = 8


@dataclass(frozen=True)
class Request:
    audits: list[Audit]
    not_tested: dict[str, str]
    """Where no question was named: those that cannot be asked, each with its reason."""


def audit_job(config: AuditConfig, runtime: Runtime) -> Job:
    request = prepare_request(config, runtime.source)
    audits, kept = request.audits, KeptCapture(config.out / FOLDER)
    if config.keep:
        kept.check_place()
        # Every update of a capture has the features of every attack.
        suites = [audit.attacks for audit in audits if audit.config.keep]
        audits = [replace(a, kept=kept, for_others=suites) if a.config.keep else a for a in audits]
    for audit in audits:
        kind = "synthetic speakers" if audit.plan.synthetic else "speakers"
        speakers = f"{len(set(audit.plan.split.speakers))} {kind}"
        runtime.say(f"Auditing {audit.config.attribute} on {config.model}: {speakers}.")

    def run() -> Sequence[Report]:
        if config.keep:
            kept.begin(config, {Listener(audit, runtime).key: audit.plan for audit in audits})
        outcomes = [run_audit(audit, runtime) for audit in audits]
        if config.attribute:
            return outcomes
        # A guard's answer is the same whatever the question.
        if isinstance(outcomes[0], Stopped):
            return [write_report(config.out, outcomes[0].model_copy(update=config.stamp()))]
        results = cast(list[Findings], outcomes)
        not_tested, cheating = dict(request.not_tested), None
        try:
            own = _cheating(audits[0], config, runtime)
            cheating = cast(AudioResult | Stopped, run_audit(own, runtime))
        except FalseGuarantee:
            raise
        except (InputError, AuditError) as error:
            not_tested["audio"] = first_line(error)
        # What the server that was asked for hears is part of the verdict, and of the gate.
        if isinstance(cheating, AudioResult) and cheating.server == results[0].server:
            results, cheating = [*results, cheating], None
        overview = summarize(config, audits[0].defenses.cohort, results, not_tested, cheating)
        return [write_report(config.out, overview)]

    folders = [audit.config.out for audit in audits] if config.attribute else [config.out]
    return Job(run, folders, lambda: any(Listener(a, runtime).needs_devices() for a in audits))


def _cheating(first: Audit, config: AuditConfig, runtime: Runtime) -> Audit:
    """A few voices, against the config's server if that can hear one, or else the worst one."""
    worst = "trap+fake-devices" if first.defenses.cohort > 1 else "trap"
    can_hear = first.server.alters and first.seen.cohort == 1
    has_genders = any(gender_in(u.attributes) for s in first.plan.samples for u in s.utterances)
    own = config.but(
        attribute="audio",
        out=config.out / "audio",
        server=config.server if can_hear else worst,
        max_per_class=_VOICES // (2 if has_genders else 1),
        max_per_speaker=None,
    )
    audit = prepare(own_options(own), runtime.source, first.model, first.defenses)
    if not Listener(audit, runtime).is_altered:
        raise InputError("fedasr has no trap for this model and training, though one may exist.")
    return audit


def prepare_request(
    config: AuditConfig,
    source: Source,
    defenses: Defenses | None = None,
    rivals: Sequence[str] = (),
) -> Request:
    """The last of several audits is refused before the first one trains."""

    def prepared(own: AuditConfig) -> Audit:
        check_memory(audit := prepare(own, source, defenses=defenses, rivals=rivals))
        return audit

    if not config.attribute:
        return _every_question(config, source, prepared)
    configs, problems, audits = config.by_attribute(), Problems(), []
    with problems.gather():
        _refuse_unused(config, [each.attribute for each in configs])
    for each in configs:
        with problems.gather():
            audits.append(prepared(own_options(each) if len(configs) > 1 else each))
    problems.raise_any()
    return Request(_sharing(audits), {})


def _every_question(
    config: AuditConfig, source: Source, prepare_one: Callable[[AuditConfig], Audit]
) -> Request:
    """What the corpus cannot answer is listed as not tested. A bad option is refused."""
    if named := config.changed("classes", "shadow_only"):
        raise InputError(*(f"{flag} needs --attribute." for flag in named))

    def prepared(name: str) -> Audit:
        return prepare_one(own_options(config.but(attribute=name, out=config.out / name)))

    # The text asks the least of a corpus, so its faults are those of the whole request.
    audits, faults = {"text": prepared("text")}, {}
    choose_attacks(config.attack)
    known, *_ = (source.corpus(spec, config.columns).utterances.columns for spec in config.corpora)
    for name in ("speaker", *NAMED_ATTRIBUTES):
        try:
            audits[name] = prepared(name)
        except InputError as error:
            faults[name] = error.problems
    # A fault that every attribute meets, even one that the corpus lacks, lies in the options.
    first, *others = (faults.get(name, ()) for name in NAMED_ATTRIBUTES)
    if shared := [problem for problem in first if all(problem in other for other in others)]:
        raise InputError(*shared)
    reasons = {
        name: found[0]
        for name, found in faults.items()
        if name in ("speaker", *map(kind_of, known))
    }
    try:
        _refuse_unused(config, list(audits))
    except InputError as error:
        why = (f"Not tested: {name}. {reason}" for name, reason in reasons.items())
        raise InputError(*error.problems, *why) from None
    in_order = sorted(audits.values(), key=lambda audit: audit.config.attribute != "speaker")
    not_tested = {name: reasons.get(name, "The corpus has no such labels.") for name in faults}
    return Request(_sharing(in_order), not_tested)


def _refuse_unused(config: AuditConfig, questions: Sequence[str]) -> None:
    kinds = list(map(question_named, questions))
    unused = set.intersection(*(set(kind.unused_options) for kind in kinds))
    if idle := config.changed(*sorted(unused)):
        raise InputError(f"An audit of {listing(questions)} has no use for {listing(idle)}.")
    odd = [a for a in spelled(config.attack) if not any(serves(a, kind.family) for kind in kinds)]
    if len(questions) > 1 and odd:
        raise InputError(f"None of the questions can be attacked by {listing(odd)}.")


def own_options(config: AuditConfig) -> AuditConfig:
    """Returns the config without the options and attacks that its question has no use for."""
    kind = question_named(config.attribute)
    given = {key: value for key, value in config.given.items() if key not in kind.unused_options}
    attacks = [name for name in spelled(config.attack) if serves(name, kind.family)]
    return AuditConfig(**given | ({"attack": attacks} if config.attack else {}))


def _sharing(audits: Sequence[Audit]) -> list[Audit]:
    """Each also keeps the features of those that follow. Only honest servers send the same."""
    shared = []
    for position, audit in enumerate(audits):
        later = (a for a in audits[position:] if a.server.name == audit.server.name == HONEST)
        shared.append(replace(audit, for_others=[each.attacks for each in later]))
    return shared


def answer_audit(audit: Audit, runtime: Runtime, with_ceiling: bool = True) -> Answer:
    capture, truth = simulate(audit, runtime, with_ceiling)
    if audit.kept:
        members = {n: ids for suite in audit.for_others for n, ids in suite.members.items()}
        audit.kept.add(audit.config.attribute, capture, truth, members)
    hardware = runtime.engine.hardware()
    question = replace(audit.question, hardware=hardware.nearest(hardware.precision))
    return evaluate(capture, truth, question, runtime.progress)


def written(answer: Answer, folder: Path) -> Findings:
    predictions = answer.predictions.to_csv().encode()
    return write_report(folder, answer.result, {"predictions.csv": predictions, **answer.files})


def run_audit(audit: Audit, runtime: Runtime) -> Findings | Stopped:
    answer = answer_or_stop(audit, runtime)
    return answer.result if isinstance(answer, Answer) else answer


def answer_or_stop(audit: Audit, runtime: Runtime) -> Answer | Stopped:
    """Either is written to the audit's folder."""
    try:
        answer = answer_audit(audit, runtime)
        return replace(answer, result=written(answer, audit.config.out))
    except StoppedByGuard as stop:
        result = Stopped(server=audit.server.name, reason=str(stop), **audit.config.stamp())
        return write_report(audit.config.out, result)
