"""Steps at the limits: 16-bit sums, far ids, uneven lengths, loops with no turn, and the like."""

import numpy as np
import tensorflow as tf

from tests.fuzz.lookups import OPTIMIZERS

v1 = tf.compat.v1


def _tables(maker, shape, dtype=tf.float32, resource=True):
    values = np.arange(np.prod(shape)).reshape(shape) % 13 / 8
    return [
        maker.variable((values + n).astype(dtype.as_numpy_dtype), resource, f"/job:ps/task:{n % 2}")
        for n in range(maker.choose(2, 3, 4))
    ]


def narrow_sums(maker):
    """Popular ids, and a loss that is scaled up as in mixed-precision training."""
    tables = _tables(maker, (7, 2), maker.choose(tf.float16, tf.bfloat16))
    ids = tf.tile(maker.ids, [maker.choose(1, 50, 300), 1])
    rows = tf.concat([tf.gather(tables[n % len(tables)], ids[:, n % 3]) for n in range(4)], 1)
    loss = maker.choose(1, 256) * tf.reduce_sum(tf.cast(rows, tf.float32))
    sgd = v1.train.GradientDescentOptimizer(1e-4)
    optimizer = maker.choose(sgd, sgd, v1.train.MomentumOptimizer(1e-4, 0.5))
    return tf.cast(rows[:2], tf.float32), optimizer.minimize(loss, var_list=tables)


def uneven_rows(maker):
    """In some steps, one table gets a row too many and another a row too few."""
    tables = _tables(maker, (7, 2), resource=maker.choose(True, False))
    ids, extra = tf.concat([maker.ids[:, 0], [1]], 0), tf.cast(maker.flag, tf.int32)
    counts = [tf.size(ids) + extra, tf.size(ids) - extra, tf.size(ids), tf.size(ids)]
    pairs = zip(tables, counts, strict=False)
    return ids, tf.group([v1.scatter_add(table, ids, tf.ones([n, 2])) for table, n in pairs])


def far_bags(maker):
    """A negative bag is dropped, however far down it is."""
    ids, dtype = tf.reshape(maker.ids, [-1]), maker.choose(tf.int64, tf.int64, tf.int32)
    far = maker.choose(-1, dtype.min, dtype.min + 1, -(2**32) + 1 if dtype == tf.int64 else -2)
    bags = tf.where(ids > 2, tf.constant(far, dtype), tf.cast(ids, dtype))
    return tf.math.unsorted_segment_sum(tf.gather(_tables(maker, (300, 64))[0], ids), bags, 3), None


def grown_tables(maker):
    """As after restoring a checkpoint with a larger vocabulary."""
    tables, parts = _tables(maker, (3, 2)), maker.choose(1, 1, 2)
    longer = v1.placeholder_with_default(np.arange(18, dtype=np.float32).reshape(9, 2), None)
    grow = tf.group([tf.raw_ops.AssignVariableOp(resource=t.handle, value=longer) for t in tables])
    with tf.control_dependencies([grow]):
        ids = tf.identity(maker.ids)
    return tf.add_n([v1.nn.embedding_lookup(tables[n : n + parts], ids) for n in range(2)]), None


def idle_loop(maker):
    """Nothing initialises the weight, which matters only if the loop takes a turn."""
    with v1.name_scope(""), v1.device("/job:ps/task:0"):
        unset = v1.Variable([1.0, 2.0], collections=[], name="unset")
    turns = tf.cast(maker.flag, tf.int32) * maker.choose(0, 0, 2)
    loop = tf.while_loop(lambda n, _: n < turns, lambda n, x: (n + 1, x * unset), [0, tf.ones([2])])
    return tf.identity(loop[1]), None


def sampled_ids(maker):
    """Each needless draw shows in the next result."""
    first, second, *_ = _tables(maker, (7, 2), resource=maker.choose(True, False))
    drawn = tf.random.uniform([4], 0, 7, tf.int64, seed=1)
    query = tf.tanh(v1.nn.embedding_lookup(first, maker.ids[:, 0]))
    return tf.matmul(query, v1.nn.embedding_lookup(second, drawn), transpose_b=True), None


def busy_kernel(maker):
    """For `num_shards` to split."""
    kernel = _tables(maker, (301, 8), resource=maker.choose(True, False))[0]
    scores = tf.tile(maker.rows, [1, 151])[:, 1:] @ kernel / 100
    optimizer = maker.random.choice(OPTIMIZERS)()
    with tf.control_dependencies([scores]):
        return scores, optimizer.minimize(tf.nn.l2_loss(scores), var_list=[kernel])


FORMS = [narrow_sums, uneven_rows, far_bags, grown_tables, idle_loop, sampled_ids, busy_kernel]
