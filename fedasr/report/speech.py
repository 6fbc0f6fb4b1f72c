"""What a page says of who spoke, of the text and of the sound."""

from fedasr.report import figures
from fedasr.report.page import Player, Section
from fedasr.report.question import BASELINES, Words, best_attack, causes, estimates
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import may_show_speech, rate, unit, with_interval, within
from fedasr.results.questions import AudioResult, Clip, SpeakerResult, TextResult
from fedasr.statistics.scores import LinkResult, PickResult

_LINKING = (
    "Each speaker sends two updates. At the equal error rate, one speaker's pairs are missed as "
    "often as two speakers' pairs are linked; guessing gives 0.50. Linked is the share that is "
    "found at 1% false links. Top-1 is how often the right partner ranks first. Only speakers of "
    "one gender are compared, where that is known."
)
_PICKING = (
    "Each attack ranks the corpus's sentences for each update. Between two is how often the true "
    "one beats another; guessing gives 0.50. Top-1 is how often it beats all. p is how often luck "
    "does as well."
)


def speaker_words(result: SpeakerResult) -> Words:
    leak = "tell that two updates are one person's"
    if result.may_be_the_room and not result.confounders:
        leak += ", perhaps by the microphone or the room"
    evidence = (
        f"{best_attack(result)} has an equal error rate of {result.eer:.0%} "
        f"{within(result.best.eer_ci95)} on {result.n_speakers} speakers that it had not seen, "
        f"where guessing gives 50%. It ranks the right one first among {result.candidates} in "
        f"{result.top1:.0%} of cases."
    )
    return Words("the speaker", leak, f"{result.eer:.0%} equal error rate", evidence)


def speaker_sections(result: SpeakerResult) -> list[Section]:
    def row(name: str, attack: LinkResult, verdict: str) -> list[Cell]:
        rates = rate(attack.eer, attack.eer_ci95), rate(attack.linked, attack.linked_ci95)
        return [name, *rates, rate(attack.top1, attack.top1_ci95), f"{attack.p_value:.3f}", verdict]

    rows = [
        row(f"{name} ({a.shadows})" if result.adaptive_attacks else name, a, a.verdict)
        for name, a in result.attacks.items()
    ]
    rows += [row(BASELINES[name], a, "baseline") for name, a in result.baselines.items()]
    header = ["Attack", "Equal error rate", "Linked", f"Top-1 of {result.candidates}"]
    tables = {"attacks": Table([*header, "p", "Verdict"], rows)}
    points = estimates(result, lambda attack: (attack.eer, attack.eer_ci95))
    title, axis = "Linking two updates, with 95% intervals", "Equal error rate: lower leaks more"
    figure = figures.intervals("attacks", title, points, result.chance, axis)
    return [Section("Who spoke", _LINKING, [figure], tables, causes(result), in_terminal=True)]


def text_words(result: TextResult) -> Words:
    examples, evidence = result.examples, "No words could be read off the updates."
    if examples:
        evidence = (
            f"What was read off the updates of {result.n_speakers} speakers has a "
            f"{unit(result.metric)} error rate of {result.wer:.0%} {within(result.wer_ci95)}, "
            f"against {result.guess_wer:.0%} for the best guess without them."
        )
    if result.candidates > 1:
        evidence += (
            f" {best_attack(result)} picks the right one of {result.candidates} sentences "
            f"{result.top1:.0%} of the time {within(result.best.top1_ci95)}."
        )
    figure = f"{result.wer:.0%} {unit(result.metric)} error rate"
    if result.is_read:
        typical = examples[len(examples) // 2][1] if examples else ""
        return Words("the text", "read what was said", figure, evidence, example=typical)
    if result.verdict == "leaks":
        figure = f"{result.top1:.0%} right, among {result.candidates}"
    return Words("the text", "pick what was said out of a list of sentences", figure, evidence)


def text_sections(result: TextResult) -> list[Section]:
    word = unit(result.metric)
    rates: list[list[Cell]] = [
        ["read off the update", result.wer, result.word_f1],
        ["best guess without it", result.guess_wer, result.guess_word_f1],
    ]
    header = ["Text", f"{word.capitalize()} error rate", f"F1 of its {word}s"]
    tables = {"reading": Table(header, rates)}
    text = f"The error rate counts wrong, missing and extra {word}s against those that were said."
    if result.examples and may_show_speech(result):
        tables["examples"] = Table(["Said", "Read"], result.examples, "Examples")
        text += " The examples run from the best reading to the worst."
    elif result.examples:
        text += " The sentences are in predictions.csv, and --show-speech puts some here."
    picks = Table(
        ["Attack", "Between two", f"Top-1 of {result.candidates}", "p", "Verdict"],
        [[name, *_picked(attack)] for name, attack in result.attacks.items()],
    )
    title = "Picking the sentence from a list"
    return [
        Section("What was read", text, tables=tables, in_terminal=True),
        Section(title, _PICKING, [], {"attacks": picks}, causes(result), in_terminal=True),
    ]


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
            f"and of {result.wer_recording:.0%} on the recordings."
        )
    return Words("the audio", leak, f"correlation {own} (another clip: {other})", evidence)


def audio_sections(result: AudioResult) -> list[Section]:
    picked = result.speaker_top1, result.speaker_top1_recording
    measures = [
        ("Correlation with the true log-mel spectrogram", result.correlation, 1.0),
        ("Intelligibility (STOI)", result.stoi, 1.0),
        ("Word error rate of the unaltered model", result.wer, result.wer_recording),
        ("Speaker picked out by another recording", *picked),
    ]
    rows = [(name, a, b) for name, a, b in measures if a is not None and b is not None]
    header = ["Between two", f"Top-1 of {result.n_targets}", "p", "Verdict"]
    caption = "Matching each rebuilt sound to its recording"
    tables = {
        "sound": Table(["Measure", "Rebuilt", "Recording"], rows),
        "attacks": Table(header, [_picked(result.best)], caption),
    }
    text = (
        "The verdict asks whether each rebuilt sound matches its own recording better than the "
        "others, over a length that all share and without each clip's average spectrum. "
        "Guessing gives 0.50 between two. The sounds are in the folder sound/."
    )
    clips = []
    if may_show_speech(result):
        titles = ("The best clip", "A typical clip", "The worst clip")
        clips = list(map(clip_section, result.examples, titles))
    else:
        text += " With --show-speech, this page shows and plays some of them."
    heard = Section("What the server hears", text, [], tables, causes(result), in_terminal=True)
    return [heard, *clips]


def clip_section(clip: Clip, title: str, folder: str = "") -> Section:
    panels, players = {}, []
    for label in clip.spectrograms:
        heading = "The recording" if label == "recording" else "Rebuilt from the update"
        panels[heading] = clip.spectrogram(label)
        players.append(Player(heading, f"{folder}sound/{clip.name}-{label}.wav"))
    picture = figures.spectrograms(f"spectrograms-{clip.name}", panels)
    return Section(title, f'Said: "{clip.said}"', [picture], players=players)


def _picked(attack: PickResult) -> list[Cell]:
    top1 = rate(attack.top1, attack.top1_ci95)
    return [with_interval(attack), top1, f"{attack.p_value:.3f}", attack.verdict]
