"""What the search has turned up."""

import numpy as np
import pytest
import tensorflow as tf

from tests.harness import model

v1 = tf.compat.v1
SHARDS = ["passes.fuse_and_shard.num_shards=2", "passes.fuse_and_shard.min_bytes=0"]


@pytest.mark.parametrize(("overrides", "feeds"), [([], []), (SHARDS, ["table/read:0"])])
def test_lookups_see_a_feed_of_their_tables_snapshot(compare, overrides, feeds):
    with model(2) as graph:
        ids = v1.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(v1.get_variable("table", [6, 2], use_resource=False), ids)
    with compare(graph, [rows], overrides, feeds) as both:
        (got,) = both.run({ids: [5, 0, 5], "table/read:0": np.full((6, 2), 7)})
    assert (got == 7).all()
