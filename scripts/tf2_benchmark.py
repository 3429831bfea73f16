"""Times `graphopt.optimize` beside the stock step, through `ClusterCoordinator.schedule`.

    python scripts/tf2_benchmark.py                   # all default cases, as a Markdown table
    python scripts/tf2_benchmark.py criteo keras_adagrad

Each model is built twice from the same values, on 2 ps tasks and a worker. Both copies take 20
steps on the same batches and their variables are compared; then they are timed in turn.
"""

import argparse
import os
import statistics
import time
from functools import partial

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from graphopt.runtime.local import LocalCluster, start_launcher

start_launcher()  # it imports TensorFlow while this process does

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

import graphopt  # noqa: E402
from graphopt.config.loading import load_run_config  # noqa: E402
from graphopt.formats.tf_private import variable_behind  # noqa: E402
from graphopt.runtime.strategy import local_strategy  # noqa: E402
from graphopt.runtime.timing import median_interval  # noqa: E402
from graphopt.workloads import Target, load_workload  # noqa: E402
from graphopt.workloads.builtin import clicks, criteo_tf2  # noqa: E402

TARGET, LOOP, COMPARED_STEPS, BLOCKS = Target(ps=2), 10, 20, 10
MANY = ["tables=200", "width=8", "hidden=[128,64]", "batch=256"]
WHOLE = ["partitioned=false"]


def plain(config, strategy):
    return load_workload(config, TARGET).build(strategy).function


def with_keras(package, optimizer, config, strategy):
    keras = __import__(package)
    with strategy.scope():
        rows = clicks.row_counts(config, TARGET)
        tables = [keras.layers.Embedding(count, config.width) for count in rows]
        layers = [keras.layers.Dense(units, "relu") for units in config.hidden]
        top = keras.Sequential([*layers, keras.layers.Dense(1)])
        for table in tables:
            table.build([None])
        top.build([None, config.tables * config.width + clicks.DENSE_FEATURES])
        weights = [weight for layer in (*tables, top) for weight in layer.trainable_variables]
        optimizer = getattr(keras.optimizers, optimizer)(clicks.LEARNING_RATE)
        optimizer.build(weights)

    def train(ids, dense, labels):
        with tf.GradientTape() as tape:
            columns = zip(tables, tf.unstack(ids, axis=1), strict=True)
            logits = top(tf.concat([*(table(column) for table, column in columns), dense], 1))
            loss = clicks.click_loss(labels, logits)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    return criteo_tf2.scheduled(strategy, train, 1)


def unimprovable(config, strategy):
    """One small product on the worker, so that whatever the wrapper costs shows in full."""
    return tf.function(lambda iterator: tf.reduce_sum(next(iterator)[1] * 2))


CASES = {
    "criteo": (plain, []),
    "many_features": (plain, MANY),
    "keras_tables": (partial(with_keras, "keras", "SGD"), WHOLE),
    "unimprovable": (unimprovable, []),
    "keras_adagrad": (partial(with_keras, "keras", "Adagrad"), WHOLE),
    "tf_keras_adagrad": (partial(with_keras, "tf_keras", "Adagrad"), []),
}
DEFAULT_CASES = list(CASES)[:4]


def in_a_loop(step):
    @tf.function
    def steps(iterator):
        for _ in tf.range(LOOP):
            step(iterator)

    return steps


def variables_of(trace):
    """Their handles, whose order is the same for each build."""
    return [handle for handle in trace.captured_inputs if variable_behind(handle) is not None]


def read(handle):
    dtype = tf.as_dtype(variable_behind(handle).dtype)
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype).numpy()


class Bench:
    def __init__(self, cluster, seconds):
        self.seconds, self.partitioner = seconds, None
        self.strategy = local_strategy(cluster, self.split)
        self.coordinator = tf.distribute.coordinator.ClusterCoordinator(self.strategy)

    def split(self, shape, dtype):
        return self.partitioner(shape, dtype) if self.partitioner else [1] * shape.rank

    def rows(self, name):
        build, words = CASES[name]
        config = load_run_config(
            ["workload=criteo_tf2", *(f"workload.{w}" for w in words)]
        ).workload
        self.partitioner = criteo_tf2.table_partitioner(config, TARGET)
        dataset = partial(criteo_tf2.dataset, config, TARGET)
        steps = [build(config, self.strategy) for _ in range(2)]
        with self.strategy.scope():
            spec = tf.data.IteratorSpec(dataset().element_spec)
            states = [variables_of(step.get_concrete_function(spec)) for step in steps]
        forms = {1: steps} if build is unimprovable else {1: steps, LOOP: map(in_a_loop, steps)}
        for length, (stock, twin) in forms.items():
            for old, new in zip(*states, strict=True):
                tf.raw_ops.AssignVariableOp(resource=new, value=read(old))
            fast = graphopt.optimize(twin)
            runs = [
                partial(self.run, step, iter(self.coordinator.create_per_worker_dataset(dataset)))
                for step in (stock, fast)
            ]
            for run in runs:
                run(COMPARED_STEPS // length)
            gaps = [np.abs(read(old) - read(new)).max() for old, new in zip(*states, strict=True)]
            before, after, ratios = self.time_in_turn(runs, 10 * BLOCKS if not gaps else BLOCKS)
            low, high = median_interval(ratios)
            yield (
                f"| `{name}` | {length} | {before / length:.2f} | {after / length:.2f} "
                f"| {statistics.median(ratios):.3f}x ({low:.3f}-{high:.3f}) "
                f"| {f'{max(gaps):.1e}' if gaps else 'no variables'} |"
            )

    def run(self, step, iterator, calls):
        """Milliseconds a call."""
        start = time.perf_counter()
        for _ in range(calls):
            self.coordinator.schedule(step, [iterator])
        self.coordinator.join()
        return (time.perf_counter() - start) * 1000 / calls

    def time_in_turn(self, runs, blocks):
        calls = max(1, round(self.seconds * 1000 / blocks / sum(run(1) for run in runs)))
        times = {run: [] for run in runs}
        for block in range(blocks):
            for run in runs if block % 2 else runs[::-1]:  # neither always goes first
                times[run].append(run(calls))
        before, after = times.values()
        ratios = [slow / fast for slow, fast in zip(before, after, strict=True)]
        return statistics.median(before), statistics.median(after), ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="case", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--seconds", type=float, default=8, help="of timing, for each row")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    tf.get_logger().setLevel("ERROR")
    print(
        "| Model | Steps a call | Stock, ms a step | Optimized | Speed-up (95% interval) "
        f"| Largest difference in a variable after {COMPARED_STEPS} steps |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    with LocalCluster({"ps": TARGET.ps, "worker": 1}) as cluster:
        bench = Bench(cluster, arguments.seconds)
        for name in arguments.cases or DEFAULT_CASES:
            for row in bench.rows(name):
                print(row, flush=True)
    os._exit(0)  # TensorFlow would try to free each tensor on tasks that are gone


if __name__ == "__main__":
    main()
