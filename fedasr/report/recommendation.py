"""The page of a recommendation: the choice between its recipes, and what each costs."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedasr.errors import counted
from fedasr.options.base import command_line
from fedasr.report import figures
from fedasr.report.page import Detail, Page, Section
from fedasr.report.recipes import TITLES, how_to_run, overhead_section, proof, trust
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import SYNTHETIC, in_words, unit
from fedasr.results.recommendation import Cost, Interval, Recommendation, Recommended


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


def _shown(result: Recommendation) -> dict[str, Recommended]:
    """A recipe that serves against both servers is shown once."""
    if result.recommended_untrusted and result.recommended == result.recommended_untrusted:
        return {"recommended_untrusted": result.recommended_untrusted}
    return result.recipes


def _choice(result: Recommendation) -> Iterator[str]:
    titles = TITLES
    if _shown(result) == result.recipes:
        yield f"For {result.deployment}, there are two ways to protect the speakers."
    else:
        yield f"For {result.deployment}, secure aggregation gave no better recipe than local DP."
        titles = {name: TITLES[name] for name in _shown(result)}
    for name, title in titles.items():
        if recipe := result.recipes.get(name):
            kept = "" if recipe.share_kept is None else f", or {recipe.share_kept:.0%} of the gain"
            yield (
                f"{title}: train {recipe.trains}, for a {result.metric} of {recipe.wer:.1%} in a "
                f"small simulation{kept}."
            )
        elif result.has_enough_speech:
            yield f"{title}: no recipe was found that gains anything."
        else:
            yield f"{title}: inconclusive, as there is too little speech to show a small gain."
    yield (
        "Each recipe gives user-level differential privacy: no attack on a balanced binary "
        f"attribute can exceed {0.5 + result.limit:.1%} accuracy."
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
    sections = [trust(recipes), proof(recipes, deployment)] if recipes else []
    sections += [_cost(result), *overhead_section(result, recipes)]
    sections += [how_to_run(*each, deployment) for each in recipes.items()]
    if commands := [_train_command(*each, result.config) for each in recipes.items()]:
        text = (
            "These commands run each recipe through Flower, with its full guarantee. Two devices "
            "cannot average the noise out, so they show that it runs, and not what it gains."
        )
        sections.append(Detail("Try the recipes", text, code="\n\n".join(commands)))
    sections += [_curve(result), _method(result), _tried(result)]
    sections.append(Detail("Reproduce it", code=result.command))
    return Page(f"fedasr recommendation: {result.config['model']}", result.headline, sections)


def _cost(result: Recommendation) -> Section:
    metric, recipes = result.metric, _shown(result)
    models: dict[str, Cost] = {"Undefended, all weights": result.undefended}
    for name, recipe in recipes.items():
        models[title := TITLES[name]] = recipe
        if len(recipe.repeats) > 1:
            models |= {f"{title}, seed {n}": cost for n, cost in enumerate(recipe.repeats, 1)}
    rows = [["No training", _percent(result.wer_untrained), "", ""]]
    if result.wer_public is not None:
        gain = _percent(result.wer_untrained - result.wer_public)
        rows.append(["Public speech alone", _percent(result.wer_public), gain, ""])
    for name, cost in models.items():
        calm = _percent(cost.gain_without_runaways, cost.gain_without_runaways_ci95)
        rows.append([name, _percent(cost.wer, cost.wer_ci95), _gain(cost), calm])
    tables = {"cost": Table(["Training", metric, "Gain", "Gain without loops"], rows)}
    if any(recipe.groups for recipe in recipes.values()):
        tables["cost-by-group"] = _groups(recipes)
    text = (
        f"In percent, on {result.test_words:,} {unit(metric)}s of {result.test_speakers} test "
        "speakers, with 95% intervals over speakers. A decoding loop gives more errors than there "
        "are words. A real fleet has far more speech than this simulation. That helps undefended "
        "training the most, so expect a recipe to keep a smaller share of the gain."
    )
    return Section("What it costs", text, tables=tables, points=[*_kept(recipes), *result.warnings])


def _kept(recipes: Mapping[str, Recommended]) -> Iterator[str]:
    for name, recipe in recipes.items():
        if recipe.share_kept is not None and (interval := recipe.share_kept_ci95):
            calm = recipe.share_kept_without_runaways
            yield (
                f"{TITLES[name]}, the recipe keeps {recipe.share_kept:.0%} of the undefended gain "
                f"({interval[0]:.0%} to {interval[1]:.0%})"
                + ("." if calm is None else f", and {calm:.0%} without decoding loops.")
            )


def _groups(recipes: Mapping[str, Recommended]) -> Table:
    header = ["Group", "Speakers", "No training", "Undefended"]
    header += [f"{TITLES[name]}: gain" for name in recipes]
    rows: list[list[Cell]] = []
    for name, group in next(iter(recipes.values())).groups.items():
        rates = _percent(group.untrained), _percent(group.undefended)
        gains = (_gain(recipe.groups[name].recommended) for recipe in recipes.values())
        rows.append([name, group.speakers, *rates, *gains])
    return Table(header, rows, "By group of speakers")


def _curve(result: Recommendation) -> Section:
    untrained = result.validation_untrained
    points = [
        (t.deployment.per_round, t.cost.wer, *(untrained - g for g in t.cost.gain_ci95[::-1]))
        for t in result.curve
    ]
    levels = {"no training": untrained, "undefended": result.validation_undefended}
    return Detail(
        "In other deployments",
        "With secure aggregation, from the small simulation on the validation "
        "speakers. The fleet changes in step with the round. Bars are 95% intervals of the "
        "difference from no training.",
        [figures.cost_curve(points, levels, result.deployment.per_round, result.metric)],
    )


def _method(result: Recommendation) -> Section:
    (small, large), deployment = result.check, result.deployment
    rounds = counted(result.simulated_rounds, "round")
    points = [
        f"Measured: {rounds} of {counted(large.clients, 'client')}, with and without the defense. "
        "A recipe with more utterances in each update trained on no more speech, in fewer updates. "
        "The recipes and the rates were chosen on validation speakers alone.",
        f"Extrapolated: that this stands for {deployment}. The simulated means got as much noise, "
        "over all rounds, as the deployment's would. That assumes that only the total noise and "
        "the sum of the server's rates matter, and that your devices' speech is like this corpus.",
    ]
    if small.clients < large.clients:
        points.append(
            f"Checked: under the same noise, the validation gain was {_gain(small.cost)} points "
            f"with {counted(small.clients, 'client')} a round, and {_gain(large.cost)} with "
            f"{large.clients}. Those are other speakers, and decoding loops are capped, so the "
            "test gain can be larger."
        )
    return Detail("What is measured, and what is extrapolated", points=points)


def _tried(result: Recommendation) -> Section:
    rows = []
    for trial in result.trials:
        rule, cost = f"{trial.server.optimizer} at {trial.server.rate:g}", trial.cost
        tried = trial.trains, in_words(trial.defense), trial.utterances or "", rule
        rows.append((*tried, _percent(cost.wer), _gain(cost)))
    header = ["Trained", "Defense", "Utterances an update", "Server", result.metric, "Gain"]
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
    text = (
        "In percent, from the small simulation, on the validation speakers. There, no utterance "
        "counts for more errors than it has words."
    )
    return Detail("What else was tried", text, [], {"trials": Table(header, rows)}, [alone])


def _gain(cost: Cost) -> str:
    return _percent(cost.gain, cost.gain_ci95)


def _percent(value: float, interval: Interval | None = None) -> str:
    within = f" ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})" if interval else ""
    return f"{100 * value:.1f}{within}"


def _train_command(name: str, recipe: Recommended, config: Mapping[str, Any]) -> str:
    given = ("corpus", "columns", "model", "language")
    options = {key: config[key] for key in given if config.get(key)} | {
        "defense": recipe.spec,
        "optimizer": recipe.client.optimizer,
        "lr": recipe.client.lr,
        "utterances": recipe.client.steps,
        "server_rate": recipe.server.rate,
        "server_decay": True,
        "rounds": min(recipe.updates_per_device, 2),
        "per_round": 2,
        "attribute": "none",
        "test_utterances": 8,
        "out": f"{config['out']}-{name.replace('_', '-')}",
    }
    return command_line(["fedasr", "train"], options.items())
