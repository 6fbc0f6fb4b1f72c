"""The question of the sound: how it is put, and how what was rebuilt is scored."""

import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.io import wavfile
from torchaudio.functional import resample

from fedasr.corpora.audio import read_audio
from fedasr.errors import InputError
from fedasr.hardware.machine import detect_hardware
from fedasr.models.model import Model
from fedasr.options.audit import FOR_ATTRIBUTES, FOR_SHADOWS, AuditConfig
from fedasr.planning.plan import CheckedUtterance, Plan, Selector
from fedasr.planning.sources import Source
from fedasr.planning.speakers import filtered_corpus, plan_targets
from fedasr.report.tables import Table
from fedasr.results.audio import AudioResult, Clip
from fedasr.statistics import sound
from fedasr.statistics.matching import pick_among_sentences, top1
from fedasr.statistics.scores import ADAPTIVE
from fedasr.statistics.sound import SAMPLE_RATE
from fedasr.statistics.splits import Split
from fedasr.statistics.wer import count_errors, transcripts
from server.questions.evidence import Evidence
from server.questions.question import Answer, Planner, Question

_LONGEST = 30 * SAMPLE_RATE
_ONE_TRAP = "a trap's failure shows little, as one that is built otherwise may still work"


@dataclass(frozen=True)
class AudioQuestion(Question):
    """This question asks whether a server can rebuild the sound from an update.

    It alone holds the recordings. Where an update is of several, the first one counts.
    """

    attacks, usual_server = "audio", "trap"
    unused_options = (*FOR_ATTRIBUTES, *FOR_SHADOWS)
    learns_from_shadows, needs_model = False, True

    split: Split
    spare: Mapping[str, CheckedUtterance]
    """For each speaker who has one, a recording that is not trained on."""
    model: Model
    config: AuditConfig

    @classmethod
    def planner(cls, config: AuditConfig, source: Source) -> Planner:
        if config.corpus == "nodes":
            raise InputError("The audio stays on the nodes, so there is nothing to compare with.")
        corpus = filtered_corpus(config, source)

        def plan(selector: Selector) -> tuple[Plan, Question]:
            plan, spare = plan_targets(config, corpus, selector, updates=1)
            return plan, cls(plan.split, spare, selector.model, config)

        return plan

    def without(self, failures: Mapping[int, str]) -> "AudioQuestion":
        return replace(self, split=self.split.without(list(failures)))

    def working_bytes(self, attacks: int, featurizers: int, layers: int, copies: int) -> int:
        return 16 * _LONGEST * len(self.split.targets)

    def answer(self, evidence: Evidence) -> Answer:
        """The sound is that of the first round."""
        circumstances, targets = evidence.circumstances, self.split.targets.tolist()
        spoken = [evidence.samples[target].utterances[0] for target in targets]
        speakers, true = [u.speaker for u in spoken], list(map(_samples, spoken))
        ((attack, rebuilt),) = next(evidence.adversary.read(targets)).items()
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
            (self.config.permutations, self.config.seed),
            [*circumstances.doubts, _ONE_TRAP],
            circumstances.bound,
        )
        names = [f"{number:03}" for number in range(1, len(targets) + 1)]
        ranked, has_sound = np.argsort(correlations)[::-1], any(each.any() for each in rebuilt)
        result = AudioResult.of(
            circumstances,
            {ADAPTIVE: scores},
            attribute="audio",
            chance=self.chance,
            n_targets=len(targets),
            n_speakers=len(set(speakers)),
            correlation=np.median(correlations),
            correlation_other=np.median(list(map(sound.correlation, rebuilt, others))),
            stoi=np.median(stois),
            **self._word_errors(
                spoken, wer=rebuilt if has_sound else [], wer_recording=true if has_sound else []
            ),
            speaker_top1=self._recognized(speakers, rebuilt),
            speaker_top1_recording=self._recognized(speakers, true),
            examples=[
                Clip.of(
                    names[i],
                    spoken[i].text,
                    recording=sound.log_mel(true[i]),
                    rebuilt=sound.log_mel(_fitted(rebuilt[i], len(true[i]))),
                )
                for i in dict.fromkeys(ranked[[0, len(ranked) // 2, -1]] if has_sound else ())
            ],
        )
        files = {
            f"sound/{name}-{label}.wav": _wav(samples)
            for name, pair in zip(names, pairs if has_sound else (), strict=False)
            for label, samples in zip(("rebuilt", "recording"), pair, strict=True)
        }
        rows = zip(
            [evidence.sources[t] for t in targets],
            speakers,
            names,
            correlations,
            stois,
            strict=True,
        )
        return Answer(
            result, Table(["path", "speaker", "sound", "correlation", "stoi"], list(rows)), files
        )

    def _word_errors(
        self, spoken: Sequence[CheckedUtterance], **sounds: Sequence[np.ndarray]
    ) -> dict[str, float | None]:
        """Only on recordings that the model hears whole, and only if it can decode."""
        model, rates = self.model, dict.fromkeys(sounds)
        whole = [i for i, u in enumerate(spoken) if not u.cut and u.recording.seconds <= 30]
        if not (whole and all(sounds.values())):
            return rates
        hardware = detect_hardware(
            self.config.precision, "auto" if self.config.device == "cuda" else self.config.device
        )
        network = model.load(self.config.seed).to(hardware.device)
        speakers, said = [spoken[i].speaker for i in whole], [spoken[i].text for i in whole]
        for name, clips in sounds.items():
            padded = (
                torch.tensor(_fitted(clips[i], max(len(clips[i]), SAMPLE_RATE))) for i in whole
            )
            inputs = (resample(each, SAMPLE_RATE, model.sample_rate).numpy() for each in padded)
            with suppress(InputError):
                decoded = transcripts(network, model, inputs, hardware)
                rates[name] = count_errors(
                    speakers, said, decoded, model.language, model.spellings
                ).rate
        return rates

    def _recognized(self, speakers: Sequence[str], clips: Sequence[np.ndarray]) -> float | None:
        own = {s: clip for s, clip in zip(speakers, clips, strict=True) if s in self.spare}
        if len(own) < 2:
            return None
        known = np.stack([sound.voice_embedding(_samples(self.spare[speaker])) for speaker in own])
        cosines = (
            np.stack([sound.voice_embedding(_fitted(c, max(len(c), 1))) for c in own.values()])
            @ known.T
        )
        return float(top1(cosines, ~np.eye(len(own), dtype=bool)).mean())


def _likeness(rebuilt: Sequence[np.ndarray], true: Sequence[np.ndarray]) -> np.ndarray:
    """(rebuilt, true). Neither a clip's length nor its average spectrum earns anything."""
    length = min(map(len, true))

    def rows(clips: Sequence[np.ndarray]) -> np.ndarray:
        levels = np.stack([sound.log_mel(_fitted(clip, length)) for clip in clips]).astype(float)
        flat = (levels - levels.mean(2, keepdims=True)).reshape(len(clips), -1)
        return flat / np.linalg.norm(flat, axis=1, keepdims=True).clip(min=1e-3)

    return rows(rebuilt) @ rows(true).T


def _samples(utterance: CheckedUtterance) -> np.ndarray:
    return read_audio(utterance).at_rate(SAMPLE_RATE)[:_LONGEST]


def _fitted(samples: np.ndarray, length: int) -> np.ndarray:
    return np.pad(samples[:length], (0, max(length - len(samples), 0)))


def _wav(samples: np.ndarray) -> bytes:
    content, peak = io.BytesIO(), np.abs(samples).max(initial=1e-9)
    wavfile.write(content, SAMPLE_RATE, (samples / peak * 0.9 * 2**15).astype(np.int16))
    return content.getvalue()
