"""What a recommendation will try: all that is checked and decided before any training."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from experiments.studies.recommend.kinds import (
    EVERY_WEIGHT,
    KINDS,
    SUBSPACE,
    Kind,
    public_speech,
    subspace_kinds,
)
from experiments.studies.recommend.search import Candidate, Search
from fedasr.corpora.reading import check_columns
from fedasr.defenses.deployment import Deployment
from fedasr.errors import InputError, Problems
from fedasr.models.families import open_model
from fedasr.options.base import Speech
from fedasr.options.studies import RecommendConfig
from fedasr.planning.held_out import UtilitySplit, split_speakers
from fedasr.planning.plan import CheckedUtterance
from fedasr.report.wording import too_little_speech
from fedasr.results.recommendation import is_enough_speech
from fedasr.statistics.wer import words_of
from fedasr.storage.files import cache_dir, check_output, check_writable

_MOST_HALTED = 0.25


@dataclass(frozen=True)
class Study:
    config: RecommendConfig
    split: UtilitySplit
    kinds: list[Kind]
    public: list[CheckedUtterance]
    warnings: list[str]

    @property
    def tries_subspace(self) -> bool:
        return bool(self.public) and SUBSPACE in self.config.train

    @property
    def prices_public(self) -> bool:
        """The default is synthetic speech, on which nobody would train."""
        return "public_corpus" in self.config.given


def prepare_study(config: RecommendConfig) -> Study:
    problems = Problems()
    with problems.gather():
        check_output(config.out)
    with problems.gather():
        check_writable(cache_dir(), "The store (FEDASR_CACHE)")
    with problems.gather():
        _check_rounds_finish(config.deployment)
    with problems.gather():
        check_columns(config.columns, config.corpora)
        model = open_model(config.model, config.language)
        model.check()
    problems.raise_any()
    speech = Speech(config.corpus, columns=config.columns, seed=config.seed)
    split = split_speakers(speech, model, config.test_utterances)
    study = Study(config, split, [], [], list(split.warnings))
    words = sum(len(words_of(each.text, config.language).split()) for each in split.test)
    if not is_enough_speech(words, speakers := len({each.speaker for each in split.test})):
        study.warnings.append(too_little_speech(words, speakers))
    study.kinds.extend(KINDS[name] for name in dict.fromkeys(config.train) if name != SUBSPACE)
    if SUBSPACE in config.train or study.prices_public:
        with _if_it_fits(study, SUBSPACE):
            study.public.extend(public_speech(config.public_corpus, config, model, split))
    return study


def _check_rounds_finish(deployment: Deployment) -> None:
    """The simulation takes every step, so its price would be that of another deployment."""
    if deployment.halted > _MOST_HALTED:
        raise InputError(
            f"With --dropouts {deployment.dropouts:g}, {deployment.halted:.0%} of the rounds lack "
            "the majority that a secure sum needs. Count in --per-round only the devices that "
            "are likely to finish, and lower --dropouts."
        )


@contextmanager
def _if_it_fits(study: Study, kind: str) -> Iterator[None]:
    """What the user asked for has to fit. Of the usual kinds, the others will do."""
    try:
        yield
    except InputError as error:
        if "train" in study.config.given or (kind == SUBSPACE and study.prices_public):
            raise
        study.warnings.append(f"Not tried: {kind}. {error}")


def candidates_of(study: Study, search: Search) -> tuple[list[Candidate], list[Candidate]]:
    """Those for any noise, and those that only the far larger noise of local DP calls for."""
    candidates, narrow = [], []
    for kind in study.kinds:
        with _if_it_fits(study, kind.trains):
            candidates.append(search.candidate(kind))
    if study.tries_subspace:
        with _if_it_fits(study, SUBSPACE):
            wide, few = subspace_kinds(study.config, study.public, search.pricing)
            candidates.append(search.candidate(wide))
            narrow.append(search.candidate(few))
    return candidates or [search.candidate(EVERY_WEIGHT)], narrow
