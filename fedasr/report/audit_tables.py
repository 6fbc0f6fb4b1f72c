"""The tables of one audit."""

from fedasr.report.tables import Cell, Table
from fedasr.report.wording import BASELINES, span
from fedasr.result import AttackResult, Result


def attack_table(result: Result) -> Table:
    def row(name: str, attack: AttackResult, verdict: str) -> list[Cell]:
        p_value = f"{attack.p_value:.3f}"
        return [name, attack.balanced_accuracy, span(attack), attack.auc, p_value, verdict]

    return Table(
        ["Attack", "Balanced accuracy", "95% interval", "AUC", "p", "Verdict"],
        [row(name, attack, attack.verdict) for name, attack in result.attacks.items()]
        + [row(f"{name} (stale)", a, a.verdict) for name, a in result.stale_attacks.items()]
        + [row(BASELINES[name], a, "baseline") for name, a in result.baselines.items()],
    )


def class_table(result: Result) -> Table:
    return Table(
        ["Class", "Target speakers", "Target updates", "Shadow speakers"],
        [[n, c.target_speakers, c.targets, c.shadow_speakers] for n, c in result.classes.items()],
    )


def confusion_table(result: Result) -> Table:
    rows = zip(result.classes, result.best.confusion, strict=True)
    return Table(["True class", *result.classes], [[name, *counts] for name, counts in rows])


def skipped_table(result: Result) -> Table:
    rows = [[skip.path, skip.label or "", skip.reason] for skip in result.skipped]
    return Table(["Path", "Class", "Reason"], rows)
