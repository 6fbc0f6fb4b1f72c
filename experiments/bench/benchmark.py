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
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import psutil
import soundfile

from experiments.bench import stock
from experiments.launcher.launch import COMPONENTS, run_app, workers_for
from fedasr.corpora.audio import read_audio
from fedasr.corpora.reading import check_columns, read_corpus
from fedasr.errors import AuditError, InputError, counted
from fedasr.hardware import machine
from fedasr.models.families import open_model
from fedasr.models.huggingface import HuggingFaceModel
from fedasr.options.audit import AuditConfig
from fedasr.planning.plan import CheckedUtterance, Selector
from fedasr.plugins import ROOT
from fedasr.progress import Progress
from fedasr.report.tables import Cell, Table
from fedasr.storage.files import check_replaceable, write_private
from server.audit.audit import run_audit
from server.audit.preparation import prepare
from server.engines.local import LocalEngine
from server.federation.runtime import runtime_for
from server.federation.uploads import TRAINING

BARE, SCRIPT, STOCK = "bare forward and backward pass", "plain script", "stock Flower"
LOCAL, FLOWER = "local engine", "flower engine"
DEFAULT, PRIVATE = "local engine, default attacks", "local engine, default attacks, local-dp"
_ATTACKS, _SECONDS = "centroid,gram", 3.5
_SAMPLE_SECONDS, _NEW_HIGH = 0.1, 1.005
_FILES = {"bench.csv": "Contender,", "bench.md": "| Contender"}
"""Each file's start tells it from a user's own of that name."""


