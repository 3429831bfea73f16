"""Random graphs with optimizers made of plain ops. FUZZ_GRAPHS and FUZZ_SEED search longer."""

import os
import random

from tests.fuzz import updates
from tests.fuzz.cases import Case
from tests.fuzz.graphs import Maker
from tests.fuzz.promise import check

GRAPHS = int(os.environ.get("FUZZ_GRAPHS", 8))
SEED = int(os.environ.get("FUZZ_SEED", 0))
OTHERS = ["optimize", "optimize", "lookup", "scatter", "train", "branch", "feed"]
PIPELINES = [(), (), ("pipeline=[fuse_updates]",), ("passes.fuse_and_shard.num_shards=2",)]


def case_of(seed):
    draw = random.Random(seed)
    steps = [(kind, draw.randrange(10_000)) for kind in ("optimize", draw.choice(OTHERS))]
    overrides = ("passes.fuse_updates.min_bytes=0", *draw.choice(PIPELINES))
    return Case(steps, draw.randrange(10_000), overrides, *(draw.random() < 0.5 for _ in range(3)))


def test_fused_updates_keep_the_promise(target, monkeypatch):
    monkeypatch.setattr(Maker, "optimize", updates.optimize, raising=False)
    rewritten = 0
    for seed in range(SEED, SEED + GRAPHS):
        print(seed, case := case_of(seed))
        if report := check(case, target):
            rewritten += any(done.rewrites for done in report.passes if done.name == "fuse_updates")
    assert rewritten >= GRAPHS // 2
