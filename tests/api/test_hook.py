import types

import numpy as np
import pytest
import tensorflow as tf

import graphopt
from graphopt.cluster.local import LocalCluster
from graphopt.cluster.tasks import Task
from graphopt.cluster.traffic import transfers_in
from tests.harness import assert_same, model, session_config

v1 = tf.compat.v1
WORDS = np.random.default_rng(0).integers(0, 30, (8, 16, 5)).astype(str)


def job():
    """Fed strings, seeded dropout, an iterator, a loop and a summary."""
    with model(2) as graph:
        words = v1.placeholder(tf.string, [None, 5])
        ids = tf.strings.to_hash_bucket_fast(words, 40)
        tables = [v1.get_variable(f"table_{n}", [40, 4]) for n in range(5)]
        rows = [tf.nn.embedding_lookup(table, ids[:, n]) for n, table in enumerate(tables)]
        hidden = tf.nn.dropout(tf.concat(rows, 1), 0.25) @ v1.get_variable("kernel", [20, 1])
        hidden = tf.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, tf.tanh(x)), [0, hidden])[1]
        label = v1.data.make_one_shot_iterator(tf.data.Dataset.range(1000)).get_next()
        loss = tf.reduce_mean((hidden - tf.cast(label, tf.float32) / 9) ** 2)
        train = v1.train.AdagradOptimizer(0.1).minimize(loss, v1.train.get_or_create_global_step())
        v1.summary.scalar("loss", loss)
    return types.SimpleNamespace(**locals())


def saved(folder):
    reader = tf.train.load_checkpoint(str(folder))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def summaries(folder):
    v1.summary.FileWriterCache.get(str(folder)).close()
    events = (e for file in folder.glob("events*") for e in v1.train.summary_iterator(str(file)))
    return [v.simple_value for e in events for v in e.summary.value if v.tag == "loss"]


@pytest.mark.parametrize("frames", [False, True])
def test_a_job_gives_the_same_with_fewer_transfers(four_ps, tmp_path, request, frames):
    if frames:
        request.getfixturevalue("v1_control_flow")

    def run(folder, hooks):
        it, metadata = job(), v1.RunMetadata()
        with (
            it.graph.as_default(),
            v1.train.MonitoredTrainingSession(
                four_ps.target,
                checkpoint_dir=str(folder),
                hooks=[
                    *hooks,
                    v1.train.StopAtStepHook(last_step=7),
                    v1.train.NanTensorHook(it.loss),
                ],
                save_summaries_steps=3,
                config=session_config(),
            ) as session,
        ):
            losses = []
            while not session.should_stop():
                feed = {it.words: WORDS[len(losses)]}
                options = v1.RunOptions(output_partition_graphs=len(losses) == 4)
                measured = metadata if len(losses) == 4 else None
                losses.append(session.run([it.train, it.loss], feed, options, measured)[1])
        return (losses, saved(folder), summaries(folder)), len(transfers_in(metadata))

    hook = graphopt.session_hook()
    (expected, before), (actual, after) = run(tmp_path / "a", []), run(tmp_path / "b", [hook])
    assert_same(expected, actual)
    assert len(expected[0]) == 7 and len(expected[2]) >= 2
    assert after < before * 0.6
    assert len(hook.reports) == 1


def plain_job():
    with model(2) as graph:
        ids = v1.placeholder(tf.int64, [None])
        tables = [v1.get_variable(f"table_{n}", [40, 4]) for n in range(5)]
        rows = [tf.nn.embedding_lookup(table, ids) for table in tables]
        loss = tf.reduce_mean(tf.concat(rows, 1) ** 2)
        step = v1.train.get_or_create_global_step()
        train = v1.train.AdagradOptimizer(0.5).minimize(loss, step)
    return types.SimpleNamespace(**locals())


