"""`graphopt.optimize` keeps what a tf.function means."""

import copy
import gc

import numpy as np
import pytest
import tensorflow as tf

import graphopt
from tests.functions.support import directly, on_coordinator, transfers, values
from tests.harness import assert_same


def descent(job, wrap=lambda step: step):
    """A step that reads and updates six variables."""
    weights = job.variables()

    def step(x):
        total = tf.add_n([w * x for w in weights])
        for index, w in enumerate(weights):
            w.assign_sub(0.01 * (index + 1) * tf.tanh(total))
        return tf.reduce_sum(total)

    return tf.function(wrap(step)), weights


X = np.arange(4, dtype=np.float32)


@on_coordinator
def test_scheduled_called_or_nested_it_gives_the_same_with_fewer_transfers(job):
    job.compare(lambda: descent(job), X)
    job.compare(lambda: descent(job), X, run=lambda step, x: tf.function(lambda: step(x) + 1)())
    step = job.compare(lambda: descent(job), X, run=directly)
    assert len(transfers(step, X)) <= len(transfers(step.original, X)) / 2


def in_a_call(step):
    inner = tf.function(tf.function(step))
    return lambda x: inner(x)


def in_a_loop(step):
    def steps(x):
        total = 0.0
        for _ in tf.range(3):
            total += step(x)
        return total

    return steps


def in_a_branch(step):
    return lambda x: tf.cond(x[1] > 0, lambda: step(x), lambda: -step(-x))


def in_a_case(step):
    return lambda x: tf.switch_case(tf.cast(x[1], tf.int32), [lambda: 0.0, lambda: step(x)])


def in_all(step):
    return in_a_loop(in_a_branch(in_a_call(step)))


@pytest.mark.parametrize("wrap", [in_a_call, in_a_loop, in_a_branch, in_a_case, in_all])
@on_coordinator
def test_functions_within_are_rewritten(job, wrap):
    step = job.compare(lambda: descent(job, wrap), X)
    assert len(transfers(step, X)) < len(transfers(step.original, X))


@on_coordinator
def test_a_loop_over_a_dataset_says_how_to_gain(job):
    def over(source):
        def wrap(step):
            def steps(x):
                total = 0.0
                for batch in source(tf.data.Dataset.from_tensors(x).repeat(2)):
                    total += step(batch)
                return total

            return steps

        return lambda: descent(job, wrap)

    step = graphopt.optimize(over(lambda dataset: dataset)()[0])
    step.get_concrete_function(X)
    assert "loop over iter(dataset)" in str(step.report)
    job.compare(over(iter), X)


@on_coordinator
def test_nothing_is_packed_for_a_branch_that_is_on_a_ps_task(job):
    """Keras's optimizers have such branches."""
    (weight,) = job.variables(1)

    @graphopt.optimize
    def step():
        with tf.device(weight.device):
            a, b = weight + 1, weight + 2
            inner = lambda: tf.cond(b[0] > 0, lambda: a * b, lambda: a - b)  # noqa: E731
            weight.assign(tf.cond(a[0] > 0, inner, lambda: a + b))

    job.run(step)
    assert not step.report.changed, step.report


@on_coordinator
def test_structured_sparse_ragged_and_keyword_arguments(job):
    def build():
        weights = job.variables()

        @tf.function
        def step(features, /, scale=2.0, *, mode):
            total = tf.add_n(weights) * scale
            ragged = features["ragged"] * tf.reduce_sum(total)
            sparse = features["sparse"][0].with_values(features["sparse"][0].values + total[0])
            return {"ragged": ragged, "more": (sparse, tf.constant(mode), total)}

        return step, weights

    features = {
        "ragged": tf.ragged.constant([[1.0], [], [2.0, 3.0]]),
        "sparse": [tf.sparse.from_dense([[0.0, 1.0], [2.0, 0.0]])],
    }
    job.compare(build, features, mode="train", run=directly)
    job.compare(build, features, mode="test", scale=tf.constant(3.0), run=directly)


