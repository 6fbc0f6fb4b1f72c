"""The figures of docs/scaling.md, as Markdown. Run it on a machine with two idle cores.

    python -m tests.measurements.speed MANIFEST FOLDER

The manifest is a CSV file with 24 speakers of each gender, and 2 clips of each. A step starts from
an empty store, and leaves its output in FOLDER/STEP.txt. The tables also go to FOLDER/tables.md.
"""

import argparse
import json
import os
import queue
import subprocess
import sys
import threading
import time
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from csv import DictReader
from pathlib import Path
from statistics import median
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
CPU = {"precision": "fp32", "device": "cpu"}
ONE_THREAD = CPU | {"threads": 1}
LOCAL = ONE_THREAD | {"engine": "local"}
MOST_SECONDS = 420

# It runs a command as users do, and adds up the CPU time of the forward and backward passes. The
# optimizer's step runs inside the backward pass, and is taken out. It imports nothing early.
TIMED = """
import atexit, importlib.machinery, json, sys, time
passes = [0.0, 0]

def timed(function, sign=1, counts=0):
    def call(*arguments, **options):
        start = time.process_time()
        result = function(*arguments, **options)
        passes[0] += sign * (time.process_time() - start)
        passes[1] += counts
        return result
    return call

class Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, loop):
        super().exec_module(loop)
        loop._loss, loop._backward = timed(loop._loss), timed(loop._backward, counts=1)
        for name in ("_foreach_abs", "_foreach_add_", "_foreach_addcdiv_"):
            setattr(loop.torch, name, timed(getattr(loop.torch, name), -1))

class Finder:
    def find_spec(name, path, target=None):
        if name == "fedasr.training.loop":
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            spec.loader = Loader(name, spec.origin)
            return spec

sys.meta_path.insert(0, Finder)
atexit.register(lambda: print(json.dumps(passes)))
if sys.argv[1] == "python":
    import fedasr
    fedasr.audit(**json.loads(sys.argv[2]), progress=False)
else:
    from fedasr.__main__ import main
    main()
"""


class Timing(NamedTuple):
    cpu: float
    wall: float
    output: str

    @property
    def against_passes(self):
        """Returns the CPU seconds of a `TIMED` command, and their ratio to those of its passes."""
        seconds, count = json.loads(self.output.splitlines()[-1])
        ratio = f", {self.cpu / seconds:.2f}x" if count else ""
        return f"{self.cpu:.1f} s{ratio}"


def count_operations(name):
    import torch

    from attacks.catalog import choose_attacks
    from attacks.featurizer import extract_features
    from fedasr.models.families import open_model
    from tests.gpu import Launches, pretend_gpu

    layout = open_model(name).layout
    with pretend_gpu() as gpu:
        before = {name: torch.zeros(shape, device="cuda") for name, shape in layout.shapes.items()}
        after = {name: torch.randn_like(tensor) for name, tensor in before.items()}
        with Launches() as launches:
            extract_features(choose_attacks([]).featurizers, layout, before, after)
        print(launches.count, gpu.spent()["waits"])


def save_updates(name, count):
    """Saves W_g for `fit` and `infer`, and one made-up reply under so many names."""
    import torch
    from safetensors.torch import save_file

    from fedasr.models.families import open_model
    from fedasr.models.weights import weights_of

    weights = weights_of(open_model(name).load(0))
    save_file(weights, "global.safetensors")
    save_file({n: t + 1e-5 * torch.randn_like(t) for n, t in weights.items()}, "0.safetensors")
    for number in range(1, int(count)):
        os.link("0.safetensors", f"{number}.safetensors")


def words_of(*words, **options):
    return [*words, *(f"--{key.replace('_', '-')}={value}" for key, value in options.items())]


