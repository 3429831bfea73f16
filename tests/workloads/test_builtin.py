import numpy as np
import pytest
import tensorflow as tf

from graphopt.errors import ConfigError

SMALL = ("tables=4", "row_scale=0.01", "batch=16", "hidden=[8]")
MODELS = ["criteo", "many_features", "wide_deep", "keras_tables", "towers"]


def small(load, name, *settings, **target):
    return load(name, *SMALL, *(["towers=4"] if name == "towers" else []), *settings, **target)


def variables(workload):
    return {node.name: node for node in workload.graph_def.node if node.op == "VarHandleOp"}


@pytest.mark.every(2)
@pytest.mark.parametrize("name", MODELS)
def test_trains_with_its_variables_on_the_ps_tasks(load, started, name):
    workload = small(load, name)
    assert workload.synthetic
    assert {node.device for node in variables(workload).values()} == {
        "/job:ps/task:0",
        "/job:ps/task:1",
    }
    session = started(workload)
    before = session.run("loss:0", workload.batch(0))
    for _ in range(5):
        session.run(workload.fetches, workload.batch(0))
    assert session.run("loss:0", workload.batch(0)) < before


@pytest.mark.parametrize("name", ["criteo", "keras_tables"])
def test_a_seed_fixes_the_graph_and_batches_differ_by_step(load, name):
    first, second = small(load, name), small(load, name)
    assert first.graph_def == second.graph_def
    assert np.array_equal(first.batch(3)["ids:0"], second.batch(3)["ids:0"])
    assert not np.array_equal(first.batch(3)["ids:0"], first.batch(4)["ids:0"])


def test_criteo_makes_three_transfers_a_table_part_and_two_a_dense_variable(load, started):
    workload = load("criteo", "row_scale=0.01")
    metadata = tf.compat.v1.RunMetadata()
    options = tf.compat.v1.RunOptions(output_partition_graphs=True)
    started(workload).run(workload.fetches, workload.batch(0), options, metadata)
    receives = [
        node
        for part in metadata.partition_graphs
        for node in part.node
        if node.op == "_Recv" and node.attr["send_device"].s != node.attr["recv_device"].s
    ]
    assert len(receives) == 26 * 2 * 3 + 8 * 2 + 2


def test_tables_are_whole_or_split_over_every_ps_task(load):
    assert "table_0" in variables(small(load, "criteo", "partitioned=false"))
    split = variables(small(load, "criteo", ps=3))
    assert len({split[f"table_0/part_{part}"].device for part in range(3)}) == 3


def test_towers_fill_every_stream_of_every_gpu(load):
    nodes = small(load, "towers", gpus=2, streams=2).graph_def.node
    marks = {
        (node.device[-5:], node.attr["_stream_id"].i)
        for node in nodes
        if node.op == "Relu" and "_stream_id" in node.attr
    }
    assert marks == {("GPU:0", 0), ("GPU:0", 1), ("GPU:1", 0), ("GPU:1", 1)}


@pytest.mark.parametrize(
    ("name", "setting"),
    [("criteo", "tables=0"), ("keras_tables", "partitioned=true"), ("towers", "towers=99")],
)
def test_impossible_sizes_are_refused(load, name, setting):
    with pytest.raises(ConfigError, match=r"workload\.(tables|partitioned)"):
        load(name, setting)