@on_coordinator
def test_it_retraces_when_the_original_does_and_reports_each_trace(job):
    weights = job.variables()

    def add(x):
        return tf.reduce_sum(tf.add_n(weights)) + x

    spec = [tf.TensorSpec([None])]
    for options in ({}, {"reduce_retracing": True}, {"input_signature": spec}):
        stock, step = tf.function(add, **options), graphopt.optimize(tf.function(add, **options))
        assert step.report is None
        for size in (1, 2, 3, 2):
            assert_same(stock(tf.ones(size)), step(tf.ones(size)))
        assert len(step.reports) == stock.experimental_get_tracing_count()
        assert all(report.changed for report in step.reports)


@on_coordinator
def test_methods_and_variables_made_on_the_first_call(job):
    class Model(tf.Module):
        weights = None

        @graphopt.optimize(overrides=["passes.fuse_transfers.min_tensors=2"])
        @tf.function
        def step(self, x):
            if self.weights is None:
                self.weights = [tf.Variable(tf.fill([4], float(n))) for n in range(6)]
            return tf.add_n([w.assign_add(x) for w in self.weights])

    one, other = Model(), Model()
    with job.strategy.scope():
        assert_same(one.step(X), 15 + 6 * X)
        assert_same(one.step(X), 15 + 12 * X)
        assert_same(other.step(X), 15 + 6 * X)
    assert len(one.step.reports) == 1


def test_a_copy_of_an_object_steps_its_own_variables():
    class Counter:
        def __init__(self):
            self.count = tf.Variable(0)
            self.step = graphopt.optimize(self.add)

        def add(self):
            self.count.assign_add(1)

    one = Counter()
    other = copy.deepcopy(one)
    other.step()
    assert (one.count.numpy(), other.count.numpy()) == (0, 1)


def test_a_first_value_may_depend_on_an_argument():
    made = []

    @graphopt.optimize
    def accumulate(x):
        if not made:
            made.append(tf.Variable(x))
        return made[0].assign_add(x)

    assert [accumulate(tf.constant(2.0)).numpy() for _ in range(2)] == [4, 6]


@on_coordinator
def test_variables_as_arguments_even_if_they_move(job):
    step = graphopt.optimize(lambda weights: tf.add_n([w * i for i, w in enumerate(weights)]))
    weights = job.variables()
    for given in (weights, weights[3:] + weights[:3], sorted(weights, key=lambda w: w.device)):
        assert_same(step.original(given), step(given))
    assert [report.changed for report in step.reports] == [True]


@on_coordinator
def test_reads_and_writes_keep_their_order_across_calls(job):
    def build():
        weights = job.variables()
        double = tf.function(lambda: tf.add_n([w.assign(2 * w) for w in weights]))
        read = tf.function(lambda: [w + 0 for w in weights])

        @tf.function
        def step():
            seen = []
            for _ in range(2):
                seen += read()
                double()
                for w, before in zip(weights, seen[::-1], strict=False):
                    w.assign_add(before)
                seen += [w + 0 for w in weights]
            return seen

        return step, weights

    job.compare(build, steps=5)


@on_coordinator
def test_python_effects_keep_their_order_and_errors_their_kind(job):
    weights, log = job.variables(), []

    @tf.function
    def note(value):
        tf.py_function(lambda v: log.append(float(v)), [value], [])

    @graphopt.optimize
    def step(limit):
        note(0 * tf.reduce_sum(tf.add_n(weights)))
        note(tf.constant(1.0))
        with tf.control_dependencies([tf.debugging.assert_positive(limit)]):
            for w in weights:
                w.assign_add(tf.ones(4) * limit)

    step(tf.constant(1.0))
    assert log == [0, 1]
    assert step.report.changed
    before = values(weights)
    with pytest.raises(tf.errors.InvalidArgumentError):
        step(tf.constant(-1.0))
    assert_same(before, values(weights))


