"""Manifests as people save them, and tables of Common Voice's size."""

import json
import re
import tracemalloc
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedasr
from fedasr.corpora.reading import read_corpus
from fedasr.corpora.values import attributes_from
from fedasr.errors import InputError, Skipped
from fedasr.options.lists import join_commas, split_commas
from fedasr.options.studies import from_run_config
from fedasr.planning.labels import choose_labeling
from fedasr.skips import MOST_LISTED, Skips, by_cause, total
from tests.speech import read_rows, write_manifest, write_table, write_voice, write_workbook

HEADER = ["path", "text", "speaker", "gender"]
ROWS = [
    ["a.wav", "Hi", "ann", "female"],
    ["b.wav", "Go", "ann", "female"],
    ["c.wav", "No", "7", "male"],
]


def described(path, columns=()):
    utterances = read_corpus(str(path), columns).utterances
    return [[u.path.name, u.text, u.speaker, u.attributes.get("gender")] for u in utterances]


def table(path, rows, separator=","):
    path.write_text("".join(f"{separator.join(row)}\n" for row in rows))
    return path


def with_texts(texts):
    return [[row[0], text, *row[2:]] for row, text in zip(ROWS, texts, strict=True)]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 0, 2, 3), (3, 2, 0, 1)])
@pytest.mark.parametrize("separator", ["\t", ",", ";", "|"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"We should go.', "Yes.", 'That was all."'],
        ['"Come in" she said.', 'A 5" nail', '"Never closed'],
    ],
)
def test_a_quotation_mark_in_a_transcript_never_merges_rows(tmp_path, texts, separator, order):
    rows = [[row[column] for column in order] for row in [HEADER, *with_texts(texts)]]
    assert described(table(tmp_path / "m.tsv", rows, separator)) == with_texts(texts)


def test_quotes_that_could_be_either_are_refused(tmp_path):
    rows = with_texts(['"Well, we should go.', "Yes.", 'That was all."'])
    with pytest.raises(InputError, match="line 2: check its quotes"):
        described(table(tmp_path / "m.csv", [HEADER, *rows]))


@given(st.lists(st.text('ab,;"\t\n', min_size=1).filter(str.strip), min_size=3, max_size=3))
def test_what_a_csv_writer_quoted_is_read_back(tmp_path_factory, texts):
    rows = [dict(zip(HEADER, row, strict=True)) for row in with_texts(texts)]
    path = write_table(tmp_path_factory.mktemp("quoted") / "m.csv", rows)
    assert described(path) == with_texts([" ".join(text.split()) for text in texts])


def merged_down(sheet):
    sheet.merge_cells("C2:C3")
    sheet.merge_cells("D2:D3")


def titled_and_shifted(sheet):
    sheet.insert_rows(3)
    sheet.insert_rows(1, 2)
    sheet.insert_cols(1)
    sheet["A1"] = "Our recordings"
    sheet.merge_cells("A1:E1")


def with_other_sheets(sheet):
    sheet.parent.create_sheet("Notes", 0).append(["Recorded in May"])
    sheet.parent.copy_worksheet(sheet).sheet_state = "hidden"


def with_a_number_and_far_formatting(sheet):
    sheet["C4"] = 7
    sheet["XFD1048576"].number_format = "0.0"


@pytest.mark.parametrize(
    "finish", [merged_down, titled_and_shifted, with_other_sheets, with_a_number_and_far_formatting]
)
def test_a_workbook_reads_as_it_looks(tmp_path, finish):
    assert described(write_workbook(tmp_path / "m.xlsx", [HEADER, *ROWS], finish)) == ROWS


@pytest.mark.parametrize(
    ("finish", "cause"),
    [
        (lambda sheet: sheet.parent.copy_worksheet(sheet), "the sheets Sheet, Sheet Copy all have"),
        (lambda sheet: sheet.cell(3, 4, "=D2"), "the formula in D3 has no stored result"),
        (lambda sheet: sheet.cell(1, 3, "who"), "no column speaker"),
    ],
)
def test_an_ambiguous_workbook_is_refused_with_its_cause(tmp_path, finish, cause):
    with pytest.raises(InputError, match=cause):
        described(write_workbook(tmp_path / "m.xlsx", [HEADER, *ROWS], finish))


