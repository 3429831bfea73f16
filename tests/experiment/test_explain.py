"""Explanations of real runs. Counts, bytes and names come from the run; times are set here."""

import runpy
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import tensorflow as tf

from graphopt.cluster.trace import shares_of
from graphopt.config.loading import load_run_config
from graphopt.experiment import measuring, trial
from graphopt.experiment.explain import explain
from graphopt.experiment.explain.work import Kind, Step
from graphopt.experiment.result import Speedup, StepTimes
from tests.experiment.support import QUICK

MODELS = Path(__file__).with_name("advised.py")
PS_0, PS_1, WORKER = "/job:ps/task:0", "/job:ps/task:1", "/job:worker/task:0"
MB = 1_000_000


def config_for(model, *words):
    factory = f"workload.factory='{MODELS}:{model}'"
    return load_run_config(["workload=python", factory, *QUICK, "verify.enabled=false", *words])


def steady(ms):
    return StepTimes([[ms, ms]], 1000 / ms, 0.1)


def with_set_times(side):
    """Times that follow from the sizes alone, so that a loaded machine changes no conclusion."""

    def ms(op):
        idle = op.type in ("Const", "VarHandleOp", "ReadVariableOp", "Identity", "NoOp")
        return 0 if idle else 0.02 + op.bytes / MB * (4 if "MatMul" in op.type else 0.2)

    ops = tuple(replace(op, ms=ms(op)) for op in side.ops)
    waiting = 1.5 + 0.075 * len(side.transfers) + 0.6 * side.bytes / MB
    return replace(side, ops=ops, times=steady(sum(op.ms for op in ops) + waiting))


@pytest.fixture(scope="module")
def study(runner):
    """Runs a model once for all the tests that ask for it with the same words."""
    done = {}

    def study(model, *words):
        if (model, words) not in done:
            config = config_for(model, "timing.enabled=false", *words)
            result = runner.run(config)
            sides = {s: with_set_times(getattr(result, s)) for s in ("baseline", "optimized")}
            done[model, words] = explain(replace(result, **sides), config)
        return done[model, words]

    return study


@pytest.fixture
def follow(study):
    """The explanations before and after pasting the advice that has `title` in its title."""

    def follow(title, model, *words):
        before = study(model, *words)
        (advice,) = (each for each in before.advice if title in each.title)
        pasted = shlex.split(advice.paste) if advice.overrides else []
        if advice.code:
            pasted = [f"+workload.args.code='{advice.paste.encode().hex()}'"]
        after = study(model, *words, *pasted)
        assert advice.title not in [each.title for each in after.advice]
        return before.study, after.study

    return follow


def busiest(study):
    return max(load.bytes for load in study.optimized.loads.values())


def test_a_timed_run_has_the_one_host_step_and_a_breakdown(runner):
    config = config_for("many_tables")
    result = runner.run(config)
    assert len(result.one_host.all_ms) == len(result.baseline.times.all_ms) == 12
    assert result.metrics()["one_host/step_ms"] != result.metrics()["baseline/step_ms"]

    found = explain(result, config).study
    for side, measured in ((found.stock, result.baseline), (found.optimized, result.optimized)):
        assert list(side.times.tasks) == [WORKER, PS_0, PS_1]
        worker, ps = side.times.tasks[WORKER], side.times.tasks[PS_0]
        assert sum(worker.values()) == pytest.approx(measured.times.median_ms)
        assert min(worker[Kind.COMPUTE], ps[Kind.LOOKUPS], ps[Kind.UPDATES]) > 0
        assert ps[Kind.COMPUTE] < ps[Kind.UPDATES]


def test_the_one_host_step_sends_nothing(runner, monkeypatch):
    seen = []

    class Watching(measuring.Clock):
        def __init__(self, name, stepper, *rest):
            seen.append(stepper.observe(False))
            super().__init__(name, stepper, *rest)

    monkeypatch.setattr(measuring, "Clock", Watching)
    runner.run(config_for("small_variables"))
    assert seen[0].transfers == ()
    assert {op.task for op in seen[0].ops} == {WORKER}
    assert len(Step(seen[0].ops).writes) == 24


