import numpy as np
import pytest

from graphopt.experiment.timing import speedup_of


def test_the_speedup_and_its_interval_come_from_the_same_pairs():
    """The machine slows down half way, in the middle of a pair."""
    stock, optimized = [2, 2, 2, 2, 20, 20, 20], [1, 1, 1, 10, 10, 10, 10]
    assert np.median(stock) / np.median(optimized) == 0.2
    assert speedup_of(stock, optimized).ratio == 2


@pytest.mark.parametrize("blocks", [6, 10, 20, 100])
def test_equal_steps_on_a_drifting_machine_are_told_apart_5_times_in_100(blocks):
    random = np.random.default_rng(0)
    drift = np.exp(random.normal(0, 0.1, (4000, 1, blocks)).cumsum(axis=2))
    runs = drift * random.lognormal(0, 0.3, (4000, 2, blocks))
    found = [speedup_of(*run) for run in runs.tolist()]
    assert 0.945 <= np.mean([each.low <= 1 <= each.high for each in found]) <= 0.985
    assert all(each.low < each.ratio < each.high for each in found)