def test_our_own_column_wins_over_a_usual_name_and_the_users_over_both(tmp_path):
    rows = [[*HEADER, "sentence"], [*ROWS[0], "Other"]]
    assert described(table(tmp_path / "m.csv", rows))[0][1] == "Hi"
    assert described(tmp_path / "m.csv", ["text=sentence"])[0][1] == "Other"


@pytest.mark.parametrize(
    ("times", "slice_"),
    [
        ({"duration": 2}, (0, None)),
        ({"offset": 0, "duration": 2}, (0, 2)),
        ({"offset": "1,5", "duration": 2}, (1.5, 3.5)),
        ({"start_time": "1:02:03.5", "end_time": "62:05"}, (3723.5, 3725)),
        ({"offset": "1.250,5", "end": "1,251.5"}, (1250.5, 1251.5)),
        ({"offset": None, "duration": 2}, (0, 2)),
        ({"offset": 4, "duration": None}, (4, None)),
        ({"start_ms": 500, "end_ms": "2,500"}, (0.5, 2.5)),
        ({"Begin Time - msec": 500, "Duration (s)": 2}, (0.5, 2.5)),
        ({"startTime": "500 ms", "segment_end_sec": 2.5}, (0.5, 2.5)),
        ({"t_start_cs": 50, "utt_end_timestamp": 2.5}, (0.5, 2.5)),
        ({"onset_ms": 500, "offset_ms": 2500}, (0.5, 2.5)),
        ({"start_sample": 4000, "end_sample": 6000}, (0.5, 0.75)),
        ({"Begin Time - ss.msec": "0.500", "End Time - hh:mm:ss.ms": "00:00:02.500"}, (0.5, 2.5)),
        ({"StartSec": 0.5, "endSample": 6000}, (0.5, 0.75)),
        ({"ms_start": 500, "sample_end": 6000}, (0.5, 0.75)),
        ({"from_ms": 500, "to_msecs": 2500}, (0.5, 2.5)),
        ({"onset": 0.5, "duration": 2}, (0.5, 2.5)),
        ({"chunk_start": 0.5, "length_ms": 2000}, (0.5, 2.5)),
        ({"beg": 0.5, "end.time": 2.5}, (0.5, 2.5)),
        ({"xmin": 0.5, "xmax": 2.5}, (0.5, 2.5)),
        ({"onset": 55, "from": "Rome", "to": "Oslo", "length": 12}, (0, None)),
        ({"duration_ms": 2000, "end_date": "May", "starts": 3}, (0, None)),
    ],
)
def test_a_rows_times_name_its_slice(tmp_path, times, slice_):
    write_voice(tmp_path / "a.wav", rate=8000)
    (path := tmp_path / "m.json").write_text(
        json.dumps(dict(zip(HEADER, ROWS[0], strict=True)) | times)
    )
    (utterance,) = read_corpus(str(path)).utterances
    assert (utterance.start, utterance.end) == slice_


def test_a_mapped_time_keeps_its_unit_and_an_unknown_unit_is_refused(tmp_path):
    path = table(tmp_path / "m.csv", [[*HEADER, "t0_ms", "start_frame"], [*ROWS[0], "500", "50"]])
    assert read_corpus(str(path), ["start=t0_ms"]).utterances[0].start == 0.5
    with pytest.raises(InputError, match="a point may mark thousands"):
        described(table(tmp_path / "de.csv", [[*HEADER, "start_ms"], [*ROWS[0], "2.000"]]))
    with pytest.raises(InputError, match="the start_frame '50' should be as in"):
        described(path)


@pytest.mark.parametrize(
    ("column", "asked", "values", "classes"),
    [
        ("sex", "sex", "F female M Male", ("female", "male")),
        ("speaker_sex", "gender", "w Woman m man", ("female", "male")),
        ("sex_at_birth", "sex_at_birth", "F female M Male", ("female", "male")),
        ("smokes", "smokes", "TRUE yes No false", ("no", "yes")),
        ("accent", "accent", "new_york New-York irish Irish", ("irish", "new_york")),
    ],
)
def test_spellings_of_one_value_are_one_class(column, asked, values, classes):
    rows = [attributes_from({column: value}) for value in values.split()]
    labeling = choose_labeling(rows, asked, ())
    one, same, other, again = map(labeling.label, rows)
    assert (labeling.classes, one, other) == (classes, same, again)


