import numpy as np
import pytest
import tensorflow as tf

from graphopt.cluster import variables
from graphopt.errors import VerificationError
from graphopt.experiment import summary
from graphopt.experiment.coverage import Coverage
from graphopt.experiment.tolerance import EPSILON, Change, difference
from graphopt.pass_report import Piece
from tests.experiment.support import node_of, splice

UNTIMED = ["pipeline=[]", "timing.enabled=false"]
SGD = "+workload.args.optimizer=GradientDescent"


def times(factors):
    return lambda tensor: tensor * np.float32(factors)


def lose_last_row(graph_def):
    splice(graph_def, "ResourceScatterAdd", 2, times(np.arange(64)[:, None] < 63))


@pytest.mark.parametrize("resource", [True, False])
def test_equal_graphs_pass_with_slots_and_random_ops(run, resource):
    words = ["+workload.args.dropout=true", f"+workload.args.resource={resource}"]
    found = run("lookup", *UNTIMED, *words).verification
    assert (found.steps, found.tensors) == (3, 5)  # the loss, two variables and their slots
    assert found.max_abs_diff < 1e-6


@pytest.mark.parametrize("rate", [0.1, 1e-5])
def test_one_lost_row_is_caught_and_nothing_is_written(run, plant, rate, tmp_path):
    plant(lose_last_row)
    with pytest.raises(
        VerificationError, match=r"step 1, first in variable table: at \[49, .*lost"
    ):
        run("lookup", *UNTIMED, SGD, f"+workload.args.rate={rate}", f"output='{tmp_path}/'")
    assert not list(tmp_path.iterdir())


def test_a_lost_row_is_caught_among_random_ops(run, plant):
    plant(lose_last_row)
    with pytest.raises(VerificationError, match=r"differs from stock.*table: at \[49, "):
        run("lookup", *UNTIMED, SGD, "+workload.args.dropout=true")


def test_random_ops_in_a_loop_draw_alike(run):
    assert run("draws_in_a_loop", *UNTIMED).verification.max_abs_diff == 0


def test_a_gradient_one_percent_off_is_caught(run, plant):
    plant(lambda graph_def: splice(graph_def, "ResourceApplyAdagrad", 3, times(1.01)))
    with pytest.raises(VerificationError, match="variable weights"):
        run("lookup", *UNTIMED)


def test_a_wrong_fetch_is_caught(run, plant):
    plant(lambda graph_def: splice(graph_def, "loss", 0, times(1.001)))
    with pytest.raises(VerificationError, match="first in fetch loss:0"):
        run("lookup", *UNTIMED)


def test_a_wrong_table_entry_is_caught(run, plant):
    plant(lambda graph_def: splice(graph_def, "LookupTableInsertV2", 2, lambda values: values + 1))
    with pytest.raises(VerificationError, match=r"table \(values\)"):
        run("counter", *UNTIMED)


def test_a_step_that_only_the_optimized_graph_fails_is_a_mismatch(run, plant):
    plant(lambda graph_def: splice(graph_def, "ResourceGather", 1, lambda ids: ids + 1))
    with pytest.raises(VerificationError, match=r"optimized graph failed.*not in \[0, 50\)"):
        run("lookup", *UNTIMED)


@pytest.mark.parametrize("rate", [0.1, 1e-5])
def test_reordered_sums_pass(run, plant, rate):
    def reverse_the_scatter(graph_def):
        for port in (1, 2):
            splice(graph_def, "ResourceScatterAdd", port, lambda tensor: tensor[::-1])

    plant(reverse_the_scatter)
    found = run("lookup", *UNTIMED, SGD, f"+workload.args.rate={rate}").verification
    assert found.max_abs_diff < 1e-6


def test_a_lossy_wire_passes_only_when_asked_for(run, plant):
    def through_bfloat16(graph_def):
        splice(
            graph_def, "ResourceScatterAdd", 2, lambda x: tf.cast(tf.cast(x, "bfloat16"), x.dtype)
        )

    cast = ["pipeline=[fuse_transfers]", "passes.fuse_transfers.cast=bfloat16"]
    plant(through_bfloat16)
    with pytest.raises(VerificationError):
        run("lookup", *UNTIMED, SGD)
    assert run("lookup", "timing.enabled=false", SGD, *cast).verification.max_abs_diff > 1e-6
    plant(lose_last_row)
    with pytest.raises(VerificationError, match=r"at \[49, "):
        run("lookup", "timing.enabled=false", SGD, *cast)


def test_rounding_that_the_step_magnifies_passes(run, plant):
    def one_rounding(graph_def):
        splice(graph_def, "gap", 0, times(1 + 2**-23))

    plant(one_rounding)
    assert run("on_an_edge", *UNTIMED, "verify.steps=1").verification.max_abs_diff == 1


def test_relaid_variables_are_compared_under_their_old_names(run, plant):
    def pad(graph_def):
        """The table becomes rows 10 to 60 of a larger one, which starts with other values."""
        for op in ("ResourceGather", "ResourceScatterAdd"):
            splice(graph_def, op, 1, lambda ids: ids + 10)
        splice(graph_def, "table/Assign", 1, lambda value: tf.ones([60, 4]))
        table = node_of(graph_def, "table")
        table.attr["shape"].shape.dim[0].size = 60
        for node in graph_def.node:
            for hint in ("_output_shapes", "_handle_dtypes", "_handle_shapes"):
                node.attr.pop(hint, None)

    layouts = {"table": [Piece(20, 50, "table", 30), Piece(0, 20, "table", 10)]}
    plant(pad, layouts)
    assert run("lookup", *UNTIMED, SGD).verification.max_abs_diff == 0
    plant(lambda graph_def: None, {"table": [Piece(0, 25, "table", 25), Piece(25, 50, "table", 0)]})
    with pytest.raises(VerificationError):
        run("lookup", *UNTIMED, SGD)