class Measurements:
    def __init__(self, given):
        self.given, self.folder = given, given.folder.absolute()
        self.corpus = str(given.manifest.absolute())
        self.cores = sorted(os.sched_getaffinity(0))[:2]
        self.folder.mkdir(parents=True)

    def say(self, *lines):
        print(*lines, sep="\n", flush=True)
        with (self.folder / "tables.md").open("a") as file:
            print(*lines, sep="\n", file=file)

    def row(self, *cells):
        self.say(f"| {' | '.join(cells)} |")

    def run(self, step, words, place=None, cores=None, code=0):
        """Runs Python, by default on one core. The steps of one `place` share files and a store."""
        cores, cwd = cores or self.cores[:1], self.folder / (place or step)
        cwd.mkdir(exist_ok=True)
        env = os.environ | {"FEDASR_CACHE": str(cwd / "cache"), "PYTHONPATH": str(ROOT)}
        env["OMP_NUM_THREADS"] = str(len(cores))
        env["COLUMNS"] = "110" if step == "bench" else "80"
        command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, *map(str, words)]
        output, errors = (self.folder / f"{step}.{suffix}" for suffix in ("txt", "err"))
        with output.open("w") as out, errors.open("w") as err:
            start = time.perf_counter()
            process = subprocess.Popen(command, cwd=cwd, env=env, stdout=out, stderr=err)
            (alarm := threading.Timer(MOST_SECONDS, process.terminate)).start()
            try:
                _, status, usage = os.wait4(process.pid, 0)
            finally:
                alarm.cancel()
            wall = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != code:
            raise RuntimeError(f"{step} exited with {process.returncode}. See {errors}.")
        return Timing(usage.ru_utime + usage.ru_stime, wall, output.read_text())

    def timed(self, step, words, **options):
        return self.run(step, ["-c", TIMED, *words], **options)

    def call(self, function, *arguments, step, **options):
        script = f"import sys, tests.measurements.speed as s; s.{function.__name__}(*sys.argv[1:])"
        return self.run(step, ["-c", script, *arguments], **options)

    def corpus_of(self, speakers, each=1):
        """Writes a manifest of so many speakers, half of them women, and so many clips of each."""
        by_gender = {"female": defaultdict(list), "male": defaultdict(list)}
        with Path(self.corpus).open() as file:
            for row in DictReader(file):
                row["path"] = str(Path(self.corpus).parent / row["path"])
                by_gender[row["gender"]][row["speaker"]].append(json.dumps(row))
        chosen = (own for group in by_gender.values() for own in [*group.values()][: speakers // 2])
        manifest = self.folder / f"{speakers}x{each}.jsonl"
        manifest.write_text("\n".join(line for own in chosen for line in own[:each]))
        return str(manifest)

    def genders(self, model, clips):
        return {"corpus": self.corpus_of(clips), "model": model, "attribute": "gender"}

    def demo_words(self, **options):
        if self.given.smoke:
            options |= {"max_per_class": 2, "attack": "gram,label-set"}
        model = self.given.whisper
        return words_of("audit", corpus="demo-pairs", model=model, out="results/demo", **options)

    def make_demo(self):
        words = ["-m", "fedasr", *self.demo_words()]
        self.row(
            "`make demo`, two cores", f"{self.run('demo', words, cores=self.cores).wall:.0f} s"
        )

    def operations(self):
        counted = self.call(count_operations, self.given.wav2vec2, step="operations")
        launches, waits = map(int, counted.output.split()[-2:])
        self.row("Default attacks, mock GPU", f"{launches:,} operations, {waits} synchronizations")

    def refusals(self):
        slips = {"file": {"corpus": "absent.csv"}, "attack": {"corpus": "demo", "attack": "gramm"}}
        seconds = [
            self.run(f"slip-{name}", words_of("-m", "fedasr", "audit", **slip, out="o"), code=2).cpu
            for name, slip in slips.items()
        ]
        self.row("Refusing a missing file or an unknown attack", f"{max(seconds):.2f} s")

    def repeated(self):
        words = words_of("-m", "fedasr", "audit", **self.genders(self.given.wav2vec2, 6), **LOCAL)
        _, *again = (
            self.run("repeated", [*words, "--out=out"]).cpu
            for _ in range(2 if self.given.smoke else 4)
        )
        torch = median(self.run("torch", ["-c", "import torch"]).cpu for _ in again)
        figure = f"{median(again):.1f} s, {median(again) / torch:.1f}x importing PyTorch"
        self.row("Repeating an audit of 6 clips", figure)

    def local_demo(self):
        timing = self.timed("local-demo", self.demo_words(**LOCAL))
        self.row("The demo, `--engine local`, one core", timing.against_passes)

    def clips_48(self):
        words = words_of("audit", **self.genders(self.given.wav2vec2, 48), **LOCAL, out="out")
        self.row("An audit of 48 clips, one core", self.timed("clips-48", words).against_passes)

    def bench(self):
        options = {"corpus": self.corpus, "model": self.given.wav2vec2, "passes": 1, "out": "out"}
        words = words_of("-m", "fedasr", "bench", **options, **CPU)
        self.say("", "```", self.run("bench", words, cores=self.cores).output.rstrip(), "```")

    def command_steps(self, size):
        """Returns each place's commands by name, the slowest place first."""
        gender = self.genders(self.given.whisper, size) | {"out": "out"}
        # A word error rate needs other speakers than those who train.
        larger = {"corpus": self.corpus_of(*(8, 1) if size == 4 else (size, 2))}
        train = gender | larger | {"attribute": "none", "rounds": size // 4, "per_round": 4}
        compare = {"defense": "clip", "utility_corpus": larger["corpus"], "server_rates": 1}
        compare |= {"training_rounds": size // 4, "clients_per_round": 1}
        for options in (train, compare):
            options["test_utterances"] = size // 4
        start = {"global": "global.safetensors"}
        fit = gender | start | ONE_THREAD | {"out": "attack.safetensors"}
        updates = [f"{number}.safetensors" for number in range(size)]
        return {
            "compare": {"compare": words_of("compare", **gender, **compare, **LOCAL)},
            "audit": {
                "audit": words_of("audit", **gender, **LOCAL, keep="features"),
                "evaluate": words_of("evaluate", "out/capture", attribute="gender"),
                "report": ["report", "out"],
            },
            "fit": {
                "fit": words_of("fit", **fit),
                "infer": words_of("infer", *updates, **start, attack_file="attack.safetensors"),
            },
            "train": {"train": words_of("train", **train, **LOCAL)},
            "python": {"fedasr.audit()": ["python", json.dumps(gender | LOCAL)]},
            "finetune": {"finetune": words_of("finetune", **gender, **ONE_THREAD)},
        }

    def commands(self):
        """Two run at a time, each on a core of its own."""
        sizes, idle = [4] if self.given.smoke else [4, 40], queue.SimpleQueue()
        planned = {size: self.command_steps(size) for size in sizes}
        for core in self.cores:
            idle.put(core)

        def run_place(place, size):
            where = {"place": f"{place}-{size}", "cores": [idle.get()]}
            cells = dict.fromkeys(steps := planned[size][place], "failed")
            try:
                if place == "fit":
                    self.call(save_updates, self.given.whisper, size, step=f"save-{size}", **where)
                for name, words in steps.items():
                    cells[name] = self.timed(f"{name}-{size}", words, **where).against_passes
            except Exception:
                traceback.print_exc()
            idle.put(*where["cores"])
            return cells

        self.say("")
        self.row("Command", *(f"{size} updates" for size in sizes))
        self.say("|---" * (1 + len(sizes)) + "|")
        with ThreadPoolExecutor(len(self.cores)) as pool:
            places = planned[sizes[0]]
            coming = [[pool.submit(run_place, place, size) for size in sizes] for place in places]
            for futures in coming:
                columns = [future.result() for future in futures]
                for name in columns[0]:
                    self.row(f"`{name}`", *(column[name] for column in columns))


STEPS = (
    *("make_demo", "operations", "refusals", "repeated", "local_demo", "clips_48", "bench"),
    "commands",
)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("manifest", type=Path)
    parser.add_argument("folder", type=Path, help="It must not exist yet.")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--wav2vec2", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--whisper", default="openai/whisper-tiny")
    parser.add_argument("--smoke", action="store_true", help="Only try the steps, on less speech.")
    measurements = Measurements(given := parser.parse_args())
    measurements.say("| Task | Time |", "|---|---|")
    for step in given.steps:
        try:
            getattr(measurements, step)()
        except Exception:
            traceback.print_exc()
            measurements.row(step, "failed")


if __name__ == "__main__":
    main()
