"""The page of a recommendation: the choice between its recipes, and what each costs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedasr.errors import counted
from fedasr.options.base import command_line
from fedasr.report import figures
from fedasr.report.page import Detail, Page, Section
from fedasr.report.recipes import TITLES, how_to_run, overhead_table, proof, trust
from fedasr.report.tables import Row, Table
from fedasr.report.wording import SYNTHETIC, in_words, percent, tested_on
from fedasr.results.recommendation import Cost, Recommendation, Recommended, Trial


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
    is_one = _shown(result) != result.recipes
    choice = "local DP is the best way found" if is_one else "there are two ways"
    yield f"For {result.deployment}, {choice} to protect the speakers."
    for name in _shown(result) if is_one else TITLES:
        title, recipe = TITLES[name], result.recipes.get(name)
        if recipe:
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
        yield f"Too little speech was tested: {tested_on(result)}."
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
    sections += [_cost(result), *(how_to_run(*each, deployment) for each in recipes.items())]
    if commands := [_train_command(*each, result.config) for each in recipes.items()]:
        text = (
            "These commands run each recipe through Flower, with its full guarantee. Two devices "
            "cannot average the noise out, so they show that it runs, and not what it gains."
        )
        sections.append(Detail("Try the recipes", text, code="\n\n".join(commands)))
    sections += [_search(result), Detail("Reproduce it", code=result.command)]
    return Page(f"fedasr recommendation: {result.config['model']}", result.headline, sections)


def _cost(result: Recommendation) -> Section:
    metric, recipes = result.metric, _shown(result)
    models: dict[str, Cost] = {"Undefended, all weights": result.undefended}
    for name, recipe in recipes.items():
        models[title := TITLES[name]] = recipe
        if len(recipe.repeats) > 1:
            models |= {f"{title}, seed {n}": cost for n, cost in enumerate(recipe.repeats, 1)}
    rows: list[Row] = [{"Training": "No training", metric: percent(result.wer_untrained)}]
    if (public := result.wer_public) is not None:
        gain = percent(result.wer_untrained - public)
        rows.append({"Training": "Public speech alone", metric: percent(public), "Gain": gain})
    for name, cost in models.items():
        row: Row = {"Training": name, metric: percent(cost.wer, cost.wer_ci95), "Gain": _gain(cost)}
        row["Without loops"] = percent(cost.gain_without_runaways, cost.gain_without_runaways_ci95)
        if isinstance(cost, Recommended) and cost.share_kept is not None:
            row["Share of the gain"] = percent(cost.share_kept, cost.share_kept_ci95 or ())
            if cost.share_kept_without_runaways is not None:
                row["Share without loops"] = percent(cost.share_kept_without_runaways)
        rows.append(row)
    text = (
        f"In percent, on {tested_on(result)}, with 95% intervals over speakers. A decoding loop "
        "gives more errors than there are words. A real fleet has far more speech than this "
        "simulation, which helps undefended training the most: expect to keep a smaller share."
    )
    costs = {TITLES[name]: recipe.overhead for name, recipe in recipes.items()}
    overhead = overhead_table({"Undefended, all weights": result.undefended_overhead, **costs})
    if overhead.rows:
        text += (
            " Times are CPU seconds on this run's machine, without training and the network, and "
            "with the most dropouts allowed. Secure aggregation sends a device five messages."
        )
    tables = {"cost": Table.of(rows), "cost-by-group": _groups(recipes), "overhead": overhead}
    return Section("What it costs", text, tables=tables, points=result.warnings)


def _groups(recipes: Mapping[str, Recommended]) -> Table:
    rows: dict[str, Row] = {}
    for name, recipe in recipes.items():
        for label, group in recipe.groups.items():
            rates = {"Untrained": percent(group.untrained), "Undefended": percent(group.undefended)}
            row = rows.setdefault(label, {"Group": label, "Speakers": group.speakers, **rates})
            row[f"{TITLES[name]}: gain"] = _gain(group.recommended)
    return Table.of(list(rows.values()), "By group of speakers")


def _search(result: Recommendation) -> Section:
    metric, untrained = result.metric, result.validation_untrained
    curve = sorted(result.curve, key=lambda trial: trial.deployment.per_round)
    series = {"with the recipe": {f"{t.deployment.per_round:,}": t.cost.wer for t in curve}}
    levels = {"no training": untrained, "undefended": result.validation_undefended}
    title, axis = f"{metric} in other deployments", "Devices a round"
    figure = figures.lines("cost-by-size", title, series, levels, axis, metric)
    tables = {
        "deployments": _trials(curve, metric, "Other deployments, with fleets in proportion"),
        "check": _trials(result.check, metric, "A check: the same noise in two simulations"),
        "trials": _trials(result.trials, metric, "Other recipes"),
    }
    rounds, clients = counted(result.simulated_rounds, "round"), result.check[-1].clients
    text = (
        f"Measured: {rounds} of {counted(clients, 'client')}, with and without the defense. Larger "
        f"updates are fewer, on no more speech. Extrapolated to {result.deployment}: "
        "the simulated means got the same noise over all rounds. That assumes that only the "
        "total noise and the sum of the server's rates matter, and that your devices' speech is "
        "like this corpus. Validation speakers alone chose the recipes and rates. Their figures "
        "are below, in percent, with decoding loops capped, so the test gain can be larger."
    )
    alone = "Secure aggregation alone costs nothing, and proves nothing."
    if sums := result.secure_aggregation_alone:
        alone += f" Extrapolated from {sums.speakers} speakers, a server tells two recordings apart"
        speakers = "" if sums.speaker is None else f", and two speakers with {sums.speaker:.0%}"
        alone += f" with {sums.recording:.0%} accuracy{speakers}."
    return Detail("What was measured, and what else was tried", text, [figure], tables, [alone])


def _trials(trials: Sequence[Trial], metric: str, caption: str) -> Table:
    rows = []
    for t in trials:
        tried = t.deployment.per_round, t.clients, t.trains, in_words(t.defense), t.utterances or ""
        rule = f"{t.server.optimizer} at {t.server.rate:g}"
        rows.append((*tried, rule, percent(t.cost.wer), _gain(t.cost)))
    header = ["Devices a round", "Simulated", "Trained", "Defense", "Utterances an update"]
    return Table([*header, "Server", metric, "Gain"], rows, caption)


def _gain(cost: Cost) -> str:
    return percent(cost.gain, cost.gain_ci95)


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