@pytest.mark.parametrize("resource", [True, False])
def test_variables_larger_than_a_message_move_in_parts(run, plant, monkeypatch, resource):
    monkeypatch.setattr(variables, "MESSAGE_BYTES", 300)
    plant(lambda graph_def: splice(graph_def, "table/Assign", 1, times(2)))  # so a copy is needed
    assert run("lookup", *UNTIMED, f"+workload.args.resource={resource}").verification


def test_a_stock_graph_that_differs_from_itself_is_named(run):
    with pytest.raises(VerificationError, match=r"stock graph differs from itself.*variable now"):
        run("clock", *UNTIMED)


def test_a_model_that_diverges_proves_nothing(run):
    with pytest.raises(VerificationError, match=r"1 of the 1 values.*NaN.*variable value"):
        run("diverges", *UNTIMED)


def test_touched_rows_that_are_all_nan_prove_nothing(run, plant):
    plant(lambda graph_def: splice(graph_def, "ResourceScatterAdd", 2, times(2)))
    with pytest.raises(VerificationError, match=r"step 1 changes into NaN.*variable table"):
        run("lookup", *UNTIMED, SGD, "+workload.args.rate=nan")


def test_an_empty_metric_leaves_the_rest_to_be_compared(run, plant):
    words = [*UNTIMED, SGD, "verify.steps=1"]
    found = run("empty_metric", *words).verification
    changed = 9 * 4 + 4 + 1 + 1  # nine rows, the weights, the loss and the metric
    assert (found.changed, found.compared) == (changed, changed - 1)
    assert "Compared 97.6% of the 42 values" in summary.verified(found)
    assert summary.verified(found).endswith("in variable precision.")
    plant(lose_last_row)
    with pytest.raises(VerificationError, match="the update was lost"):
        run("empty_metric", *words)


def test_a_step_without_a_trace_proves_nothing(run):
    with pytest.raises(VerificationError, match="returns no value and changes no variable"):
        run("idle", *UNTIMED)


def changes(fetch, before, after):
    weights = Change(np.float32([before]), np.float32([after]))
    return {"fetch": Change(None, np.float32(fetch)), "weights": weights}


@pytest.mark.parametrize(
    "step",
    [
        changes(np.ones(100), [1, 2, 3], [np.nan, np.nan, 3]),  # a large fetch beside them
        changes(1, [1, 2, 3], [np.inf, -np.inf, 3]),
        changes(1, [np.nan, np.nan], [np.nan, np.nan]),  # as restored from a checkpoint
        changes([np.inf, np.inf], [1, 2], [1, 2]),
        changes(np.nan, np.ones(9), [np.nan, *[0.9] * 8]),  # the rest only decays
    ],
)
def test_what_would_agree_with_anything_is_refused(step):
    with pytest.raises(VerificationError, match="NaN or infinity"):
        Coverage().add(step, 0)


def test_an_evaluation_may_have_one_empty_metric():
    coverage = Coverage()
    coverage.add(changes([0.5, np.nan], [1, 2], [1, 2]), 0)
    assert (coverage.changed, coverage.compared) == (2, 1)
    precision = Change(np.zeros(2), np.full(2, np.nan))
    coverage.add({"scores": Change(None, np.ones(9)), "precision": precision}, 1)
    assert (coverage.changed, coverage.compared) == (13, 10)


def test_masks_and_unused_nan_rows_cost_nothing():
    coverage = Coverage()
    coverage.add(changes([0, -np.inf, -np.inf], [np.nan, np.nan, 1], [np.nan, np.nan, 2]), 0)
    assert coverage.changed == coverage.compared == 4


@pytest.mark.parametrize(
    ("expected", "actual", "same"),
    [
        ([1.0, np.nan, np.inf], [1.0 + 1e-7, np.nan, np.inf], True),
        ([1.0, 2.0], [1.0, np.nan], False),
        ([1.0, np.inf], [1.0, -np.inf], False),
        ([1.0, np.inf], [2.0, np.inf], False),
        ([1.0, 2.0], [[1.0, 2.0]], False),
        ([10**17], [10**17 + 1], False),
        ([b"a"], [b"b"], False),
        (True, False, False),
        (np.zeros((0, 3)), np.zeros((0, 3)), True),
    ],
)
def test_odd_values(expected, actual, same):
    assert (difference(Change(None, np.array(expected)), np.array(actual)) is None) == same


def test_a_value_that_crossed_a_lossy_wire_may_be_rounded():
    before = np.float32([1.0, 0.5, 0.25])
    stock, wire = Change(before, before * np.float32(0.99)), EPSILON["bfloat16"]
    rounded = stock.after.astype(tf.bfloat16.as_numpy_dtype).astype(np.float32)
    assert difference(stock, rounded, wire) is None
    assert difference(stock, rounded) and difference(stock, rounded + np.float32(1e-5), wire)
