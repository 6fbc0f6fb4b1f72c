"""A recipe in words: what it assumes, what it proves, and how to turn it on."""

from collections.abc import Iterator, Mapping

from fedasr.defenses.after_training import LEVELS
from fedasr.defenses.deployment import Deployment
from fedasr.defenses.grammar import Step, parse_spec
from fedasr.defenses.guarantee import ENROLLED, Guarantee
from fedasr.errors import counted
from fedasr.report.page import Section
from fedasr.report.tables import Table
from fedasr.report.wording import NO_BOUND, rate
from fedasr.results.recommendation import Overhead, Recommended

TITLES = {"recommended": "With secure aggregation", "recommended_untrusted": "With local DP"}
_SENTENCES, _REPLY_SECONDS = 100, 120
_NOT_COVERED = [
    "who took part, and whatever you let pass with the mod's allow=.",
    "when a reply came, unless the mod has reply_after=, and an error while the app loads.",
    "a person with several devices, and any training that does not go through the ledger.",
    "what the model learns of people in general, and what a server knew beforehand. The bound is "
    "on guesses, and sets no floor under the error rate of a text that is read.",
    "the speech on which the recipes, their rates and their clipping norms were chosen.",
]


def trust(recipes: Mapping[str, Recommended]) -> Section:
    return Section(
        "Whom do you trust?",
        "Secure aggregation lets the devices share the noise, which costs the model less. A server "
        "that fills a round with fake devices would undo that, unless the real ones accept only "
        "devices with a certificate. Local DP needs no honest server, authority or neighbor. The "
        "tables give each party's accuracy on a balanced binary attribute of one person (chance: "
        "50%). Our servers run the worst-case distinguishing test, and know all other devices' "
        "speech. The model's holder runs membership inference, whose AUC rests on few speakers.",
        tables={f"trust-{name}": _trust_table(name, recipe) for name, recipe in recipes.items()},
    )


def _trust_table(name: str, recipe: Recommended) -> Table:
    bounds = {
        "A server that follows the protocol": recipe.bound,
        "A server that alters the model or fakes devices": recipe.guarantee.alone().bound(0.5),
        "Whoever gets the final model from an honest server": recipe.bound,
    }
    proven = [f"{b:.1%} accuracy at most" if b < NO_BOUND else "no limit" for b in bounds.values()]
    measured = ["not measured"] * len(bounds)
    if reached := recipe.reached:
        held = f"AUC {rate(reached.membership.auc, reached.membership.ci95)}"
        measured = [f"{reached.honest:.1%}", f"{reached.cheating:.1%}", held]
    header = ["Who", "Proven, for any attack", "What our attack reached"]
    enrolled = " of enrolled devices" if recipe.guarantee.enrolled else ""
    return Table(header, list(zip(bounds, proven, measured, strict=True)), TITLES[name] + enrolled)


def assumptions(guarantee: Guarantee, deployment: Deployment) -> Iterator[str]:
    yield (
        "Assumed: each device runs code that its owner has checked, and nobody resets its ledger. "
        "The noise is taken to be exactly Gaussian, though it is drawn in floating point."
    )
    if guarantee.cohort == 1:
        return
    assumed = guarantee.among_enrolled(deployment.colluders).assumes[-2:]
    if not guarantee.enrolled:
        colluding = f"at most {deployment.colluders:,} devices of a round collude with it"
        assumed = ["the server fakes no devices", colluding]
    yield (
        f"Assumed for secure aggregation: {', and '.join(assumed)}. Taking part is not hidden. The "
        f"protocol's code has had no outside review, and rounds each value to one of {LEVELS:,} "
        "levels, which the proof does not allow for."
    )


def proof(recipes: Mapping[str, Recommended], deployment: Deployment) -> Section:
    """The recipes have one epsilon, and the first assumes the most."""
    recipe = next(iter(recipes.values()))
    limits = {
        "An attribute": "A guess between two equally likely classes, such as genders, has "
        f"{recipe.bound:.1%} accuracy at most (chance: 50%).",
        "Identity": "Speaker verification has an equal error rate of at least "
        f"{1 - recipe.bound:.1%} (chance: 50%; lower means more leakage).",
        "What was said": f"From a list of {_SENTENCES} equally likely sentences, a server picks "
        f"the right one {recipe.guarantee.bound(1 / _SENTENCES):.1%} of the time at most (chance: "
        f"{1 / _SENTENCES:.0%}).",
    }
    left_out = (f"Not covered: {text}" for text in _NOT_COVERED)
    return Section(
        "What is proven",
        f"Gaussian DP at mu {recipe.guarantee.separation:.2f}, which gives the limits below, and "
        f"epsilon {recipe.epsilon:g} at delta {recipe.delta:g}. The unit is one device, with all "
        "of its speech and all of its updates. No credit is taken for sampling, as the server "
        "picks the devices. These limits hold for every attack on the updates, tried or not.",
        tables={"bounds": Table(["Question", "Limit"], list(limits.items()))},
        points=[*assumptions(recipe.guarantee, deployment), *left_out],
    )


def overhead_table(costs: Mapping[str, Overhead | None]) -> Table:
    """Results of 0.3.0 and earlier have no such figures."""
    rows = []
    for name, cost in costs.items():
        if cost:
            megabytes = (f"{count / 1e6:,.2f} MB" for count in (cost.sent, cost.received))
            seconds = f"{cost.device_seconds:.2f} s", f"{cost.server_seconds:.1f} s"
            rows.append([name, *megabytes, *seconds])
    header = ["One round", "A device sends", "It receives", "Added on it", "Added on the server"]
    return Table(header, rows, "What a round takes")


def how_to_run(name: str, recipe: Recommended, asked: Deployment) -> Section:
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
        "rate falls linearly toward zero.",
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
    return Section(f"{TITLES[name]}: the recipe", points=points, code=code)


def app_lines(deployment: Deployment, model_spec: str, spec: str, cohort: int, rate: float) -> str:
    """`spec` defends the update, and `rate` is the server's in the first round."""
    mod = "secure_mod" if cohort > 1 else "defense_mod"
    # A recipe of 0.2.0 let its colluders count toward the cohort.
    if cohort > 1 and deployment.colluders and not parse_spec(spec).find("secure-agg"):
        spec = f"{Step.of('secure-agg', cohort=cohort + deployment.colluders)}+{spec}"
    needs = "fedasr ledger and fedasr enroll" if ENROLLED in spec else "fedasr ledger"
    sizes = f"per_round={deployment.per_round}, rounds={deployment.rounds}"
    lines = [
        "# On the server and on each device. Send only the trainable parameters.",
        f"fedasr.defend_model(model, {model_spec!r})" if model_spec else None,
        f"SPEC = {spec!r}",
        "",
        f"# On each device, after {needs}. Your app must return weights.",
        "# Set reply_after to more seconds than the slowest device needs to train.",
        f"app = fedasr.{mod}(SPEC, network=model, reply_after={_REPLY_SECONDS}).wrap(app)",
        "",
        "# On the server.",
        f"strategy = fedasr.RoundRobinFedAvg({sizes}, rate={rate:g})",
        "strategy = fedasr.SecureAggregation(strategy, SPEC)" if cohort > 1 else None,
    ]
    return "\n".join(line for line in lines if line is not None)
