"""What a recommendation says of its recipes: whom each trusts, what it proves, and its lines."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from fedasr.defenses.deployment import Deployment
from fedasr.defenses.grammar import Step, parse_spec
from fedasr.defenses.privacy import LEVELS
from fedasr.errors import counted
from fedasr.options.base import command_line
from fedasr.report.page import Section
from fedasr.report.tables import Table
from fedasr.report.wording import NO_BOUND, rate
from fedasr.results.recommendation import Recommended

TITLES = {
    "recommended": "If the server follows the protocol",
    "recommended_untrusted": "Whatever the server does",
}

_SENTENCES = 100
_PARTIES = (
    "A server that follows the protocol",
    "A server that alters the model or fakes devices",
    "Whoever gets the final model from an honest server",
)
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


def protection_of(recipe: Recommended) -> str:
    return "secure aggregation with distributed DP" if recipe.cohort > 1 else "local DP"


def choice_section(recipes: Mapping[str, Recommended]) -> Section:
    return Section(
        "Whom do you trust?",
        "A secure sum lets the devices share the noise, which costs the model less. But a server "
        "that fills a round with devices of its own takes that sum apart. Under local DP each "
        "device adds all of the noise itself, and needs no honest server, model or neighbor. The "
        "tables say how often each party can rightly answer a yes-or-no question about one person, "
        "where guessing gives 50%.",
        tables={f"trust-{name}": _trust_table(name, recipe) for name, recipe in recipes.items()},
        points=_HOW_ATTACKED if any(recipe.reached for recipe in recipes.values()) else (),
        in_terminal=True,
    )


def _trust_table(name: str, recipe: Recommended) -> Table:
    bounds = recipe.bound, recipe.guarantee.alone().bound(0.5), recipe.bound
    proven = [f"{b:.1%} at most" if b < NO_BOUND else "no limit" for b in bounds]
    measured = ["not measured"] * len(_PARTIES)
    if reached := recipe.reached:
        held = f"AUC {rate(reached.membership.auc, reached.membership.ci95)}"
        measured = [f"{reached.honest:.1%}", f"{reached.cheating:.1%}", held]
    return Table(
        ["Who", "Proven, for any attack", "What our attack reached"],
        list(zip(_PARTIES, proven, measured, strict=True)),
        f"{TITLES[name]}: {protection_of(recipe)}",
    )


def trial_section(recipes: Mapping[str, Recommended], config: Mapping[str, Any]) -> Section:
    def command(name: str, recipe: Recommended) -> str:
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

    return Section(
        "Try the recipes",
        "These commands run each recipe through Flower, with its full guarantee. Two devices "
        "cannot average the noise out, so they show that it runs, and not what it gains.",
        code="\n\n".join(command(*each) for each in recipes.items()),
    )


def proof_section(recipes: Mapping[str, Recommended], deployment: Deployment) -> Section:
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
    return Section(
        "What is proven",
        f"Epsilon {recipe.epsilon:g} at delta {recipe.delta:g}. The unit is one device, with all "
        "of its speech and all of its updates. No credit is taken for sampling, as the server "
        "picks the devices. These limits hold for every attack on the updates, tried or not.",
        tables={"bounds": Table(["Question", "Limit"], list(limits.items()))},
        points=[*_assumed(recipe, deployment), *(f"Not covered: {text}" for text in _NOT_COVERED)],
        in_terminal=True,
    )


def _assumed(recipe: Recommended, deployment: Deployment) -> Iterator[str]:
    yield (
        "Assumed: nobody resets a device's ledger, and the noise is exactly Gaussian. A device "
        "draws it from ChaCha20, but in floating point, which the proof does not allow for."
    )
    if recipe.cohort > 1:
        colluding = f"at most {deployment.colluding:.0%}" if deployment.colluding else "none"
        yield (
            f"Assumed for the secure sum: there are no fake devices, and {colluding} of a round's "
            "devices side with the server. Its code has had no outside review, and rounds each "
            f"value to one of {LEVELS:,} levels, which the proof does not allow for."
        )


def recipe_section(name: str, recipe: Recommended, asked: Deployment) -> Section:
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
    code = app_lines(
        deployment, recipe.model_spec, recipe.mod_spec, recipe.cohort, recipe.server.rate
    )
    return Section(
        f"The recipe: {TITLES[name].lower()}", points=points, code=code, in_terminal=True
    )


def device_spec(deployment: Deployment, spec: str, cohort: int) -> str:
    """Devices that side with the server count toward a sum, and add no secret noise."""
    if cohort == 1 or not deployment.colluding or parse_spec(spec).find("secure-agg"):
        return spec
    fewest = cohort + math.ceil(deployment.per_round * deployment.colluding - 1e-9)
    return f"{Step.of('secure-agg', cohort=fewest)}+{spec}"


def app_lines(deployment: Deployment, model_spec: str, spec: str, cohort: int, rate: float) -> str:
    """`spec` defends the update, and `rate` is the server's in the first round."""
    is_summed, spec = cohort > 1, device_spec(deployment, spec, cohort)
    lines = [
        "# On the server and on each device. Send only what then requires a gradient.",
        f"fedasr.defend_model(model, {model_spec!r})" if model_spec else None,
        f"SPEC = {spec!r}",
        "",
        "# On each device, which returns its weights.",
        f"app = ClientApp(mods=[fedasr.{'secure_mod' if is_summed else 'defense_mod'}(SPEC)])",
        "",
        f"# On the server: {deployment.per_round} devices a round, taking equal turns.",
        "strategy = fedasr.SecureAggregation(strategy, SPEC)\n" if is_summed else None,
        "# In the strategy's aggregate_train, from the mean of the replies.",
        f"rate = {rate:g} * (1 - (server_round - 1) / {deployment.rounds})",
        "weights = {name: w + rate * (mean[name] - w) for name, w in weights.items()}",
    ]
    return "\n".join(line for line in lines if line is not None)
