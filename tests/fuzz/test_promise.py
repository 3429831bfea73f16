"""Random graphs and settings. For a longer search, run chunks with different seeds:

FUZZ_GRAPHS=100 FUZZ_SEED=7 pytest tests/fuzz/test_promise.py -s
"""

import os

from hypothesis import HealthCheck, Phase, given, seed, settings

from tests.fuzz.cases import cases
from tests.fuzz.promise import check

GRAPHS = int(os.environ.get("FUZZ_GRAPHS", 20))
SEED = int(os.environ.get("FUZZ_SEED", 0))


def test_random_graphs_keep_the_promise(target):
    reports = []

    @seed(SEED)
    @settings(
        max_examples=GRAPHS,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
        # Shrinking takes minutes, which only a search by hand can spare.
        phases=[Phase.generate, *([Phase.shrink] if "FUZZ_GRAPHS" in os.environ else [])],
    )
    @given(cases())
    def search(case):
        reports.append(check(case, target))

    search()
    changed = sum(report.changed for report in reports if report)
    print(f"{sum(map(bool, reports))} graphs checked, of which {changed} were rewritten")
    assert changed >= GRAPHS // 3
