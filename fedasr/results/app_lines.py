"""The lines that turn a recipe on, in an app on Flower's Message API."""

import math

from fedasr.defenses.deployment import Deployment


def device_spec(deployment: Deployment, spec: str, cohort: int) -> str:
    """Devices that side with the server count toward a sum, and add no secret noise."""
    if cohort == 1 or not deployment.colluding or spec.startswith("secure-agg"):
        return spec
    fewest = cohort + math.ceil(deployment.per_round * deployment.colluding - 1e-9)
    return f"secure-agg:cohort={fewest}+{spec}"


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
