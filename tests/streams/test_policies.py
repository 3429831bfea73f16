import json

import numpy as np
import pytest
import tensorflow as tf

import graphopt
from graphopt.config.loading import load_run_config
from graphopt.errors import ConfigError
from graphopt.experiment.runner import Runner
from graphopt.passes.assign_streams.chains import chain_cover, contract
from graphopt.passes.assign_streams.estimate import Tasks
from graphopt.workloads import Target, load_workload
from tests.harness import model
from tests.streams.support import HAS_GPU, assign, figures, gpu, gpus_of, settings

v1 = tf.compat.v1
SMALL_TOWERS = [
    *("workload=towers", "workload.tables=8", "workload.row_scale=0.001", "workload.batch=16"),
    "workload.hidden=[8,8]",
]


def branches(depths, width=1024):
    with model() as graph, gpu():
        x, tops = v1.placeholder(tf.float32, [width, width], name="x"), []
        for index, depth in enumerate(depths):
            top = x
            with tf.name_scope(f"branch_{index}"):
                for _ in range(depth):
                    top = tf.tanh(tf.matmul(top, x))
                tops.append(tf.reduce_sum(top))
        tf.add_n(tops, name="out")
    return graph.as_graph_def()


def test_equal_branches_come_close_to_the_best_possible():
    got = figures(assign(branches([4] * 8), ["out"], 4, "auto"))
    assert got["estimated_makespan_us"] <= 1.1 * got["one_stream_makespan_us"] / 4
    assert got["critical_path_us"] < got["estimated_makespan_us"]
    (loads,) = got["estimated_load_us"].values()
    assert sum(loads) == pytest.approx(got["one_stream_makespan_us"], abs=1)
    assert 6 <= got["cross_stream_edges"] <= 9  # x to three streams, and six sums back


@pytest.mark.parametrize("depths", [[8, 1, 1, 1, 8, 1, 1, 1], [1, 2, 3, 4, 5, 6, 7, 8]])
def test_unequal_branches_beat_folding_by_modulo(depths):
    got = figures(assign(branches(depths), ["out"], 4, "auto"))
    assert got["estimated_makespan_us"] < 0.85 * got["modulo_makespan_us"]


@pytest.mark.parametrize("policy", ["auto", "embedding", "marked"])
def test_a_single_chain_is_left_as_it_is(policy):
    chain = branches([6])
    result = assign(chain, ["out"], 4, policy)
    assert result.graph_def == chain and result.streams_per_gpu == 1
    assert result.report.passes[0].skipped


def test_branches_cheaper_than_their_copies_stay_on_one_stream():
    with model() as graph, gpu():
        x = tf.sin(v1.placeholder(tf.float32, [4]))
        out = tf.cos(x) + tf.tanh(x)
    assert not assign(graph, [out], 2, "auto").report.changed


def test_a_trace_overrules_the_shapes(tmp_path):
    events = [
        {"ph": "X", "pid": lane, "name": "MatMul", "dur": 9000, "args": {"name": "branch_2/MatMul"}}
        for lane in (1, 2)
    ]
    path = tmp_path / "my trace.json"
    path.write_text(json.dumps({"traceEvents": [{"ph": "M"}, *events]}), encoding="utf-8-sig")
    more = [f"passes.assign_streams.trace='{path}'"]
    result = assign(branches([2] * 4), ["out"], 2, "auto", more=more)
    placed = [gpus_of(result)[f"branch_{index}/MatMul_1"] for index in range(4)]
    assert placed[0] == placed[1] == placed[3] != placed[2]
    assert 9000 < figures(result)["critical_path_us"] < 10000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot read"),
        ("{", "not a Chrome trace"),
        ("[1]", "not a Chrome trace"),
        ('[{"ph": "X", "name": "out", "dur": NaN}]', "not a Chrome trace"),
        ('[{"ph": "X", "name": "stranger", "dur": 1}]', "no op of this graph"),
    ],
)
def test_a_bad_trace_is_refused(tmp_path, text, cause):
    path = tmp_path / "trace.json"
    if text:
        path.write_text(text)
    with pytest.raises(ConfigError, match=cause):
        assign(branches([1]), ["out"], 2, "auto", more=[f"passes.assign_streams.trace={path}"])


def dag(size, edges):
    tasks = Tasks([1.0] * size)
    for source, user in edges:
        tasks.link(source, user, 0.0)
    return tasks


