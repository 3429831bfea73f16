"""The search finds bugs of each kind that the promise rules out."""

import itertools
from dataclasses import replace

import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, given, seed, settings

from graphopt.analysis.effects import NONE, Needs
from graphopt.config.registry import registered
from graphopt.graph.graph import Graph
from graphopt.passes.fuse_and_shard import id_lists, keys, stages
from graphopt.passes.fuse_transfers import constants
from graphopt.passes.hoist_reads.first_turn import FirstTest
from graphopt.passes.push_down import pooling
from tests.fuzz.cases import cases
from tests.fuzz.promise import Broken, check


def packs_ignore_who_needs_them(patch):
    patch.setattr(Needs, "through", lambda *_: NONE)


def copied_constants_keep_their_names(patch):
    patch.setattr(constants, "retire", lambda *_: None)


def packs_swap_their_members(patch):
    rewire = Graph.rewire

    def swapped(graph, node, inputs=None, controls=None):
        is_pack = node.name.startswith("graphopt/pack") and node.op == "Pack"
        rewire(graph, node, inputs[::-1] if is_pack and not node.inputs else inputs, controls)

    patch.setattr(Graph, "rewire", swapped)


def narrow_gradients_are_summed_first(patch):
    patch.setattr(stages, "sums_in_any_order", lambda _: True)


def only_total_lengths_are_checked(patch):
    patch.setattr(id_lists.Consecutive, "check_lengths", lambda *_: [])


def bags_wrap(patch):
    patch.setattr(pooling, "narrowed", lambda build, bags: build.cast(bags, tf.int32))


def declared_rows_are_trusted(patch):
    patch.setattr(keys.Table, "_may_grow", False)


def every_loop_takes_a_turn(patch):
    patch.setattr(FirstTest, "build", lambda *_: None)


def last_pass(edit):
    def plant(patch):
        def wrong(graph, config, report):
            report.rewrote("planted", "")
            for node in list(graph):
                edit(graph, node)

        last = registered()["coalesce_control"]
        patch.setitem(registered(), "coalesce_control", replace(last, function=wrong))

    return plant


@last_pass
def control_edges_are_lost(graph, node):
    graph.rewire(node, controls=[c for c in node.controls if not c.op.startswith("AssignAdd")])


@last_pass
def variables_move(graph, node):
    if node.op == "VarHandleOp":
        graph.set_device(node, "/job:ps/task:0")


@last_pass
def output_varies(graph, node, counter=itertools.count()):  # noqa: B008
    node.proto.attr["_serial"].i = next(counter)


@pytest.mark.every(2)
@pytest.mark.parametrize(
    ("plant", "kinds", "symptom"),
    [
        (packs_ignore_who_needs_them, ["fan", "write"], "declared fetches"),
        (packs_swap_their_members, ["fan", "combine"], "declared fetches"),
        (control_edges_are_lost, ["write", "read"], "declared fetches"),
        (copied_constants_keep_their_names, ["constant"], "feeding"),
        (narrow_gradients_are_summed_first, ["narrow_sums"], "state after"),
        (only_total_lengths_are_checked, ["uneven_rows"], "instead of InvalidArgument"),
        (bags_wrap, ["far_bags"], "declared fetches"),
        (declared_rows_are_trusted, ["grown_tables"], "out of range"),
        (every_loop_takes_a_turn, ["idle_loop"], "FailedPrecondition"),
        (variables_move, ["read"], "was moved"),
        (output_varies, ["combine"], "two optimizations differ"),
    ],
)
def test_a_planted_bug_is_found(target, monkeypatch, plant, kinds, symptom):
    plant(monkeypatch)
    found = []

    @seed(0)
    @settings(
        max_examples=400,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases([(kinds, 4)]))
    def search(case):
        if not found:
            try:
                check(replace(case, overrides=(), grappler=False, twice=False), target)
            except Broken as error:
                found.append(str(error))

    search()
    assert found and symptom in found[0]
