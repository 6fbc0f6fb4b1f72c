"""Tables and figures in each of their formats."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedasr.report import figures
from fedasr.report.page import Page, Section
from fedasr.report.tables import Table
from fedasr.report.terminal import Console
from fedasr.report.wording import in_words

SPEC = "secure-agg:cohort=16+distributed-dp:epsilon=8,norm=0.01+freeze:train=encoder.layers."


def printed(table, width):
    console = Console(width=width)
    with console.capture() as text:
        console.print_table(table)
    return text.get()


def test_an_overviews_row_stays_in_one_table_of_eighty_columns():
    finding = "A malicious server can hear the voice, rebuilt from one update."
    row = ["The voice itself", "inconclusive", finding, "correlation 1.00 (another clip: 0.42)"]
    text = printed(Table(["Question", "Verdict", "Finding", "Figure"], [row]), 80)
    assert (text.count("Question"), max(map(len, text.splitlines())) <= 80) == (1, True)


def test_a_wide_table_goes_on_below_and_leaves_its_notes_readable():
    header = ["Task", "Model", "Paper", "Its attack here", "Best attack", "Verdict", "Note"]
    scores = ["1.00", "0.94 (0.76-1.00)", "deep-signs 0.94 (0.76-1.00)", "inconclusive"]
    note = "reduced: english (12), spanish (12); 6 shadows each"
    rows = [["gender", model, *scores, note] for model in ("wav2vec2-base-960h", "whisper-small")]
    lines = printed(Table(header, rows), 80).splitlines()
    assert [line.split()[0] for line in lines if "english (12), spanish" in line] == ["gender"] * 2


@given(
    st.integers(1, 10).flatmap(
        lambda columns: st.lists(
            st.lists(
                st.lists(st.text("ab", min_size=1, max_size=18), max_size=5).map(" ".join),
                min_size=columns,
                max_size=columns,
            ),
            min_size=1,
            max_size=4,
        )
    )
)
def test_at_80_columns_no_word_of_a_table_is_broken_or_lost(cells):
    text = printed(Table(cells[0], cells[1:]), 80)
    assert max(map(len, text.splitlines())) <= 80
    assert {word for row in cells[1:] for cell in row for word in cell.split()} <= set(text.split())


def test_users_text_stays_text_in_latex():
    table = Table([r"\input{x}", "a_b"], [["[1]--50%", "$^&#~<\n"], ["*", 0.5]])
    assert table.to_latex().splitlines()[2:-2] == [
        r"\textbackslash{}input\{x\} & a\_b \\",
        r"\hline",
        r"{[}1]-{}-50\% & \$\textasciicircum{}\&\#\textasciitilde{}\textless{}  \\",
        r"{*} & 0.50 \\",
    ]


def drawn(picture):
    figure = picture.render.args[0]
    figure.draw_without_rendering()
    return figure


def ticks_of(axes):
    low, high = axes.get_xlim()
    labels = axes.get_xticklabels(which="both")
    shown = [each for each in labels if each.get_text() and low <= each.get_position()[0] <= high]
    return sorted((each.get_window_extent() for each in shown), key=lambda box: box.x0)


@pytest.mark.parametrize("rates", [(0.301, 0.302, 0.304), (0.2, 0.5, 0.9), (0, 0.3, 22.6)])
def test_the_comparisons_ticks_stand_apart_and_its_legend_is_whole(rates):
    points = [
        figures.Tradeoff(f"{SPEC}{n}", rate, (rate, rate * 1.01), 0.9 - n / 10, (0.5, 1))
        for n, rate in enumerate(rates)
    ]
    figure = drawn(figures.tradeoff("t", "T", points, 0.5, rates[1], "WER"))
    ticks, (legend,) = ticks_of(figure.axes[0]), figure.legends
    assert len(ticks) >= 3
    assert all(left.x1 + 3 < right.x0 for left, right in pairwise(ticks))
    assert all(figure.bbox.contains(*corner) for corner in legend.get_window_extent().corners())
    assert {p.label for p in points} <= {text.get_text().replace("\n", "") for text in legend.texts}


def test_a_curve_keeps_its_steps_in_order_and_a_ruined_model_in_view():
    series = {"recipe": {"50": 9.0, "480": 0.4, "5,000": 0.3}}
    picture = figures.lines("c", "C", series, {"no training": 0.5}, "Devices", "WER")
    axes = drawn(picture).axes[0]
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["50", "480", "5,000"]
    assert axes.get_ylim() == pytest.approx((0, 9.45))
    pdf = picture.render("pdf")
    assert (pdf[:5], b"/Type3" in pdf, b"CreationDate" in pdf) == (b"%PDF-", False, False)


def test_a_table_on_file_has_a_caption_and_an_empty_one_is_left_out(tmp_path):
    tables = {"scores": Table(["Attack"], [["signs"]]), "nothing": Table(["Attack"], [])}
    sections = [Section("Scores", "In 100%.", tables=tables), Section("Bare", tables={})]
    Page("Audit", "Its epsilon is high.", sections).write(tmp_path)
    assert {file.stem for file in (tmp_path / "tables").iterdir()} == {"scores"}
    assert r"\caption{Scores (Audit). In 100\%.}" in (tmp_path / "tables/scores.tex").read_text()
    page = (tmp_path / "report.html").read_text()
    shown = [each in page for each in ("Bare", "Epsilon:", "Cohort:", "signs reads which")]
    assert shown == [False, True, False, True]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("finetuned:model=/models/ft", "fine-tuned model (ft)"),
        ("lora+local-dp:epsilon=1e+4,norm=2", "LoRA + local DP (epsilon 1e+4, norm 2)"),
        ("mine:Drop:share=0.9", "mine:Drop:share=0.9"),
    ],
)
def test_a_defense_is_labeled_in_words(spec, words):
    assert in_words(spec) == words