class Stopwatch:
    """A `Progress` that notes when each update ends."""

    def __init__(self) -> None:
        self.steps_an_update, self._ticks = 1, dict[int, float]()

    def __call__(self, done: int, due: int, stage: str = "") -> None:
        if done and done % self.steps_an_update == 0 and stage in ("", TRAINING):
            self._ticks.setdefault(done // self.steps_an_update, time.perf_counter())

    def pace(self) -> float:
        """From the end of the first update, which also pays for starting up."""
        first, last = min(self._ticks), max(self._ticks)
        return (self._ticks[last] - self._ticks[first]) / max(last - first, 1)


def _plain(row: str, config: AuditConfig, watch: Stopwatch) -> None:
    if row == BARE:
        machine.keep_freed_memory()
    hardware = machine.detect_hardware(config.precision, config.device)
    network, examples = stock.load(config, stock=row == SCRIPT)
    network.to(hardware.device)
    for done, example in enumerate(examples, start=1):
        if row == BARE:
            stock.bare_pass(network, example, hardware)
        else:
            stock.plain_update(network, example, config.local_training.lr)
        watch(done, len(examples))


def _stock_flower(config: AuditConfig, watch: Stopwatch) -> None:
    federation = replace(workers_for(config.clients), nodes=len(prepare(config).plan.samples))
    run_app(stock.COMPONENTS, config.to_run_config(), federation, watch)


def _local(config: AuditConfig, watch: Stopwatch, **changes: str) -> None:
    machine.keep_freed_memory()
    audit = prepare(config.but(**changes))
    # Under noise, each training also gives a noise-free shadow.
    watch.steps_an_update = 2 if audit.is_obscured else 1
    with runtime_for(audit.config, LocalEngine(audit.config.clients), watch) as runtime:
        run_audit(audit, runtime)


def _flower(config: AuditConfig, watch: Stopwatch) -> None:
    run_app(COMPONENTS, config.to_run_config(), workers_for(config.clients), watch)


METHODS: dict[str, Callable[[AuditConfig, Stopwatch], None]] = {
    **{row: partial(_plain, row) for row in (BARE, SCRIPT)},
    LOCAL: _local,
    DEFAULT: partial(_local, attack=""),
    PRIVATE: partial(_local, attack="", defense="local-dp:epsilon=8"),
    STOCK: _stock_flower,
    FLOWER: _flower,
}


def benchmark(
    options: Mapping[str, Any], n_clips: int, passes: int, progress: Progress
) -> tuple[Table, str]:
    seconds, peaks = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        config = AuditConfig(**{"corpus": "demo", "out": scratch, **options}, attribute="side")
        for file, start in _FILES.items():
            check_replaceable(config.out / file, start)
        clips = _choose_clips(config, n_clips)
        manifest = _write_manifest(scratch, clips)
        turn = config.but(corpus=manifest, columns=(), attack=_ATTACKS, out=scratch / "out")
        turns = list(product(range(passes), METHODS))
        for done, (number, method) in enumerate(turns):
            progress(done, len(turns), method)
            output, peak = _run(method, turn, scratch / f"{number} {method}")
            seconds[method].append(float(output.splitlines()[-1]))
            peaks[method].append(peak)
        progress(len(turns), len(turns))

    median = {row: statistics.median(values) for row, values in seconds.items()}
    rows: list[list[Cell]] = []
    for row, values in seconds.items():
        ratios = [median[row] / median[yardstick] for yardstick in (BARE, SCRIPT, STOCK)]
        spread = f"{min(values):.2f}-{max(values):.2f}"
        rows.append([row, median[row], spread, *ratios, max(peaks[row]) / 1e9])
    header = ["Contender", "Seconds an update", "Range", "x bare", "x script", "x stock", "Peak GB"]
    table = Table(header, rows)
    hardware = machine.detect_hardware(config.precision, config.device)
    lengths = [clip.recording.seconds for clip in clips]
    conditions = (
        f"{config.model}, {len(clips)} clips of {min(lengths):.1f} to {max(lengths):.1f} s, median "
        f"of {counted(passes, 'run')}. {machine.describe_machine()}; {hardware.device} in "
        f"{hardware.precision}, but the script and stock Flower in fp32. Unless a row says "
        f"otherwise, the engines run --attack {_ATTACKS}."
    )
    if "out" in options:
        write_private(config.out / "bench.csv", table.to_csv())
        write_private(config.out / "bench.md", f"{table.to_markdown()}\n{conditions}\n")
    return table, conditions


def _choose_clips(config: AuditConfig, count: int) -> list[CheckedUtterance]:
    check_columns(config.columns, [config.corpus])
    if not isinstance(model := open_model(config.model, config.language), HuggingFaceModel):
        raise InputError("The benchmark's yardsticks need a Hugging Face model.")
    selector = Selector(model, config.seed)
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


def _run(name: str, config: AuditConfig, store: Path) -> tuple[str, int]:
    command = [sys.executable, "-m", __name__, name, config.model_dump_json()]
    env = os.environ | {"FEDASR_CACHE": str(store)}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=output, stderr=errors)
        peak = peak_memory(process)
        for file in (output, errors):
            file.seek(0)
        if process.returncode:
            raise AuditError(f"{name.capitalize()} failed:\n{errors.read()[-1500:]}")
        return output.read(), peak


def peak_memory(process: subprocess.Popen[bytes]) -> int:
    """Waits for its end. Pages that processes share count once, where the system can tell."""
    peak, most_resident, root = 0, 0, psutil.Process(process.pid)
    while process.poll() is None:
        # A process that ends meanwhile costs one sample.
        with suppress(psutil.Error):
            family = [root, *root.children(recursive=True)]
            alive = [member for member in family if member.status() != psutil.STATUS_ZOMBIE]
            resident = sum(member.memory_info().rss for member in alive)
            # Reading the shares stalls the processes that are timed, so it waits for a new high.
            if resident > _NEW_HIGH * most_resident:
                usages = [member.memory_full_info() for member in alive]
                peak = max(peak, sum(getattr(usage, "pss", usage.rss) for usage in usages))
                most_resident = resident
        time.sleep(_SAMPLE_SECONDS)
    return peak


def main(name: str, config: AuditConfig) -> None:
    machine.prepare_process(config.threads)
    METHODS[name](config, watch := Stopwatch())
    print(watch.pace())


if __name__ == "__main__":
    main(sys.argv[1], AuditConfig.model_validate_json(sys.argv[2]))
