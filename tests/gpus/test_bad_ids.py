"""A gather that leaves a worker treats bad ids as it did there: zeros on a GPU, else an error."""

import numpy as np
import pytest
import tensorflow as tf

import graphopt
from scripts.benchmarks.placer import Machines
from tests.gpus.support import on_gpu, rewrite_and_place
from tests.harness import model, ps, v1

ROWS, WIDTH = 100_000, 4
VALUES = np.arange(1, 1 + ROWS * WIDTH, dtype=np.float32).reshape(ROWS, WIDTH)


def lookup(device="", resource=True, dtype=tf.int64):
    with model() as graph:
        ids = v1.placeholder(dtype, [None, 2], "ids")
        with ps():
            table = v1.get_variable("t", initializer=VALUES, use_resource=resource).read_value()
        with v1.device(device):
            return graph, tf.gather(table, ids, name="rows")


def as_on_a_gpu(rows, ids):
    is_good = (ids >= 0) & (ids < len(rows))
    return np.where(is_good[..., None], rows[np.where(is_good, ids, 0)], 0)


@pytest.mark.parametrize(
    ("device", "known", "dtype"),
    [("", [], tf.int64), ("", ["cluster.gpus=1"], tf.int32), ("/device:GPU:0", [], tf.int64)],
)
@pytest.mark.parametrize("resource", [True, False])
def test_a_gpu_still_gives_zeros_and_only_rows_are_sent(device, known, dtype, resource):
    graph, rows = lookup(device, resource, dtype)
    result, _, ours = rewrite_and_place(graph, [rows], Machines(), *known)
    assert max(transfer.bytes for transfer in result.report.after.transfers) < VALUES.nbytes / 10

    ids = np.array([[3, -1], [ROWS, ROWS - 1], [dtype.max, dtype.min]])
    gathers = [node.name for node in on_gpu(ours, "GatherV2")]
    for node in result.graph_def.node:
        node.device = ""
    with tf.Graph().as_default() as staged, v1.Session() as session:
        tf.import_graph_def(result.graph_def, name="")
        session.run("t/Assign")
        feed = {"ids:0": ids}
        for gather in map(staged.get_operation_by_name, gathers):
            feed[gather.outputs[0]] = as_on_a_gpu(*session.run(gather.inputs[:2], feed))
        np.testing.assert_array_equal(session.run("rows:0", feed), as_on_a_gpu(VALUES, ids))


@pytest.mark.parametrize("known", [[], ["cluster.gpus=1"], ["cluster.gpus=0"]])
def test_a_cpu_still_fails(compare, known):
    graph, rows = lookup()
    with compare(graph, rows, known) as both:
        assert both.rewrites("push_down")
        both.run({"ids:0": [[0, ROWS - 1]]})
        for bad in (-1, ROWS, 1 << 40):
            both.fails(tf.errors.InvalidArgumentError, {"ids:0": [[0, bad]]})


def test_a_gather_whose_bad_ids_cannot_be_kept_apart_stays_on_its_gpu():
    with model() as graph:
        with ps():
            table = v1.get_variable("t", [ROWS, WIDTH]).read_value()
        out = tf.gather_nd(table, v1.placeholder(tf.int64, [None, 2]))
    report = graphopt.optimize_graph(graph, [out], overrides=["cluster.gpus=1"]).report
    assert "push_down: no rewrites" in str(report) and "zeros for a bad index" in str(report)
