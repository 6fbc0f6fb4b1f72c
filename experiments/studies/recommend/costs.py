"""From word errors to what a recipe gains, and what share of the undefended gain that is."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fedasr.options.audit import NAMED_ATTRIBUTES
from fedasr.planning.plan import CheckedUtterance
from fedasr.results.recommendation import Cost, GroupCost, Interval
from fedasr.statistics.wer import WordErrors

_GROUPED_BY = (*NAMED_ATTRIBUTES, "native_language")
_MOST_GROUPS, _LEAST_SPEAKERS = 6, 2


def cost_of(repeats: Sequence[WordErrors], untrained: WordErrors) -> Cost:
    """The repeats are pooled. A speaker still counts once."""
    trained, before = pooled(repeats), pooled([untrained] * len(repeats))
    calm, calm_before = without_runaways(trained, before)
    return Cost(
        wer=trained.rate,
        wer_ci95=trained.interval(),
        gain=before.rate - trained.rate,
        gain_ci95=before.interval(minus=trained),
        gain_without_runaways=calm_before.rate - calm.rate,
        gain_without_runaways_ci95=calm_before.interval(minus=calm),
    )


def share_kept(
    defended: WordErrors, undefended: WordErrors, untrained: WordErrors
) -> tuple[float, Interval | None]:
    """There is no interval where the undefended gain is often none."""
    # Each model is resampled with the same speakers.
    rates = [errors.resampled() for errors in (defended, undefended, untrained)]
    share = (untrained.rate - defended.rate) / max(untrained.rate - undefended.rate, 1e-9)
    if np.quantile(whole := rates[2] - rates[1], 0.025) <= 0:
        return share, None
    low, high = np.quantile((rates[2] - rates[0]) / whole.clip(min=1e-9), [0.025, 0.975])
    return share, (float(low), float(high))


def pooled(repeats: Sequence[WordErrors]) -> WordErrors:
    return WordErrors(
        [speaker for each in repeats for speaker in each.speakers],
        [errors for each in repeats for errors in each.errors],
        [words for each in repeats for words in each.words],
        repeats[0].metric,
    )


def without_runaways(*models: WordErrors) -> list[WordErrors]:
    """Each on the utterances in which none of them ran away."""
    runaways = set().union(*(errors.runaways for errors in models))
    rows = [row for row in range(len(models[0].words)) if row not in runaways]
    return [errors.of(rows) for errors in models]


def by_group(
    tested: Sequence[CheckedUtterance],
    defended: Sequence[WordErrors],
    undefended: WordErrors,
    untrained: WordErrors,
) -> dict[str, GroupCost]:
    """Prices the largest few groups of each attribute. Ages go by decade."""
    groups = {}
    for attribute in _GROUPED_BY:
        rows = defaultdict(list)
        for row, utterance in enumerate(tested):
            if value := utterance.attributes.get(attribute):
                is_years = attribute == "age" and value.replace(".", "", 1).isdecimal()
                rows[f"{int(float(value)) // 10}0s" if is_years else value].append(row)
        sizes = {value: len({tested[row].speaker for row in rows[value]}) for value in rows}
        for value in sorted(sorted(rows, key=sizes.__getitem__)[-_MOST_GROUPS:]):
            if sizes[value] >= _LEAST_SPEAKERS:
                own, before = rows[value], untrained.of(rows[value])
                groups[f"{attribute}: {value}"] = GroupCost(
                    speakers=sizes[value],
                    untrained=before.rate,
                    undefended=undefended.of(own).rate,
                    recommended=cost_of([errors.of(own) for errors in defended], before),
                )
    return groups