@on_coordinator
def test_gradients_flow_through_it(job):
    weights = job.variables()
    stock = tf.function(lambda x: tf.reduce_sum(tf.add_n([w * w * x for w in weights])))
    step = graphopt.optimize(stock)

    def gradients(function):
        x = tf.constant(X)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, [x, *weights])

    assert_same(gradients(stock), gradients(step))
    assert_same(gradients(stock), tf.function(gradients)(step))
    assert step.report.changed
    assert_same(stock(X), step(X))


@on_coordinator
def test_it_can_be_optimized_again_and_outlives_its_twin(job):
    def build():
        step, weights = descent(job)
        twin, kept = graphopt.optimize(step), graphopt.optimize(step)
        twin.get_concrete_function(X), kept.get_concrete_function(X)
        del twin
        gc.collect()
        return tf.function(lambda x: kept(x) + step(x)), weights

    job.compare(build, X)


@on_coordinator
def test_checkpoints_and_saved_models_are_unaffected(job, tmp_path):
    module = tf.Module()
    step, module.weights = descent(job)
    module.step = graphopt.optimize(step)
    module.step(X)
    path = tf.train.Checkpoint(module).save(tmp_path / "checkpoint")
    plain = tf.Module()
    plain.weights = job.variables()
    tf.train.Checkpoint(plain).restore(path).assert_consumed()
    assert_same(values(module.weights), values(plain.weights))

    signature = module.step.get_concrete_function(tf.TensorSpec([4]))
    tf.saved_model.save(module, tmp_path / "model", signatures=signature)
    loaded, x = tf.saved_model.load(str(tmp_path / "model")), tf.constant(X)
    assert_same(step(X), loaded.step(x))
    assert_same(step(X), loaded.signatures["serving_default"](x=x)["output_0"])
    assert b"/job:" not in (tmp_path / "model" / "saved_model.pb").read_bytes()


def test_a_loaded_function_keeps_its_keyword_arguments(tmp_path):
    module = tf.Module()
    module.scale = tf.function(lambda x, by=2.0: x * by, input_signature=[tf.TensorSpec([4])])
    tf.saved_model.save(module, tmp_path)
    assert_same(graphopt.optimize(tf.saved_model.load(tmp_path).scale)(x=X), 2 * X)


def test_xla_functions_are_left_whole():
    compiled = tf.function(lambda x: x * 2, jit_compile=True)
    for function in (compiled, tf.function(lambda x: compiled(x) + 0)):
        step = graphopt.optimize(function)
        assert_same(step(X), 2 * X)
        assert "compiled by XLA" in str(step.report)
    step = graphopt.optimize(lambda x: x + 1)
    assert_same(tf.function(lambda x: step(x), jit_compile=True)(X), X + 1)
    assert "its caller is compiled by XLA" in str(step.report)


def test_a_trace_that_cannot_be_improved_says_why():
    weight = tf.Variable(2.0)
    step = graphopt.optimize(lambda x: weight * x)
    assert_same(step(X), 2 * X)
    assert not step.report.changed
    assert "no tensor moves between hosts" in str(step.report)


def test_it_takes_concrete_functions_and_runs_eagerly_on_request():
    concrete = tf.function(lambda x: x + 1).get_concrete_function(tf.TensorSpec([4]))
    assert_same(graphopt.optimize(concrete)(tf.constant(X)), X + 1)
    tf.config.run_functions_eagerly(True)
    try:
        assert graphopt.optimize(lambda: tf.executing_eagerly())()
    finally:
        tf.config.run_functions_eagerly(False)


@pytest.mark.parametrize("setting", ["num_shards=2", "merge_tables=true"])
def test_new_layouts_are_refused(setting):
    with pytest.raises(graphopt.GraphOptError, match="variable_partitioner"):
        graphopt.optimize(lambda: 0, overrides=[f"passes.fuse_and_shard.{setting}"])


def test_a_graph_is_refused():
    with pytest.raises(graphopt.GraphOptError, match="use optimize_graph"):
        graphopt.optimize(tf.Graph())
