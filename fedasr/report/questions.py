"""What a page says of each kind of question: an attribute, who spoke, the text and the sound."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fedasr.errors import counted, listing
from fedasr.report import figures
from fedasr.report.page import Detail, Player, Section
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import LOWER_LEAKS, marked, rate, span, unit, with_interval, within
from fedasr.results.findings import Findings
from fedasr.results.questions import AudioResult, RebuiltClip, Result, SpeakerResult, TextResult
from fedasr.results.summaries import PAPERS_ATTACK, Overview
from fedasr.statistics.metrics import Matched
from fedasr.statistics.verdict import ADAPTIVE, STALE, LinkResult, PickResult

BASELINES = {
    "duration": "duration alone",
    "transcript": "transcript alone",
    "loss": "training loss alone",
    "audio": "audio itself",
}
_LINKING = (
    f"Each speaker sends two updates. Chance gives an equal error rate of 0.50, and {LOWER_LEAKS}. "
    "Linked is the true positive rate at 1% false positives. Top-1 is how often the speaker's "
    "other update ranks first. Only speakers of one gender are compared, where that is known."
)
_PICKING = (
    "Each attack ranks the corpus's sentences for each update. Pairwise accuracy is how often the "
    "true one outranks another (chance: 0.50). Top-1 is how often it outranks all."
)


class Words(NamedTuple):
    """These are the phrases in which one kind of question differs from the others."""

    subject: str
    """This names what may leak, such as "the text"."""
    leak: str
    """This is what the server can do if it leaks, such as "read what was said"."""
    figure: str
    evidence: str
    explanations: Sequence[str] = ()
    example: str = ""
    """This is something that the server learned of one person. It is personal data."""


def may_show_speech(result: Findings | Overview) -> bool:
    """What real people said stays in the owner's files, unless it is asked for."""
    return result.synthetic or bool(result.config.get("show_speech"))


def best_attack(result: Findings) -> str:
    shadows = "" if result.best.shadows == ADAPTIVE else f", with {result.best.shadows} shadows"
    papers = ", the paper's" if result.best_attack == PAPERS_ATTACK else ""
    return f"The best attack ({result.best_attack}{papers}{shadows})"


def causes(result: Findings) -> list[str]:
    attacks = defaultdict(list)
    for name, attack in result.attacks.items():
        for cause in attack.causes:
            attacks[cause].append(marked(name))
    everyone = list(map(marked, result.attacks))
    whom = {
        c: "every attack" if names == everyone else listing(names) for c, names in attacks.items()
    }
    return [f"Inconclusive for {names}: {cause}." for cause, names in whom.items()]


def _estimates(result: Findings, figure: str, interval: str) -> list[figures.Estimate]:
    """Takes the fields of these names from each attack and baseline."""
    groups = {
        "attack, with its best shadows": result.attacks,
        "with stale shadows": result.stale_attacks,
        "baseline, sees no update": {BASELINES[n]: b for n, b in result.baselines.items()},
    }
    return [
        figures.Estimate(marked(name), getattr(score, figure), getattr(score, interval), group)
        for group, scores in groups.items()
        for name, score in scores.items()
    ]


def attribute_words(result: Result) -> Words:
    best, explanations = result.best, []
    for name, matched in result.matched.items() if result.verdict == "leaks" else ():
        if matched.holds:
            alone = result.baselines[name].balanced_accuracy
            explanations.append(
                f"The {BASELINES[name]} predicts {result.attribute} with {alone:.0%} balanced "
                f"accuracy, but the {name} does not explain the leak."
            )
        if matched.holds or name in result.rivals():
            explanations.append(_on_matched(name, matched))
    score, chance = f"{best.balanced_accuracy:.0%} balanced accuracy", f"{result.chance:.0%}"
    evidence = (
        f"{best_attack(result)} has {score} {within(best.ci95)} on {result.n_speakers} held-out "
        f"speakers. Chance is {chance}."
    )
    leak, figure = f"infer {result.attribute} from the model updates", f"{score} (chance: {chance})"
    return Words(result.attribute, leak, figure, evidence, explanations)


