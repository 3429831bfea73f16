"""What the search has turned up."""

import numpy as np
import pytest
import tensorflow as tf

from tests.fuzz.cases import Case
from tests.fuzz.promise import check
from tests.harness import model

v1 = tf.compat.v1
SHARDS = ["passes.fuse_and_shard.num_shards=2", "passes.fuse_and_shard.min_bytes=0"]
AUTO = ("passes.assign_streams.num_streams=3", "passes.assign_streams.policy=auto")


@pytest.mark.parametrize(("overrides", "feeds"), [([], []), (SHARDS, ["table/read:0"])])
def test_lookups_see_a_feed_of_their_tables_snapshot(compare, overrides, feeds):
    with model(2) as graph:
        ids = v1.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(v1.get_variable("table", [6, 2], use_resource=False), ids)
    with compare(graph, [rows], overrides, feeds) as both:
        (got,) = both.run({ids: [5, 0, 5], "table/read:0": np.full((6, 2), 7)})
    assert (got == 7).all()


@pytest.mark.parametrize(
    "case",
    [
        # A pack made a branch wait for an argument that it never uses, and for the write before it.
        Case([("branch", 282), ("branch", 282), ("branch", 1)]),
        # A branch was put on a stream, and passed that GPU on to its ops on a ps task.
        Case([("branch", 39), ("feed", 1), ("train", 151), ("lookup", 232)], 836, AUTO, True),
    ],
)
def test_a_case_that_once_failed(target, case):
    assert check(case, target).changed
