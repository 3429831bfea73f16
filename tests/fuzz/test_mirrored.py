"""Random mirrored steps on two workers. For a longer search, with two devices on each:

FUZZ_GRAPHS=40 FUZZ_SEED=100 FUZZ_DEVICES=2 pytest tests/fuzz/test_mirrored.py
"""

import os

from graphopt.cluster.mirrored import MirroredWorkers
from tests.fuzz.mirrored import check
from tests.replicas import assert_identical

GRAPHS = int(os.environ.get("FUZZ_GRAPHS", 2))
SEED = int(os.environ.get("FUZZ_SEED", 0))


def test_random_mirrored_steps_match_stock_and_keep_their_replicas_identical():
    rewritten = 0
    with MirroredWorkers(2, int(os.environ.get("FUZZ_DEVICES", 0))) as workers:
        for seed in range(SEED, SEED + GRAPHS):
            states, changed = zip(*workers.call(check, seed), strict=True)
            assert_identical([replica for worker in states for replica in worker])
            rewritten += all(changed)
    assert rewritten >= GRAPHS // 2
