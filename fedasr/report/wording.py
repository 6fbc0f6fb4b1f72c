"""Numbers and commands as the reports write them."""

from fedasr.statistics.scores import Score

SYNTHETIC = "The voices are synthetic: this shows the audit at work, not real risk."


def span(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.2f}-{interval[1]:.2f}"


def rate(value: float, interval: tuple[float, float]) -> str:
    return f"{value:.2f} ({span(interval)})"


def with_interval(attack: Score) -> str:
    return rate(attack.balanced_accuracy, attack.ci95)


def within(interval: tuple[float, float]) -> str:
    return f"(95% interval {interval[0]:.0%} to {interval[1]:.0%})"


def unit(metric: str) -> str:
    """What an error rate counts."""
    return "character" if metric == "CER" else "word"
