"""Times `graphopt.optimize` beside the stock step, through `ClusterCoordinator.schedule`.

    python scripts/tf2_benchmark.py                   # the default cases, as a Markdown table
    python scripts/tf2_benchmark.py deepfm deepfm-x10 --steps-per-call 1

On 2 ps tasks and a worker, both steps start from the same values and take 20 steps on the same
batches. Their results and variables are compared; then they are timed in turn.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from graphopt.cluster.local import LocalCluster, start_launcher

start_launcher()  # it imports TensorFlow while this process does

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

import graphopt  # noqa: E402
from graphopt.cluster.strategy import local_strategy  # noqa: E402
from graphopt.config.loading import load_run_config  # noqa: E402
from graphopt.experiment.timing import median_interval  # noqa: E402
from graphopt.tf_private import variable_behind  # noqa: E402
from graphopt.workloads import Target, load_workload  # noqa: E402
from graphopt.workloads.builtin import clicks, criteo_tf2  # noqa: E402

TARGET, COMPARED_STEPS, BLOCKS = Target(ps=2), 20, 10
MANY = ["tables=200", "width=8", "hidden=[128,64]", "batch=256"]
WHOLE = ["partitioned=false"]
SPLIT = tf.distribute.experimental.partitioners.MinSizePartitioner(256 << 10, TARGET.ps)


@dataclass(frozen=True)
class Case:
    build: Callable  # from a strategy to a new step, and a function that makes its dataset
    partitioner: Callable | None = None
    # One model and one trace serve both steps. That is fair only if stock gathers from every table
    # too: once anything has, TensorFlow copies the table whenever it is read whole.
    shared: bool = False


def plain(config, strategy):
    return load_workload(config, TARGET).build(strategy).function


def with_keras(package, optimizer, config, strategy):
    keras = __import__(package)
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


def click_case(make_step, words=()):
    config = load_run_config(["workload=criteo_tf2", *(f"workload.{w}" for w in words)]).workload
    dataset = partial(criteo_tf2.dataset, config, TARGET)
    return Case(
        lambda strategy: (make_step(config, strategy), dataset),
        criteo_tf2.table_partitioner(config, TARGET),
        shared=make_step is plain,
    )


def model_case(name, scale, partitioner):
    import tf2_models  # not before it is needed, since it imports tf_keras

    return Case(partial(getattr(tf2_models, name), scale=scale), partitioner)


MODELS = {
    **dict.fromkeys(["deepfm", "attention", "rnn", "inference"], SPLIT),
    **dict.fromkeys(["mobilenet", "large_mlp"]),  # Keras 3 takes no split variables
}
CASES = {
    "criteo": partial(click_case, plain),
    "many_features": partial(click_case, plain, MANY),
    "keras_tables": partial(click_case, partial(with_keras, "keras", "SGD"), WHOLE),
    "unimprovable": partial(click_case, unimprovable),
    "keras_adagrad": partial(click_case, partial(with_keras, "keras", "Adagrad"), WHOLE),
    "tf_keras_adagrad": partial(click_case, partial(with_keras, "tf_keras", "Adagrad")),
    **{name: partial(model_case, name, 1, split) for name, split in MODELS.items()},
    **{f"{name}-x10": partial(model_case, name, 10, split) for name, split in MODELS.items()},
}
DEFAULT_CASES = list(CASES)[:4]


def in_a_loop(step, length):
    @tf.function
    def steps(iterator):
        for _ in tf.range(length):
            step(iterator)

    return step if length == 1 else steps


def variables_of(trace):
    """Their handles, whose order is the same for each build."""
    return [handle for handle in trace.captured_inputs if variable_behind(handle) is not None]


def read(handle):
    """The value stays on the ps task."""
    dtype = tf.as_dtype(variable_behind(handle).dtype)
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


class Bench:
    def __init__(self, cluster, seconds):
        self.seconds, self.partitioner = seconds, None
        self.strategy = local_strategy(cluster, self.split)
        self.coordinator = tf.distribute.coordinator.ClusterCoordinator(self.strategy)

    def split(self, shape, dtype):
        return self.partitioner(shape, dtype) if self.partitioner else [1] * shape.rank

    def rows(self, name, lengths):
        case = CASES[name]()
        self.partitioner = case.partitioner
        with self.strategy.scope():
            stock, dataset = case.build(self.strategy)
            twin = stock if case.shared else case.build(self.strategy)[0]
        dataset = self.coordinator.create_per_worker_dataset(dataset)
        with self.strategy.scope():
            spec = tf.data.IteratorSpec(dataset.element_spec)
            states = [variables_of(step.get_concrete_function(spec)) for step in (stock, twin)]
        start = [*map(read, states[0])]
        for length in lengths if start else [1]:  # a loop would hide the cost of the wrapper
            steps = in_a_loop(stock, length), graphopt.optimize(in_a_loop(twin, length))
            runs = [partial(self.run, step, iter(dataset)) for step in steps]
            ends = [
                self.outcome(partial(run, COMPARED_STEPS // length), state, start)
                for run, state in zip(runs, states, strict=True)
            ]
            gap = np.max([np.abs(old - new).max() for old, new in zip(*ends, strict=True)])
            before, after, ratios = self.time_in_turn(runs, BLOCKS if start else 10 * BLOCKS)
            low, high = median_interval(ratios)
            yield (
                f"| `{name}` | {length} | {before / length:.2f} | {after / length:.2f} "
                f"| {statistics.median(ratios):.3f}x ({low:.3f}-{high:.3f}) | {gap:.1e} |"
            )

    def run(self, step, iterator, calls):
        results = [self.coordinator.schedule(step, [iterator]) for _ in range(calls)]
        self.coordinator.join()
        return results

    def outcome(self, run, handles, start):
        """The results of the steps, and then the variables, which begin as `start`."""
        for handle, value in zip(handles, start, strict=True):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        results = [result for result in self.coordinator.fetch(run()) if result is not None]
        return [np.asarray(value) for value in (*results, *map(read, handles))]

    def time_in_turn(self, runs, blocks):
        def call_ms(run, calls):
            start = time.perf_counter()
            run(calls)
            return (time.perf_counter() - start) * 1000 / calls

        calls = max(1, round(self.seconds * 1000 / blocks / sum(call_ms(run, 1) for run in runs)))
        times = {run: [] for run in runs}
        for block in range(blocks):
            for run in runs if block % 2 else runs[::-1]:  # neither always goes first
                times[run].append(call_ms(run, calls))
        before, after = times.values()
        ratios = [slow / fast for slow, fast in zip(before, after, strict=True)]
        return statistics.median(before), statistics.median(after), ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="case", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--seconds", type=float, default=8, help="of timing, for each row")
    parser.add_argument(
        "--steps-per-call", type=int, nargs="+", choices=[1, 10], default=[1, 10], help="a row each"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    tf.get_logger().setLevel("ERROR")
    print(
        "| Model | Steps a call | Stock, ms a step | Optimized | Speed-up (95% interval) "
        f"| Largest difference in a result or variable after {COMPARED_STEPS} steps |"
    )
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    with LocalCluster({"ps": TARGET.ps, "worker": 1}) as cluster:
        bench = Bench(cluster, arguments.seconds)
        for name in arguments.cases or DEFAULT_CASES:
            for row in bench.rows(name, arguments.steps_per_call):
                print(row, flush=True)
    os._exit(0)  # TensorFlow would try to free each tensor on tasks that are gone


if __name__ == "__main__":
    main()
