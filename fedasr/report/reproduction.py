"""The page of the paper's experiments."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import sem, t

from fedasr.errors import counted, listing
from fedasr.report import figures
from fedasr.report.defenses import by_shadows
from fedasr.report.figures import Estimate
from fedasr.report.findings import advice
from fedasr.report.page import Detail, Page, Picture, Section
from fedasr.report.tables import Cell, Row, Table
from fedasr.report.wording import cautions, grouped, marked, percent, qualified, with_interval
from fedasr.results.questions import Result
from fedasr.results.summaries import PAPERS_ATTACK, PaperCell, Reproduction
from fedasr.statistics.verdict import AttackResult

_Attacks = dict[str, AttackResult]
_SCORES = "Our scores are balanced accuracies, with 95% intervals that count target speakers."


def page(result: Reproduction) -> Page:
    cells = result.cells
    tasks = grouped(((_name(c), line), c.task) for c, a in _audits(cells) for line in cautions(a))
    warnings = [f"{listing(names)} on {model}: {line}" for (model, line), names in tasks.items()]
    hardware = sorted({f"{audit.device} in {audit.precision}" for _, audit in _audits(cells)})
    machine = f"On {result.machine}: {', '.join(hardware) or 'nothing ran'}."
    sections = [
        *_experiments(cells),
        Detail("Warnings", "" if warnings else "There are none.", points=warnings),
        Detail("Reproduce it", machine, code="\n".join(result.commands)),
    ]
    return Page("fedasr: the paper's experiments", _lead(cells), sections, grounds=_grounds(cells))


def _experiments(cells: Sequence[PaperCell]) -> Iterator[Section]:
    """Table 1 sets the models side by side. Of the others, each model has a section and files."""
    for experiment, section_of in _SECTIONS.items():
        by_model = defaultdict(list)
        for cell in (cell for cell in cells if cell.experiment == experiment):
            by_model[experiment != "table1" and cell.model].append(cell)
        for number, own in enumerate(by_model.values(), start=1):
            section, suffix = section_of(own), f"-{number}" if number > 1 else ""
            section.title += f" on {_name(own[0])}" if len(by_model) > 1 else ""
            section.text = f"{_SCORES} {section.text}"
            section.figures = [replace(each, name=each.name + suffix) for each in section.figures]
            tables = {experiment: Table.of(list(map(_row, own))), **section.tables}
            section.tables = {name + suffix: table for name, table in tables.items()}
            yield section


def _row(cell: PaperCell) -> Row:
    row: Row = {"Task": cell.task, "Model": _name(cell), "Published": cell.paper}
    if audit := cell.audit:
        row["Paper's attack here"] = with_interval(audit.attacks[PAPERS_ATTACK])
        if cell.experiment == "sensitivity":
            row["On W_s - W_g"] = with_interval(audit.attacks["centroid-delta"])
        row |= {
            "Best attack": f"{marked(audit.best_attack)} {with_interval(audit.best)}",
            "Chance": audit.chance,
            "Verdict": qualified(audit.verdict, audit),
            "Target speakers": audit.n_speakers,
            "Duration alone": audit.baselines["duration"].balanced_accuracy,
        }
    return row | {"Note": cell.note and f"{cell.status}: {cell.note}"}


def t_interval(fold_accuracies: Sequence[float]) -> tuple[float, float, float]:
    """The mean over folds, and its 95% interval as the paper's Figure 1 has it."""
    mean = float(np.mean(fold_accuracies))
    reach = float(t.ppf(0.975, len(fold_accuracies) - 1) * sem(fold_accuracies))
    return mean, mean - reach, mean + reach


def _lead(cells: Sequence[PaperCell]) -> str:
    if not (leaks := [audit for _, audit in _audits(cells) if audit.verdict == "leaks"]):
        return "No audit showed a leak here. That does not show that the updates are safe."
    named = (qualified(audit.attribute.replace("_", " "), audit) for audit in leaks)
    return f"The updates give away {listing(dict.fromkeys(named))}. {advice(leaks[0])}"


def _grounds(cells: Sequence[PaperCell]) -> str:
    audits = [audit for cell, audit in _audits(cells) if cell.experiment != "layers"]
    counts = Counter(cell.status for cell in cells)
    by_paper = sum(audit.attacks[PAPERS_ATTACK].verdict == "leaks" for audit in audits)
    leaks = sum(audit.verdict == "leaks" for audit in audits)
    return (
        f"Some attack finds a leak in {leaks} of {counted(len(audits), 'audit')}, and the paper's "
        f"own attack in {by_paper} of {len(audits)}. Of {counted(len(cells), 'row')} in the "
        f"tables, {counts['full']} ran as in the paper, {counts['reduced']} ran with fewer "
        f"speakers or classes, and {counts['not run']} did not run. Each audit has its own "
        "page in the folder audits/."
    )


def _table1(cells: Sequence[PaperCell]) -> Section:
    means = []
    for cell, audit in _audits(cells):
        if len(folds := audit.attacks[PAPERS_ATTACK].fold_accuracies) > 1:
            mean, low, high = t_interval(folds)
            means.append(Estimate(cell.task, mean, (max(low, 0), min(high, 1)), _name(cell)))
    title = "Figure 1: the paper's attack, with t-intervals over folds"
    figure_1 = [figures.intervals("figure-1", title, means, 0.5, "Accuracy")] if means else []
    models = enumerate(dict.fromkeys(cell.model for cell, _ in _audits(cells)), start=1)
    pictures = [_against_paper(cells, model, number) for number, model in models] + figure_1
    text = "Figure 1's t-intervals treat folds as independent, which they are not."
    return Section("Table 1", text, pictures)