def test_ops_are_known_by_the_users_names(study):
    found = study("many_tables").study
    for side in (found.stock, found.optimized):
        step = side.step
        seen = {(op.type.removeprefix("_Mkl"), step.kind(op), step.owner(op)) for op in step.ops}
        assert ("ResourceGather", Kind.LOOKUPS, "items_7") in seen
        assert ("ResourceSparseApplyAdagrad", Kind.UPDATES, "items_7") in seen
        assert {each[1:] for each in seen if each[0] == "MatMul"} == {(Kind.COMPUTE, "head")}
        assert not [cost for cost in side.times.costs if "graphopt" in cost.owner]


def test_a_compute_bound_model_is_told_so_in_one_line(study):
    explanation = study("arithmetic")
    (line,) = explanation.headlines()
    assert line.startswith("Compute-bound")
    assert "deep takes the most" in line


def test_an_imbalance_names_the_task_and_the_variable(study):
    explanation = study("one_large_kernel")
    assert "ps 0 carries 100% of the ps tasks' bytes" in explanation.findings[-1]
    assert "the variable first" in explanation.findings[-1]
    even = study("one_large_kernel", "passes.fuse_and_shard.num_shards=2")
    assert even.study.imbalance is None
    assert "carries 50% of the ps tasks' bytes, 2.06 MB a step" in even.balance
    assert even.balance.endswith("the variable first.")
    assert even.study.optimized.step.bytes_read(PS_0)["first"] == 1000 * 256 * 4


def test_advice_is_ranked_by_what_it_could_save_on_this_cluster(study):
    first, second = study("small_variables", "passes.fuse_transfers.max_bytes=4").advice
    assert "max_bytes" in first.title and first.saves_ms > second.saves_ms
    result = study("one_large_kernel").study.result
    for cluster, elsewhere in (("local", True), ("remote", False)):
        split, cast = explain(result, load_run_config([f"cluster={cluster}"])).advice
        assert ("real network" in split.saving) == cast.elsewhere == elsewhere


def test_ops_that_were_slower_under_the_tracer_are_fitted_to_the_one_host_step(study):
    result = study("one_large_kernel").study.result
    found = explain(replace(result, one_host=steady(1)), load_run_config()).study
    waiting = found.stock.times.step[Kind.WAITING]
    assert waiting == pytest.approx(result.baseline.times.median_ms - 1)


def test_without_a_trace_it_says_what_the_figures_rest_on(study):
    result = study("one_large_kernel").study.result
    sides = {s: replace(getattr(result, s), ops=()) for s in ("baseline", "optimized")}
    explanation = explain(replace(result, **sides), load_run_config())
    assert explanation.basis.startswith("TensorFlow gave no trace")
    assert "estimated" in explanation.findings[0]
    assert explanation.study.imbalance.variable == "first"


@pytest.mark.parametrize(
    ("stock", "ours", "limit", "text"),
    [
        (20, 8, 4, "took 75% of"),
        (20, 3, 4, "beats even"),
        (20, 20, 19.5, "gain little"),
        (20, 19, 4, "no gain, of the 16.0 ms"),
    ],
)
def test_the_share_of_the_possible_gain(study, stock, ours, limit, text):
    result = study("many_tables").study.result
    result = replace(
        result,
        speedup=Speedup(*(stock / ours * factor for factor in (1, 0.9, 1.1))),
        baseline=replace(result.baseline, times=steady(stock)),
        optimized=replace(result.optimized, times=steady(ours)),
        one_host=steady(limit),
    )
    assert text in explain(result, load_run_config()).gain


@pytest.mark.parametrize("traced", [True, False])
def test_work_that_no_trace_shows_is_not_taken_for_waiting(study, traced):
    """As on a GPU, whose kernels run after their ops return, and in any tf.function."""
    result = study("small_variables").study.result
    sides = {
        name: replace(side, times=steady(ms), ops=side.ops if traced else ())
        for name, side, ms in (
            ("baseline", result.baseline, 110),
            ("optimized", result.optimized, 104),
        )
    }
    explanation = explain(replace(result, **sides, one_host=steady(100)), load_run_config())
    (line,) = explanation.headlines()
    assert line.startswith("Compute-bound")


