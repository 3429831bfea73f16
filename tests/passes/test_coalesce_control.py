import pytest
import tensorflow as tf

from tests.harness import WORKER, model, ps, v1

ONLY = ["pipeline=[coalesce_control]"]


def updates(count):
    with ps():
        return [v1.Variable(0.0).assign_add(1.0, read_value=False) for _ in range(count)]


@pytest.mark.parametrize(("threshold", "transfers"), [(4, 1), (5, 4)])
def test_nodes_that_wait_on_the_same_sources_share_a_hub(compare, threshold, transfers):
    with model() as graph, tf.control_dependencies(updates(4)):
        done = [tf.no_op(name="a"), tf.no_op(name="b")]
    overrides = [*ONLY, f"passes.coalesce_control.threshold={threshold}"]
    with compare(graph, done, overrides, grappler=False) as both:
        both.run(fetches=done[1])
        assert [len(made) for made in both.transfers()] == [4, transfers]
        assert ("a/control_before" in both.nodes) == (transfers == 1)
        assert ("too few" in both.reasons()) == (transfers == 4)


def test_a_node_with_many_waiters_sends_one_signal(compare):
    with model() as graph:
        x = v1.placeholder(tf.float32, [])
        checked = tf.debugging.Assert(x > 0, [x], name="checked")
        with ps():
            variables = [v1.Variable(0.0) for _ in range(3)]
            with tf.control_dependencies([checked]):
                train = tf.group([variable.assign_add(1.0) for variable in variables])
    with compare(graph, train, ONLY) as both:
        both.fails(tf.errors.InvalidArgumentError, {x: -1})
        both.run({x: 1})
        assert both.nodes[f"{checked.name}/control_after"].device == "/job:ps/task:0/device:CPU:0"
        assert both.report.after.control_edges == 1


def test_a_tensor_for_several_devices_is_relayed_once(compare):
    with model() as graph:
        with ps():
            value = tf.identity(v1.Variable(2.0))
        results = []
        for device in range(3):
            with v1.device(f"{WORKER}/device:CPU:{device}"):
                results.append(value * float(device))
    with compare(graph, results, ONLY) as both:
        both.run()
        assert [rewrite.kind for rewrite in both.rewrites("coalesce_control")] == ["relay"]


def test_a_hub_adds_no_source_from_an_untaken_branch(compare):
    with model() as graph:
        taken = v1.placeholder(tf.bool, [])
        always = updates(2)
        with ps():
            maybe = tf.identity(tf.raw_ops.Switch(data=1.0, pred=taken)[1])
        counter, other = v1.Variable(0.0), v1.Variable(0.0)
        with tf.control_dependencies(always):
            train = counter.assign_add(1.0, read_value=False)
            with tf.control_dependencies([maybe]):
                branch = other.assign_add(1.0, read_value=False)
    with compare(graph, [train, branch], ONLY, grappler=False) as both:
        both.run({taken: False})
        assert both.state(both.optimized)[counter.op.name] == 1
        assert len(both.rewrites("coalesce_control")) >= 2
