"""The contenders take turns on the same clips."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import soundfile

from experiments.bench.contenders import BARE, CONTENDERS, SCRIPT, STOCK
from experiments.bench.memory import peak_memory
from fedasr.audio import read_audio
from fedasr.config import AuditConfig
from fedasr.corpora.catalog import read_corpus
from fedasr.errors import AuditError, InputError
from fedasr.files import write_private
from fedasr.imports import ROOT
from fedasr.machine import describe_machine
from fedasr.models.checkpoint import Checkpoint
from fedasr.planning.selection import Clip, Selector
from fedasr.report.tables import Table
from fedasr.training.hardware import detect_hardware
from server.status import Progress

_ATTACKS, _SECONDS = "centroid,gram", 3.5


def benchmark(
    options: Mapping[str, Any], n_clips: int, passes: int, progress: Progress
) -> tuple[Table, str]:
    """The table, and a sentence on its conditions. Both are also written to `out`, if given."""
    seconds, peaks = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        config = AuditConfig(**{"corpus": "demo", "out": scratch, **options}, attribute="side")
        clips = _choose_clips(config, n_clips)
        manifest = _write_manifest(scratch, clips)
        turn = config.but(corpus=manifest, columns=(), attack=_ATTACKS, out=scratch / "out")
        turns = list(product(range(passes), CONTENDERS))
        for done, (number, contender) in enumerate(turns):
            progress(done, len(turns))
            each, peak = _take_turn(contender, turn, scratch / f"{number} {contender}")
            seconds[contender].append(each)
            peaks[contender].append(peak)
        progress(len(turns), len(turns))

    median = {contender: statistics.median(values) for contender, values in seconds.items()}
    table = Table(
        ["Contender", "Seconds an update", "Range", "x bare", "x script", "x stock", "Peak GB"],
        [
            [
                contender,
                median[contender],
                f"{min(values):.2f}-{max(values):.2f}",
                *(median[contender] / median[other] for other in (BARE, SCRIPT, STOCK)),
                max(peaks[contender]) / 1e9,
            ]
            for contender, values in seconds.items()
        ],
    )
    hardware, lengths = detect_hardware("auto"), [clip.recording.seconds for clip in clips]
    conditions = (
        f"{config.model}, {len(clips)} clips of {min(lengths):.1f} to {max(lengths):.1f} s, median "
        f"of {passes} turns. {describe_machine()}; {hardware.device} in {hardware.precision}, but "
        f"the script and stock Flower in fp32. The engines run --attack {_ATTACKS}."
    )
    if "out" in options:
        write_private(config.out / "bench.csv", table.to_csv())
        write_private(config.out / "bench.md", f"{table.to_markdown()}\n{conditions}\n")
    return table, conditions


def _choose_clips(config: AuditConfig, count: int) -> list[Clip]:
    selector = Selector(Checkpoint(config.model, config.language).family, config.seed)
    speakers = selector.by_speaker(read_corpus(config.corpus, config.columns).utterances)
    clips = [clip for clips in speakers for clip in clips]
    if len(clips) < count:
        raise InputError(f"The corpus has {len(clips)} usable clips, and --clips is {count}.")
    return sorted(clips, key=lambda clip: abs(clip.recording.seconds - _SECONDS))[:count]


def _write_manifest(folder: Path, clips: list[Clip]) -> Path:
    """The engines run a real audit, so each clip becomes a speaker with a made-up class."""
    rows = []
    for number, clip in enumerate(clips):
        audio = read_audio(clip.utterance)
        soundfile.write(folder / f"{number}.wav", audio.samples, audio.recording.sample_rate)
        row = {"path": f"{number}.wav", "text": clip.utterance.text, "speaker": f"s{number}"}
        rows.append(json.dumps(row | {"side": "ab"[number % 2]}))
    write_private(folder / "clips.jsonl", "\n".join(rows))
    return folder / "clips.jsonl"


def _take_turn(contender: str, config: AuditConfig, store: Path) -> tuple[float, int]:
    command = [sys.executable, "-m", "experiments.bench.contenders", contender]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [*command, config.model_dump_json()],
            cwd=ROOT,
            env=os.environ | {"FEDASR_CACHE": str(store)},
            stdout=output,
            stderr=errors,
        )
        peak = peak_memory(process)
        for file in (output, errors):
            file.seek(0)
        if process.returncode:
            raise AuditError(f"{contender.capitalize()} failed:\n{errors.read()[-1500:]}")
        return float(output.read().split()[-1]), peak
