"""Builds a distributed graph from a list of steps. Any list gives a graph that TensorFlow runs.

Its result is deterministic: a write waits for the reads before it, and a read for the last write.
"""

import contextlib
import random
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

import graphopt
from tests.fuzz import limits, lookups
from tests.harness import WORKER

v1 = tf.compat.v1
SERVERS = [f"/job:ps/task:{task}" for task in range(3)]
GPUS = [f"{WORKER}/device:GPU:{index}" for index in range(2)]
PLACES = [WORKER, WORKER, *SERVERS[:2], *SERVERS, *GPUS, "", "/job:worker", f"{WORKER}/cpu:0"]
DTYPES = [tf.float32, tf.float64, tf.float16, tf.int32, tf.int64, tf.uint8, tf.bool, tf.string]
DTYPES += [tf.float32, tf.int16, tf.complex64]

PURE = ["fan", "fan", "fan", "reshape", "combine", "constant", "colocate", "wait"]
GENERAL = [*PURE, "fan", "read", "write", "write", "branch", "loop", "call", "noise", "feed"]
GENERAL += ["recur", "pair"]
SPARSE = ["lookup", "lookup", "lookup", "features", "train", "train", "scatter"]
LIMITS = [form.__name__ for form in limits.FORMS]


@dataclass(frozen=True, eq=False)
class Value:
    tensor: tf.Tensor
    exact: bool = True  # no sum that may be reordered went into it, so it may decide things


@dataclass(eq=False)
class State:
    """A variable, or the parts of a table, with what its next access must wait for."""

    parts: list
    written: list = field(default_factory=list)
    read: list = field(default_factory=list)


def digest(tensor):
    """A small float that depends on each element and on its position."""
    if tensor.dtype == tf.string:
        tensor = tf.strings.to_hash_bucket_fast(tensor, 7)
    flat = tf.cast(tf.reshape(tensor, [-1]), tf.float32)
    weights = tf.cast(tf.range(tf.size(flat)) % 3 + 1, tf.float32)
    return tf.sin(tf.reduce_sum(flat * weights) / 16)


def convert(tensor, dtype):
    if tensor.dtype == tf.string:
        tensor = tf.strings.length(tensor)
    whole = tf.cast(tf.abs(tf.cast(tensor, tf.float32)) * 3, tf.int32) % 50
    if dtype == tf.string:
        return tf.strings.as_string(whole)
    return whole % 2 > 0 if dtype == tf.bool else tf.cast(whole, dtype)


