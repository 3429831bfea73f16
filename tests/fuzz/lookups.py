"""Tables, the ways to look them up, and the ways to train them."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
ID_RANGE = 7  # no table has fewer rows
OPTIMIZERS = [
    lambda: v1.train.GradientDescentOptimizer(0.1),
    lambda: v1.train.AdagradOptimizer(0.1),
    lambda: v1.train.FtrlOptimizer(0.1, l2_regularization_strength=0.1),
    lambda: v1.train.MomentumOptimizer(0.1, 0.9),
    lambda: v1.train.AdamOptimizer(0.1, epsilon=0.1),  # a tiny epsilon would magnify rounding
]


def new_table(maker, shape=None):
    """Its parts. Large ones are worth a gather on the ps, and wide ones pooling there."""
    rows, width = shape or maker.choose((7, 2), (7, 2), (10, 2), (11, 3), (3000, 2), (900, 64))
    count, first = maker.choose(1, 1, 2, 3), maker.choose(0, 1, 2)
    resource = maker.choose(True, True, False)
    dtype = maker.choose(*[tf.float32] * 7, tf.float64)
    if maker.choose(True, False):  # as get_variable slices it for checkpoints
        tasks = iter(range(first, first + count))

        def on_ps(op):
            is_variable = op.type in ("VarHandleOp", "VariableV2")
            return f"/job:ps/task:{next(tasks) % 3}" if is_variable else op.device

        with tf.init_scope(), v1.name_scope(""), v1.device(None), v1.device(on_ps):
            table = v1.get_variable(
                f"table_{len(maker.tables)}",
                [rows, width],
                dtype,
                v1.random_uniform_initializer(-1, 1),
                partitioner=v1.fixed_size_partitioner(count) if count > 1 else None,
                use_resource=resource,
            )
        return list(table) if count > 1 else [table]
    values = np.random.default_rng(maker.choose(1, 2, 3)).uniform(-1, 1, (rows, width))
    parts = np.array_split(values.astype(dtype.as_numpy_dtype), count)
    return [
        maker.variable(part, resource, f"/job:ps/task:{(first + index) % 3}")
        for index, part in enumerate(parts)
    ]


def side_by_side(maker, tables):
    """The columns, and their join. Past 16 columns, TensorFlow writes another gradient."""
    count, keepdims = maker.choose(4, 4, 5, 17), maker.choose(False, False, True)
    grid = tf.gather(maker.ids, [n % 3 for n in range(count)], axis=1)
    lists = tf.split(grid, count, axis=1) if keepdims else tf.unstack(grid, axis=1)
    columns = [
        tf.cast(v1.nn.embedding_lookup(tables[n % len(tables)], ids), tf.float32)
        for n, ids in enumerate(maker.choose(lists, lists[::-1], [lists[0], *lists[:-1]]))
    ]
    if keepdims and maker.choose(True, False):
        columns = [tf.reshape(column, [-1, 2]) for column in columns]
    dense = tf.cast(
        maker.ids[:, None, :2] if len(columns[0].shape) == 3 else maker.ids[:, :2], "float"
    )
    parts = maker.choose(columns, [*columns, dense], [dense, *columns])
    return columns, maker.choose(tf.concat, tf.concat, tf.stack)(parts, maker.choose(1, 1, -1))


def look_up(maker, parts):
    forms = [_plain, _plain, _plain, _pooled, _pooled, _safe, _sampled_softmax]
    forms += [_whole_read, _whole_read, _column] * (len(parts) == 1)
    return tf.cast(maker.random.choice(forms)(maker, parts), tf.float32)


def _ids(maker):
    ids = maker.choose(
        lambda: maker.ids,
        lambda: maker.ids[:, maker.choose(0, 1, 2)],
        lambda: maker.ids[:, maker.choose(0, 1, 2)],
        lambda: maker.ids[:, None, 1:],
        lambda: tf.reduce_sum(maker.ids) % ID_RANGE,
        lambda: tf.constant([6, 0, 6], tf.int64),
    )()
    if maker.embedded and not maker.random.randrange(8):  # ids that wait for another lookup
        ids += tf.cast(tf.reduce_sum(maker.embedded[-1][1]) > 1e9, tf.int64)
    return tf.cast(ids, maker.choose(tf.int64, tf.int64, tf.int32))


def _options(maker):
    return {
        "partition_strategy": maker.choose("mod", "div"),
        "max_norm": maker.choose(None, None, None, 0.8),
    }


def _plain(maker, parts):
    return v1.nn.embedding_lookup(parts, _ids(maker), **_options(maker))


def _whole_read(maker, parts):
    """What Keras 3's Embedding makes: the table is read, and gathered from where the layer is."""
    return tf.gather(tf.convert_to_tensor(parts[0].read_value()), _ids(maker))


