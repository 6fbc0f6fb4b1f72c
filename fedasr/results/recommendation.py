"""The page to sign: a recipe, what it proves, what it costs, and how to turn it on."""

from collections.abc import Iterator
from typing import Any, Literal

from fedasr.defenses.deployment import Deployment
from fedasr.defenses.guarantee import Guarantee
from fedasr.defenses.privacy import LEVELS
from fedasr.errors import counted
from fedasr.report import figures
from fedasr.report.page import Page, Section
from fedasr.report.report import Measurement, Report, ends
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import unit
from fedasr.results.app_lines import app_lines
from fedasr.results.recipes import Cost, Interval, Recommended, SumsAlone, Trial

_SENTENCES = 100
_NOT_COVERED = [
    "Who took part, when a reply came, and whatever you let pass with the mod's allow=.",
    "A server that can fake devices. With enough of its own in a round, it takes the sum apart.",
    "A person with several devices, and a device that takes part in another training.",
    "What the model learns of people in general, and what a server knew beforehand. The bound is "
    "on guesses, and sets no floor under the error rate of a text that is read.",
    "The speech that this recipe was chosen on.",
]
_EXACT = (
    "The noise is exactly Gaussian. A device draws it from ChaCha20, but in floating point, which "
    "the proof does not allow for."
)


class Recommendation(Report):
    kind: Literal["recommendation"] = "recommendation"
    headline: str
    limit: float
    deployment: Deployment
    metric: str
    """WER, or CER where each `wer` counts characters."""
    wer_untrained: float
    wer_undefended: float
    undefended: Cost
    recommended: Recommended | None
    smallest_deployment: Deployment | None
    """Where nothing is recommended: the smallest that was tried and has a clear gain."""
    trials: list[Trial]
    curve: list[Trial]
    """The best kind of recipe, in smaller and larger deployments."""
    check: list[Trial]
    """The same recipe as it was searched, and in a larger simulation."""
    simulated_rounds: int
    validation_untrained: float
    validation_undefended: float
    """The levels against which to read the curve."""
    secure_aggregation_alone: SumsAlone | None
    test_speakers: int
    test_words: int
    warnings: list[str]
    config: dict[str, Any]
    command: str

    def page(self) -> Page:
        return _page(self)

    def measurements(self) -> Iterator[Measurement]:
        def row(training: str, cost: Cost) -> Measurement:
            numbers = {"wer": cost.wer, "gain": cost.gain}
            details = ends("wer_ci95", cost.wer_ci95) | ends("gain_ci95", cost.gain_ci95)
            return Measurement({"training": training}, numbers, details)

        yield Measurement({"training": "none"}, {"wer": self.wer_untrained})
        yield row("undefended", self.undefended)
        if recipe := self.recommended:
            cost = row("recommended", recipe)
            numbers = {**cost.figures, "share_kept": recipe.share_kept, "bound": recipe.bound}
            details = {**cost.details, "epsilon": recipe.epsilon, "spec": recipe.spec}
            yield Measurement(cost.names, numbers, details)


def headline(result: Recommendation) -> str:
    deployment, metric, bound = result.deployment, result.metric, f"{0.5 + result.limit:.1%}"
    levels = f"{result.wer_undefended:.1%} undefended and {result.wer_untrained:.1%} untrained"
    if recipe := result.recommended:
        way = "secure aggregation and distributed DP" if recipe.secagg else "local DP"
        share = recipe.share_kept
        kept = "" if share is None else f", which keeps {share:.0%} of the gain"
        return (
            f"For {deployment}: train {recipe.trains}, under {way}. On the stated assumptions, no "
            f"attack is then right more than {recipe.bound:.1%} of the time in a choice between "
            f"two. A small simulation with that noise has a {metric} of {recipe.wer:.1%}{kept}: it "
            f"is {levels}."
        )
    none = f"For {deployment}, no recipe that proves a bound of {bound} is worth training with."
    if smallest := result.smallest_deployment:
        return (
            f"{none} The smallest deployment that was tried and has one is {smallest}. Run this "
            "again for it, to confirm that on the test speakers."
        )
    if not result.undefended.is_clear:
        return (
            f"{none} Nor would a larger deployment help: even undefended training gains nothing "
            f"clear on this speech ({metric} {levels})."
        )
    return f"{none} Nor was one found up to {result.curve[-1].deployment}."