def _against_paper(cells: Sequence[PaperCell], model: str, number: int) -> Picture:
    estimates = []
    for cell, audit in _audits([cell for cell in cells if cell.model == model]):
        if paper := float(cell.paper or 0):
            estimates.append(Estimate(cell.task, paper, (paper, paper), "as published"))
        ours = {"the paper's attack here": audit.attacks[PAPERS_ATTACK], "best attack": audit.best}
        estimates += [Estimate(cell.task, a.balanced_accuracy, a.ci95, g) for g, a in ours.items()]
    title = f"What a server infers from one update of {Path(model).name}"
    return figures.intervals(f"table1-{number}", title, estimates, 0.5)


def _layers(cells: Sequence[PaperCell]) -> Section:
    pictures = []
    for name in (PAPERS_ATTACK, "channels") if _audits(cells) else ():
        attacks = {cell.task: audit.attacks[name] for cell, audit in _audits(cells)}
        series = {task: attack.by_layer for task, attack in attacks.items()}
        levels = {"chance": 0.5} | {task: a.balanced_accuracy for task, a in attacks.items()}
        title = f"Figure 2 with {marked(name)}; dashed: the whole model"
        pictures.append(figures.lines(f"figure-2-{name}", title, series, levels, "Layer"))
    return Detail("Leakage by layer", figures=pictures)


def _accents(cells: Sequence[PaperCell]) -> Section:
    pictures = [p for c, a in _audits(cells) for p in _matrices(c.task, a, a.attacks)]
    return Section("Accents", figures=pictures)


def _finetuning(cells: Sequence[PaperCell]) -> Section:
    pictures, points = list[Picture](), []
    for cell, audit in _audits(cells):
        for attacker, attacks in audit.by_shadows.items():
            pictures += _matrices(cell.task, audit, attacks, attacker)
        if wer := cell.wer:
            change = percent(wer.after - wer.before, wer.change_ci95, "+")
            points.append(
                f"WER on other text ({wer.words} words, {wer.speakers} speakers): {wer.before:.1%} "
                f"before and {wer.after:.1%} after, a change of {change} points."
            )
        else:
            points.append("WER was not measured: give --wer-corpus.")
    attackers = Table.of([by_shadows(audit) for _, audit in _audits(cells)], "By attacker")
    text = (
        "The stale attacker keeps its shadows from before the fine-tuning. The adaptive one trains "
        "them again on the new model. The defense is judged by the better of the two."
    )
    return Section("Diverse fine-tuning", text, pictures, {"attackers": attackers}, points)


def _unseen(cells: Sequence[PaperCell]) -> Section:
    rows: list[list[Cell]] = []
    for _, audit in _audits(cells):
        for name in dict.fromkeys([PAPERS_ATTACK, audit.best_attack]):
            counts = np.array(audit.attacks[name].confusion)
            hits, said, true = counts.diagonal(), counts.sum(0), counts.sum(1)
            scores = np.transpose([hits / said.clip(1), hits / true, 2 * hits / (said + true)])
            by_class = zip(audit.classes, scores.tolist(), strict=True)
            rows += [[marked(name), accent, *row] for accent, row in by_class]
    table2 = Table(["Attack", "Accent", "Precision", "Recall", "F1"], rows, "By accent")
    return Section("Unseen accents (Table 2)", tables={"table2": table2})


def _sensitivity(cells: Sequence[PaperCell]) -> Section:
    points = [
        f"With random labels and {name}, the paper's attack scores {with_interval(attack)}."
        for cell in cells
        for name, attack in cell.demonstration.items()
    ]
    text = (
        "Calm against angry, with one factor changed at a time. The demonstration is no leak: a "
        "Wav2Vec2 checkpoint draws one tensor anew at each load, and the attack can read the load."
    )
    return Section("Sensitivity", text, points=points)


def _matrices(task: str, audit: Result, attacks: _Attacks, attacker: str = "") -> Iterator[Picture]:
    figure, by = (f"figure-3b-{attacker}", f", {attacker}") if attacker else ("figure-3a", "")
    for name in dict.fromkeys([PAPERS_ATTACK, max(attacks, key=lambda n: attacks[n].rank)]):
        title, counts = f"{task.capitalize()}: {marked(name)}{by}", attacks[name].confusion
        yield figures.confusion(f"{figure}-{name}", title, list(audit.classes), counts)


def _audits(cells: Sequence[PaperCell]) -> list[tuple[PaperCell, Result]]:
    return [(cell, cell.audit) for cell in cells if cell.audit]


def _name(cell: PaperCell) -> str:
    return Path(cell.model).name


_SECTIONS: dict[str, Callable[[Sequence[PaperCell]], Section]] = {
    "table1": _table1,
    "layers": _layers,
    "accents": _accents,
    "diverse-finetuning": _finetuning,
    "unseen-accents": _unseen,
    "sensitivity": _sensitivity,
}
