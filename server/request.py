"""From one request to its audits: one for each question that it names, or its corpus allows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from attacks.catalog import TEXT_ATTACKS, choose_attacks, spelled
from fedasr.config import SPEAKER, TEXT, AuditConfig
from fedasr.errors import InputError, Problems, listing
from fedasr.planning.sources import Files, Source
from fedasr.report.output import write_overview
from fedasr.report.overview_page import summarize
from fedasr.result import Findings, Overview
from server.preparation import Audit, prepare

_NAMED_ATTRIBUTES = ("gender", "age", "accent", "emotion", "dysarthria")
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
        overview = summarize(self.config, results, self.not_tested)
        write_overview(self.config.out, overview)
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
            audits.append(prepare(_own_options(each) if len(configs) > 1 else each, source))
    problems.raise_any()
    return Request(config, _sharing(audits), {})


def _every_question(config: AuditConfig, source: Source) -> Request:
    if config.classes:
        raise InputError("--classes needs --attribute.")

    def prepared(name: str) -> Audit:
        return prepare(_own_options(config.but(attribute=name, out=config.out / name)), source)

    # The text asks the least of a corpus, so its faults are those of the whole request.
    audits, not_tested = {TEXT: prepared(TEXT)}, {}
    choose_attacks(config.attack)
    known = source.corpus(config.corpus, config.columns).attributes
    for name in (SPEAKER, *_NAMED_ATTRIBUTES):
        try:
            audits[name] = prepared(name)
        except InputError as error:
            is_absent = name != SPEAKER and name not in known
            not_tested[name] = "The corpus has no such labels." if is_absent else error.problems[0]
    _refuse_unused(config, list(audits))
    in_order = sorted(audits.values(), key=lambda audit: audit.config.attribute != SPEAKER)
    return Request(config, _sharing(in_order), not_tested)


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