def _bags(maker, dtype, ragged):
    """Ids and maybe weights. Long bags make pooling on the ps the cheaper way."""
    dense = tf.tile(maker.ids, [1, maker.choose(1, 1, 8)])
    indices = tf.where(dense > 1 if ragged else tf.ones_like(dense, tf.bool))
    shape, values = tf.shape(dense, out_type=tf.int64), tf.gather_nd(dense, indices)
    weights = tf.SparseTensor(indices, tf.cast(indices[:, 1] % 3 + 1, dtype), shape)
    return tf.SparseTensor(indices, values, shape), maker.choose(None, weights)


def _pooled(maker, parts):
    ids, weights = _bags(maker, parts[0].dtype.base_dtype, ragged=maker.choose(True, False))
    combiner = maker.choose("sum", "mean", "sqrtn")
    return v1.nn.embedding_lookup_sparse(parts, ids, weights, combiner=combiner, **_options(maker))


def _safe(maker, parts):
    ids, weights = _bags(maker, parts[0].dtype.base_dtype, ragged=True)
    combiner, default = maker.choose("sum", "mean", "sqrtn"), maker.choose(None, 0)
    return v1.nn.safe_embedding_lookup_sparse(
        parts, ids, weights, combiner, default, **_options(maker)
    )


def _column(maker, parts):
    """A feature column whose table is the given one."""
    if parts[0].dtype.base_dtype != tf.float32 or maker.depth:
        return _plain(maker, parts)
    rows, width = parts[0].shape
    ids = v1.feature_column.categorical_column_with_identity("ids", rows)
    column = v1.feature_column.embedding_column(ids, width, maker.choose("sum", "mean", "sqrtn"))
    with v1.variable_scope(None, "columns", custom_getter=lambda *_, **__: parts[0]):
        return v1.feature_column.input_layer({"ids": maker.ids}, [column])


def _sampled_softmax(maker, parts):
    dtype, (_, width) = parts[0].dtype.base_dtype, parts[0].shape
    rows, labels = sum(part.shape[0] for part in parts), maker.ids[:, :1]
    biases = [tf.zeros([part.shape[0]], dtype) for part in parts]
    inputs = tf.tile(tf.cast(labels, dtype) / 8, [1, width])
    sampled = (tf.constant([1, 5], tf.int64), tf.ones_like(labels, dtype), tf.ones([2], dtype))
    return v1.nn.sampled_softmax_loss(
        parts,
        biases,
        labels,
        inputs,
        2,
        rows,
        sampled_values=sampled,
        remove_accidental_hits=False,
        partition_strategy=maker.choose("mod", "div"),
    )


def train(maker, used, others):
    """The update and the loss. The update also waits for `others`."""
    scale = maker.variable([0.5, 0.25], True, "/job:ps/task:0")
    parts = {part.ref(): part for table, _ in used for part in table.parts}
    with v1.name_scope("head"):
        total = tf.add_n(
            [tf.reduce_mean(tf.pad(tf.reshape(tf.sin(r), [-1]), [[0, 1]])) for _, r in used]
        )
        loss = tf.reduce_sum(tf.square(total * scale + 1))
    optimizer = maker.random.choice(OPTIMIZERS)()
    gradients = optimizer.compute_gradients(
        loss, [*parts.values(), scale], colocate_gradients_with_ops=maker.choose(False, False, True)
    )
    with tf.control_dependencies(others):
        return optimizer.apply_gradients(gradients), loss


def scatter(maker, part):
    """A bare sparse write, with repeated ids."""
    ids = maker.ids[:, 0] % part.shape[0]
    updates = tf.ones([tf.size(ids), part.shape[1]], part.dtype.base_dtype) / 2
    write = maker.choose(v1.scatter_add, v1.scatter_sub, v1.scatter_update, v1.scatter_mul)
    return tf.group(write(part, ids, updates))
