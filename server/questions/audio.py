"""Can a server rebuild the sound from an update?"""

import io
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from pystoi import stoi
from scipy.fft import dct
from scipy.io import wavfile
from torchaudio.functional import resample
from torchaudio.transforms import MelSpectrogram

from attacks.transcript import SAMPLES_KEPT
from fedasr.corpora.audio import read_audio
from fedasr.corpora.reading import NODES
from fedasr.errors import InputError
from fedasr.options.audit import FOR_ATTRIBUTES, FOR_SHADOWS
from fedasr.options.base import Speech
from fedasr.planning.plan import CheckedUtterance, Plan
from fedasr.planning.sources import Source
from fedasr.planning.speakers import filtered_corpus, plan_targets
from fedasr.progress import Progress
from fedasr.reasons import because
from fedasr.report.tables import Table
from fedasr.results.questions import AudioResult, RebuiltClip
from fedasr.statistics.matching import pick_among_sentences, top1
from fedasr.statistics.verdict import ADAPTIVE
from fedasr.statistics.wer import count_errors, transcripts
from server.questions.question import Answer, Planner, Question
from server.questions.selection import Selection

SAMPLE_RATE = 16_000
_WINDOW, _HOP, _BANDS = 400, 160, 80
# In powers of ten, below the loudest value and the loudest frame.
_RANGE, _SPEECH_RANGE = 8.0, 2.5
_CEPSTRA = 40
_SHORTEST_FOR_STOI = SAMPLE_RATE * 2 // 5


