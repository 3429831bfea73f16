import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphopt.experiment.ranking import Point, Ranking, read_points

timings = st.lists(st.sampled_from([0.8, 0.95, 1, 1.05, 1.3, 2]), min_size=3, max_size=3).map(
    sorted
)


def point(number, speedup, graph=None, changed=True, host="a", when=None, key="threshold"):
    start = number if when is None else when
    low, ratio, high = speedup
    return Point(
        *("sweep", number, f"p{number}", {key: str(number)}, [], host, start, start + 1),
        status="finished",
        changed=changed,
        metrics={"speedup": ratio, "speedup_low": low, "speedup_high": high}
        | {
            "baseline/step_ms": 10 + number,
            "optimized/step_ms": 10 / ratio,
            "optimized/transfers": 9,
        },
        tags={"optimized_hash": graph or str(number), "emulated_gpus": "false"}
        | {"transfers": "counted", "verified": "true"},
    )


def places(ranking):
    return [(row.place, row.point.name) for row in ranking.rows()]


def test_points_whose_intervals_meet_the_leaders_are_ties():
    ranking = Ranking(
        [point(0, (1, 1.2, 1.4)), point(1, (1.7, 1.8, 1.95)), point(2, (1.9, 2, 2.1))]
    )
    assert places(ranking) == [("1 (tie)", "p2"), ("1 (tie)", "p1"), ("3", "p0")]
    assert ranking.verdict().startswith("A tie between p2 and p1. p2 is kept, at 2.00x")


def test_equal_graphs_tie_whatever_their_timings():
    ranking = Ranking([point(0, (1.1, 1.2, 1.3), "same"), point(1, (1.9, 2, 2.1), "same")])
    assert places(ranking) == [("1 (tie)", "p1"), ("1 (tie)", "p0")]
    assert [row[1:3] for row in ranking.rows()] == [("#1 p1", "same graph as #0"), ("#0 p0", "")]


def test_the_verdict_rests_on_the_fresh_timing():
    lucky = [point(0, (1.05, 1.1, 1.15))]
    assert Ranking(lucky, point(0, (1.01, 1.04, 1.08))).verdict().startswith("Best: p0, at 1.04x")
    unlucky = Ranking(lucky, point(0, (0.97, 1.01, 1.05)))
    assert unlucky.verdict().startswith("No gain is confirmed. p0 led at 1.10x, but came to 1.01x")
    assert [row.figures[0] for row in unlucky.rows()] == ["1.10x", "1.01x"]


@given(st.lists(timings, min_size=1, max_size=4), st.none() | timings)
@settings(derandomize=True, database=None, deadline=None)
def test_the_verdict_never_contradicts_the_table(first, again):
    ranking = Ranking([point(number, timing) for number, timing in enumerate(first)])
    ranking.rerun = again and point(ranking.leader.number, again)
    verdict, rows = ranking.verdict(), ranking.rows()
    gains = [float(row.figures[1].partition("-")[0]) > 1 for row in rows]
    assert verdict.startswith("Nothing beats") == (not any(gains))
    assert ("tie" in verdict) == (rows[0].place == "1 (tie)")
    assert set(re.findall(r"\d\.\d\dx", verdict)) <= {row.figures[0] for row in rows}


def test_the_notes_say_what_was_checked_and_what_stock_took():
    points = [point(0, (1, 2, 3)), point(1, (1, 2, 3))]
    points[1].tags |= {"verified": "false", "synthetic_feeds": "true"}
    assert Ranking(points).notes() == [
        "1 of 2 finished points was verified against stock.",
        "1 of 2 finished points was given synthetic feeds.",
        "Stock took 10.00 to 11.00 ms a step.",
    ]


def test_a_point_that_an_earlier_version_stored_is_read(tmp_path):
    stored = json.loads(point(0, (1, 2, 3)).to_json())
    del stored["report"]
    (tmp_path / "point.json").write_text(json.dumps(stored))
    assert Ranking.of(read_points(tmp_path, "sweep")).rows()[0].figures[0] == "2.00x"


def test_an_unchanged_graph_cannot_win_by_luck():
    stock = point(0, (1.1, 1.2, 1.3), changed=False)
    assert not Ranking([stock]).beats_stock
    assert Ranking([stock, point(1, (1.02, 1.05, 1.08))]).leader.name == "p1"


def test_a_leader_that_fails_when_run_again_is_no_winner():
    failed = Point("sweep", 1, "p0", {}, [], "a", 0, status="failed", error="ps 0 was lost")
    ranking = Ranking([point(0, (1.9, 2, 2.1))], failed)
    assert ranking.best is None
    assert "ps 0 was lost" in ranking.verdict()


@pytest.mark.parametrize(
    ("host", "when", "shared"), [("a", 0.5, True), ("b", 0.5, False), ("a", 1, False)]
)
def test_only_points_on_one_machine_at_one_time_disturb_each_other(host, when, shared):
    points = [point(0, (1, 2, 3)), point(1, (1, 2, 3), host=host, when=when)]
    assert [Ranking(points).shared_machine(each) for each in points] == [shared] * 2


def test_a_sweep_that_moves_the_baseline_says_so():
    ranking = Ranking([point(0, (1.9, 2, 2.1), key="cluster.ps")])
    assert "Stock also varies with cluster.ps" in ranking.notes()[-1]
