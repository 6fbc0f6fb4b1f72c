"""The page to sign: a recipe, what it proves, what it costs, and how to turn it on."""

from collections.abc import Iterator, Mapping

from fedasr.errors import counted
from fedasr.report import figures
from fedasr.report.page import Page, Section
from fedasr.report.recipes import (
    TITLES,
    choice_section,
    proof_section,
    protection_of,
    recipe_section,
    trial_section,
)
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import SYNTHETIC, in_words, unit
from fedasr.results.recommendation import (
    LEAST_SPEAKERS,
    LEAST_WORDS,
    Cost,
    GroupCost,
    Interval,
    Recommendation,
    Recommended,
    Trial,
)


def headline(result: Recommendation) -> str:
    metric, public = result.metric, result.wer_public
    sentences = list(_choice(result) if result.recipes else _why_none(result))
    best = min((recipe.wer for recipe in result.recipes.values()), default=result.wer_untrained)
    if public is not None and public <= best:
        advice = "Collect nothing" if result.has_enough_speech else "Perhaps collect nothing"
        sentences.insert(0, f"{advice}: public speech alone gives a {metric} of {public:.1%}.")
    sentences.append(
        f"The {metric} is {result.wer_untrained:.1%} without training, and "
        f"{result.wer_undefended:.1%} after undefended training."
    )
    return " ".join([*sentences, SYNTHETIC] if result.synthetic else sentences)


def too_little_speech(words: int, speakers: int) -> str:
    """This is said before the training, and again with the result."""
    return (
        f"The test speech is {counted(words, 'word')} of {counted(speakers, 'speaker')}, and it "
        f"takes {LEAST_WORDS:,} of {LEAST_SPEAKERS} to price a recipe. Unless a recipe gains "
        "clearly even so, the result is inconclusive: give a larger --corpus."
    )


def _shown(result: Recommendation) -> dict[str, Recommended]:
    """A recipe that serves against both servers is shown once."""
    if result.recommended_untrusted and result.recommended == result.recommended_untrusted:
        return {"recommended_untrusted": result.recommended_untrusted}
    return result.recipes


def _choice(result: Recommendation) -> Iterator[str]:
    titles = TITLES
    if _shown(result) == result.recipes:
        yield f"For {result.deployment}, the choice is whether you trust the server."
    else:
        yield f"For {result.deployment}, no better recipe was found for a server that you trust."
        titles = {name: TITLES[name] for name in _shown(result)}
    for name, title in titles.items():
        if recipe := result.recipes.get(name):
            kept = "" if recipe.share_kept is None else f", or {recipe.share_kept:.0%} of the gain"
            yield (
                f"{title}: train {recipe.trains} under {protection_of(recipe)}, for a "
                f"{result.metric} of {recipe.wer:.1%} in a small simulation{kept}."
            )
        elif result.has_enough_speech:
            yield f"{title}: no recipe was found that gains anything."
        else:
            yield f"{title}: inconclusive, as there is too little speech to show a small gain."
    yield (
        f"Each recipe proves that no yes-or-no question about one person is answered rightly more "
        f"than {0.5 + result.limit:.1%} of the time, if both answers were equally likely."
    )


def _why_none(result: Recommendation) -> Iterator[str]:
    """Only speech that can show a gain, and a training that has one, speak against a recipe."""
    deployment, bound = result.deployment, f"{0.5 + result.limit:.1%}"
    is_conclusive = result.has_enough_speech and result.undefended.is_clear
    if is_conclusive:
        yield f"For {deployment}, no recipe that proves a bound of {bound} is worth training with."
    else:
        yield f"For {deployment}, this run is inconclusive: no recipe showed a clear gain."
    if not result.has_enough_speech:
        speech = counted(result.test_words, unit(result.metric))
        yield f"Too little speech was tested: {speech} of {result.test_speakers} speakers."
    if not result.undefended.is_clear:
        yield "On this speech, even undefended training gains nothing clear."
    if smallest := result.smallest_deployment:
        yield f"The smallest deployment that was tried and has one is {smallest}."
        yield "Run this again for it, to confirm that on the test speakers."
    elif is_conclusive:
        yield f"Nor was one found up to {result.curve[-1].deployment}."


def page(result: Recommendation) -> Page:
    recipes, deployment = _shown(result), result.deployment
    sections = [choice_section(recipes), proof_section(recipes, deployment)] if recipes else []
    sections.append(_cost(result))
    sections += [recipe_section(name, recipe, deployment) for name, recipe in recipes.items()]
    sections += [trial_section(recipes, result.config)] if recipes else []
    sections += [_curve(result), _method(result), _tried(result)]
    sections.append(Section("Reproduce it", code=result.command))
    return Page(f"fedasr recommendation: {result.config['model']}", result.headline, sections)


