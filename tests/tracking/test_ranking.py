import pytest

from graphopt.experiment.ranking import Point, Ranking


def point(number, speedup, graph=None, changed=True, host="a", when=None, key="threshold"):
    start = number if when is None else when
    low, ratio, high = speedup
    return Point(
        *("sweep", number, f"p{number}", {key: str(number)}, [], host, start, start + 1),
        status="finished",
        changed=changed,
        metrics={"speedup": ratio, "speedup_low": low, "speedup_high": high}
        | {"optimized/step_ms": 10 / ratio, "optimized/transfers": 9},
        tags={"optimized_hash": graph or str(number), "emulated_gpus": "false"}
        | {"transfers": "counted", "verified": "true"},
    )


def places(ranking):
    return [(row[0], row[1].split()[1]) for row in ranking.rows()]


def test_points_whose_intervals_meet_the_leaders_are_ties():
    ranking = Ranking(
        [point(0, (1, 1.2, 1.4)), point(1, (1.7, 1.8, 1.95)), point(2, (1.9, 2, 2.1))]
    )
    assert places(ranking) == [("1 (tie)", "p2"), ("1 (tie)", "p1"), ("3", "p0")]
    assert ranking.notes() == ["It ties within noise with p1."]


def test_equal_graphs_tie_whatever_their_timings():
    ranking = Ranking([point(0, (1.1, 1.2, 1.3), "same"), point(1, (1.9, 2, 2.1), "same")])
    assert places(ranking) == [("1 (tie)", "p1"), ("1 (tie)", "p0")]
    assert [row[1] for row in ranking.rows()] == ["#2 p1\nsame graph as #1", "#1 p0"]


def test_the_verdict_rests_on_the_fresh_timing():
    lucky = [point(0, (1.05, 1.1, 1.15))]
    assert Ranking(lucky, point(0, (1.01, 1.04, 1.08))).verdict().startswith("Best: p0, at 1.04x")
    assert Ranking(lucky, point(0, (0.97, 1.01, 1.05))).verdict().startswith("Nothing beats stock")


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
    assert "Stock also varies with cluster.ps" in ranking.notes()[0]
