import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import fedasr
from fedasr.errors import Skipped
from fedasr.report.findings import summarize
from fedasr.report.output import write_report
from fedasr.report.page import Page, Section
from fedasr.report.tables import Table
from fedasr.report.wording import cautions
from tests import speech
from tests.releases.stored import stored

HOSTILE = ["<script>", "=1+1"]


@pytest.fixture
def report(tmp_path):
    result = stored("audit", "0.1.0")
    names = dict(zip(result.classes, HOSTILE, strict=True))
    result.classes = {names[name]: count for name, count in result.classes.items()}
    result.skipped = [Skipped("<img src=x onerror=alert(1)>$x^$.wav", "it is missing")]
    for attack in result.attacks.values():
        attack.roc = {names[name]: curve for name, curve in attack.roc.items()}
    write_report(tmp_path / "out", result)
    return tmp_path / "out"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path and not os.environ.get("FEDASR_NEEDS_BROWSER"):
        pytest.skip("Chromium is not installed")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        yield page


def test_users_text_stays_text_in_every_csv(blank_figures, options, manifest, tmp_path):
    rows = [
        row | {"kind": HOSTILE[row["gender"] == "male"], "path": manifest.parent / row["path"]}
        for row in speech.read_rows(manifest)
    ]
    corpus, report = speech.write_table(tmp_path / "clips.csv", rows), options["out"]
    fedasr.audit(**options | {"corpus": corpus, "attribute": "kind"}, max_per_class=3)
    cells = {
        cell
        for path in report.rglob("*.csv")
        for row in speech.read_rows(path)
        for cell in [*row, *row.values()]
    }
    assert {"<script>", "'=1+1"} <= cells
    assert not [cell for cell in cells if cell.startswith(("=", "+", "@"))]
    assert r"\<script\>" in (report / "tables" / "classes.md").read_text()


def test_the_page_stands_alone_fits_a_phone_and_runs_nothing(page, report):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((report / "report.html").as_uri())
    assert page.locator(".lead").inner_text().startswith("Verdict: leaks")
    assert set(HOSTILE) <= set(page.locator("td").all_inner_texts())
    assert page.locator("script, [onerror]").count() == 0
    assert [path.read_bytes()[:5] for path in report.glob("figures/*.pdf")] == [b"%PDF-"] * 5
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 5
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert [url for url in requests if not url.startswith("data:")] == [
        (report / "report.html").as_uri()
    ]
    page.set_content(fedasr.Result.load(report)._repr_html_())
    assert {"gram", *HOSTILE} <= set(page.locator("td").all_inner_texts())
    assert page.locator("script, [onerror]").count() == 0


def test_a_crowded_table_wraps_between_words_and_never_inside_an_interval(page, tmp_path):
    cell = "<b>signs</b> 0.94 (0.76-1.00)"
    table = Table(["A"] * 6, [[cell] * 6])
    Page("", "", [Section("", tables={"crowded": table})]).write(tmp_path)
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("td").first.inner_text() == cell
    lines = """td => {
        const range = document.createRange(), texts = document.createTreeWalker(td, 4);
        while (!texts.nextNode().data.includes("("));
        range.selectNodeContents(texts.currentNode);
        range.setStart(texts.currentNode, texts.currentNode.data.indexOf("("));
        return range.getClientRects().length;
    }"""
    assert page.locator("td").first.evaluate(lines) == 1


def test_a_long_note_does_not_stretch_its_row_on_a_phone(page, tmp_path):
    table = Table(["A"] * 9, [["0.94 (0.76-1.00)"] * 8 + ["english (12), " * 7]])
    Page("", "", [Section("", tables={"noted": table})]).write(tmp_path)
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("td").first.bounding_box()["height"] < 120


def test_a_count_does_not_run_into_a_class_named_by_numbers():
    assert "Cut: 35-44 (1)." in cautions(stored("audit", incidents={"cut": {"35-44": 1}}))


def test_a_report_is_drawn_again_from_its_result(blank_figures, report, run):
    page = (report / "report.html").read_text()
    (report / "report.html").unlink()
    assert run("report", report).code == 0
    assert (report / "report.html").read_text() == page
    result = report / "result.json"
    result.write_text(result.read_text().replace('"schema_version": 1', '"schema_version": 2'))
    refused = run("report", report)
    assert (refused.code, "newer fedasr" in refused.text) == (2, True)


def test_the_overview_links_to_each_question_and_what_was_read_stays_text(
    page, run, tmp_path, no_figures
):
    hostile, out = "=1+1 <script>alert(1)</script>", tmp_path / "out"
    text = stored("text", verdict="leaks", wer=0.0, examples=[("red", hostile)])
    results = [stored("speaker"), text, stored("audit")]
    config = fedasr.AuditConfig(corpus="demo", out=out, show_speech=True)
    for result in results:
        write_report(out / result.attribute, result.model_copy(update={"config": config.record()}))
    write_report(out, summarize(config, 1, results, {}, None))
    assert speech.read_rows(out / "text/tables/examples.csv")[0]["Read"] == f"'{hostile}"
    (out / "report.html").unlink()
    assert run("report", out).code == 0
    page.set_viewport_size({"width": 360, "height": 800})
    for title in ("Who spoke", "Gender", "What was said"):
        page.goto((out / "report.html").as_uri())
        assert hostile in page.locator(".card").nth(1).inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("script").count() == 0
        page.get_by_role("link", name=title).click()
        assert page.locator(".lead").inner_text().startswith("Verdict:")
    assert hostile in page.locator("td").all_inner_texts()
    assert page.locator("script").count() == 0