def attribute_sections(result: Result) -> list[Section]:
    header = ["Class", "Target speakers", "Target updates", "Shadow speakers"]
    rows = [(n, c.target_speakers, c.targets, c.shadow_speakers) for n, c in result.classes.items()]
    classes = Section("Who took part", tables={"classes": Table(header, rows)})
    text = "This result does not test who spoke or what was said."
    untested = Section("Not tested here", f"{text} An audit without --attribute asks both.")
    return [_attacks(result), _at_risk(result), _best(result), *_studies(result), classes, untested]


def _attacks(result: Result) -> Section:
    points = _estimates(result, "balanced_accuracy", "ci95")
    title = "Attacks and baselines, with 95% intervals"
    return Section(
        "Attacks against chance",
        "Each attack is trained on shadows, the labeled updates of other speakers. p comes from a "
        "permutation test, and is corrected for the number of attacks. A baseline that does as "
        "well as the attacks may be a confounder. The audio itself is only a reference: what "
        "someone who has the recording could tell.",
        [figures.intervals("attacks", title, points, result.chance, "Balanced accuracy")],
        {"attacks": _attack_table(result)},
        [*causes(result), *(_on_matched(*each) for each in result.matched.items())],
    )


def _at_risk(result: Result) -> Section:
    rows: list[list[Cell]] = [
        [column, group, score.speakers, score.accuracy, span(score.ci95)]
        for column, groups in result.groups.items()
        for group, score in groups.items()
    ]
    header = ["Column", "Group", "Speakers", "Accuracy", "95% interval"]
    text = (
        f"The best attack's accuracy on {result.attribute}, in each class and in each group of the "
        "other columns. Groups whose intervals overlap may not differ. An attack that favors one "
        "class also scores higher where that class is common."
    )
    return Detail(
        "Who is most at risk", text if rows else "", tables={"groups": Table(header, rows)}
    )


def _on_matched(name: str, matched: Matched) -> str:
    if matched.accuracy is None:
        return f"The classes differ too much in {name} to match targets on it."
    return (
        f"On {counted(matched.pairs, 'pair')} of targets that are matched in {name}, the best "
        f"attack has {matched.accuracy:.0%} accuracy {within(matched.ci95)}."
    )


def _best(result: Result) -> Section:
    best, classes = result.best, list(result.classes)
    points = [
        f"It finds {rate:.0%} of the {classes[1]} targets at {float(limit):.0%} false positives."
        for limit, rate in best.tpr_at_fpr.items()
    ]
    if (brier := best.brier) is not None:
        points.append(f"Its Brier score is {brier:.3f} (chance: {(1 - result.chance) / 2:.3f}).")
    matrix = figures.confusion("confusion", "Confusion matrix", classes, best.confusion)
    rows: list[list[Cell]] = [[c, *row] for c, row in zip(classes, best.confusion, strict=True)]
    return Detail(
        f"The best attack: {marked(result.best_attack)}",
        "It was picked on these targets, so its figures are biased upward. Its p-value is not.",
        [matrix, figures.roc("roc", "ROC, a class against the rest", best.roc)],
        {"confusion": Table(["True class", *classes], rows)},
        points,
    )


def _studies(result: Result) -> Iterator[Section]:
    layers = {marked(name): a.by_layer for name, a in result.attacks.items() if a.by_layer}
    if layers:
        figure = figures.lines("layers", "Leakage by layer", layers, result.chance, "Layer")
        text = "Each attack is refitted on one layer alone. These are as uncertain as those above."
        yield Detail("Leakage by layer", text, [figure])
    shadows = {marked(n): a.by_shadows for n, a in result.attacks.items() if len(a.by_shadows) > 1}
    if shadows:
        title, axis = "Accuracy against the number of shadows", "Shadow speakers a class"
        figure = figures.lines("shadows", title, shadows, result.chance, axis)
        text = "An attack that is still rising would do better with more labeled speech."
        yield Detail("How many shadows it takes", text, [figure])


