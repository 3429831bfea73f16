"""Checks one case against the five points of the promise, by running both graphs."""

import contextlib
import random
import re
import tempfile

import numpy as np
import tensorflow as tf

import graphopt
from graphopt.cluster.devices import emulate_gpus
from graphopt.errors import ConfigError
from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.protos import copy_of, node_name
from graphopt.graph.streams import physical, streams_in
from tests.fuzz.graphs import build
from tests.fuzz.lookups import ID_RANGE
from tests.harness import session_config, snapshot_in

v1 = tf.compat.v1
_ID_OPS = {"FloorMod", "FloorDiv", "Reshape", "Cast", "Unique", "DynamicPartition", "StridedSlice"}


class Broken(AssertionError):
    """The promise does not hold."""


def require(holds, what):
    if not holds:
        raise Broken(what)


def require_same(expected, actual, what):
    for name, old in expected.items():
        old, new = np.asarray(old), np.asarray(actual[name])
        same = (old.dtype, old.shape) == (new.dtype, new.shape)
        if same and old.dtype.kind in "fc":
            same = np.allclose(new, old, rtol=2e-4, atol=2e-5, equal_nan=True)
        elif same:
            same = np.array_equal(new, old)
        require(same, f"{what}: {name} is {new!r}, not {old!r}")


def upstream(items, cut=()):
    """The ops that running these needs."""
    found = {getattr(item, "op", item) for item in items}
    pending = list(found)
    while pending:
        op = pending.pop()
        sources = {t.op for t in op.inputs if t.name not in cut}.union(op.control_inputs) - found
        found |= sources
        pending += sources
    return found


class Trial:
    def __init__(self, case):
        self.case, self.random = case, random.Random(case.seed)
        self.graph, self.maker = build(case.steps, case.frames)
        made = [value.tensor for value in self.maker.pool[2:]] or [self.maker.rows]
        with self.graph.as_default():
            self.fetches = self._choose_fetches(made)
            self.variables = v1.global_variables()
            relays = any(re.search("num_shards|merge_tables", word) for word in case.overrides)
            self.saver = v1.train.Saver(sharded=True) if relays and self.variables else None
            self.meta = v1.train.export_meta_graph()
            self.snapshots = [variable.to_proto().snapshot_name for variable in self.variables]
        self.relays = relays

    def _choose_fetches(self, made):
        """A few apart, or one for all: what several fetches share is optimized less."""
        targets = self.maker.targets
        if self.random.random() < 0.5:
            return list(dict.fromkeys([*targets[-2:], made[-1], self.random.choice(made)]))
        with v1.device("/job:worker/task:0"):
            chosen = [tensor for tensor in made if self.random.random() < 0.8] + made[-1:]
            return tf.identity_n(chosen, name="all") + targets[-1:]

    def optimize(self, meta):
        feeds = [tensor.name for tensor, _ in self.maker.feeds]
        fetches = [fetch.name for fetch in self.fetches]
        return graphopt.optimize_graph(meta, fetches, feeds, self.case.overrides)

    def batch(self, fetches, size=None, cut=()):
        """Values for only those placeholders that the original needs for these fetches."""
        maker, rng = self.maker, np.random.default_rng(self.random.randrange(1 << 30))
        size = self.random.choice([0, 1, 3, 4]) if size is None else size
        values = {
            maker.rows: rng.integers(0, 9, (size, 2)) / 2,
            maker.ids: rng.integers(0, ID_RANGE, (size, 3)),
            maker.flag: rng.random() < 0.5,
            maker.extra: rng.integers(0, 9, self.random.choice([(), (2,), (0,), (2, 1, 2)])),
        }
        feed = {t.name: value for t, value in maker.feeds if self.random.random() < 0.5}
        needed = upstream(fetches, {*feed, *cut})
        return feed | {t.name: value for t, value in values.items() if t.op in needed}


