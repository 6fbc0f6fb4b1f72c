"""What each kind of training leaves of a voice, for a server that sets a trap.

python -m tests.measurements.traps SPEECH.csv PUBLIC.csv

It hears every third speaker in the second half of SPEECH, as the traps were developed on the first
half. The guard gets four clips of PUBLIC.
"""

import sys
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle

import numpy as np
import torch

from attacks.servers.catalog import build_trap
from fedasr.corpora.audio import read_audio
from fedasr.corpora.reading import read_corpus
from fedasr.defenses.guard import Guard
from fedasr.defenses.specs import parse_defenses
from fedasr.hardware.machine import Hardware, prepare_process
from fedasr.models.families import open_model
from fedasr.models.weights import load_weights, trainable_weights
from fedasr.statistics.wer import count_errors
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import train
from server.questions.audio import SAMPLE_RATE, correlation, intelligibility

WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"
SGD, BF16 = LocalTraining("sgd", 1e-3), Hardware("cpu", "bf16")
CLIPS_A_SPEAKER = 6


@dataclass(frozen=True)
class Row:
    label: str
    model: str = WHISPER
    training: LocalTraining = field(default_factory=LocalTraining)
    defense: str = ""
    precision: str = "bf16"
    utterances: int = 1
    takes: int = 1
    """How many updates of each speaker are heard."""
    quiet: bool = False
    shrunk: bool = False
    """Whether the trap is cut down until the guard accepts it."""


ROWS = [
    Row("Default training", takes=2),
    Row("SGD at 1e-3", training=SGD, takes=2),
    Row("fp32", precision="fp32"),
    Row("3 steps", training=LocalTraining(steps=3)),
    Row("3 steps on 3 utterances (the first)", training=LocalTraining(steps=3), utterances=3),
    *(
        Row(f"`{spec}`", defense=spec)
        for spec in (
            *("clip:norm=0.00001", "quantize:bits=8", "quantize:bits=4", "quantize:bits=1"),
            *("biases", "lora", "local-dp:epsilon=1"),
        )
    ),
    Row("Quiet trap", quiet=True, takes=2),
    Row("Quiet trap, shrunk to pass the guard", quiet=True, shrunk=True),
    Row("Wav2Vec2-Base, default training", WAV2VEC2, takes=2),
    Row("Wav2Vec2-Base, eval mode, SGD", WAV2VEC2, LocalTraining("sgd", 1e-3, mode="eval")),
]


def clip_of(utterance):
    return read_audio(utterance).at_rate(SAMPLE_RATE), utterance.text


@cache
def opened(name):
    model = open_model(name, "en")
    return model, model.load(0).eval()


@torch.no_grad()
def wer(model, network, clips):
    """A runaway transcript counts as all of its words wrong, and no more."""
    with BF16.autocast():
        heard = model.transcribe(network.eval(), [samples for samples, _ in clips])
    said = [text for _, text in clips]
    return count_errors([""] * len(said), said, heard, "en", model.spellings).capped()


def shrunk(weights, start):
    """Halve the change to each tensor until the guard accepts that tensor."""
    for name, honest in start.weights.items():
        guard, tensor = Guard({name: honest}, start.trained & {name}), weights[name]
        while guard.refusal({name: tensor}):
            tensor = (tensor + honest) / 2
        yield name, tensor


def measure(row, speakers, public, recording_wer):
    model, honest = opened(row.model)
    defenses = parse_defenses(row.defense, layout=model.layout)
    start = GlobalModel.build(model, defenses, 0)
    if not (trap := build_trap(model, start, row.training, row.quiet)):
        return [row.label, "", "no trap", "", "", "", ""]
    weights = dict(shrunk(trap.weights, start)) if row.shrunk else trap.weights
    network, pairs = model.load(0), []
    defenses.alter_model(network, 0)
    turns = [clips[take:][: row.utterances] for take in range(row.takes) for clips in speakers]
    for seed, clips in enumerate(turns):
        load_weights(network, weights)
        examples = cycle([model.example(*clip) for clip in clips])
        train(model, network, examples, row.training, Hardware("cpu", row.precision), seed)
        update = {name: t - weights[name] for name, t in trainable_weights(network).items()}
        if defenses.on("update").stages:
            update = defenses.alter_update(update, np.random.default_rng(seed))
            update = {name: weights[name] + t - weights[name] for name, t in update.items()}
        pairs.append((trap.rebuild(update), *clips[0]))
    refusal = Guard(start.weights, start.trained, model, public).refusal(weights)
    return [
        row.label,
        str(len(pairs)),
        *(f"{np.median([f(*p[:2]) for p in pairs]):.3f}" for f in (correlation, intelligibility)),
        f"{wer(model, honest, [(rebuilt, text) for rebuilt, _, text in pairs]).rate:.2f}",
        f"{recording_wer(row.model, row.takes):.2f}",
        "refuses" if refusal else "accepts",
    ]


def describe_quiet_model(speakers, public):
    model, honest = opened(WHISPER)
    start = GlobalModel.build(model, parse_defenses(""), 0)
    altered, weights = model.load(0), build_trap(model, start, LocalTraining(), quiet=True).weights
    load_weights(altered, weights)
    rates = []
    for network in (honest, altered):
        counts = [wer(model, network, clips) for clips in speakers]
        words = sum(sum(count.words) for count in counts)
        rates.append(sum(sum(count.errors) for count in counts) / words)
    refusal = Guard(start.weights, start.trained, model, public, drift=np.inf).refusal(weights)
    answer = "refuses" if refusal else "accepts"
    return (
        f"On {words} words, the honest model's WER is {rates[0]:.3f}, and the quiet trap's "
        f"{rates[1]:.3f}. The guard's test of speech alone {answer} it."
    )


def main(speech, public_speech):
    prepare_process(1)
    utterances = list(read_corpus(speech).utterances)
    names = sorted({u.speaker for u in utterances})
    speakers = [
        [clip_of(u) for u in [u for u in utterances if u.speaker == name][:CLIPS_A_SPEAKER]]
        for name in names[len(names) // 2 :: 3]
    ]
    public = [clip_of(u) for u in list(read_corpus(public_speech).utterances)[:4]]

    @cache
    def recording_wer(name, takes):
        return wer(*opened(name), [clip for clips in speakers for clip in clips[:takes]]).rate

    def show(*cells):
        print("|", " | ".join(cells), "|", flush=True)

    show("Training", "Clips", "Correlation", "STOI", "WER", "WER of the recording", "Guard")
    show(*["---"] * 7)
    firsts = [clips[0][0] for clips in speakers]
    others = list(zip(firsts, firsts[1:] + firsts[:1], strict=True))
    null = (np.median([f(*pair) for pair in others]) for f in (correlation, intelligibility))
    show(
        "No attack: another speaker's clip",
        str(len(others)),
        *(f"{x:.3f}" for x in null),
        *[""] * 3,
    )
    for row in ROWS:
        show(*measure(row, speakers, public, recording_wer))
    print("\n" + describe_quiet_model(speakers, public))


if __name__ == "__main__":
    main(*sys.argv[1:])
