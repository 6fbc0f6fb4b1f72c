"""Can a server rebuild the sound from an update?"""

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.io import wavfile
from torchaudio.functional import resample

from fedasr.corpora.audio import read_audio
from fedasr.corpora.reading import NODES
from fedasr.errors import InputError
from fedasr.options.audit import FOR_ATTRIBUTES, FOR_SHADOWS
from fedasr.options.records import Shadows, Speech
from fedasr.planning.plan import CheckedUtterance, Plan
from fedasr.planning.sources import Source
from fedasr.planning.speakers import filtered_corpus, plan_targets
from fedasr.progress import Progress
from fedasr.reasons import because
from fedasr.report.tables import Table
from fedasr.results.questions import AudioResult, Clip
from fedasr.statistics import sound
from fedasr.statistics.matching import pick_among_sentences, top1
from fedasr.statistics.sound import SAMPLE_RATE
from fedasr.statistics.verdict import ADAPTIVE
from fedasr.statistics.wer import count_errors, transcripts
from server.questions.question import (
    Answer,
    Planner,
    Question,
    bound_of,
    read_off,
    result_of,
    sources_of,
)
from server.questions.selection import Selection

_LONGEST = 30 * SAMPLE_RATE


@dataclass(frozen=True)
class AudioQuestion(Question):
    """Where an update is of several recordings, the first one counts."""

    family, usual_server = "audio", "trap"
    unused_options = FOR_ATTRIBUTES + FOR_SHADOWS
    learns_from_shadows, needs_model = False, True

    @staticmethod
    def planner(speech: Speech, shadows: Shadows, source: Source) -> Planner:
        if speech.corpus == NODES:
            raise InputError("The audio stays on the nodes, so there is nothing to compare with.")
        return partial(plan_targets, speech, filtered_corpus(speech, source), updates=1)

    def working_bytes(
        self, plan: Plan, attacks: int, featurizers: int, layers: int, copies: int
    ) -> int:
        return 16 * _LONGEST * len(plan.samples)

    def answer(self, seen: Selection, progress: Progress) -> Answer:
        """The sound is that of the first round."""
        plan = seen.plan
        assert plan
        targets, keys = zip(*next(iter(seen.rounds.values())), strict=True)
        spoken = [plan.samples[target].utterances[0] for target in targets]
        speakers, true = [u.speaker for u in spoken], list(map(_samples, spoken))
        ((attack, rebuilt),) = read_off(seen, self.attacks, keys).items()
        pairs = list(zip(rebuilt, true, strict=True))
        correlations = [sound.correlation(*pair) for pair in pairs]
        others = [
            np.resize(other, len(own))
            for own, other in zip(true, [*true[1:], true[0]], strict=True)
        ]
        stois = [sound.intelligibility(*pair) for pair in pairs]
        scores = pick_among_sentences(
            {attack: _likeness(rebuilt, true)},
            speakers,
            list(map(str, targets)),
            (self.permutations, self.seed),
            seen.evidence.doubting(because("one-trap")),
            bound_of(seen),
        )
        names = [f"{number:03}" for number in range(1, len(targets) + 1)]
        ranked, has_sound = np.argsort(correlations)[::-1], any(each.any() for each in rebuilt)
        result = result_of(
            AudioResult,
            seen,
            {ADAPTIVE: scores},
            attribute="audio",
            n_targets=len(targets),
            n_speakers=len(set(speakers)),
            correlation=np.median(correlations),
            correlation_other=np.median(list(map(sound.correlation, rebuilt, others))),
            stoi=np.median(stois),
            **self._word_errors(
                spoken, wer=rebuilt if has_sound else [], wer_recording=true if has_sound else []
            ),
            speaker_top1=_recognized(plan, speakers, rebuilt),
            speaker_top1_recording=_recognized(plan, speakers, true),
            examples=[
                Clip.of(
                    names[i],
                    spoken[i].text,
                    recording=sound.log_mel(true[i]),
                    rebuilt=sound.log_mel(sound.fitted(rebuilt[i], len(true[i]))),
                )
                for i in dict.fromkeys(ranked[[0, len(ranked) // 2, -1]] if has_sound else ())
            ],
        )
        files = {
            f"sound/{name}-{label}.wav": _wav(samples)
            for name, pair in zip(names, pairs if has_sound else (), strict=False)
            for label, samples in zip(("rebuilt", "recording"), pair, strict=True)
        }
        paths = map(sources_of(plan).__getitem__, targets)
        rows = list(zip(paths, speakers, names, correlations, stois, strict=True))
        header = ["path", "speaker", "sound", "correlation", "stoi"]
        return Answer(result, Table(header, rows), files)

    def _word_errors(
        self, spoken: Sequence[CheckedUtterance], **sounds: Sequence[np.ndarray]
    ) -> dict[str, float | None]:
        """Only on recordings that the model hears whole, and only if it can decode."""
        model, hardware, rates = self.model, self.hardware, dict.fromkeys(sounds)
        whole = [i for i, u in enumerate(spoken) if not u.cut and u.recording.seconds <= 30]
        if not (model and hardware and whole and all(sounds.values())):
            return rates
        network = model.load(self.seed).to(hardware.device)
        speakers, said = [spoken[i].speaker for i in whole], [spoken[i].text for i in whole]
        for name, clips in sounds.items():
            padded = (
                torch.tensor(sound.fitted(clips[i], max(len(clips[i]), SAMPLE_RATE))) for i in whole
            )
            inputs = (resample(each, SAMPLE_RATE, model.sample_rate).numpy() for each in padded)
            with suppress(InputError):
                decoded = transcripts(network, model, inputs, hardware)
                rates[name] = count_errors(
                    speakers, said, decoded, model.language, model.spellings
                ).rate
        return rates


def _recognized(plan: Plan, speakers: Sequence[str], clips: Sequence[np.ndarray]) -> float | None:
    own = {s: clip for s, clip in zip(speakers, clips, strict=True) if s in plan.spare}
    if len(own) < 2:
        return None
    known = np.stack([sound.voice_embedding(_samples(plan.spare[speaker])) for speaker in own])
    heard = np.stack([sound.voice_embedding(clip) for clip in own.values()])
    return float(top1(heard @ known.T, ~np.eye(len(own), dtype=bool)).mean())


def _likeness(rebuilt: Sequence[np.ndarray], true: Sequence[np.ndarray]) -> np.ndarray:
    """(rebuilt, true). Neither a clip's length nor its average spectrum earns anything."""
    length = min(map(len, true))

    def rows(clips: Sequence[np.ndarray]) -> np.ndarray:
        levels = np.stack([sound.log_mel(sound.fitted(clip, length)) for clip in clips]).astype(
            float
        )
        flat = (levels - levels.mean(2, keepdims=True)).reshape(len(clips), -1)
        return flat / np.linalg.norm(flat, axis=1, keepdims=True).clip(min=1e-3)

    return rows(rebuilt) @ rows(true).T


def _samples(utterance: CheckedUtterance) -> np.ndarray:
    return read_audio(utterance).at_rate(SAMPLE_RATE)[:_LONGEST]


def _wav(samples: np.ndarray) -> bytes:
    content, peak = io.BytesIO(), np.abs(samples).max(initial=1e-9)
    wavfile.write(content, SAMPLE_RATE, (samples / peak * 0.9 * 2**15).astype(np.int16))
    return content.getvalue()