def _attack_table(result: Result) -> Table:
    header = ["Attack", "Balanced accuracy", "95% interval", "AUC", "p", "Verdict"]
    scores = [(marked(name), a, str(a.verdict), a.shadows) for name, a in result.attacks.items()]
    scores += [(marked(n, STALE), a, a.verdict, "") for n, a in result.stale_attacks.items()]
    scores += [(BASELINES[name], a, "baseline", "") for name, a in result.baselines.items()]
    rows = [
        (name, a.balanced_accuracy, span(a.ci95), a.auc, f"{a.p_value:.3f}", verdict, shadows)
        for name, a, verdict, shadows in scores
    ]
    if result.adaptive_attacks:
        return Table([*header, "Best shadows"], rows)
    return Table(header, [row[:-1] for row in rows])


def speaker_words(result: SpeakerResult) -> Words:
    leak = "tell that two updates are one person's"
    if result.may_be_the_room and not result.confounders:
        leak += " (possible confounder: the microphone or the room)"
    evidence = (
        f"{best_attack(result)} has an equal error rate of {result.eer:.0%} "
        f"{within(result.best.eer_ci95)} on {result.n_speakers} held-out speakers. Chance is "
        f"50%, and {LOWER_LEAKS}. Its top-1 accuracy among {result.candidates} updates is "
        f"{result.top1:.0%}."
    )
    figure = f"{result.eer:.0%} equal error rate (chance: 50%; {LOWER_LEAKS})"
    return Words("the speaker", leak, figure, evidence)


def speaker_sections(result: SpeakerResult) -> list[Section]:
    def row(name: str, attack: LinkResult, verdict: str) -> list[Cell]:
        rates = rate(attack.eer, attack.eer_ci95), rate(attack.linked, attack.linked_ci95)
        return [name, *rates, rate(attack.top1, attack.top1_ci95), f"{attack.p_value:.3f}", verdict]

    rows = [
        row(marked(name, a.shadows if result.adaptive_attacks else ""), a, a.verdict)
        for name, a in result.attacks.items()
    ]
    rows += [row(BASELINES[name], a, "baseline") for name, a in result.baselines.items()]
    header = ["Attack", "Equal error rate", "Linked", f"Top-1 of {result.candidates}"]
    tables = {"attacks": Table([*header, "p", "Verdict"], rows)}
    points = _estimates(result, "eer", "eer_ci95")
    title, axis = "Linking two updates, with 95% intervals", f"Equal error rate ({LOWER_LEAKS})"
    figure = figures.intervals("attacks", title, points, result.chance, axis)
    return [Section("Who spoke", _LINKING, [figure], tables, causes(result))]


