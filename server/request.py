"""From one request to its audits: one for each question that it names, or its corpus allows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from attacks.catalog import TEXT_ATTACKS, choose_attacks, spelled
from fedasr.errors import InputError, Problems, listing
from fedasr.options.audit import NAMED_ATTRIBUTES, SPEAKER, TEXT, AuditConfig
from fedasr.planning.sources import Files, Source
from fedasr.report.output import write_report
from fedasr.report.overview_page import summarize
from fedasr.results.findings import Findings, Overview
from server.capacity import check_memory
from server.preparation import Audit, prepare

_FOR_ATTRIBUTES = (
    *("classes", "shadow_corpus", "split", "folds", "holdout", "shadows_per_class", "shadow_only"),
)
_FOR_SHADOWS = ("shadow_optimizer", "shadow_lr", "shadow_steps", "stale_model")
_UNUSED = {SPEAKER: _FOR_ATTRIBUTES, TEXT: _FOR_ATTRIBUTES + _FOR_SHADOWS}


@dataclass(frozen=True)
class Request:
    config: AuditConfig
    audits: list[Audit]
    not_tested: dict[str, str]
    """Where no question was named: those that cannot be asked, each with its reason."""

    def overview(self, results: Sequence[Findings]) -> Overview | None:
        """Written as one page, where no question was named."""
        if self.config.attribute:
            return None
        overview = summarize(self.config, self.audits[0].channel.cohort, results, self.not_tested)
        write_report(self.config.out, overview)
        return overview


def prepare_request(config: AuditConfig, source: Source | None = None) -> Request:
    """The last of several audits is refused before the first one trains."""
    source = source or Files()
    if not config.attribute:
        return _every_question(config, source)
    configs, problems, audits = config.by_attribute(), Problems(), []
    with problems.gather():
        _refuse_unused(config, [each.attribute for each in configs])
    for each in configs:
        with problems.gather():
            audits.append(_prepare(_own_options(each) if len(configs) > 1 else each, source))
    problems.raise_any()
    return Request(config, _sharing(audits), {})


def _every_question(config: AuditConfig, source: Source) -> Request:
    """What the corpus cannot answer is listed as not tested. A bad option is refused."""
    if named := config.changed("classes", "shadow_only"):
        raise InputError(*(f"{flag} needs --attribute." for flag in named))

    def prepared(name: str) -> Audit:
        return _prepare(_own_options(config.but(attribute=name, out=config.out / name)), source)

    # The text asks the least of a corpus, so its faults are those of the whole request.
    audits, faults = {TEXT: prepared(TEXT)}, {}
    choose_attacks(config.attack)
    known, *_ = (source.corpus(spec, config.columns).attributes for spec in config.corpora)
    for name in (SPEAKER, *NAMED_ATTRIBUTES):
        try:
            audits[name] = prepared(name)
        except InputError as error:
            faults[name] = error.problems
    # A fault that every attribute meets, even one that the corpus lacks, lies in the options.
    first, *others = (faults.get(name, ()) for name in NAMED_ATTRIBUTES)
    if shared := [problem for problem in first if all(problem in other for other in others)]:
        raise InputError(*shared)
    reasons = {name: found[0] for name, found in faults.items() if name in (SPEAKER, *known)}
    try:
        _refuse_unused(config, list(audits))
    except InputError as error:
        why = (f"Not tested: {name}. {reason}" for name, reason in reasons.items())
        raise InputError(*error.problems, *why) from None
    in_order = sorted(audits.values(), key=lambda audit: audit.config.attribute != SPEAKER)
    not_tested = {name: reasons.get(name, "The corpus has no such labels.") for name in faults}
    return Request(config, _sharing(in_order), not_tested)


def _prepare(config: AuditConfig, source: Source) -> Audit:
    audit = prepare(config, source)
    check_memory(audit)
    return audit


def _refuse_unused(config: AuditConfig, questions: Sequence[str]) -> None:
    unused = set.intersection(*(set(_UNUSED.get(question, ())) for question in questions))
    if idle := config.changed(*sorted(unused)):
        raise InputError(f"An audit of {listing(questions)} has no use for {listing(idle)}.")
    named = spelled(config.attack)
    if len(questions) > 1 and TEXT not in questions and set(named) & set(TEXT_ATTACKS):
        raise InputError(
            f"{listing(TEXT_ATTACKS)} attack the text, which is not among the questions."
        )


def _own_options(config: AuditConfig) -> AuditConfig:
    """Without what is meant for the other questions."""
    fields, is_text = AuditConfig.model_fields, config.attribute == TEXT
    defaults = {key: fields[key].default for key in _UNUSED.get(config.attribute, ())}
    attacks = [name for name in spelled(config.attack) if (name in TEXT_ATTACKS) == is_text]
    return config.but(**defaults, attack=attacks)


def _sharing(audits: Sequence[Audit]) -> list[Audit]:
    return [
        replace(
            audit, for_later={k: v for later in audits[i:] for k, v in later.featurizers.items()}
        )
        for i, audit in enumerate(audits)
    ]
