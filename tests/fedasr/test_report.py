import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import fedasr
from tests import speech

HOSTILE = ["<script>", "=1+1"]


@pytest.fixture
def report(options, manifest, tmp_path):
    folder = shutil.copytree(manifest.parent, tmp_path / "corpus")
    rows = speech.read_rows(manifest)
    for row in rows:
        row["kind"] = HOSTILE[row["gender"] == "male"]
    rows.append(rows[0] | {"path": "<img src=x onerror=alert(1)>$x^$.wav"})
    corpus = speech.write_table(folder / "manifest.csv", rows)
    fedasr.audit(**options | {"corpus": corpus, "attribute": "kind"})
    return options["out"]


def test_users_text_stays_text_in_every_csv(report):
    cells = {
        cell
        for path in report.rglob("*.csv")
        for row in speech.read_rows(path)
        for cell in [*row, *row.values()]
    }
    assert {"<script>", "'=1+1"} <= cells
    assert not [cell for cell in cells if cell.startswith(("=", "+", "@"))]
    assert r"\<script\>" in (report / "tables" / "classes.md").read_text()


def test_the_page_stands_alone_fits_a_phone_and_runs_nothing(report):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser and not os.environ.get("FEDASR_NEEDS_BROWSER"):
        pytest.skip("Chromium is not installed")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser, args=quiet).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((report / "report.html").as_uri())
        assert page.locator(".lead").inner_text().startswith("Verdict: leaks")
        assert set(HOSTILE) <= set(page.locator("td").all_inner_texts())
        assert page.locator("script, [onerror]").count() == 0
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 5
        for width in (360, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert [url for url in requests if not url.startswith("data:")] == [
        (report / "report.html").as_uri()
    ]


def test_a_report_is_drawn_again_from_its_result(report, run):
    page = (report / "report.html").read_text()
    (report / "report.html").unlink()
    assert run("report", report).code == 0
    assert (report / "report.html").read_text() == page
    result = report / "result.json"
    result.write_text(result.read_text().replace('"schema_version": 1', '"schema_version": 2'))
    refused = run("report", report)
    assert (refused.code, "newer fedasr" in refused.text) == (2, True)
