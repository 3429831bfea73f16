"""The reports, opened in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from graphopt.experiment.ranking import Point, Ranking
from graphopt.experiment.result import Measurement, RunResult, Speedup, StepTimes, Verification
from graphopt.pass_report import GraphStats, PassReport, Report, Rewrite, Skip, Transfer
from graphopt.tracking import pages

MARKUP = "</td><script>document.title=1</script><img src=x>$\\frac{ & {{ 7*7 }}" + "x" * 200
PS, WORKER = "/job:ps/task:0", f"/job:{MARKUP}/task:0"


def side(transfers, ms):
    times = StepTimes([[ms + step / 10 for step in range(20)]], 1000 / ms, 0.5)
    return Measurement(10, 2, tuple(transfers), True, {PS: 4096}, times)


@pytest.fixture(scope="module")
def result():
    left = [Transfer(f"{MARKUP}:0", PS, WORKER, 2_000_000), Transfer("pack:0", WORKER, PS, 64)]
    packing = PassReport(
        "fuse_transfers",
        rewrites=[Rewrite("pack", "pack", "8 tensors")],
        skipped=[Skip(f"{MARKUP}:0", "too large", "passes.fuse_transfers.max_bytes")],
        details={MARKUP: MARKUP},
    )
    stats = GraphStats(10, 2, ())
    return RunResult(
        *("file", "2", "in", "out", b"", ".pb", Report(stats, stats, [packing])),
        baseline=side(left * 5, 8),
        optimized=side(left, 4),
        cluster={"ps": 1, "worker": 1},
        verification=Verification(5, 3, 0.0, 40, 40),
        speedup=Speedup(2, 1.9, 2.1),
    )


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def opened(browser, tmp_path, html, plots):
    """The page, once it is seen to stand alone and to fit the MLflow UI's narrow pane."""
    path = tmp_path / "report.html"
    path.write_text(html, encoding="utf-8")
    page = browser.new_page(viewport={"width": 600, "height": 900}, bypass_csp=True)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert page.locator("script").count() == 0
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * plots
    assert page.evaluate("document.documentElement.scrollWidth") <= 600
    return page


def test_a_runs_report(browser, tmp_path, result):
    page = opened(browser, tmp_path, pages.run_page(result, MARKUP, {"key": MARKUP}), plots=3)
    assert "Faster than stock TensorFlow: 2.00x" in page.inner_text("#verdict")
    largest, pack = (row.all_inner_texts() for row in cells(page, "#left"))
    assert largest[0] == f"{MARKUP}:0"
    assert largest[2:] == ["2 MB", "too large\npasses.fuse_transfers.max_bytes"]
    assert "8 tensors" in pack[3]


def test_a_sweeps_report(browser, tmp_path, result):
    points = []
    for number, name in enumerate([MARKUP, "b", "c"]):
        points.append(Point("sweep", number, name, {"one": name, "two": "8"}, [], "host", 0))
    points[0].finish(result)
    points[1].finish(result)
    points[2].status, points[2].error = "failed", MARKUP
    page = opened(browser, tmp_path, pages.sweep_page(Ranking(points), "sweep", MARKUP), plots=2)
    first, _, failed = (row.all_inner_texts() for row in cells(page, "#ranking"))
    assert first[:3] == ["1 (tie)", f"#1 {MARKUP}", "2.00x"]
    assert failed[1] == f"#3 c\nfailed: {MARKUP}"


def cells(page, table):
    return [row.locator("td") for row in page.locator(f"{table} tr:has(td)").all()]
