"""The reports, opened in a real browser."""

from dataclasses import replace

import pytest

from graphopt.cluster.trace import TracedOp
from graphopt.config.loading import load_run_config
from graphopt.experiment.explain import explain
from graphopt.experiment.ranking import Point, Ranking
from graphopt.experiment.result import (
    Measurement,
    RunResult,
    Speedup,
    StepTimes,
    StoredVariable,
    Verification,
)
from graphopt.pass_report import GraphStats, PassReport, Report, Rewrite, Skip, Transfer
from graphopt.tracking import pages

MARKUP = "</td><script>document.title=1</script><img src=x>\"' & {{ 7*7 }}" + "x" * 200
PS, WORKER = "/job:ps/task:0", f"/job:{MARKUP}/task:0"
WIDTH = 400

# What would make a page hard to read: text that is small, faint, or outside the window.
UNREADABLE = """() => {
  const light = colour => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map(value => (value / 255) ** 2.2);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = element => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : colour;
  };
  document.querySelectorAll("details").forEach(each => each.open = true);
  const hasText = element => [...element.childNodes].some(n => n.data?.trim());
  return [...document.body.querySelectorAll("*")].filter(hasText).filter(element => {
    const style = getComputedStyle(element), box = element.getBoundingClientRect();
    const ratio = light(style.color) / light(behind(element));
    const fits = box.left >= 0 && box.right <= innerWidth;
    return !fits || parseFloat(style.fontSize) < 12 || Math.max(ratio, 1 / ratio) < 4.5;
  }).map(element => element.outerHTML.slice(0, 100));
}"""


def times(ms):
    return StepTimes([[ms + (step - 10) / 10 for step in range(21)]], 1000 / ms, 0.5)


def side(transfers, ms):
    ops = (
        TracedOp(MARKUP, "VarHandleOp", PS, (), 8, False, 0),
        TracedOp("read", "ReadVariableOp", PS, (MARKUP,), 2_000_000, True, 0),
        TracedOp("dense/MatMul", "MatMul", WORKER, ("read",), 64, True, 1),
        TracedOp("apply", "ResourceApplyAdam", PS, (MARKUP, "dense/MatMul"), 0, False, 0.5),
    )
    variables = (StoredVariable(MARKUP, PS, (1000, 500), 2_000_000),)
    return Measurement(10, 2, tuple(transfers), True, variables, times(ms), ops=ops)


@pytest.fixture(scope="module")
def result():
    left = [Transfer(f"{MARKUP}:0", PS, WORKER, 2_000_000), Transfer("pack:0", WORKER, PS, 64)]
    skips = [Skip(name, MARKUP) for name in "abc"]
    skips.append(Skip(f"{MARKUP}:0", "too large", "passes.fuse_transfers.max_bytes"))
    rewrites = [Rewrite("pack", "pack", "8 tensors")]
    packing = PassReport("fuse_transfers", 0, rewrites, skips, {MARKUP: MARKUP})
    stats = GraphStats(10, 2, ())
    return RunResult(
        *("file", "2", "in", "out", b"", ".pb", Report(stats, stats, [packing])),
        baseline=side(left * 5, 8),
        optimized=side(left, 4),
        cluster={"ps": 2, "worker": 1},
        verification=Verification(5, 3, 0.0, 10, 10),
        speedup=Speedup(2, 1.9, 2.1),
        one_host=times(3),
    )


def run_page(result, back=None):
    return pages.run_page(explain(result, load_run_config()), MARKUP, {"key": MARKUP}, back)


@pytest.fixture(params=["light", "dark"])
def opened(request, browser, tmp_path):
    """Opens a page on a phone's width, and sees that it stands alone and can be read."""

    def opened(html):
        path = tmp_path / "report.html"
        path.write_text(html, encoding="utf-8")
        size = {"width": WIDTH, "height": 900}
        page = browser.new_page(viewport=size, color_scheme=request.param, bypass_csp=True)
        requests = []
        page.on("request", lambda sent: requests.append(sent.url))
        page.goto(path.as_uri())
        assert requests == [path.as_uri()]
        assert page.locator("script, img").count() == 0
        assert page.evaluate(UNREADABLE) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= WIDTH
        paper = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        assert (paper == "rgb(255, 255, 255)") == (request.param == "light")
        return page

    return opened


def cells(page, table):
    return [
        row.locator("td").all_inner_texts() for row in page.locator(f"{table} tr:has(td)").all()
    ]


def test_a_runs_report(opened, result):
    page = opened(run_page(result))
    assert "Faster than stock TensorFlow: 2.00x" in page.inner_text("#verdict")
    stock, ours, limit = (bar.bounding_box()["width"] for bar in page.locator("#steps i").all())
    assert (ours / stock, limit / stock) == pytest.approx((4 / 8, 3 / 8), abs=0.01)
    assert "80% of the possible gain" in page.inner_text("#findings")
    assert page.inner_text("#balance").endswith(f"for the variable {MARKUP}.")
    assert "passes.fuse_transfers.cast=bfloat16" in page.inner_text("#advice")
    assert cells(page, "#tasks")[0][1:] == ["1.01 → 1.01", "0.00 → 0.00", "6.99 → 2.99"]
    assert [row[1] for row in cells(page, "#skipped")] == ["1", "3"], "the costliest comes first"
    largest, pack = cells(page, "#left")
    assert largest[0] == f"{MARKUP}:0"
    assert largest[2:] == ["2 MB", "too large\npasses.fuse_transfers.max_bytes"]
    assert "8 tensors" in pack[3]


def test_a_report_with_no_trace_and_no_counted_bytes(opened, result):
    sides = {s: replace(getattr(result, s), ops=()) for s in ("baseline", "optimized")}
    function = replace(result, **sides, is_function=True, one_host=None, estimated_bytes=True)
    page = opened(run_page(function))
    assert page.inner_text("#basis").startswith("TensorFlow gave no trace")
    assert page.locator("#breakdown").count() == 0
    assert cells(page, "#loads")[0] == ["ps 0", "10 → 2", "2 MB → 2 MB"]


def test_a_sweeps_report_links_to_its_points_and_back(opened, tmp_path, result):
    points = []
    for number, name in enumerate([MARKUP, "b", "c"]):
        points.append(Point("sweep", number, name, {"one": name, "two": "8"}, [], "host", 0))
    points[0].finish(result)
    points[1].finish(result)
    points[2].status, points[2].error = "failed", MARKUP
    points[0].report = "javascript:a=#1?/report.html"  # hydra.sweep.subdir can hold any override
    (tmp_path / points[0].report).parent.mkdir()
    (tmp_path / points[0].report).write_text(run_page(result, "../report.html"), encoding="utf-8")

    page = opened(pages.sweep_page(Ranking(points), "sweep", MARKUP))
    first, _, failed = cells(page, "#ranking")
    assert first[:5] == ["1 (tie)", f"#0 {MARKUP}", "2.00x", "1.90-2.10", "8.00"]
    assert failed[1] == f"#2 c\nfailed: {MARKUP}"
    assert page.locator(".dots b").count() == 4
    page.click("#ranking a")
    assert "Faster than stock" in page.inner_text("#verdict")
    page.click("nav a")
    assert page.inner_text("#verdict").startswith("A tie between")