class Sessions(contextlib.ExitStack):
    def __init__(self, target, trial, result):
        super().__init__()
        self.trial, self.config = trial, session_config(trial.case.grappler)
        self.config.operation_timeout_in_ms = 30_000
        self.stock = self._open(target, trial.meta)
        self.optimized = self._open(target, result.meta_graph_def)

    def _open(self, target, meta):
        staged = copy_of(meta)
        emulate_gpus(staged.graph_def)
        with tf.Graph().as_default() as graph:
            v1.train.import_meta_graph(staged)
        return self.enter_context(contextlib.closing(v1.Session(target, graph, self.config)))

    def initialize(self, sessions=None):
        for session in sessions or (self.stock, self.optimized):
            session.run([variable.initializer.name for variable in self.trial.variables])

    def hand_over(self, giver, taker):
        """Through a checkpoint."""
        saver = self.trial.saver.as_saver_def()
        with tempfile.TemporaryDirectory() as folder:
            feed = {saver.filename_tensor_name: f"{folder}/state"}
            giver.run(saver.save_tensor_name, feed)
            taker.run(saver.restore_op_name, feed)

    def require_same_state(self, what):
        names = {name: name for name in self.trial.snapshots}
        moved = {name: snapshot_in(self.optimized.graph, name) for name in names}
        require_same(self.stock.run(names), self.optimized.run(moved), f"state after {what}")

    def compare(self, fetches, feed, what, may_refuse=False):
        """Returns the results, or None if there was an error, after which the states may differ."""
        names = {fetch.name: fetch.name for fetch in fetches}
        try:
            actual = self.optimized.run(names, feed)
        except (KeyError, TypeError, ValueError) as error:  # refused before anything ran
            require(may_refuse, f"{what}: {error}")
            return {}
        except tf.errors.OpError as error:
            actual = error
        try:
            expected = self.stock.run(names, feed)
        except tf.errors.OpError as error:
            # TensorFlow cannot place some calls that span tasks, and then nothing is promised.
            same = may_refuse or type(error) is type(actual) or "Cannot assign" in error.message
            require(same, f"{what}: {actual!r} instead of {error!r} {error.message}")
            return None
        require(not isinstance(actual, tf.errors.DeadlineExceededError), f"{what}: it hangs")
        if isinstance(actual, Exception):
            require(may_refuse, f"{what}: {actual!r} {actual}")
            return None
        require_same(expected, actual, what)
        self.require_same_state(what)
        return expected


def check(case, target):
    """Raises Broken, or returns the report. None means that the case showed nothing."""
    trial = Trial(case)
    try:
        before = _bytes(trial.meta)
        result = trial.optimize(trial.meta)
    except ConfigError as error:
        require("must share a device" in str(error), f"refused: {error}")
        return None
    _check_nodes(trial, result)
    report = result.report
    require(_bytes(trial.meta) == before, "the input was changed")
    if case.twice:  # point 5, one half of it a case
        # The state is read by these names, which a new layout's collections no longer list.
        names = {*trial.snapshots, *(name.replace(":", "_joined:") for name in trial.snapshots)}
        kept = sorted(names & {f"{node.name}:0" for node in result.graph_def.node})
        result.meta_graph_def.collection_def["snapshots"].node_list.value.extend(kept)
        result = trial.optimize(result.meta_graph_def)
    else:
        again = trial.optimize(trial.meta).meta_graph_def
        require(_bytes(again) == _bytes(result.meta_graph_def), "two optimizations differ")
    with Sessions(target, trial, result) as both:
        try:
            both.initialize([both.stock])
        except tf.errors.InvalidArgumentError as error:  # some colocations in loops
            require("Cannot colocate" in error.message, error.message)
            return None
        both.initialize([both.optimized])
        if trial.saver:  # new layouts may draw their random values otherwise
            both.hand_over(both.stock, both.optimized)
        both.require_same_state("initializing")
        if not _check_declared(trial, both):
            return None
        if trial.saver:
            both.hand_over(both.optimized, both.stock)
            both.require_same_state("restoring the optimized graph's checkpoint")
        _check_undeclared(trial, both)
        _check_bad_id(trial, both)
    return report


def _bytes(proto):
    return proto.SerializeToString(deterministic=True)


