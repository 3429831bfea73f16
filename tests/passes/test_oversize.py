"""Messages whose size only the step knows, against a limit that is lowered to a few bytes."""

import numpy as np
import pytest
import tensorflow as tf

from graphopt.rewrite import oversize
from tests.harness import model, ps, v1
from tests.passes.test_fuse_transfers import GRAPPLER, round_trip

LIMIT = 1 << 17  # above the size of a ticket


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(oversize, "LIMIT_BYTES", LIMIT)


def largest_message(both, feed):
    return max(transfer.bytes for transfer in both.transfers(feed)[1])


@GRAPPLER
def test_a_pack_over_the_limit_arrives_in_pieces(compare, grappler):
    kinds = [(tf.float32, [None, 3]), (tf.int64, None), (tf.bool, [None]), (tf.string, [None])] * 2
    with model() as graph:
        inputs = [v1.placeholder(dtype, shape) for dtype, shape in kinds]
        outputs = round_trip(inputs)

    def feed(rows):
        numbers = np.arange(3 * rows)
        values = [
            numbers.reshape(-1, 3),
            numbers.reshape(3, -1),
            numbers % 7 > 2,
            numbers.astype("S"),
        ]
        return dict(zip(inputs, [*values, *(value[::-1] for value in values)], strict=True))

    with compare(graph, outputs, grappler=grappler) as both:
        for rows in (0, 2, 40_001, 3):
            both.run(feed(rows))
        assert len(both.transfers(feed(2))[1]) == 6  # the guard adds no message
        assert largest_message(both, feed(40_001)) <= LIMIT


def test_fused_lookups_may_pass_the_limit_together(compare):
    with model(1) as graph:
        ids = v1.placeholder(tf.int64, [None])
        rows = [tf.gather(v1.get_variable(f"t{i}", [500, 128]), ids) for i in range(3)]
        loss = tf.reduce_mean(tf.concat(rows, 1) ** 2)
        train = v1.train.AdagradOptimizer(0.1).minimize(loss)
    with compare(graph, [loss, train], ["pipeline=[fuse_and_shard]"]) as both:
        both.run({ids: np.arange(200)})
        assert both.rewrites("fuse_and_shard")
        assert largest_message(both, {ids: np.arange(200)}) <= LIMIT


def test_a_pack_in_a_loop_may_pass_the_limit_in_some_turns(compare, v1_control_flow):
    def turn(index, total):
        parts = [tf.range(index * size, dtype=tf.float32) for size in (8000, 12_000)]
        with ps():
            there = tf.reduce_sum(tf.concat(parts, 0))
        return index + 1, total + there

    with model() as graph:
        turns = v1.placeholder(tf.int32, [])
        total = tf.while_loop(lambda index, _: index < turns, turn, [0, 0.0])[1]
    with compare(graph, total) as both:
        assert both.run({turns: 0}) == 0
        both.run({turns: 4})
        assert any(node.op == "PartitionedCall" for node in both.nodes.values())
