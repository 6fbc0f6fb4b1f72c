"""The page of `fedasr train`, and its section on rounds, which a capture's page has too."""

from collections import defaultdict
from collections.abc import Sequence

from fedasr.defenses.guarantee import Guarantee
from fedasr.errors import listing
from fedasr.report import figures, wording
from fedasr.report.page import Detail, Page, Section
from fedasr.report.reasons import worded
from fedasr.report.tables import Row, Table
from fedasr.report.wording import SYNTHETIC, cautions, guaranteed, rate, title_of, with_proviso
from fedasr.results.findings import RoundResult
from fedasr.results.summaries import TrainingResult
from fedasr.statistics.verdict import MARGIN

_OF_THE_MODEL = {
    "leaks": "the final model gives away whose speech trained it",
    "not detected": "no sign was found in the final model of whose speech trained it",
    "inconclusive": "it is open whether the final model gives away whose speech trained it",
}


def headline(result: TrainingResult) -> str:
    return f"{_lead(result)} {_grounds(result)}"


def page(result: TrainingResult) -> Page:
    rounds = rounds_section(result.rounds, result.metric)
    notes = [line for line in result.warnings if line not in rounds.points]
    if any(each.verdicts for each in result.rounds):
        rounds.text += (
            " Only these questions were asked, by default of 12 speakers a class. An audit of the "
            "final model asks more, and gives intervals."
        )
    rerun = Detail("Reproduce it", code=result.command)
    sections = [rounds, _membership(result), Section("Notes", points=notes), rerun]
    title = f"fedasr training: {result.config['model']}"
    return Page(title, _lead(result), sections, grounds=_grounds(result))


def _lead(result: TrainingResult) -> str:
    leaks, metric = [], result.metric
    for question, shown in result.leaks.items():
        name = title_of(question).lower()
        if shown is not result.rounds[-1]:
            name += f" in round {shown.round}"
        leaks.append(with_proviso(name, shown.provisos.get(question, "")))
    trained = f"Training took the {metric} from {result.wer_untrained:.1%} to {result.wer:.1%}"
    updates = f"; the updates give away {listing(leaks)}" if leaks else ""
    model = _OF_THE_MODEL[result.membership.verdict]
    advice = remedy(bool(leaks) or result.membership.verdict == "leaks", result.guarantee)
    if result.bound and result.bound <= 0.5 + MARGIN:
        advice = (
            f"On real devices, rely on the proof that no attack exceeds {result.bound:.0%}, but "
            "do not publish this simulation's checkpoint."
        )
    return f"{trained}{updates}; {model}. {advice}"


def remedy(leaks: bool, guarantee: Guarantee | None, server: str = "honest") -> str:
    noise = "differential privacy" if server == "honest" else "local DP"
    aim = "To stop that" if leaks else "For a guarantee against better attacks"
    step = "lower epsilon" if guarantee else f"turn on {noise}"
    return f"{aim}, {step}: `fedasr recommend` finds a recipe for your devices."


def _grounds(result: TrainingResult) -> str:
    change, (low, high) = result.wer - result.wer_untrained, result.gain_ci95
    grounds = (
        f"On {wording.tested_on(result)}, the {result.metric} changed by {100 * change:+z.1f} "
        f"points (95% interval {-100 * high:+z.1f} to {-100 * low:+z.1f}). Membership inference "
        f"has an AUC of {result.membership.utterance.auc:.2f} for an utterance and "
        f"{result.membership.speaker.auc:.2f} for a speaker (chance: 0.50)."
    )
    return f"{grounds} {SYNTHETIC}" if result.synthetic else grounds


def _membership(result: TrainingResult) -> Section:
    scores = {"an utterance": result.membership.utterance, "a speaker": result.membership.speaker}
    rows = []
    for name, score in scores.items():
        rates = ", ".join(f"{t:.0%} at {float(f):.0%}" for f, t in score.tpr_at_fpr.items())
        auc, counts = rate(score.auc, score.ci95), f"{score.members} and {score.non_members}"
        rows.append([name, auc, rates, counts, f"{score.p_value:.3f}", score.verdict])
    found = "True positives, at false positives"
    header = ["Membership of", "AUC", found, "Members and others", "p", "Verdict"]
    causes = [f"Inconclusive: {worded(reason)}." for reason in result.membership.reasons]
    covers = "No differential privacy is in use, so no bound covers the released model."
    if result.guarantee and result.bound:
        covers = (
            f"{guaranteed(result.guarantee, result.bound)} That covers real devices' updates and "
            "their model, but not this simulation's checkpoint, whose noise is drawn from the seed."
        )
    text = (
        "The attacker has the first model, the final one and a recording, and scores how far the "
        "recording's loss fell. The AUC is how often a member outscores a non-member."
    )
    tables = {"membership": Table(header, rows)}
    return Section("Membership inference", text, tables=tables, points=[*causes, covers])


def rounds_section(
    rounds: Sequence[RoundResult], metric: str = "WER", known: Sequence[str] = ()
) -> Section:
    """Each round's notes stand below its figures, unless they are `known` from elsewhere."""
    rows, leakage = list[Row](), defaultdict[str, dict[int, float]](dict)
    for each in rounds:
        rows.append({"Round": each.round, metric: "" if each.wer is None else f"{each.wer:.1%}"})
        for question, accuracy in each.leakage.items():
            found = f"{accuracy:.0%}, {each.verdicts[question]}"
            rows[-1][question] = with_proviso(found, each.provisos.get(question, ""))
            leakage[f"leakage: {question}"][each.round] = accuracy
        rows[-1] |= dict.fromkeys(each.failures, "failed")
    text = "What the updates leak was not measured."
    if leakage:
        text = (
            "Leakage is the balanced accuracy of the best attack on the updates of that round "
            "alone. The best of several attacks is biased upward, so go by the verdict beside it."
        )
    wer = {each.round: each.wer for each in rounds if each.wer is not None}
    series = {f"{metric} on held-out speakers": wer, **leakage} if wer else leakage
    title, chance = "Round by round", {"chance, for two classes": 0.5}
    figure = figures.lines("by-round", title, series, chance, "Round", "Rate")
    return Section(title, text, [figure], {"rounds": Table.of(rows)}, notes_by_round(rounds, known))


def notes_by_round(rounds: Sequence[RoundResult], known: Sequence[str] = ()) -> list[str]:
    numbers = defaultdict(list)
    for each in rounds:
        for question, error in each.failures.items():
            numbers[question, f"The audit failed. {error}"].append(each.round)
        for question, notes in each.notes.items():
            for line in cautions(notes):
                numbers[question, line].append(each.round)
    return [
        f"{title_of(question)}, {'round' if len(some) == 1 else 'rounds'} {listing(some)}: {line}"
        for (question, line), some in numbers.items()
        if line not in known
    ]