def test_a_model_too_large_for_one_host_is_still_timed(runner, monkeypatch):
    monkeypatch.setattr(trial, "memory_bytes", lambda: 1000)
    config = config_for("small_variables")
    result = runner.run(config)
    assert result.speedup and "one_host/step_ms" not in result.metrics()
    assert "might not fit in memory" in explain(result, config).gain


def test_skips_are_grouped_by_cause_with_the_costliest_first(study):
    first, *others = study("one_large_kernel").study.skipped
    assert first.setting == "passes.fuse_transfers.max_bytes"
    assert [transfer.bytes for transfer in first.transfers] == [2000 * 256 * 4] * 2
    assert others
    assert all(cause.ms < first.ms for cause in others)


def test_ops_that_run_at_once_share_the_time():
    assert shares_of([(0, 10), (6, 10), (20, 21), (5, 5)]) == [8, 2, 1, 0]


@pytest.mark.parametrize(
    "words",
    [
        ["one_large_kernel"],
        ["one_busy_table"],
        ["one_large_kernel", "passes.fuse_and_shard.enabled=false"],  # so the advice is code
    ],
)
def test_splitting_the_busy_variable_evens_the_load(follow, words):
    before, after = follow("Split", *words)
    assert busiest(after) < 0.6 * busiest(before)
    assert after.imbalance is None


def test_sending_16_bits_halves_the_bytes(follow):
    before, after = follow("16 bits", "one_large_kernel")
    assert after.result.optimized.bytes < 0.55 * before.result.optimized.bytes


@pytest.mark.parametrize(
    ("title", "words"),
    [
        ("default passes", ["pipeline=[push_down]", "passes.fuse_transfers.enabled=false"]),
        ("max_bytes", ["passes.fuse_transfers.max_bytes=4"]),
        ("min_tensors", ["passes.fuse_transfers.min_tensors=500"]),
        ("one ps", []),
    ],
)
def test_advice_on_settings_halves_the_transfers(follow, title, words):
    before, after = follow(title, "small_variables", *words)
    assert len(after.result.optimized.transfers) <= len(before.result.optimized.transfers) / 2


def test_merging_tables_leaves_a_few_updates(follow):
    before, after = follow("Merge", "many_tables")
    assert len(after.optimized.step.writes) < len(before.optimized.step.writes) / 4


@pytest.mark.parametrize(("title", "model"), [("an optimizer", "adam"), ("Penalise", "penalised")])
def test_touching_only_the_rows_ends_the_passes_over_the_table(follow, title, model):
    def written(study):
        ops = study.optimized.step.ops
        return sum(op.bytes for op in ops if op.type != "ReadVariableOp" and op.floating)

    before, after = follow(title, model)
    assert before.imbalance.variable == "items_0", "with its optimizer's slots"
    assert written(after) < written(before) / 20


def test_a_scheduled_function_is_told_to_take_several_steps_a_call(study, tmp_path):
    result = replace(study("small_variables").study.result, is_function=True)

    def advice(*words):
        found = explain(result, load_run_config(list(words))).advice
        return [each for each in found if "each scheduled call" in each.title]

    (setting,) = advice("workload=criteo_tf2")
    assert load_run_config(["workload=criteo_tf2", setting.paste]).workload.steps_per_call == 10
    assert not advice("workload=criteo_tf2", setting.paste)

    (code,) = advice()
    total = tf.Variable(0)
    source = tmp_path / "pasted.py"  # AutoGraph reads the source
    source.write_text(code.paste)
    names = {"tf": tf, "step": lambda batches: total.assign_add(tf.cast(next(batches), tf.int32))}
    runpy.run_path(str(source), names)["steps"](iter(tf.data.Dataset.range(99)))
    assert total.numpy() == sum(range(10))


def test_a_tensor_that_only_has_a_tables_size_is_no_pass_over_it(study):
    assert not [a for a in study("activations_of_a_tables_size").advice if "every row" in a.why]