def _check_nodes(trial, result):
    """Points 3 and 4."""
    report, streams = result.report, streams_in(result.graph_def)
    require(trial.relays or not report.layouts, "variables were laid out anew, unasked")
    require(report.changed or result.graph_def == trial.meta.graph_def, "an unreported change")
    packs = [done for done in report.passes if done.name == "fuse_transfers"]
    if packs and report.before.transfers and not report.changed:
        require(any(done.skipped for done in report.passes), "transfers stay without a reason")
    nodes = {node.name: node for node in result.graph_def.node}
    # What the step needs may be replaced, and with that go the nodes that only it used.
    used = {op.name for op in upstream(trial.fetches)}
    used |= {re.sub(r"^\^|:\d+$", "", name) for n in trial.meta.graph_def.node for name in n.input}
    for old in trial.meta.graph_def.node:
        new = nodes.get(old.name)
        if old.op in ops.VARIABLES and old.name not in report.layouts:
            require(new and new.attr["shape"] == old.attr["shape"], f"{old.name} is another shape")
            asked, given = Device.parse(old.device), physical(Device.parse(new.device), streams)
            require(asked == given or (streams > 1 and not asked.type), f"{old.name} was moved")
        elif old.name not in used and not report.layouts:
            is_alias = old.op == "Identity" and node_name(old.input[0]) not in nodes
            stays = new and new.op == old.op
            require(stays or is_alias, f"{old.name} is gone, though no pass replaced it")


def _check_declared(trial, both):
    """Point 1. Returns whether the original runs at all."""
    subset = [trial.random.choice(trial.fetches)]
    for fetches, size in [(trial.fetches, 3), (subset, None), (trial.fetches, None)]:
        if both.compare(fetches, trial.batch(fetches, size), "declared fetches") is None:
            return False
    return True


def _check_undeclared(trial, both):
    """Point 2: one tensor is fetched, and then fed with another value."""
    step = upstream(trial.fetches)
    tensors = [
        tensor
        for op in trial.graph.get_operations()
        if op in step and op._control_flow_context is None and "random" not in op.name
        for tensor in op.outputs
        if tensor.dtype not in (tf.resource, tf.variant) and op.type not in ops.CONTROL_FLOW
    ]
    # Those that a rewrite touched are the likeliest to be wrong.
    touched = [tensor for tensor in tensors if _has_other_users(tensor, both.optimized.graph)]
    tensor = trial.random.choice(touched if touched and trial.random.random() < 0.8 else tensors)
    fetch = trial.random.choice([f for f in trial.fetches if tensor.op in upstream([f])])
    feed = trial.batch([fetch, tensor], 3)
    got = both.compare([tensor], feed, f"fetching {tensor.name}", may_refuse=True)
    # Grappler runs what lies above a call's fed argument, which TensorFlow alone does not.
    is_moot = trial.case.grappler and any("Call" in op.type for op in tensor.consumers())
    if got and _can_feed(tensor) and not is_moot:
        value = got[tensor.name]
        feed[tensor.name] = value + 1 if tensor.dtype.is_floating else np.flip(value)
        got = both.compare([fetch], feed, f"feeding {tensor.name}", may_refuse=True)


def _has_other_users(tensor, optimized):
    try:
        users = optimized.get_tensor_by_name(tensor.name).consumers()
    except KeyError:
        return False
    return {op.name for op in users} != {op.name for op in tensor.consumers()}


def _can_feed(tensor):
    """A feed in a training step or before a call could cut the edges that order its accesses."""
    orders = (
        re.search(r"head|gradients|update|Adam|^call", tensor.name) or tensor.dtype._is_ref_dtype
    )
    is_ids = tensor.op.type in _ID_OPS and tensor.dtype.is_integer
    return not orders and (tensor.dtype.is_floating or is_ids)


def _check_bad_id(trial, both):
    """Point 1: the same kind of error. It comes last, since a failed step ends anywhere."""
    feed = trial.batch(trial.fetches, 3)
    if (ids := feed.get(trial.maker.ids.name)) is None:
        return
    ids[1] = trial.random.choice([-1, ID_RANGE, 11, 3000, (1 << 32) + 1])
    if trial.saver:
        both.hand_over(both.stock, both.optimized)
    else:
        both.initialize()
    # Grappler may prune a lookup whose rows nothing uses, and its error with it.
    both.compare(trial.fetches, feed, f"the id {ids[1, 0]}", may_refuse=trial.case.grappler)
