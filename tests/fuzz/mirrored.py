"""Random mirrored steps. Each worker builds one from a seed, and compares its two forms."""

import random

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tests.replicas import Both, settings, states, worker_of

STEPS, ROWS = 3, 11
OPTIMIZERS = {
    "v1 sgd": lambda: tf.compat.v1.train.GradientDescentOptimizer(0.1),
    "v1 adagrad": lambda: tf.compat.v1.train.AdagradOptimizer(0.1),
    "keras sgd": lambda: keras.optimizers.SGD(0.1, global_clipnorm=0.5),
    "keras momentum": lambda: keras.optimizers.SGD(0.1, momentum=0.5),
    "keras adagrad": lambda: keras.optimizers.Adagrad(0.1),
    "tf_keras adam": lambda: tf_keras.optimizers.Adam(0.1, epsilon=0.1),
    "tf_keras legacy ftrl": lambda: tf_keras.optimizers.legacy.Ftrl(0.1),
}
BY_HAND = ["add", "clip", "square", "overwrite", "count"]


class Table:
    def __init__(self, draw, dtypes, lookups):
        self.row = draw.choice([(), (1,), (3,), (3,), (4,), (2, 2)])
        self.id_dtype = draw.choice([tf.int32, tf.int64, tf.int64])
        self.lookups = draw.choices(lookups, k=draw.choice([1, 1, 2]))
        self.seed = draw.randrange(1000)
        start = np.random.default_rng(self.seed).normal(size=(ROWS, *self.row))
        self.variable = tf.Variable(start.astype(draw.choice(dtypes)))

    def __call__(self, size, seed):
        """One number for each example."""
        total = 0.0
        for number, lookup in enumerate(self.lookups):
            key = [self.seed + number, seed]
            ids = tf.random.stateless_uniform([size, 3], key, 0, ROWS, self.id_dtype)
            if lookup == "bag":
                bags = tf.RaggedTensor.from_tensor(ids, tf.cast(ids[:, 0] % 3 + 1, tf.int64))
                rows = tf.nn.embedding_lookup_sparse(self.variable, bags, None, combiner="mean")
                rows = tf.reshape(rows, [size, *self.row])
            elif lookup == "read":
                rows = tf.gather(tf.convert_to_tensor(self.variable), ids[:, 0])
            else:
                rows = tf.gather(self.variable, ids)
            rows = tf.tanh(tf.cast(rows, tf.float32))
            total += tf.reduce_sum(rows, list(range(1, rows.shape.rank)))
        return total


