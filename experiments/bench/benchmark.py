"""Each way to make updates takes turns on the same clips, and its time and memory are noted."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import psutil
import soundfile

from experiments.bench.turns import BARE, METHODS, SCRIPT, STOCK
from fedasr.audio import read_audio
from fedasr.config import AuditConfig
from fedasr.corpora.reading import check_columns, read_corpus
from fedasr.errors import AuditError, InputError
from fedasr.files import write_private
from fedasr.imports import ROOT
from fedasr.models.families import open_model
from fedasr.planning.plan import CheckedUtterance, Selector
from fedasr.progress import Progress
from fedasr.report.tables import Table
from fedasr.training.hardware import describe_machine, detect_hardware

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
        turns = list(product(range(passes), METHODS))
        for done, (number, method) in enumerate(turns):
            progress(done, len(turns))
            each, peak = _take_turn(method, turn, scratch / f"{number} {method}")
            seconds[method].append(each)
            peaks[method].append(peak)
        progress(len(turns), len(turns))

    median = {method: statistics.median(values) for method, values in seconds.items()}
    table = Table(
        ["Contender", "Seconds an update", "Range", "x bare", "x script", "x stock", "Peak GB"],
        [
            [
                method,
                median[method],
                f"{min(values):.2f}-{max(values):.2f}",
                *(median[method] / median[other] for other in (BARE, SCRIPT, STOCK)),
                max(peaks[method]) / 1e9,
            ]
            for method, values in seconds.items()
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


def _choose_clips(config: AuditConfig, count: int) -> list[CheckedUtterance]:
    check_columns(config.columns, [config.corpus])
    selector = Selector(open_model(config.model, config.language), config.seed)
    speakers = selector.by_speaker(read_corpus(config.corpus, config.columns).utterances)
    clips = [clip for clips in speakers for clip in clips]
    if len(clips) < count:
        raise InputError(f"The corpus has {len(clips)} usable clips, and --clips is {count}.")
    return sorted(clips, key=lambda clip: abs(clip.recording.seconds - _SECONDS))[:count]


def _write_manifest(folder: Path, clips: list[CheckedUtterance]) -> Path:
    """The engines run a real audit, so each clip becomes a speaker with a made-up class."""
    rows = []
    for number, clip in enumerate(clips):
        audio = read_audio(clip)
        soundfile.write(folder / f"{number}.wav", audio.samples, audio.recording.sample_rate)
        row = {"path": f"{number}.wav", "text": clip.text, "speaker": f"s{number}"}
        rows.append(json.dumps(row | {"side": "ab"[number % 2]}))
    write_private(folder / "clips.jsonl", "\n".join(rows))
    return folder / "clips.jsonl"


def _take_turn(method: str, config: AuditConfig, store: Path) -> tuple[float, int]:
    command = [sys.executable, "-m", "experiments.bench.turns", method]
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
            raise AuditError(f"{method.capitalize()} failed:\n{errors.read()[-1500:]}")
        return float(output.read().split()[-1]), peak


_SAMPLE_SECONDS, _NEW_HIGH = 0.1, 1.005


def peak_memory(process: subprocess.Popen[bytes]) -> int:
    """Waits for its end. Pages that processes share count once, where the system can tell."""
    peak, most_resident, root = 0, 0, psutil.Process(process.pid)
    while process.poll() is None:
        # Reading the shares stalls the processes that are being timed, so it waits for a new high.
        resident = _total(root, lambda member: member.memory_info().rss)
        if resident > _NEW_HIGH * most_resident:
            most_resident, peak = resident, max(peak, _total(root, _share))
        time.sleep(_SAMPLE_SECONDS)
    return peak


def _share(process: psutil.Process) -> int:
    usage = process.memory_full_info()
    return getattr(usage, "pss", usage.rss)


def _total(root: psutil.Process, size: Callable[[psutil.Process], int]) -> int:
    total = 0
    with suppress(psutil.Error):
        for member in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                total += size(member)
    return total
