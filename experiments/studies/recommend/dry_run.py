"""What a recommendation will prove and train, said before it starts."""

from experiments.studies.recommend.kinds import FITTED_ON
from experiments.studies.recommend.reached import KNOWN_RECORDINGS, MEMBERS, samples_for_sums
from experiments.studies.recommend.recommend import SMALLER_STEPS
from experiments.studies.recommend.search import MOST_RATES, PROBES, Size, privacy_spec
from experiments.studies.recommend.study import Study
from fedasr.defenses.specs import parse_channel
from fedasr.errors import counted, listing
from fedasr.report.recipes import TITLES, app_lines
from fedasr.report.tables import Table


def forecast(study: Study) -> tuple[list[str], Table]:
    """Nothing is trained or written."""
    config, split, deployment = study.config, study.split, study.config.deployment
    spec = privacy_spec(config, deployment, norm=1.0, local=False)
    guarantee, size = parse_channel(spec).guarantee, Size.of(config, split)
    assert guarantee
    kinds = [kind.trains for kind in study.kinds]
    probes = 2 * (KNOWN_RECORDINGS + MEMBERS) + sum(map(len, samples_for_sums(split)))
    if study.tries_subspace:
        kinds += ["a subspace", "a few directions"]
        probes += len(study.public[:FITTED_ON])
    small, large = (size.rounds * n for n in (size.searching_clients, size.clients))

    def row(stage: str, trainings: int, updates: int, decoded: int) -> list[str | int]:
        return [stage, trainings, trainings * updates * config.utterances, trainings * decoded]

    validation, test = len(split.validation), len(split.test)
    rows: list[list[str | int]] = [
        ["preparation", 0, probes + PROBES * len(kinds), 2 * validation + test],
        row("search, at most", 4 * MOST_RATES + len(kinds), small, validation),
        row("confirmation", 1 + 2 * config.repeats + study.prices_public, large, test),
        row("other deployments, at least", len(SMALLER_STEPS), small, validation),
    ]
    sentences = [
        f"For {deployment}, each device sends at most {counted(guarantee.updates, 'update')}. "
        f"At epsilon {guarantee.epsilon:g} and delta {guarantee.delta:g}, no attack then answers a "
        f"yes-or-no question about one person rightly more than {guarantee.bound(0.5):.1%} of the "
        "time, if both answers were equally likely.",
        f"To be tried: {listing(kinds)}. What is already in the store is not run again.",
        *study.warnings,
        "These lines turn such recipes on. The norm and the server's rate are placeholders: they "
        "come from the search, as do the devices' rate and the choice of what is trained.",
        f"{TITLES['recommended']}:",
        app_lines(deployment, "biases", spec, guarantee.cohort, rate=1.0),
        f"{TITLES['recommended_untrusted']}:",
        app_lines(deployment, "biases", privacy_spec(config, deployment, 1.0, True), 1, rate=1.0),
    ]
    return sentences, Table(["Stage", "Trainings", "Training steps", "Utterances decoded"], rows)
