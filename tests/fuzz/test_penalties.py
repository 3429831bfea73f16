"""Random graphs that use their tables whole. FUZZ_GRAPHS and FUZZ_SEED make a longer search."""

import os
import random

from tests.fuzz import penalties
from tests.fuzz.cases import Case
from tests.fuzz.graphs import Maker
from tests.fuzz.promise import check

GRAPHS = int(os.environ.get("FUZZ_GRAPHS", 6))
SEED = int(os.environ.get("FUZZ_SEED", 0))
KINDS = ["measure", "decay", "penalize", "penalize"]
SETTINGS = [(), (), ("pipeline=[push_down]",), ("passes.fuse_and_shard.dedup=false",)]


def case_of(seed):
    draw = random.Random(seed)
    kinds = [draw.choice(KINDS), draw.choice([*KINDS, "lookup", "scatter", "branch", "feed"])]
    steps = [(kind, draw.randrange(10_000)) for kind in kinds]
    flags = (draw.random() < 0.5 for _ in range(3))
    return Case(steps, draw.randrange(10_000), draw.choice(SETTINGS), *flags)


def test_work_beside_variables_keeps_the_promise(target, monkeypatch):
    for step in penalties.STEPS:
        monkeypatch.setattr(Maker, step.__name__, step, raising=False)
    moved = 0
    for seed in range(SEED, SEED + GRAPHS):
        print(seed, case := case_of(seed))
        if report := check(case, target):
            kinds = {rewrite.kind for done in report.passes for rewrite in done.rewrites}
            moved += "work beside its variable" in kinds
    assert moved >= GRAPHS // 3