def test_a_start_that_is_no_time_is_refused_until_it_is_set_aside(tmp_path):
    path = table(tmp_path / "m.csv", [[*HEADER, "start"], [*ROWS[0], "Monday"]])
    with pytest.raises(InputError, match=r"line 2: the start 'monday'.*--columns start="):
        described(path)
    assert described(path, ["start="]) == ROWS[:1]


@pytest.mark.parametrize(
    "answer", ["do_not_wish_to_say", "Prefer not to say", "Unknown", "not specified"]
)
def test_declining_to_answer_is_a_missing_label(answer):
    assert attributes_from({"gender": answer, "word": "unknown"}) == {"word": "unknown"}


@given(st.lists(st.text('a ,"()').map(lambda text: text.strip() or "a"), unique=True))
def test_any_list_survives_being_one_line(items):
    assert split_commas(join_commas(items)) == tuple(items)


def test_a_class_with_a_comma_can_be_named_in_every_way_in(run, options, tmp_path, no_figures):
    accents = ["hills (north, south)", "coast, islands", "plain"]
    rows = read_rows(write_manifest(tmp_path, speakers=12))
    rows = [row | {"accents": accents[number % 3]} for number, row in enumerate(rows)]
    options |= {"corpus": str(write_table(tmp_path / "m.csv", rows)), "attribute": "accent"}
    line = 'Hills (North, South),"coast, islands"'
    (tmp_path / "a.toml").write_text(f"classes = {accents[:2]}")
    for given_as in ({"classes": line}, {"config": tmp_path / "a.toml"}):
        assert run("audit", **options, **given_as).code == 0
        assert list(fedasr.Result.load(options["out"]).classes) == accents[:2]

    config = fedasr.AuditConfig(**options, classes=accents[:2], where=["accents!=coast, islands"])
    assert from_run_config(config.to_run_config()) == config
    result = fedasr.audit(**options, where=config.where)
    assert sorted(result.classes) == [accents[0], accents[2]]
    assert """--where '"accents!=coast, islands"'""" in result.command


def common_voice(folder, unlabeled):
    rows = read_rows(write_manifest(folder, speakers=8))
    (folder / "audio").rename(folder / "clips")
    cells = [[r["speaker"], r["path"].removeprefix("audio/"), r["text"], r["gender"]] for r in rows]
    cells += [
        [f"{n // 20:0128x}", f"common_voice_en_{n}.mp3", f"Sentence {n}.", ""]
        for n in range(unlabeled)
    ]
    table(folder / "validated.tsv", [["client_id", "path", "sentence", "gender"], *cells], "\t")
    return f"commonvoice:{folder}"


def test_a_row_of_a_large_table_takes_little_more_memory_than_its_text(tmp_path):
    spec = common_voice(tmp_path, 10_000)
    tracemalloc.start()
    corpus = read_corpus(spec)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak / len(corpus.utterances) < 150


def test_rows_without_a_label_are_counted_and_not_listed(run, options, tmp_path, no_figures):
    options |= {"corpus": common_voice(tmp_path, 20_000), "attack": "centroid", "max_per_class": 2}
    done = run("audit", **options)
    result = json.loads((options["out"] / "result.json").read_text())
    assert result["skipped_counts"] == {"its gender is not given": 20_000}
    assert result["incidents"] == {"skipped before training": {"no class": 20_000}}
    assert len(result["skipped"]) == MOST_LISTED
    assert re.search("its gender is not given +20,?000", done.text)
    assert 0 < (options["out"] / "report.html").read_text().count("common_voice_en_") < 10


def test_reasons_that_differ_only_in_particulars_are_one_cause():
    reasons = ["line {} has no text", "the same audio as {}.wav", "not readable: byte {}", "1 s"]
    skips = Skips(Skipped("a", r.format(n), "f") for r in reasons for n in range(MOST_LISTED + 5))
    assert (len(list(skips)), total(Skips(skips))) == (4 * MOST_LISTED, 4 * MOST_LISTED + 20)
    assert list(by_cause(skips)) == [
        *("line N has no text", "the same audio as another", "not readable", "1 s")
    ]


