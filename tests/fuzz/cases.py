"""The Hypothesis strategy. A case is plain data, so a failing one can be pasted into a test."""

from dataclasses import dataclass

from hypothesis import strategies as st

from graphopt.config.optimizer import optimizer_defaults
from tests.fuzz.graphs import GENERAL, LIMITS, SPARSE

# Every shipped pass, so that a new one joins the search by itself.
PASSES = {stage: list(optimizer_defaults()[stage]) for stage in ("prepare", "pipeline")}
SETTINGS = {
    "fuse_and_shard.num_shards": [1, 2, 3, 5],
    "fuse_and_shard.merge_tables": ["true"],
    "fuse_and_shard.dedup": ["false"],
    "assign_streams.num_streams": [2, 3],
    "assign_streams.policy": ["auto", "embedding"],
    "fuse_transfers.min_tensors": [1, 3],
    "fuse_transfers.max_bytes": [16, 1024],
    "fuse_transfers.bucket_bytes": [64, 4096],
    "coalesce_control.threshold": [1, 3],
}


@dataclass(frozen=True)
class Case:
    steps: list[tuple[str, int]]  # a method of graphs.Maker, and the seed of its own choices
    seed: int = 0  # of the fetches, the feeds and the probes
    overrides: tuple[str, ...] = ()
    grappler: bool = False
    frames: bool = False  # Switch and Merge nodes, instead of If and While
    twice: bool = False  # runs the result of optimizing the optimized graph


@st.composite
def overrides(draw):
    words = ["passes.fuse_and_shard.min_bytes=0"]
    for stage, names in PASSES.items():
        if draw(st.integers(0, 2)) == 2:
            order = draw(st.lists(st.sampled_from(names), min_size=2, max_size=len(names) + 1))
            words.append(f"{stage}=[{','.join(order)}]")
    for key, values in SETTINGS.items():
        if draw(st.integers(0, 2)) == 2:
            words.append(f"passes.{key}={draw(st.sampled_from(values))}")
    if draw(st.integers(0, 2)) == 2:
        words.append("cluster.gpus=2")
    return tuple(words)


def cases(kinds=((GENERAL, 6), (SPARSE, 3), (GENERAL + SPARSE, 4), (LIMITS, 2))):
    seeds = st.integers(0, 9999)
    steps = [
        st.lists(st.tuples(st.sampled_from(each), seeds), min_size=2, max_size=size)
        for each, size in kinds
    ]
    return st.builds(
        Case, st.one_of(steps), seeds, overrides(), st.booleans(), st.booleans(), st.booleans()
    )