def text_words(result: TextResult) -> Words:
    examples, evidence = result.examples, "No words could be read off the updates."
    if examples:
        evidence = (
            f"What was read off the updates of {result.n_speakers} speakers has a "
            f"{unit(result.metric)} error rate of {result.wer:.0%} {within(result.wer_ci95)}, "
            f"against {result.guess_wer:.0%} for the best guess without them; {LOWER_LEAKS}."
        )
    if result.candidates > 1:
        evidence += (
            f" {best_attack(result)} has {result.top1:.0%} top-1 accuracy "
            f"{within(result.best.top1_ci95)} among {result.candidates} sentences."
        )
    figure = f"{result.wer:.0%} {unit(result.metric)} error rate ({LOWER_LEAKS})"
    if result.is_read:
        typical = examples[len(examples) // 2][1] if examples else ""
        return Words("the text", "read what was said", figure, evidence, example=typical)
    if result.verdict == "leaks":
        figure = f"{result.top1:.0%} top-1 accuracy among {result.candidates} sentences"
    return Words("the text", "pick what was said out of a list of sentences", figure, evidence)


def text_sections(result: TextResult) -> list[Section]:
    word = unit(result.metric)
    read = "read off the update", result.wer, result.word_f1
    guessed = "best guess without it", result.guess_wer, result.guess_word_f1
    header = ["Text", f"{word.capitalize()} error rate", f"F1 of its {word}s"]
    tables = {"reading": Table(header, [read, guessed])}
    text = f"These are the attacker's errors, so {LOWER_LEAKS}."
    if result.examples and may_show_speech(result):
        tables["examples"] = Table(["Said", "Read"], result.examples, "Examples")
        text += " The examples run from the best reading to the worst."
    elif result.examples:
        text += " The sentences are in predictions.csv, and --show-speech puts some here."
    header = ["Attack", "Pairwise accuracy", f"Top-1 of {result.candidates}", "p", "Verdict"]
    picks = {"attacks": Table(header, [[n, *_picked(a)] for n, a in result.attacks.items()])}
    picking = Section("Picking the sentence from a list", _PICKING, [], picks, causes(result))
    return [Section("What was read", text, tables=tables), picking]


def audio_words(result: AudioResult) -> Words:
    leak = "rebuild enough of the sound to tell which recording it was"
    if result.is_audible:
        leak = "hear the voice, rebuilt from one update"
    own, other = f"{result.correlation:.2f}", f"{result.correlation_other:.2f}"
    evidence = (
        f"For {result.n_speakers} speakers, the rebuilt spectrogram has a correlation of {own} "
        f"with the true one, and of {other} with another clip's."
    )
    if result.wer is not None and result.wer_recording is not None:
        evidence += (
            f" The unaltered model has a word error rate of {result.wer:.0%} on the rebuilt sound, "
            f"and of {result.wer_recording:.0%} on the recordings; {LOWER_LEAKS}."
        )
    return Words("the audio", leak, f"correlation {own} (another clip: {other})", evidence)


def audio_sections(result: AudioResult) -> list[Section]:
    picked = result.speaker_top1, result.speaker_top1_recording
    measures = [
        ("Correlation with the true log-mel spectrogram", result.correlation, 1.0),
        ("Intelligibility (STOI)", result.stoi, 1.0),
        (f"WER of the unaltered model ({LOWER_LEAKS})", result.wer, result.wer_recording),
        ("Speaker picked out by another recording", *picked),
    ]
    rows = [(name, a, b) for name, a, b in measures if a is not None and b is not None]
    header = ["Pairwise accuracy", f"Top-1 of {result.n_targets}", "p", "Verdict"]
    picks = Table(header, [_picked(result.best)], "Matching each rebuilt sound to its recording")
    tables = {"sound": Table(["Measure", "Rebuilt", "Recording"], rows), "attacks": picks}
    text = (
        "The verdict asks whether each rebuilt sound matches its own recording better than the "
        "others, over a length that all share and without each clip's average spectrum. "
        "Chance gives a pairwise accuracy of 0.50. The sounds are in the folder sound/."
    )
    clips = []
    if may_show_speech(result):
        titles = ("The best clip", "A typical clip", "The worst clip")
        clips = list(map(clip_section, result.examples, titles))
    else:
        text += " With --show-speech, this page shows and plays some of them."
    return [Section("What the server hears", text, [], tables, causes(result)), *clips]


def clip_section(clip: RebuiltClip, title: str, folder: str = "") -> Section:
    panels, players = {}, []
    for label in clip.spectrograms:
        heading = "The recording" if label == "recording" else "Rebuilt from the update"
        panels[heading] = clip.spectrogram(label)
        players.append(Player(heading, f"{folder}sound/{clip.name}-{label}.wav"))
    picture = figures.spectrograms(f"spectrograms-{clip.name}", panels)
    return Detail(title, f'Said: "{clip.said}"', [picture], players=players)


def _picked(attack: PickResult) -> list[Cell]:
    top1 = rate(attack.top1, attack.top1_ci95)
    return [with_interval(attack), top1, f"{attack.p_value:.3f}", attack.verdict]