def _page(result: Recommendation) -> Page:
    recipe = result.recommended
    sections = [_recipe(result, recipe), _proof(result, recipe)] if recipe else []
    sections += [_cost(result), _curve(result), _method(result)]
    if recipe:
        sections.append(_lines(result.deployment, recipe))
    sections += [_tried(result), Section("Reproduce it", code=result.command)]
    return Page(f"fedasr recommendation: {result.config['model']}", result.headline, sections)


def _recipe(result: Recommendation, recipe: Recommended) -> Section:
    client, deployment = recipe.client, result.deployment
    sharing = "All of it is added on the device."
    if recipe.secagg:
        sharing = f"Each device adds a share, so that any {deployment.cohort:,} add enough."
    points = [
        f"Train {recipe.trains}: {recipe.trained_weights:,} weights.",
        f"A device takes {counted(client.steps, 'step')} of SGD at rate {client.lr:g}, on one "
        f"utterance each, and clips its update. It sends "
        f"{counted(recipe.updates_per_device, 'update')} at most, and counts them itself.",
        f"Each round's sum has noise of {recipe.noise_multiplier:.3g} times the clipping norm. "
        + sharing,
        f"The server adds the mean update times {recipe.server.rate:g} in the first round. That "
        "rate falls in a straight line toward zero.",
    ]
    return Section("The recipe", points=points, in_terminal=True)


def _proof(result: Recommendation, recipe: Recommended) -> Section:
    terms = Guarantee(
        epsilon=recipe.epsilon,
        delta=recipe.delta,
        updates=recipe.updates_per_device,
        cohort=result.deployment.cohort,
        assumes=[],
    )
    rows: list[list[Cell]] = [
        [
            "An attribute",
            f"A guess between two classes, such as genders, is right {recipe.bound:.1%} of the "
            "time at most. Guessing gives 50%.",
        ],
        [
            "Identity",
            f"Asked whether a device is a given person's, a server errs at least "
            f"{1 - recipe.bound:.1%} of the time at the equal error rate. Guessing gives 50%.",
        ],
        [
            "What was said",
            f"From a list of {_SENTENCES} equally likely sentences, it picks the right one "
            f"{terms.bound(1 / _SENTENCES):.1%} of the time at most. Guessing gives "
            f"{1 / _SENTENCES:.0%}.",
        ],
    ]
    return Section(
        "What is proven",
        f"Epsilon {recipe.epsilon:g} at delta {recipe.delta:g}. The unit is one device, with all "
        "of its speech and all of its updates. No credit is taken for sampling, as the server "
        "picks the devices. These limits hold for every attack on the updates, tried or not.",
        tables={"bounds": Table(["Question", "Limit"], rows)},
        points=[
            *(f"Assumed: {text}" for text in _assumed(result.deployment, recipe)),
            *(f"Not covered: {text[0].lower()}{text[1:]}" for text in _NOT_COVERED),
        ],
        in_terminal=True,
    )


def _assumed(deployment: Deployment, recipe: Recommended) -> Iterator[str]:
    yield "the server follows the protocol, and nobody resets a device's ledger."
    if recipe.secagg:
        yield (
            f"in a round, {_at_most(deployment.dropouts)} of the devices drop out, and "
            f"{_at_most(deployment.colluding)} collude with the server; both are options. With "
            "more dropouts the round is given up, which costs no budget unless it was nearly done."
        )
        yield (
            "secure aggregation shows only the sum. Its code has had no outside review, and rounds "
            f"each value to one of {LEVELS:,} levels, which the proof does not allow for."
        )
    yield _EXACT[0].lower() + _EXACT[1:]