def _cost(result: Recommendation) -> Section:
    metric, recipes = result.metric, _shown(result)
    models: dict[str, Cost] = {"undefended, all weights": result.undefended}
    for name, recipe in recipes.items():
        models[title := TITLES[name].lower()] = recipe
        if len(recipe.repeats) > 1:
            models |= {f"{title}, seed {n}": cost for n, cost in enumerate(recipe.repeats, 1)}
    rows: list[list[Cell]] = [["no training", _percent(result.wer_untrained), "", ""]]
    if result.wer_public is not None:
        gain = _percent(result.wer_untrained - result.wer_public)
        rows.append(["public speech alone", _percent(result.wer_public), gain, ""])
    rows += [
        [
            name,
            _percent(cost.wer, cost.wer_ci95),
            _percent(cost.gain, cost.gain_ci95),
            _percent(cost.gain_without_runaways, cost.gain_without_runaways_ci95),
        ]
        for name, cost in models.items()
    ]
    tables = {"cost": Table(["Training", metric, "Gain", "Gain without runaways"], rows)}
    if any(recipe.groups for recipe in recipes.values()):
        tables["cost-by-group"] = _groups(recipes)
    return Section(
        "What it costs",
        f"In percent, on {result.test_words:,} {unit(metric)}s of "
        f"{result.test_speakers} test speakers, with 95% intervals over speakers. A runaway is a "
        "decoding with more errors than words. A real fleet has far more speech than this "
        "simulation. That helps undefended training the most, so expect a recipe to keep a smaller "
        "share of the gain.",
        tables=tables,
        points=[*_kept(recipes), *result.warnings],
        in_terminal=True,
    )


def _kept(recipes: Mapping[str, Recommended]) -> Iterator[str]:
    for name, recipe in recipes.items():
        if recipe.share_kept is not None and (interval := recipe.share_kept_ci95):
            calm = recipe.share_kept_without_runaways
            yield (
                f"{TITLES[name]}, the recipe keeps {recipe.share_kept:.0%} of the undefended gain "
                f"({interval[0]:.0%} to {interval[1]:.0%})"
                + ("." if calm is None else f", and {calm:.0%} without runaways.")
            )


def _groups(recipes: Mapping[str, Recommended]) -> Table:
    def row(name: str, group: GroupCost) -> list[Cell]:
        costs = (recipe.groups[name].recommended for recipe in recipes.values())
        gains = (_percent(cost.gain, cost.gain_ci95) for cost in costs)
        return [name, group.speakers, *map(_percent, (group.untrained, group.undefended)), *gains]

    header = ["Group", "Speakers", "No training", "Undefended"]
    header += [f"Gain {TITLES[name].lower()}" for name in recipes]
    groups = next(iter(recipes.values())).groups
    return Table(header, [row(*each) for each in groups.items()], "By group of speakers")


def _curve(result: Recommendation) -> Section:
    untrained = result.validation_untrained
    points = [
        (t.deployment.per_round, t.cost.wer, *(untrained - g for g in t.cost.gain_ci95[::-1]))
        for t in result.curve
    ]
    levels = {"no training": untrained, "undefended": result.validation_undefended}
    title, marked = f"{result.metric} against devices a round", result.deployment.per_round
    return Section(
        "In other deployments",
        "For a server that follows the protocol, from the small simulation on the validation "
        "speakers. The fleet changes in step with the round. "
        "Bars are 95% intervals of the difference from no training.",
        [figures.cost_curve("cost-by-size", title, points, levels, marked, result.metric)],  # type: ignore[arg-type]
    )


def _method(result: Recommendation) -> Section:
    (small, large), deployment = result.check, result.deployment
    rounds = counted(result.simulated_rounds, "round")
    points = [
        f"Measured: {rounds} of {counted(large.clients, 'client')}, with and without the defense. "
        "A recipe with larger turns trained on at most as many utterances, in fewer updates. "
        "The recipes and the rates were chosen on validation speakers alone.",
        f"Extrapolated: that this stands for {deployment}. The simulated means got as much noise, "
        "over all rounds, as the deployment's would. That assumes that only the total noise and "
        "the sum of the server's rates matter, and that your devices' speech is like this corpus.",
        "Not measured: what the deployment's larger amount of speech adds. It should help "
        "undefended training more, so the share that is kept may be lower.",
    ]
    if small.clients < large.clients:
        points.append(
            f"Checked: under the same noise, the validation gain was "
            f"{_percent(small.cost.gain, small.cost.gain_ci95)} points with "
            f"{counted(small.clients, 'client')} a round, and "
            f"{_percent(large.cost.gain, large.cost.gain_ci95)} with {large.clients}. Those are "
            "other speakers, and their runaways are capped, so the test gain can be larger."
        )
    return Section("What is measured, and what is extrapolated", points=points)


def _tried(result: Recommendation) -> Section:
    def row(trial: Trial) -> list[Cell]:
        rule, cost = f"{trial.server.optimizer} at {trial.server.rate:g}", trial.cost
        gain = _percent(cost.gain, cost.gain_ci95)
        defense = in_words(trial.defense)
        return [trial.trains, defense, trial.utterances or "", rule, _percent(cost.wer), gain]

    header = ["Trained", "Defense", "Utterances a turn", "Server", result.metric, "Gain"]
    alone = "Secure aggregation alone costs nothing, and proves nothing."
    if sums := result.secure_aggregation_alone:
        alone += (
            f" Over a device's {counted(result.deployment.updates, 'round')}, a server that holds "
            f"two recordings tells which of them the device keeps training on {sums.recording:.0%} "
            "of the time."
        )
        if sums.speaker is not None:
            alone += f" With only other speech of the two speakers, it is right {sums.speaker:.0%}."
        alone += f" That is extrapolated from the updates of {sums.speakers} speakers."
    return Section(
        "What else was tried",
        "In percent, from the small simulation, on the validation speakers. There, no utterance "
        "counts for more errors than it has words.",
        tables={"trials": Table(header, list(map(row, result.trials)))},
        points=[alone],
    )


def _percent(value: float, interval: Interval | None = None) -> str:
    within = f" ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})" if interval else ""
    return f"{100 * value:.1f}{within}"
