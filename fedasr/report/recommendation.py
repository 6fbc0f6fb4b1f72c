"""The page to sign: a recipe, what it proves, what it costs, and how to turn it on."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedasr.defenses.after_training import LEVELS
from fedasr.defenses.deployment import Deployment
from fedasr.errors import counted
from fedasr.options.base import command_line
from fedasr.report import figures
from fedasr.report.page import Detail, Page, Section
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import NO_BOUND, SYNTHETIC, app_lines, in_words, rate, unit
from fedasr.results.recommendation import Cost, Interval, Recommendation, Recommended

TITLES = {
    "recommended": "If the server follows the protocol",
    "recommended_untrusted": "Whatever the server does",
}
_SENTENCES = 100
_HOW_ATTACKED = (
    "Both servers get the strongest attack of fedasr audit, the ceiling: they know two recordings "
    "and all other devices' speech, and say which of the two a device has trained on.",
    "The holder of the model gets the attack of fedasr train, which asks whether a speaker took "
    "part. Its AUC is 0.50 for guessing. That is another scale than the share of right answers, "
    "and rests on few speakers, so read it with its 95% interval.",
)
_NOT_COVERED = [
    "who took part, when a reply came, and whatever you let pass with the mod's allow=.",
    "a person with several devices, and any training that does not go through the ledger.",
    "what the model learns of people in general, and what a server knew beforehand. The bound is "
    "on guesses, and sets no floor under the error rate of a text that is read.",
    "the speech on which the recipes, their rates and their clipping norms were chosen.",
]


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
        yield f"For {result.deployment}, the choice is whether you trust the server."
    else:
        yield f"For {result.deployment}, no better recipe was found for a server that you trust."
        titles = {name: TITLES[name] for name in _shown(result)}
    for name, title in titles.items():
        if recipe := result.recipes.get(name):
            kept = "" if recipe.share_kept is None else f", or {recipe.share_kept:.0%} of the gain"
            yield (
                f"{title}: train {recipe.trains} under {_protection(recipe)}, for a "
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
    sections = [_trust(recipes), _proof(recipes, deployment)] if recipes else []
    sections += [_cost(result), *(_recipe(*each, deployment) for each in recipes.items())]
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
    models: dict[str, Cost] = {"undefended, all weights": result.undefended}
    for name, recipe in recipes.items():
        models[title := TITLES[name].lower()] = recipe
        if len(recipe.repeats) > 1:
            models |= {f"{title}, seed {n}": cost for n, cost in enumerate(recipe.repeats, 1)}
    rows = [["no training", _percent(result.wer_untrained), "", ""]]
    if result.wer_public is not None:
        gain = _percent(result.wer_untrained - result.wer_public)
        rows.append(["public speech alone", _percent(result.wer_public), gain, ""])
    for name, cost in models.items():
        calm = _percent(cost.gain_without_runaways, cost.gain_without_runaways_ci95)
        rows.append([name, _percent(cost.wer, cost.wer_ci95), _gain(cost), calm])
    tables = {"cost": Table(["Training", metric, "Gain", "Gain without runaways"], rows)}
    if any(recipe.groups for recipe in recipes.values()):
        tables["cost-by-group"] = _groups(recipes)
    text = (
        f"In percent, on {result.test_words:,} {unit(metric)}s of {result.test_speakers} test "
        "speakers, with 95% intervals over speakers. A runaway is a decoding with more errors than "
        "words. A real fleet has far more speech than this simulation. That helps undefended "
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
                + ("." if calm is None else f", and {calm:.0%} without runaways.")
            )


def _groups(recipes: Mapping[str, Recommended]) -> Table:
    header = ["Group", "Speakers", "No training", "Undefended"]
    header += [f"Gain {TITLES[name].lower()}" for name in recipes]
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
        "For a server that follows the protocol, from the small simulation on the validation "
        "speakers. The fleet changes in step with the round. Bars are 95% intervals of the "
        "difference from no training.",
        [figures.cost_curve(points, levels, result.deployment.per_round, result.metric)],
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
            f"Checked: under the same noise, the validation gain was {_gain(small.cost)} points "
            f"with {counted(small.clients, 'client')} a round, and {_gain(large.cost)} with "
            f"{large.clients}. Those are other speakers, and their runaways are capped, so the "
            "test gain can be larger."
        )
    return Detail("What is measured, and what is extrapolated", points=points)


def _tried(result: Recommendation) -> Section:
    rows = []
    for trial in result.trials:
        rule, cost = f"{trial.server.optimizer} at {trial.server.rate:g}", trial.cost
        tried = trial.trains, in_words(trial.defense), trial.utterances or "", rule
        rows.append((*tried, _percent(cost.wer), _gain(cost)))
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


def _protection(recipe: Recommended) -> str:
    return "secure aggregation with distributed DP" if recipe.cohort > 1 else "local DP"


def _trust(recipes: Mapping[str, Recommended]) -> Section:
    return Section(
        "Whom do you trust?",
        "A secure sum lets the devices share the noise, which costs the model less. But a server "
        "that fills a round with devices of its own takes that sum apart. Under local DP each "
        "device adds all of the noise itself, and needs no honest server, model or neighbor. The "
        "tables say how often each party can rightly answer a yes-or-no question about one person, "
        "where guessing gives 50%.",
        tables={f"trust-{name}": _trust_table(name, recipe) for name, recipe in recipes.items()},
        points=_HOW_ATTACKED if any(recipe.reached for recipe in recipes.values()) else (),
    )


def _trust_table(name: str, recipe: Recommended) -> Table:
    bounds = {
        "A server that follows the protocol": recipe.bound,
        "A server that alters the model or fakes devices": recipe.guarantee.alone().bound(0.5),
        "Whoever gets the final model from an honest server": recipe.bound,
    }
    proven = [f"{b:.1%} at most" if b < NO_BOUND else "no limit" for b in bounds.values()]
    measured = ["not measured"] * len(bounds)
    if reached := recipe.reached:
        held = f"AUC {rate(reached.membership.auc, reached.membership.ci95)}"
        measured = [f"{reached.honest:.1%}", f"{reached.cheating:.1%}", held]
    header = ["Who", "Proven, for any attack", "What our attack reached"]
    rows = list(zip(bounds, proven, measured, strict=True))
    return Table(header, rows, f"{TITLES[name]}: {_protection(recipe)}")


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


def _proof(recipes: Mapping[str, Recommended], deployment: Deployment) -> Section:
    """The recipes have one epsilon."""
    recipe = next(iter(recipes.values()))
    limits = {
        "An attribute": "A guess between two classes, such as genders, is right "
        f"{recipe.bound:.1%} of the time at most. Guessing gives 50%.",
        "Identity": "Asked whether a device is a given person's, a server errs at least "
        f"{1 - recipe.bound:.1%} of the time at the equal error rate. Guessing gives 50%.",
        "What was said": f"From a list of {_SENTENCES} equally likely sentences, it picks the "
        f"right one {recipe.guarantee.bound(1 / _SENTENCES):.1%} of the time at most. Guessing "
        f"gives {1 / _SENTENCES:.0%}.",
    }
    points = [
        "Assumed: nobody resets a device's ledger, and the noise is exactly Gaussian. A device "
        "draws it from ChaCha20, but in floating point, which the proof does not allow for."
    ]
    if recipe.cohort > 1:
        colluding = f"at most {deployment.colluding:.0%}" if deployment.colluding else "none"
        points.append(
            f"Assumed for the secure sum: there are no fake devices, and {colluding} of a round's "
            "devices side with the server. Its code has had no outside review, and rounds each "
            f"value to one of {LEVELS:,} levels, which the proof does not allow for."
        )
    return Section(
        "What is proven",
        f"Epsilon {recipe.epsilon:g} at delta {recipe.delta:g}. The unit is one device, with all "
        "of its speech and all of its updates. No credit is taken for sampling, as the server "
        "picks the devices. These limits hold for every attack on the updates, tried or not.",
        tables={"bounds": Table(["Question", "Limit"], list(limits.items()))},
        points=[*points, *(f"Not covered: {text}" for text in _NOT_COVERED)],
    )


def _recipe(name: str, recipe: Recommended, asked: Deployment) -> Section:
    client, deployment = recipe.client, recipe.deployment or asked
    noise = f"noise of {recipe.noise_multiplier:.3g} times the clipping norm"
    points = [
        f"Train {recipe.trains}, {recipe.trained_weights:,} weights, for "
        f"{counted(deployment.rounds, 'round')}.",
        f"A device takes {counted(client.steps, 'step')} of SGD at rate {client.lr:g}, on one "
        f"utterance each, and clips its update. It sends "
        f"{counted(recipe.updates_per_device, 'update')} at most, and counts them itself.",
        f"Each device adds a share of the noise, so that any {recipe.cohort:,} make {noise}."
        if recipe.cohort > 1
        else f"Each device adds {noise}. A lost device holds up nobody.",
        f"The server adds the mean update times {recipe.server.rate:g} in the first round. That "
        "rate falls in a straight line toward zero.",
    ]
    # Version 0.2.0 left no margin for chance losses, and stored no deployment with its recipe.
    if recipe.cohort > 1 and recipe.deployment and deployment.dropouts:
        points.append(
            f"If each device is lost with a chance of {deployment.dropouts:.0%}, "
            f"{deployment.halted:.1%} of the rounds have fewer than {deployment.quorum:,} and are "
            "given up. They count toward the rounds and the budget, and are in the price."
        )
    specs = recipe.model_spec, recipe.mod_spec
    code = app_lines(deployment, *specs, recipe.cohort, recipe.server.rate)
    return Section(f"The recipe: {TITLES[name].lower()}", points=points, code=code)