class Maker:
    def __init__(self, frames):
        self.frames, self.depth = frames, 0
        self.random = random.Random()
        with v1.device(WORKER):
            self.rows = v1.placeholder(tf.float32, [None, 2], name="rows")
            self.ids = v1.placeholder(tf.int64, [None, 3], name="ids")
            self.flag = v1.placeholder(tf.bool, [], name="flag")
            self.extra = v1.placeholder(tf.float32, name="extra")
        self.pool = [Value(self.rows), Value(self.extra)]
        self.targets = []  # ops worth running for their effects
        self.feeds = []  # tensors declared as feeds, each with a value
        self.variables, self.tables = [], []
        self.embedded = []  # (table, result) of the lookups that no training step has used

    def step(self, kind, seed):
        outer, self.random = self.random, random.Random(seed)
        with v1.name_scope(kind):
            self._at_a_limit(getattr(limits, kind)) if kind in LIMITS else getattr(self, kind)()
        self.random = outer

    def choose(self, *options):
        return self.random.choice(options)

    def pick(self, exact=False):
        values = [value for value in self.pool if value.exact or not exact]
        return self.random.choice(values[-4:] if self.choose(True, False) else values)

    @contextlib.contextmanager
    def place(self, device=None):
        device = self.random.choice(PLACES) if device is None else device
        marked = device in GPUS and self.choose(True, False)
        with v1.device(device), graphopt.stream(1) if marked else contextlib.nullcontext():
            yield

    def variable(self, value, resource, device):
        """With a name of its own, outside any branch, loop or function."""
        with tf.init_scope(), v1.name_scope(""), v1.device(None), v1.device(device):
            return v1.Variable(value, name="v", use_resource=resource)

    # The steps

    def _at_a_limit(self, form):
        """It has variables of its own, so nothing else needs to wait for it."""
        with v1.device(WORKER):
            result, done = form(self)
        self.pool.append(Value(result, exact=False))
        self.targets += [done] if done else []

    def fan(self):
        """Several tensors that go the same way."""
        source, destination = self.random.sample(PLACES, 2)
        with self.place(source):
            sent = [self._changed(self.pick()) for _ in range(self.choose(2, 3, 4))]
        with self.place(destination):
            arrived = [self._changed(value, keep_dtype=True) for value in sent]
            total = tf.add_n([digest(value.tensor) for value in arrived])
        self.pool += [*arrived, Value(total, exact=False)]

    def _changed(self, value, keep_dtype=False):
        tensor = value.tensor
        if value.exact and not keep_dtype and self.choose(True, False):
            return Value(convert(tensor, self.random.choice(DTYPES)))
        if tensor.dtype == tf.string:
            return Value(tf.strings.join([tensor, "x"]))
        return Value(~tensor if tensor.dtype == tf.bool else tensor + 1, value.exact)

    def reshape(self):
        value = self.pick()
        with self.place():
            flat = tf.reshape(value.tensor, [-1])
            shaped = self.choose(
                lambda: flat[:0],
                lambda: flat[1::2],
                lambda: tf.stack([flat, flat]),
                lambda: tf.zeros([tf.size(flat), 0], flat.dtype),
                lambda: v1.placeholder_with_default(value.tensor, None) if not self.depth else flat,
                lambda: tf.shape(value.tensor),
            )()
        self.pool.append(Value(shaped, value.exact))

    def combine(self):
        with self.place():
            total = digest(self.pick().tensor) + 2 * digest(self.pick().tensor)
        self.pool.append(Value(total, exact=False))

    def constant(self):
        with self.place():
            shape = self.choose([], [3], [2, 2], [0, 2])
            value = Value(tf.constant(np.full(shape, self.choose(1.5, 4.0), np.float32)))
        for _ in range(2):
            with self.place():
                self.pool.append(Value(value.tensor * self.pick_number()))

    def pick_number(self):
        return tf.cast(tf.size(self.pick().tensor) + 1, tf.float32)

    def colocate(self):
        leader, value = self.pick().tensor, self.pick()
        if leader.graph is v1.get_default_graph():
            with v1.device(self.random.choice(PLACES)), v1.colocate_with(leader):
                self.pool.append(self._changed(value))

    def wait(self):
        """Control edges, into one node and out of one."""
        graph = v1.get_default_graph()
        sources = [self.pick().tensor for _ in range(3)] + self.targets[-1:] * (not self.depth)
        with self.place(), tf.control_dependencies([s for s in sources if s.graph is graph]):
            self.pool += [self._changed(self.pick()) for _ in range(2)]

    def noise(self):
        """Two places must see the same draw."""
        with v1.name_scope("random"):
            with self.place():
                draw = tf.random.uniform([2])
            with self.place():
                low = draw * 2
            with self.place():
                same = tf.equal(low, draw + draw)
        self.pool.append(Value(tf.identity(same)))

    def feed(self):
        with self.place():
            tensor = self.choose(lambda: tf.constant(0.5), lambda: digest(self.pick().tensor))()
        self.feeds.append((tensor, 0.25))
        with self.place():
            self.pool.append(Value(tensor + self.pick_number(), exact=False))

    def _state(self):
        # A function takes a ref variable by value, and cannot write to it.
        usable = [s for s in self.variables if not self.depth or hasattr(s.parts[0], "handle")]
        if not self.depth and (not usable or self.choose(True, False)):
            self._new_state(self.choose(True, False))
            return self.variables[-1]
        return self.random.choice(usable)

    def _new_state(self, resource):
        device = self.choose(*SERVERS, *SERVERS, WORKER, GPUS[1])
        self.variables.append(State([self.variable([1.0, 2.0], resource, device)]))

    def read(self):
        state = self._state()
        with v1.device(self.random.choice(PLACES)), tf.control_dependencies(state.written):
            result = tf.sin(state.parts[0].read_value())  # a ref's read alone is no copy
        state.read.append(result)
        self.pool.append(Value(result, exact=False))

    def write(self):
        state = self._state()
        with self.place():
            delta = digest(self.pick().tensor) + tf.constant([1.0, 0.5])
        with tf.control_dependencies(state.written + state.read):
            variable = state.parts[0]
            if hasattr(variable, "handle"):
                done = tf.raw_ops.AssignAddVariableOp(resource=variable.handle, value=delta)
            else:
                done = v1.assign_add(variable, delta).op
        self.wrote([state], done)
        with self.place(), tf.control_dependencies([done]):
            self.pool.append(self._changed(self.pick()))

    def wrote(self, states, done):
        for state in states:
            state.written, state.read = [done], []
        if not self.depth:
            self.targets.append(done)

    def branch(self):
        with self.place():
            taken = self.choose(lambda: self.flag, lambda: tf.size(self.pick().tensor) > 2)()
        self._nest(lambda: tf.cond(taken, self._body, self._body))

    def loop(self):
        def body(turn, carried):
            return turn + 1, self._body(tf.identity(carried))

        with self.place():
            turns = tf.size(self.pick().tensor) % 3
        self._nest(lambda: tf.while_loop(lambda turn, _: turn < turns, body, [0, 0.5])[1])

    def recur(self):
        """A loop that only reads its weights, as a recurrent layer does."""
        self._new_state(resource=True)
        weights = [s.parts[0] for s in self.variables[-2:] if hasattr(s.parts[0], "handle")]

        def body(turn, carried):
            return turn + 1, tf.sin(carried * tf.add_n([w.read_value() for w in weights]))

        with self.place():
            turns, start = tf.size(self.pick().tensor) % 3, tf.fill([2], digest(self.pick().tensor))
        self._nest(lambda: tf.while_loop(lambda turn, _: turn < turns, body, [0, start])[1])

    def pair(self):
        """A branch or a loop with two results, of which a session may compute one alone."""

        def both(*carried):
            results = []
            for start in carried or (0.5, 0.25):
                sent = tf.reshape(digest(self.pick().tensor), []) + start
                with v1.device(self.choose(*SERVERS[:2])):
                    sent = tf.sin(sent)
                results.append(sent + 1)
            return results

        def turn(count, *carried):
            return count + 1, *both(*carried)

        with v1.device(WORKER):
            results = self.choose(
                lambda: tf.cond(self.flag, both, both),
                lambda: tf.while_loop(lambda count, *_: count < 2, turn, [0, 0.5, 0.25])[1:],
            )()
            self.pool += [Value(tf.identity(result), exact=False) for result in results]

    def call(self):
        def body(argument):
            return self._body(argument)

        self._nest(lambda: tf.function(body, autograph=False)(digest(self.pick().tensor)))

    def _nest(self, build):
        """The whole construct counts as a write of all that it may touch."""
        if not self.depth and not any(hasattr(s.parts[0], "handle") for s in self.variables):
            self._new_state(resource=True)
        states = self.variables + self.tables
        before = [access for state in states for access in state.written + state.read]
        with v1.device(self.choose(WORKER, WORKER, SERVERS[0], f"{WORKER}/cpu:0")):
            # A node of its own, or TensorFlow would leave out an edge that an argument doubles.
            with tf.control_dependencies([tf.group(before)]):
                result = build()
            result = tf.identity(result)
        self.wrote(states, result.op)
        self.pool.append(Value(result, exact=False))

    def _body(self, carried=None):
        states, pool, embedded = self.variables + self.tables, self.pool, self.embedded
        start = [tf.identity(0.25) if carried is None else carried + 0.25]
        for state in states:
            state.written, state.read = start, []
        self.pool, self.embedded = [*pool, Value(start[0], exact=False)], []
        self.depth += 1
        kinds = ["fan", "fan", "combine", "constant", "read", "write", "write"]
        # Stock TensorFlow can hang on nested frames that span tasks.
        kinds += ["branch", "branch" if self.frames else "loop"] * (self.depth < 2)
        kinds += ["lookup"] * 3 * bool(self.tables)
        with v1.device(None), v1.device(WORKER):
            for _ in range(self.choose(1, 2)):
                self.step(self.random.choice(kinds), self.random.randrange(10_000))
            accesses = [access for state in states for access in state.written + state.read]
            with tf.control_dependencies(accesses):
                result = start[0] + digest(self.pool[-1].tensor)
        self.depth -= 1
        self.pool, self.embedded = pool, embedded
        result.set_shape([])
        return result

    def table(self):
        if self.depth:
            return self.random.choice(self.tables)
        if not self.tables or self.choose(True, True, False):
            self.tables.append(State(lookups.new_table(self)))
            return self.tables[-1]
        return self.random.choice(self.tables)

    def lookup(self):
        device = self.choose(WORKER, WORKER, WORKER, WORKER, "", GPUS[0], SERVERS[2])
        for _ in range(self.choose(1, 2, 3)):
            table = self.table()
            if self.depth and not hasattr(table.parts[0], "handle"):
                continue
            with v1.device(device), tf.control_dependencies(table.written):
                result = lookups.look_up(self, table.parts)
            table.read.append(result)
            self.embedded.append((table, result))
            self.pool.append(Value(result, exact=False))

    def features(self):
        """A lookup for each of several features, with the rows laid side by side."""
        for _ in range(count := self.choose(1, 2, 3)):
            self.tables.append(State(lookups.new_table(self, (self.choose(7, 11), 2))))
        tables = self.tables[-count:]
        with v1.device(WORKER):
            columns, joined = lookups.side_by_side(self, [table.parts for table in tables])
        for table in tables:
            table.read.append(joined)
            self.embedded.append((table, joined))
        self.pool += [Value(self.choose(joined, joined, columns[1]), False), Value(joined, False)]

    def train(self):
        if not self.embedded:
            self.lookup()
        used, self.embedded = self.embedded, []
        tables = list(dict.fromkeys(table for table, _ in used))
        results = {result.ref() for _, result in used}
        # Each gradient depends on every lookup in the loss, so those need no control edge.
        others = [r for t in tables for r in t.written + t.read if not _among(r, results)]
        with v1.device(WORKER):
            done, loss = lookups.train(self, used, others)
        self.wrote(tables, done)
        self.pool.append(Value(loss, exact=False))

    def scatter(self):
        table = self.table()
        with v1.device(WORKER), tf.control_dependencies(table.written + table.read):
            self.wrote([table], lookups.scatter(self, self.random.choice(table.parts)))


def _among(access, results):
    return isinstance(access, tf.Tensor) and access.ref() in results


@contextlib.contextmanager
def control_flow(frames):
    (v1.disable_control_flow_v2 if frames else v1.enable_control_flow_v2)()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


def build(steps, frames):
    with tf.Graph().as_default() as graph, control_flow(frames):
        v1.set_random_seed(1)
        maker = Maker(frames)
        for kind, seed in steps:
            maker.step(kind, seed)
    return graph, maker