@dataclass(frozen=True)
class AudioQuestion(Question):
    """Where an update is of several recordings, the first one counts."""

    family, usual_server = "audio", "trap"
    unused_options = (*FOR_ATTRIBUTES, *FOR_SHADOWS, "strategy", "keep")
    learns_from_shadows, needs_model = False, True

    @staticmethod
    def planner(speech: Speech, source: Source) -> Planner:
        if speech.corpus == NODES:
            raise InputError("The audio stays on the nodes, so there is nothing to compare with.")
        return partial(plan_targets, speech, filtered_corpus(speech, source), updates=1)

    def answer(self, seen: Selection, progress: Progress) -> Answer:
        """The sound is that of the first round."""
        plan = seen.plan
        assert plan
        targets, keys = zip(*next(iter(seen.rounds.values())), strict=True)
        spoken = [plan.samples[target].utterances[0] for target in targets]
        speakers, true = [u.speaker for u in spoken], list(map(_samples, spoken))
        ((attack, rebuilt),) = self.read_off(seen, keys).items()
        pairs = list(zip(rebuilt, true, strict=True))
        correlations = [correlation(*pair) for pair in pairs]
        others = [
            np.resize(other, len(own))
            for own, other in zip(true, [*true[1:], true[0]], strict=True)
        ]
        stois = [intelligibility(*pair) for pair in pairs]
        scores = pick_among_sentences(
            {attack: _likeness(rebuilt, true)},
            speakers,
            list(map(str, targets)),
            (self.permutations, self.seed),
            seen.evidence.doubting(because("one-trap")),
            seen.bound(),
        )
        names = [f"{number:03}" for number in range(1, len(targets) + 1)]
        ranked, has_sound = np.argsort(correlations)[::-1], any(each.any() for each in rebuilt)
        result = seen.result(
            AudioResult,
            {ADAPTIVE: scores},
            attribute="audio",
            n_targets=len(targets),
            n_speakers=len(set(speakers)),
            correlation=np.median(correlations),
            correlation_other=np.median(list(map(correlation, rebuilt, others))),
            stoi=np.median(stois),
            **self._word_errors(
                spoken, wer=rebuilt if has_sound else [], wer_recording=true if has_sound else []
            ),
            speaker_top1=_recognized(plan, speakers, rebuilt),
            speaker_top1_recording=_recognized(plan, speakers, true),
            examples=[
                RebuiltClip.of(
                    names[i],
                    spoken[i].text,
                    recording=log_mel(true[i]),
                    rebuilt=log_mel(fitted(rebuilt[i], len(true[i]))),
                )
                for i in dict.fromkeys(ranked[[0, len(ranked) // 2, -1]] if has_sound else ())
            ],
        )
        files = {
            f"sound/{name}-{label}.wav": _wav(samples)
            for name, pair in zip(names, pairs if has_sound else (), strict=False)
            for label, samples in zip(("rebuilt", "recording"), pair, strict=True)
        }
        paths = map(seen.source, targets, keys)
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
                torch.tensor(fitted(clips[i], max(len(clips[i]), SAMPLE_RATE))) for i in whole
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
    known = np.stack([voice_embedding(_samples(plan.spare[speaker])) for speaker in own])
    heard = np.stack([voice_embedding(clip) for clip in own.values()])
    return float(top1(heard @ known.T, ~np.eye(len(own), dtype=bool)).mean())


def _likeness(rebuilt: Sequence[np.ndarray], true: Sequence[np.ndarray]) -> np.ndarray:
    """(rebuilt, true). Neither a clip's length nor its average spectrum earns anything."""
    length = min(map(len, true))

    def rows(clips: Sequence[np.ndarray]) -> np.ndarray:
        levels = np.stack([log_mel(fitted(clip, length)) for clip in clips]).astype(float)
        flat = (levels - levels.mean(2, keepdims=True)).reshape(len(clips), -1)
        return flat / np.linalg.norm(flat, axis=1, keepdims=True).clip(min=1e-3)

    return rows(rebuilt) @ rows(true).T


def _samples(utterance: CheckedUtterance) -> np.ndarray:
    return read_audio(utterance).at_rate(SAMPLE_RATE)[:SAMPLES_KEPT]


def _wav(samples: np.ndarray) -> bytes:
    content, peak = io.BytesIO(), np.abs(samples).max(initial=1e-9)
    wavfile.write(content, SAMPLE_RATE, (samples / peak * 0.9 * 2**15).astype(np.int16))
    return content.getvalue()


@cache
def _mel_spectrogram() -> MelSpectrogram:
    return MelSpectrogram(
        SAMPLE_RATE, _WINDOW, hop_length=_HOP, n_mels=_BANDS, norm="slaney", mel_scale="slaney"
    )


def log_mel(samples: np.ndarray) -> np.ndarray:
    """Return log10 of the power in 80 bands by frames of 10 ms, floored 80 dB below its peak."""
    padded = torch.tensor(fitted(samples, max(len(samples), _WINDOW)))
    levels = _mel_spectrogram()(padded).clamp(min=1e-10).log10().numpy()
    return levels.clip(min=levels.max() - _RANGE)


def correlation(rebuilt: np.ndarray, true: np.ndarray) -> float:
    """Return Pearson's r of the log-mel spectrograms over the true length, or 0 for silence.

    Any two clips of speech correlate somewhat, so compare it with that of another clip.
    """
    one, other = (log_mel(fitted(samples, len(true))).ravel() for samples in (rebuilt, true))
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0


def intelligibility(rebuilt: np.ndarray, true: np.ndarray) -> float:
    """Return the STOI of Taal et al., or 0 for silence and for under 0.4 s of speech."""
    rebuilt = fitted(rebuilt, len(true))
    if len(true) < _SHORTEST_FOR_STOI or not (rebuilt.any() and true.any()):
        return 0.0
    with warnings.catch_warnings():
        # pystoi then gives 1e-5.
        warnings.filterwarnings("ignore", "Not enough STFT frames")
        return float(stoi(true, rebuilt, SAMPLE_RATE))


def voice_embedding(samples: np.ndarray) -> np.ndarray:
    """Return the mean cepstrum of the loud frames at unit length, or zeros for silence.

    It is a weak description of a speaker and their microphone, which ignores the volume.
    """
    levels = log_mel(samples).astype(np.float64)
    loudness = levels.max(0)
    spectrum = levels[:, loudness >= loudness.max() - _SPEECH_RANGE].mean(1)
    # Without these weights, the slope that all speech has would decide the cosine.
    cepstrum = dct(spectrum, norm="ortho")[1:_CEPSTRA] * np.arange(1, _CEPSTRA)
    return cepstrum / np.linalg.norm(cepstrum) if np.ptp(levels) else np.zeros_like(cepstrum)


def fitted(samples: np.ndarray, length: int) -> np.ndarray:
    return np.pad(samples[:length], (0, max(length - len(samples), 0))).astype(np.float32)