def test_a_later_run_may_fetch_or_feed_what_the_rewrite_replaced(four_ps):
    def run(hooks):
        it = plain_job()
        with (
            it.graph.as_default(),
            v1.train.MonitoredTrainingSession(
                four_ps.target, hooks=hooks, config=session_config()
            ) as session,
        ):
            feed, gather = {it.ids: [1, 2, 2]}, it.rows[1].op.inputs[0]
            return [
                session.run([it.train, it.loss], feed)[1],
                session.run([it.train, gather], feed)[1],
                session.run([it.train, it.loss], {**feed, it.rows[3]: np.ones((3, 4))})[1],
                session.run(it.rows[2], feed),
                session.run(it.tables),
            ]

    hook = graphopt.session_hook()
    assert_same(run([]), run([hook]))
    assert [report.changed for report in hook.reports] == [True] * 3


def test_the_chief_and_another_worker_go_on_after_a_lost_ps_task(tmp_path):
    config = v1.ConfigProto(operation_timeout_in_ms=60_000)
    config.rpc_options.use_rpc_for_inprocess_master = True

    def session(it, hook, is_chief):
        with it.graph.as_default():
            return v1.train.MonitoredTrainingSession(
                cluster.target,
                is_chief,
                str(tmp_path),
                None,
                [hook],
                config=config,
                save_checkpoint_steps=1,
                save_summaries_steps=None,
                log_step_count_steps=None,
            )

    with LocalCluster({"ps": 2, "worker": 1}) as cluster:
        jobs, hooks = [plain_job(), plain_job()], [graphopt.session_hook() for _ in range(2)]
        with session(jobs[0], hooks[0], True) as chief, session(jobs[1], hooks[1], False) as other:

            def step(worker, on):
                metadata, options = v1.RunMetadata(), v1.RunOptions(output_partition_graphs=True)
                it = jobs[worker]
                with it.graph.as_default():
                    loss = on.run([it.train, it.loss], {it.ids: [1, 2]}, options, metadata)[1]
                names = (n.name for part in metadata.partition_graphs for n in part.node)
                assert any(name.startswith("graphopt_step/") for name in names)
                return loss

            losses = [step(1, other), step(0, chief)]
            cluster.kill(Task("ps", 1))
            cluster.start(Task("ps", 1))
            losses += [step(0, chief), step(1, other)]
            with jobs[0].graph.as_default():
                assert chief.run(jobs[0].step) == 4
    assert losses == sorted(set(losses), reverse=True)
    assert [len(hook.reports) for hook in hooks] == [1, 1]


def test_validating_first_does_not_cost_training_its_rewrite(four_ps):
    def transfers(validations):
        it, hooks, seen = job(), [graphopt.session_hook()], v1.RunMetadata()
        options = {"hooks": hooks, "config": session_config()}
        with (
            it.graph.as_default(),
            v1.train.MonitoredTrainingSession(four_ps.target, **options) as s,
        ):
            for _ in range(validations):
                s.run(it.loss, {it.words: WORDS[0]})
            asked = v1.RunOptions(output_partition_graphs=True)
            s.run([it.train, it.loss], {it.words: WORDS[0]}, asked, seen)
        return len(transfers_in(seen))

    assert transfers(4) == transfers(0)


def test_a_job_that_resumes_from_its_own_meta_graph(four_ps, tmp_path):
    def train_a_step():
        hook = graphopt.session_hook()
        options = {"hooks": [hook], "config": session_config(), "checkpoint_dir": str(tmp_path)}
        with v1.train.MonitoredTrainingSession(four_ps.target, **options) as session:
            session.run([it.train.name, it.loss.name], {it.words.name: WORDS[0]})
        assert hook.report.changed

    with (it := job()).graph.as_default():
        train_a_step()
    with tf.Graph().as_default():
        v1.train.import_meta_graph(f"{tf.train.latest_checkpoint(str(tmp_path))}.meta")
        train_a_step()
    assert saved(tmp_path)["global_step"] == 2
