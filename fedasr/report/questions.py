"""What a page says of each kind of question: an attribute, who spoke, the text and the sound."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fedasr.errors import counted, listing
from fedasr.report import figures
from fedasr.report.page import Detail, Section
from fedasr.report.tables import Cell, Row, Table
from fedasr.report.wording import LOWER_LEAKS, grouped, marked, rate, unit, with_interval, within
from fedasr.results.findings import Findings
from fedasr.results.questions import AudioResult, RebuiltClip, Result, SpeakerResult, TextResult
from fedasr.results.summaries import PAPERS_ATTACK, Overview
from fedasr.statistics.metrics import Matched
from fedasr.statistics.verdict import ADAPTIVE, STALE, LinkResult, PickResult, Score

BASELINES = {
    "duration": "duration alone",
    "transcript": "transcript alone",
    "loss": "training loss alone",
    "audio": "audio itself",
}
_BASELINE = "baseline, sees no update"
_CLASSIFYING = (
    "Brackets are 95% intervals. p comes from a permutation test, and is corrected for the number "
    "of attacks. A baseline that does as well as the attacks may be a confounder. The audio itself "
    "is only a reference: what someone who has the recording could tell."
)
_MATCHING = (
    "The verdict asks whether each rebuilt sound matches its own recording better than the others "
    "(chance: 0.50), over a length that all share and without each clip's average spectrum."
)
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


def causes(result: Findings) -> Iterator[str]:
    pairs = ((cause, marked(name)) for name, a in result.attacks.items() for cause in a.causes)
    for cause, names in grouped(pairs).items():
        whom = "every attack" if len(names) == len(result.attacks) else listing(names)
        yield f"Inconclusive for {whom}: {cause}."


def _attacks(result: Findings, title: str, text: str, among: int = 0) -> Section:
    """A top-1 rate is `among` so many candidates."""
    groups = {
        "attack, with its best shadows": {marked(n): a for n, a in result.attacks.items()},
        "with stale shadows": {marked(n, STALE): a for n, a in result.stale_attacks.items()},
        _BASELINE: {BASELINES[n]: a for n, a in result.baselines.items()},
    }
    is_linking, rows, points = isinstance(result, SpeakerResult), list[Row](), []
    for group, scores in groups.items():
        for name, a in scores.items():
            verdict = "baseline" if group == _BASELINE else a.verdict
            shadows = a.shadows if result.adaptive_attacks and group.startswith("attack") else ""
            test = {"p": f"{a.p_value:.3f}", "Verdict": verdict, "Best shadows": shadows}
            rows.append({"Attack": name, **_rates(a, among), **test})
            estimate = (a.eer, a.eer_ci95) if is_linking else (a.balanced_accuracy, a.ci95)
            points.append(figures.Estimate(name, *estimate, group))
    section = Section(title, text, tables={"attacks": Table.of(rows)}, points=list(causes(result)))
    if isinstance(result, Result | SpeakerResult):
        axis = f"Equal error rate ({LOWER_LEAKS})" if is_linking else "Balanced accuracy"
        heading = "Attacks and baselines, with 95% intervals"
        section.figures = [figures.intervals("attacks", heading, points, result.chance, axis)]
    return section


def _rates(a: Score, among: int) -> Row:
    if not isinstance(a, PickResult):
        return {"Balanced accuracy": with_interval(a), "AUC": a.auc}
    top1 = {f"Top-1 of {among}": rate(a.top1, a.top1_ci95)}
    if not isinstance(a, LinkResult):
        return {"Pairwise accuracy": with_interval(a), **top1}
    linked = rate(a.linked, a.linked_ci95)
    return {"Equal error rate": rate(a.eer, a.eer_ci95), "Linked": linked, **top1}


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
    attacks = _attacks(result, "Attacks against chance", _CLASSIFYING)
    attacks.points = [*attacks.points, *(_on_matched(*each) for each in result.matched.items())]
    header = ["Class", "Target speakers", "Target updates", "Shadow speakers"]
    rows = [(n, c.target_speakers, c.targets, c.shadow_speakers) for n, c in result.classes.items()]
    text = "Who spoke and what was said are not tested. An audit without --attribute asks both."
    classes = Section("What was tested", text, tables={"classes": Table(header, rows)})
    return [attacks, _at_risk(result), _best(result), _studies(result), classes]


def _at_risk(result: Result) -> Section:
    rows: list[list[Cell]] = [
        [column, group, score.speakers, rate(score.accuracy, score.ci95)]
        for column, groups in result.groups.items()
        for group, score in groups.items()
    ]
    text = (
        f"The best attack's accuracy on {result.attribute}, with 95% intervals, in each class and "
        "each group of the other columns. Groups whose intervals overlap may not differ. An attack "
        "that favors one class also scores higher where that class is common."
    )
    tables = {"groups": Table(["Column", "Group", "Speakers", "Accuracy"], rows)}
    return Detail("Who is most at risk", text if rows else "", tables=tables)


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
    roc = figures.roc("roc", "ROC, a class against the rest", best.roc)
    text = "It was picked on these targets, so its figures are biased upward. Its p-value is not."
    rows: list[list[Cell]] = [[c, *row] for c, row in zip(classes, best.confusion, strict=True)]
    table = {"confusion": Table(["True class", *classes], rows)}
    return Detail(f"Best attack: {marked(result.best_attack)}", text, [matrix, roc], table, points)


def _studies(result: Result) -> Section:
    attacks = {marked(name): attack for name, attack in result.attacks.items()}
    layers = {name: a.by_layer for name, a in attacks.items() if a.by_layer}
    shadows = {name: a.by_shadows for name, a in attacks.items() if len(a.by_shadows) > 1}
    chance, pictures = {"chance": result.chance}, []
    if layers:
        pictures.append(figures.lines("layers", "On one layer alone", layers, chance, "Layer"))
    if shadows:
        title = "With fewer shadows: a rising attack would gain from more labeled speech"
        pictures.append(figures.lines("shadows", title, shadows, chance, "Shadow speakers a class"))
    text = "These figures are as uncertain as those above." if pictures else ""
    return Detail("Each attack, refitted", text, pictures)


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
    return [_attacks(result, "Who spoke", _LINKING, result.candidates)]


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
    picking = _attacks(result, "Picking the sentence from a list", _PICKING, result.candidates)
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
    tables = {"sound": Table(["Measure", "Rebuilt", "Recording"], rows)}
    heard = Section("What the server hears", "The sounds are in the folder sound/.", [], tables)
    sections = [heard, _attacks(result, "Matching the recording", _MATCHING, result.n_targets)]
    if not may_show_speech(result):
        heard.text += " With --show-speech, this page shows and plays some of them."
        return sections
    titles = ("The best clip", "A typical clip", "The worst clip")
    return [*sections, *map(clip_section, result.examples, titles)]


def clip_section(clip: RebuiltClip, title: str, folder: str = "") -> Section:
    panels, sounds = {}, {}
    for label in clip.spectrograms:
        heading = "The recording" if label == "recording" else "Rebuilt from the update"
        panels[heading] = clip.spectrogram(label)
        sounds[heading] = f"{folder}sound/{clip.name}-{label}.wav"
    picture = figures.spectrograms(f"spectrograms-{clip.name}", panels)
    return Detail(title, f'Said: "{clip.said}"', [picture], sounds=sounds)