def _at_most(share: float) -> str:
    return f"at most {100 * share:g}%" if share else "none"


def _cost(result: Recommendation) -> Section:
    metric, recipe = result.metric, result.recommended
    models: dict[str, Cost] = {"undefended, all weights": result.undefended}
    if recipe:
        models["recommended"] = recipe
        if len(recipe.repeats) > 1:
            models |= {f"its seed {n}": cost for n, cost in enumerate(recipe.repeats, start=1)}
    rows: list[list[Cell]] = [["no training", _percent(result.wer_untrained), "", ""]]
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
    if recipe and recipe.groups:
        tables["cost-by-group"] = _groups(recipe)
    return Section(
        "What it costs",
        f"In percent, on {result.test_words:,} {unit(metric)}s of "
        f"{result.test_speakers} test speakers, with 95% intervals over speakers. A runaway is a "
        "decoding with more errors than words.",
        tables=tables,
        points=[*(_kept(recipe) if recipe else ()), *result.warnings],
        in_terminal=True,
    )


def _kept(recipe: Recommended) -> Iterator[str]:
    if recipe.share_kept is not None and (interval := recipe.share_kept_ci95):
        calm = recipe.share_kept_without_runaways
        yield (
            f"It keeps {recipe.share_kept:.0%} of the undefended gain ({interval[0]:.0%} to "
            f"{interval[1]:.0%})" + ("." if calm is None else f", and {calm:.0%} without runaways.")
        )


def _groups(recipe: Recommended) -> Table:
    return Table(
        ["Group", "Speakers", "No training", "Undefended", "Recommended", "Its gain"],
        [
            [
                name,
                group.speakers,
                *map(_percent, (group.untrained, group.undefended, group.recommended.wer)),
                _percent(group.recommended.gain, group.recommended.gain_ci95),
            ]
            for name, group in recipe.groups.items()
        ],
    )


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
        "From the small simulation, on the validation speakers. The fleet changes in step with the "
        "round. Bars are 95% intervals of the difference from no training.",
        [figures.cost_curve("cost-by-size", title, points, levels, marked, result.metric)],  # type: ignore[arg-type]
    )


def _method(result: Recommendation) -> Section:
    (small, large), deployment = result.check, result.deployment
    rounds = counted(result.simulated_rounds, "round")
    points = [
        f"Measured: {rounds} of {counted(large.clients, 'client')}, with and without the defense. "
        "The recipe and the rates were chosen on validation speakers alone.",
        f"Extrapolated: that this stands for {deployment}. The simulated means got as much noise, "
        "over all rounds, as the deployment's would. That assumes that only the total noise and "
        "the sum of the server's rates matter, and that your devices' speech is like this corpus.",
        "Not measured: what the deployment's larger amount of speech adds. It should help "
        "undefended training more, so the share that is kept may be lower.",
    ]
    if small.clients < large.clients:
        points.append(
            f"Checked: under the same noise, the validation gain was "
            f"{_percent(small.cost.gain, small.cost.gain_ci95)} points with {small.clients} a "
            f"round, and {_percent(large.cost.gain, large.cost.gain_ci95)} with {large.clients}."
        )
    return Section("What is measured, and what is extrapolated", points=points)


def _lines(deployment: Deployment, recipe: Recommended) -> Section:
    text = (
        f"Each device trains by SGD at rate {recipe.client.lr:g}. docs/examples/private_app in "
        "fedasr's source is a whole app that runs this result."
    )
    code = app_lines(deployment, recipe.model_spec, recipe.mod_spec, recipe.server.rate)
    return Section("The lines for a Flower app", text, code=code)


def _tried(result: Recommendation) -> Section:
    def row(trial: Trial) -> list[Cell]:
        rule, cost = f"{trial.server.optimizer} at {trial.server.rate:g}", trial.cost
        gain = _percent(cost.gain, cost.gain_ci95)
        return [trial.trains, trial.defense, rule, _percent(cost.wer), gain]

    header = ["Trained", "Defense", "Server", result.metric, "Gain"]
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