class Model:
    def __init__(self, strategy, seed):
        draw = random.Random(seed)
        self.strategy = strategy
        self.form = draw.choice(["plain", "plain", "plain", "loop", "twice", "branch"])
        self.is_nested = draw.random() < 0.3
        self.update = draw.choice([*OPTIMIZERS, *BY_HAND])
        self.how = draw.choice(["SUM", "MEAN"])
        self.options = tf.distribute.experimental.CommunicationOptions(draw.choice([0, 0, 4]))
        self.norms = [draw.choice([0, 0, 1, 2]) for _ in range(2)]
        self.extras = draw.sample(
            ["count", "double", "gather", "metric", "norm"], draw.randrange(4)
        )
        # Stock TensorFlow crashes if every replica's batch is empty.
        self.sizes = [[draw.choice([4, 7]), *draw.choices([0, 1, 4], k=7)] for _ in range(STEPS)]
        self.overrides = draw.choice(
            [[], [], [], ["min_tables=3"], ["max_tables=2"], ["sum_repeats=false"]]
        ) + draw.choice([[], [], ["max_bucket_bytes=0"], ["max_gathered_bytes=0"]])
        dtypes = ["float32"] * 3
        if self.update in BY_HAND and self.update != "clip":
            dtypes += ["float64", "float16"]
        # Stock TensorFlow needs gradients of one length wherever it uses an instance key again.
        reuses_keys = self.form == "loop" or (self.form == "twice" and self.is_nested)
        lookups = ["gather", "read"] + ["bag"] * (not reuses_keys)
        with strategy.scope():
            self.tables = [Table(draw, dtypes, lookups) for _ in range(draw.randrange(6))]
            self.scales = [tf.Variable([0.5, -1.0, 2.0]) for _ in self.norms]
            self.weights = [*self.scales, *(table.variable for table in self.tables)]
            self.seen = tf.Variable(0.0, trainable=False, aggregation=tf.VariableAggregation.SUM)
            self.optimizer = OPTIMIZERS[self.update]() if self.update in OPTIMIZERS else None
            if hasattr(self.optimizer, "build"):
                self.optimizer.build(self.weights)
            elif hasattr(self.optimizer, "_create_slots"):
                self.optimizer._create_slots(self.weights)
        if self.update.startswith("tf_keras legacy") and self.form in ("loop", "branch"):
            self.form = "plain"  # it makes variables in its first step

    def __repr__(self):
        tables = [(t.row, t.variable.dtype.name, t.id_dtype.name, t.lookups) for t in self.tables]
        shown = ("form", "is_nested", "update", "how", "norms", "extras", "overrides")
        return f"{[getattr(self, name) for name in shown]} on {tables}"

    def step(self):
        def once(size, seed):
            loss, *others = self.strategy.run(self._train, (size, seed))
            results = [self.strategy.reduce("SUM", each, None) for each in (loss, *others)]
            if "gather" in self.extras:
                vector = self.strategy.run(lambda value: value[None], (loss,))
                results.append(self.strategy.gather(vector, 0))
            return results

        if self.is_nested:
            once = tf.function(once)

        def step(size, seed):
            if self.form == "loop":
                for turn in tf.range(3):
                    once(size, seed + turn)
                return []
            if self.form == "branch":
                return tf.cond(seed % 2 == 0, lambda: once(size, seed)[0], lambda: 0.0)
            return [once(size, seed + turn) for turn in range(1 + (self.form == "twice"))]

        return tf.function(step)

    def _train(self, size, seed):
        context = tf.distribute.get_replica_context()
        seed = seed * 100 + context.replica_id_in_sync_group
        with tf.GradientTape() as tape:
            inputs = tf.random.stateless_normal([size], [0, seed])
            inputs = tf.add_n([inputs, *(table(size, seed) for table in self.tables)])
            loss = 0.0
            for scale, norms in zip(self.scales, self.norms, strict=True):
                tower = inputs[:, None] * scale
                for _ in range(norms):
                    ones = tf.stop_gradient(tf.ones_like(tower))  # a constant, if shapes are static
                    count = context.all_reduce("SUM", tf.reduce_sum(ones, 0))
                    total = context.all_reduce("SUM", tf.reduce_sum(tower, 0))
                    tower = tf.tanh(tower - total / (count + 1))
                loss += tf.reduce_sum(tf.sin(tower)) / 10
        gradients = tape.gradient(loss, self.weights)
        if self.optimizer:
            self.optimizer.apply_gradients(zip(gradients, self.weights, strict=True))
        else:
            gradients = context.all_reduce(self.how, gradients, self.options)
            if self.update == "clip":
                gradients, _ = tf.clip_by_global_norm(gradients, 0.5)
            context.merge_call(self._apply, (gradients,))
        results = [loss]
        if "count" in self.extras:
            results.append(tf.size(inputs, tf.int64))
        if "double" in self.extras:
            results.append(tf.cast([[loss, 1.0]], tf.float64))
        if "norm" in self.extras:
            results.append(tf.cast(tf.reduce_sum(tf.square(self.weights[-1])), tf.float32))
        if "metric" in self.extras:
            self.seen.assign_add(loss)
        return results

    def _apply(self, strategy, gradients):
        def apply(part, gradient):
            if not isinstance(gradient, tf.IndexedSlices):
                return part.assign_sub(0.1 * gradient)
            rows = gradient.values
            if self.update == "square":
                rows = tf.square(rows)
            elif self.update == "count":
                rows = tf.ones_like(rows)
            write = part.scatter_update if self.update == "overwrite" else part.scatter_sub
            return write(tf.IndexedSlices(0.1 * rows, gradient.indices))

        for variable, gradient in zip(self.weights, gradients, strict=True):
            gradients = strategy.experimental_local_results(gradient)
            for part, each in zip(_parts(strategy, variable), gradients, strict=True):
                with tf.device(part.device):
                    apply(part, each)


def _parts(strategy, variable):
    return strategy.experimental_local_results(variable)


def check(strategy, seed):
    """Each local replica's weights after the optimized steps, and whether they were rewritten.

    The first worker traces anew for each batch size, and the others once for all sizes.
    """
    worker, model = worker_of(strategy), Model(strategy, seed)
    both = Both(strategy, model.step(), settings(*model.overrides))
    halves = any(table.variable.dtype == tf.float16 for table in model.tables)
    try:
        for number, sizes in enumerate(model.sizes):
            size = tf.constant(sizes[worker]) if worker else sizes[worker]
            both.compare(size, tf.constant(number), tolerance=2e-2 if halves else 2e-4)
    except Exception as error:
        error.add_note(f"seed {seed}: {model}")
        raise
    return states(strategy, model.weights), bool(both.details)