def test_the_text_reports_an_utterance_that_fills_no_update(options, tmp_path, no_figures):
    corpus = write_manifest(tmp_path, speakers=4, utterances=3)
    changes = {"corpus": corpus, "attribute": "text", "attack": "", "utterances": 2, "steps": 2}
    result = fedasr.audit(**options | changes)
    assert result.skipped_counts == {"left over, as an update takes 2 utterances": 4}


@pytest.mark.parametrize(
    "nobody", ["N/A", "unknown", "<UNK>", "None", "?", "-1", "Speaker unknown"]
)
def test_a_placeholder_is_no_speaker(tmp_path, nobody):
    rows = [HEADER, *ROWS, ["d.wav", "Up", nobody, "male"]]
    assert described(path := table(tmp_path / "m.csv", rows)) == ROWS
    assert ["placeholder" in skip.reason for skip in read_corpus(str(path)).skipped] == [True]


@pytest.mark.parametrize("copy", ["sp0.9-ann", "ann_sp1.1", "rev1-sp1.0-Ann", "\uff21nn."])
def test_an_augmented_id_is_its_original_speaker(tmp_path, copy):
    path = table(tmp_path / "m.csv", [HEADER, ROWS[0], ["b.wav", "Go", copy, "female"]])
    assert described(path) == ROWS[:2]


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("[NOISE] open the door <unk>", "open the door"),
        ("YES <COMMA> OPEN IT <PERIOD>", "YES OPEN IT"),
        ("so {breath} the(2) ((red)) one (laughs). (()) %HESITATION", "so the red one."),
        ("a < b (or so) and c > 5 %", "a < b (or so) and c > 5 %"),
        ("R&D isn&apos;t&nbsp;here", "R&D isn't here"),
        ("[laughter] <sil>.", None),
        ("a " * 10_001, None),
    ],
    ids=range(7),
)
def test_a_transcript_keeps_only_what_was_spoken(tmp_path, written, spoken):
    path = table(tmp_path / "m.csv", [HEADER, *with_texts([written, "Go", "No"])])
    assert [row[1] for row in described(path)] == [*filter(None, [spoken]), "Go", "No"]
    assert total(read_corpus(str(path)).skipped) == (spoken is None)


def test_a_row_with_bad_times_is_skipped_and_samples_become_seconds(tmp_path):
    times = [("8000", "40000", "2.0"), ("", "3", ""), ("soon", "3", ""), ("500", "2500", "2")]
    rows = [[*HEADER, "start", "stop", "duration"], *([*ROWS[0], *each] for each in times)]
    corpus = read_corpus(str(table(tmp_path / "m.csv", rows)))
    assert [(u.start, u.end) for u in corpus.utterances] == [(0.5, 2.5)] * 2
    assert [cause[:30] for cause in by_cause(corpus.skipped)] == [
        *("line 3 has an end and no start", "a time cannot be read: line 4:")
    ]


def with_xml(path, old, new):
    with zipfile.ZipFile(path) as source:
        members = {name: source.read(name) for name in source.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name, content in members.items():
            target.writestr(name, content.replace(old, new))
    return path


@pytest.mark.parametrize(
    "huge",
    [
        b'<mergeCells><mergeCell ref="G20:XFD1048576"/></mergeCells>',
        b'<hyperlinks><hyperlink ref="G20:XFD1048576" location="A1"/></hyperlinks>',
    ],
)
def test_a_workbooks_huge_range_costs_nothing(tmp_path, huge):
    path = write_workbook(tmp_path / "m.xlsx", [HEADER, *ROWS])
    assert described(with_xml(path, b"</sheetData>", b"</sheetData>" + huge)) == ROWS


def test_a_formula_is_read_by_its_stored_result(tmp_path):
    path = write_workbook(tmp_path / "m.xlsx", [HEADER, *ROWS], lambda s: s.cell(4, 3, "=3+4"))
    assert described(with_xml(path, b"<f>3+4</f><v />", b"<f>3+4</f><v>7</v>")) == ROWS


def test_a_text_that_a_workbook_repeats_counts_each_time(tmp_path):
    rows = [HEADER, ["a.wav", "a" * 30_000, "ann"], *[["a.wav", None, "ann"]] * 1200]
    path = write_workbook(tmp_path / "m.xlsx", rows, lambda sheet: sheet.merge_cells("B2:B1202"))
    with pytest.raises(InputError, match="over the limit of 32 MiB"):
        described(path)
