"""The reports of who spoke and of what was said."""

from fedasr.report import figures
from fedasr.report.audit_page import estimates_of, findings_page
from fedasr.report.page import Page, Section
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import BASELINES, causes, rate, unit, with_interval
from fedasr.results.findings import LinkResult, SpeakerResult, TextResult

SPEAKER_TERMS = (
    "Each speaker sends two updates. At the equal error rate, one speaker's pairs are missed as "
    "often as two speakers' pairs are linked; guessing gives 0.50. Linked is the share that is "
    "found at 1% false links. Top-1 is how often the right partner ranks first. Only speakers of "
    "one gender are compared, where that is known."
)
TEXT_TERMS = (
    "Each attack ranks the corpus's sentences for each update. Between two is how often the true "
    "one beats another; guessing gives 0.50. Top-1 is how often it beats all. p is how often luck "
    "does as well."
)


def speaker_page(result: SpeakerResult) -> Page:
    estimates = estimates_of(result, lambda attack: (attack.eer, attack.eer_ci95))
    title, axis = "Linking two updates, with 95% intervals", "Equal error rate: lower leaks more"
    scores = Section(
        "Who spoke",
        SPEAKER_TERMS,
        [figures.intervals("attacks", title, estimates, result.chance, axis)],
        {"attacks": speaker_table(result)},
        causes(result),
    )
    return findings_page(result, scores, [], {})


def text_page(result: TextResult) -> Page:
    word = unit(result.metric)
    rates = Table(
        ["Text", f"{word.capitalize()} error rate", f"F1 of its {word}s"],
        [
            ["read off the update", result.wer, result.word_f1],
            ["best guess without it", result.guess_wer, result.guess_word_f1],
        ],
    )
    examples = {"examples": Table(["Said", "Read"], result.examples)} if result.examples else {}
    reading = Section(
        "What was read",
        f"The error rate counts wrong, missing and extra {word}s against those that were said. "
        "The examples run from the best reading to the worst. They are personal data.",
        tables={"reading": rates, **examples},
    )
    tables = {"attacks": text_table(result)}
    picking = Section(
        "Picking the sentence from a list", TEXT_TERMS, [], tables, causes(result), in_terminal=True
    )
    return findings_page(result, reading, [picking], {})


def speaker_table(result: SpeakerResult) -> Table:
    def row(name: str, attack: LinkResult, verdict: str) -> list[Cell]:
        rates = [(attack.eer, attack.eer_ci95), (attack.linked, attack.linked_ci95)]
        cells = [rate(*each) for each in [*rates, (attack.top1, attack.top1_ci95)]]
        return [name, *cells, f"{attack.p_value:.3f}", verdict]

    def label(name: str, attack: LinkResult) -> str:
        return f"{name} ({attack.shadows})" if result.adaptive_attacks else name

    return Table(
        ["Attack", "Equal error rate", "Linked", f"Top-1 of {result.candidates}", "p", "Verdict"],
        [row(label(name, a), a, a.verdict) for name, a in result.attacks.items()]
        + [row(BASELINES[name], a, "baseline") for name, a in result.baselines.items()],
    )


def text_table(result: TextResult) -> Table:
    return Table(
        ["Attack", "Between two", f"Top-1 of {result.candidates}", "p", "Verdict"],
        [
            [name, with_interval(a), rate(a.top1, a.top1_ci95), f"{a.p_value:.3f}", a.verdict]
            for name, a in result.attacks.items()
        ],
    )