def test_chains_go_on_across_windows_and_ignore_shortcuts():
    edges = [(task, task + step) for task in range(900) for step in (3, 6) if task + step < 900]
    assert chain_cover(dag(900, edges)) == [task % 3 for task in range(900)]


def test_fifty_thousand_tasks_in_eight_residual_branches_contract_to_a_few():
    edges = [(0, head) for head in range(1, 9)]
    edges += [(task, task + step) for task in range(1, 50_000 - 16) for step in (8, 16)]
    tasks, vertex = contract(dag(50_000, edges))
    chain = chain_cover(tasks)
    assert len(tasks) < 500
    assert len({(task % 8, chain[vertex[task]]) for task in range(8000, 42_000)}) == 8
    assert len({chain[vertex[task]] for task in range(8000, 8008)}) == 8


def test_auto_keeps_loops_whole_and_trains_gpu_variables(emulated, v1_control_flow):
    with model() as graph, gpu():
        x, tops = v1.placeholder(tf.float32, [4, 4]), []
        for index in range(2):
            weights = v1.get_variable(f"w{index}", [4, 4])
            top = x
            for _ in range(4):
                top = tf.tanh(top @ weights)
            body = lambda turn, top: (turn + 1, tf.sin(top) + tf.cos(top))  # noqa: E731
            tops.append(
                tf.while_loop(lambda turn, _: turn < 2, body, [0, top], name=f"l{index}")[1]
            )
        train = v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(tops))
    with emulated(graph, [train], settings(2, "auto")) as both:
        both.run({x: np.eye(4)})
    placed = gpus_of(both.result)
    assert placed["l0/Sin"] == placed["l0/Cos"] != placed["l1/Sin"] == placed["l1/Cos"]


@pytest.mark.parametrize("before", ["", "push_down,fuse_and_shard,"])
def test_embedding_finds_the_towers_without_their_marks(before):
    config = load_run_config(SMALL_TOWERS)
    towers = load_workload(config.workload, Target(ps=2, gpus=2, streams=1))
    overrides = settings(4, "embedding", f"{before}assign_streams")
    placed = gpus_of(graphopt.optimize_graph(towers.graph, towers.fetches, overrides=overrides))
    homes = [
        {
            number
            for name, number in placed.items()
            if f"tower_{index}/" in name and "MatMul" in name
        }
        for index in range(8)
    ]
    assert sorted(map(sorted, homes)) == [[number] for number in range(8)]
    assert all(min(home) // 4 == index % 2 for index, home in enumerate(homes))


def test_embedding_with_tables_on_the_gpu_and_a_sum_of_towers(emulated):
    with model() as graph, gpu():
        ids, total = v1.placeholder(tf.int64, [None]), 0.0
        for index in range(4):
            tables = [v1.get_variable(f"table_{index}_{k}", [5, 2]) for k in range(2)]
            top = tf.concat([tf.nn.embedding_lookup(table, ids) for table in tables], 1)
            for _ in range(8):
                top = tf.sin(top)
            total += tf.tanh(top, name=f"top_{index}")
        train = v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(total))
    with emulated(graph, [train], settings(4, "embedding")) as both:
        both.run({ids: [1, 3, 1]})
    placed = gpus_of(both.result)
    assert {placed[f"top_{index}"] for index in range(4)} == {0, 1, 2, 3}
    assert all(placed[f"table_{index}_1"] == placed[f"top_{index}"] for index in range(4))


@pytest.fixture(scope="module")
def runner():
    with Runner() as shared:
        yield shared


@pytest.mark.every(3)
@pytest.mark.skipif(HAS_GPU, reason="test_real_gpus.py runs the towers there")
@pytest.mark.parametrize(
    ("streams", "policy"),
    [(1, "auto"), *((n, policy) for n in (2, 4) for policy in ("marked", "embedding", "auto"))],
)
def test_towers_train_to_the_same_state(runner, streams, policy):
    words = [*SMALL_TOWERS, *settings(streams, policy)[1:], "cluster.gpus=2"]
    result = runner.run(load_run_config([*words, "timing.enabled=false", "verify.steps=2"]))
    assert result.emulated_gpus and result.verification
    (done,) = (each for each in result.report.passes if each.name == "assign_streams")
    loads = done.details.get("estimated_load_us", {})
    assert sum(load > 0 for each in loads.values() for load in each) == 2 * streams * (streams > 1)
