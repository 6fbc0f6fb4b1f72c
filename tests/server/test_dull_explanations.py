"""A leak that the recordings' length may explain is never credited to the voice."""

import shutil

import numpy as np
import pytest
import soundfile

import fedasr
from fedasr.report.findings import summarize
from fedasr.report.render import render
from fedasr.results.summaries import PaperCell, Reproduction
from server.audit.preparation import prepare
from tests import made_up, speech

pytestmark = pytest.mark.usefixtures("no_figures")
PROVISO = "(possible confounder: duration"


@pytest.fixture(scope="module")
def lengths(tmp_path_factory):
    """All voices have one pitch, and the men's recordings are five times as long."""
    folder = tmp_path_factory.mktemp("lengths")
    for row in speech.read_rows(corpus := speech.write_manifest(folder, 16, utterances=2)):
        speech.write_voice(folder / row["path"], seconds=2 if row["gender"] == "male" else 0.4)
    return corpus


@pytest.fixture
def only_length(options, lengths, shared_store):
    return options | {"corpus": lengths, "attack": "gram,signs", "max_per_speaker": 1}


def cells(result):
    tables = (table for section in render(result).sections for table in section.tables.values())
    return " ".join(cell for table in tables for row in table.text_rows for cell in row)


def test_an_overview_and_the_papers_table_keep_the_proviso(only_length):
    result = fedasr.audit(**only_length)
    assert f"updates {PROVISO}" in render(result).lead
    overview = summarize(fedasr.AuditConfig(**only_length), 1, [result], {}, None)
    assert f"gender {PROVISO}" in overview.headline
    cell = PaperCell(experiment="table1", task="gender", model="m", status="full", audit=result)
    result.attacks["centroid"] = result.best
    paper = Reproduction(cells=[cell], commands=[], machine="")
    assert f"leaks {PROVISO}" in cells(paper)
    assert f"The updates give away gender {PROVISO}" in render(paper).lead


def test_a_training_keeps_the_proviso(only_length):
    result = fedasr.train(**only_length, rounds=1, per_round=2, test_utterances=3)
    assert f"the updates give away gender {PROVISO}" in render(result).lead
    assert f"leaks {PROVISO}" in cells(result)


def test_a_comparison_keeps_the_proviso(only_length, blank_figures):
    quick = {"training_rounds": 1, "clients_per_round": 2, "test_utterances": 3}
    result = fedasr.compare(**only_length | quick, defense="clip", server_rates=[1])
    assert cells(result).count(f"leaks {PROVISO}") == 2


def test_explanations_other_than_the_voice_are_named(options, shallow_models, manifest, tmp_path):
    folder = shutil.copytree(manifest.parent, tmp_path / "copy")
    for path in folder.glob("audio/male-*"):
        soundfile.write(path, speech.voice(path.name, seconds=2.5, rate=8000), 8000)
    result = fedasr.audit(
        **options
        | {
            "corpus": folder / "manifest.csv",
            "model": shallow_models["whisper"],
            "max_per_class": 8,
        }
    )
    assert "duration alone predicts this as well" in result.headline
    assert f"updates {PROVISO}" in result.headline
    assert result.matched["duration"].pairs == 0
    assert {"The sample rate", "Truncation"} <= {
        w.partition(" follows")[0] for w in result.warnings
    }
    assert result.incidents == {"cut to the model's length": {"male": 8}}


@pytest.mark.parametrize("has_voice", [False, True])
def test_the_voice_is_credited_only_if_it_tells_targets_of_one_length_apart(has_voice):
    numbers = np.arange(80)
    log_seconds = 0.8 * (numbers % 2) + 1.4 * (numbers * 37 % 80) / 80
    carried = 3 * np.stack([log_seconds, has_voice * (numbers % 2)], axis=1)
    result = made_up.result(*made_up.spoken(carried, seconds=0.5 * np.exp(log_seconds)))
    assert (result.verdict, result.baselines["duration"].p_value < 0.05) == ("leaks", True)
    assert result.matched["duration"].holds == has_voice
    assert ("duration does not explain the leak" in result.headline) == has_voice
    assert ("The duration alone predicts this" in result.headline) != has_voice


def test_a_transcript_that_does_nearly_as_well_is_named():
    texts = ["gold gold", "pink pink", *["pink pink", "gold gold"] * 11]
    result = made_up.result(*made_up.spoken(3 * (np.arange(24) % 2)[:, None], texts=texts))
    assert result.baselines["transcript"].balanced_accuracy < 0.95
    assert "The transcript alone predicts this" in result.headline


@pytest.mark.parametrize("longest", [False, True])
def test_a_cap_takes_the_longest_clips_only_when_asked(options, tmp_path, longest):
    rows = speech.read_rows(corpus := speech.write_manifest(tmp_path, utterances=2))
    for row in rows[::2]:
        speech.write_voice(tmp_path / row["path"], seconds=0.9)
    config = fedasr.AuditConfig(**options | {"corpus": corpus}, max_per_speaker=1, longest=longest)
    lengths = [s.utterances[0].recording.seconds for s in prepare(config).plan.samples]
    assert np.mean(np.greater(lengths, 0.7)) == (1 if longest else pytest.approx(0.5, abs=0.25))
