"""Made-up captures with their truth. No model is trained, and only the audio needs any files."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import soundfile

from attacks.catalog import choose_attacks
from fedasr.capture import Capture, Entry
from fedasr.corpora.audio import Recording, read_audio
from fedasr.corpora.utterances import Utterance
from fedasr.models.layout import Layout
from fedasr.planning.labels import Labeling
from fedasr.planning.plan import CheckedUtterance, Plan, Sample, Truth
from fedasr.report.render import described
from fedasr.results.findings import Circumstances
from fedasr.statistics.matching import Pairs
from fedasr.statistics.splits import draw_cohorts, everyone_a_target, k_fold
from fedasr.statistics.verdict import ADAPTIVE
from fedasr.storage.store import Features
from server.evaluation import evaluate, question_named

GENDER = Labeling("gender", "gender", ("female", "male"))
WORDS = [consonant + vowel + end for consonant in "bdfgklmp" for vowel in "aiou" for end in "xz"]
WIDTH, _SAMPLES = len(WORDS), 1600
DEFENSES = {
    "none": {},
    "noise": {"noise": 3},
    "sum": {"cohort": 4},
    "both": {"noise": 3, "cohort": 4},
}
WORD_MODEL = SimpleNamespace(
    language="xx",
    labels=lambda text, seconds: [WORDS.index(word) for word in text.split()],
    text_of=lambda choices: " ".join(WORDS[ids[0]] for ids in choices),
)
"""A tokenizer with a label for each of `WORDS`."""


def capture_of(entries, rows, **own):
    """`rows` has the features of each entry by its key. Every attack gets the same."""

    def load(keys, featurizer):
        values = np.array([rows[key] for key in keys], np.float32)
        return Features(values, {"all": values.shape[1]})

    circumstances = Circumstances(config={"model": "made-up"}, command="", model_hash="")
    return Capture(entries, load, Layout(), circumstances, **own)


def answer(capture, truth, question="gender", attacks=None, permutations=99, **own):
    kind = question_named(question)
    usual = {"text": ["label-set"], "audio": []}.get(question, ["linear"])
    attacks = choose_attacks(attacks or usual, kind.family)
    model = WORD_MODEL if question == "text" else None
    return evaluate(capture, truth, kind(attacks, permutations, model=model, **own))


def result(*args, **own):
    return described(answer(*args, **own).result)


def recorded(speakers=24, rounds=1, leak=0, seed=0):
    """As of a user's app in which every speaker replies in each round. `leak` is of the gender."""
    rng, ids = np.random.default_rng(seed), [f"s{number:03}" for number in range(speakers)]
    entries, rows, signal = [], {}, rng.standard_normal(WIDTH)
    for number in range(1, rounds + 1):
        for place, id_ in enumerate(ids):
            key = f"{number}/{id_}"
            entries.append(Entry(key=key, round=number, senders=[id_], sent=f"{number}", moved=1))
            rows[key] = rng.standard_normal(WIDTH) + leak * (-1) ** place * signal
    labels = {id_: GENDER.classes[place % 2] for place, id_ in enumerate(ids)}
    return entries, rows, Truth(labels=labels, labeling=GENDER)


def simulated(question, speakers, seed, leak=0, noise=0, cohort=1, folder=None):
    """As of a simulation. The leak comes after the noise and the sums. Audio needs a `folder`."""
    rng = np.random.default_rng(seed)
    plan, secrets = _PLANS.get(question, _genders)(speakers, seed, rng, folder)
    updates = rng.standard_normal(secrets.shape)
    updates += noise * rng.standard_normal(secrets.shape)
    rows = {}

    def entries(groups):
        for members in groups:
            key = "+".join(map(str, members))
            rows[key] = updates[members].mean(0) + leak * secrets[members].mean(0)
            yield Entry(key=key, round=1, senders=members, sent="W", moved=1, noisy=noise > 0)

    singles = list(entries([sample] for sample in range(len(secrets))))
    sums = list(entries(draw_cohorts(plan.split, cohort, seed, 1)))
    shadows = {ADAPTIVE: [sums, singles] if cohort > 1 else [sums]}
    return capture_of(sums, rows, shadows=shadows), plan


def spoken(carried, seconds=None, texts=None):
    """A simulation of the gender, whose plan also has the speech. Each update holds its row of
    `carried`, and a little noise."""
    rng, count = np.random.default_rng(0), len(carried)
    capture, plan = simulated("gender", count, 0)
    updates = carried @ rng.standard_normal((carried.shape[1], WIDTH))
    updates += rng.standard_normal(updates.shape)

    def sample(number):
        length = 1.0 if seconds is None else seconds[number]
        recording = Recording(
            digest=str(number), seconds=length, sample_rate=16_000, file_format="WAV"
        )
        said = Utterance(Path(f"{number}.wav"), texts[number] if texts else "hi", str(number), {})
        facts = {"recording": recording, "spectrum": rng.random(4), "cut": False}
        return Sample((CheckedUtterance(**vars(said), **facts),))

    rows = {str(number): update for number, update in enumerate(updates)}
    plan = replace(plan, samples=list(map(sample, range(count))), losses=[1.0] * count)
    return capture_of(capture.entries, rows, shadows=capture.shadows), plan


def _plan(speakers, labels, split, **own):
    return Plan(
        labels={str(sample): label for sample, label in enumerate(labels)},
        speakers={str(sample): speaker for sample, speaker in enumerate(speakers)},
        split=split,
        **{"samples": ()} | own,
    )


def _genders(count, seed, rng, folder):
    speakers, labels = np.arange(count).astype(str), np.arange(count) % 2
    split, names = k_fold(labels, speakers, 3, seed), np.array(GENDER.classes)[labels].tolist()
    secrets = np.outer(2 * labels - 1, rng.standard_normal(WIDTH))
    return _plan(speakers.tolist(), names, split, labeling=GENDER), secrets


def _voices(count, seed, rng, folder):
    speakers = [str(sample // 2) for sample in range(2 * count)]
    genders = [GENDER.classes[sample // 2 % 2] for sample in range(2 * count)]
    contents = [[str(value)] for value in rng.random(2 * count)]
    split = Pairs.of(speakers, genders, contents, 0).split
    secrets = rng.standard_normal((count, WIDTH)).repeat(2, 0)
    return _plan(speakers, genders, split, contents=contents), secrets


def _sentences(count, seed, rng, folder):
    speakers = np.arange(count).astype(str)
    words = [rng.choice(WIDTH, 5, replace=False) for _ in speakers]
    texts = {str(n): [" ".join(WORDS[word] for word in own)] for n, own in enumerate(words)}
    plan = _plan(speakers.tolist(), [""] * count, everyone_a_target(speakers), texts=texts)
    return plan, np.array([np.isin(range(WIDTH), own) for own in words], float)


def _recordings(count, seed, rng, folder):
    samples, sounds = zip(*(_recording(folder, number) for number in range(count)), strict=True)
    speakers = np.arange(count).astype(str)
    plan = _plan(speakers.tolist(), [""] * count, everyone_a_target(speakers))
    return replace(plan, samples=samples), np.array(sounds)


@cache
def _recording(folder, number):
    sound = np.random.default_rng(number).standard_normal(_SAMPLES)
    soundfile.write(path := folder / f"{number}.wav", sound / 8, 16_000)
    spoken = Utterance(path, "hiss", str(number), {})
    facts = {"recording": read_audio(spoken).recording, "spectrum": None, "cut": False}
    return Sample((CheckedUtterance(**vars(spoken), **facts),)), sound


_PLANS = {"speaker": _voices, "text": _sentences, "audio": _recordings}
