"""The conditions that advice is given for. Following each is tested on a model that has it."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from graphopt.cluster.trace import TracedOp
from graphopt.config.export import as_text
from graphopt.config.loading import load_optimizer_config
from graphopt.config.run import RunConfig
from graphopt.config.schema import flatten
from graphopt.config.workloads import FileConfig, PythonConfig, StrategyModelConfig
from graphopt.experiment.explain.advice import Advice, Remedy
from graphopt.experiment.explain.loads import host_name
from graphopt.experiment.explain.study import Study
from graphopt.experiment.explain.work import Kind

_CALL_MS = 1.8  # typical of ClusterCoordinator.schedule
_CAST_BYTE_MS = 0.1e-6  # there and back
_TABLE_OP_MS = 0.01  # what a lookup or an update costs beyond its kernel, with its helper ops
_STEPS_A_CALL = 10
_MANY_TABLES = 4  # of one width, on one task
_PACKS_A_TASK = 4  # ids, rows, gradients, and word that the update is done
_LIGHT_STEP_BYTES = 500_000
_SMALL_MODEL_BYTES = 1 << 30
_JOIN_TRANSFERS = {"inline_calls", "fuse_and_shard", "fuse_transfers"}
_JOIN_COLLECTIVES = {"inline_calls", "fuse_collectives"}
_TABLES, _PACKS = "passes.fuse_and_shard.", "passes.fuse_transfers."


def restore_passes(study: Study, config: RunConfig) -> Iterator[Advice]:
    default, words, off = load_optimizer_config(), [], []
    for key in ("prepare", "pipeline"):
        usual, chosen = getattr(default, key), getattr(config, key)
        missing = [name for name in default.enabled(usual) if name not in config.enabled(chosen)]
        if not set(missing) <= set(chosen):
            own = [name for name in chosen if name not in usual]
            words.append(f"{key}=[{','.join([*own, *usual])}]")
        words += [f"passes.{n}.enabled=true" for n in missing if not config.passes[n].enabled]
        off += missing
    transfers = study.result.optimized.transfers
    spare = len(transfers) - 2 * len({(each.source, each.destination) for each in transfers})
    if set(off) & (_JOIN_COLLECTIVES if study.result.mirrored else _JOIN_TRANSFERS):
        yield Advice(
            "Turn the default passes back on",
            f"The step still makes {len(transfers):,} {study.messages}, without {', '.join(off)}.",
            spare * study.wire.message_ms,
            tuple(words),
        )


def loosen_limits(study: Study, config: RunConfig) -> Iterator[Advice]:
    default, chosen = (flatten(each.to_dict()) for each in (load_optimizer_config(), config))
    for cause in study.skipped:
        key = cause.setting or ""
        usual, value = default.get(key), chosen.get(key)
        if not (isinstance(usual, int) and isinstance(value, int)):
            continue
        is_floor = key.rpartition(".")[2].startswith(("min", "threshold"))
        if value > usual if is_floor else value < usual:
            helped = [t for t in cause.transfers if is_floor or t.bytes <= usual]
            yield Advice(
                f"Put {key} back to its default",
                f"At {value:,}, it leaves {len(helped):,} transfers to go alone.",
                (len(helped) - 1) * study.wire.message_ms,
                (f"{key}={as_text(usual)}",),
            )


def split_the_busy_variable(study: Study, config: RunConfig) -> Iterator[Advice]:
    uneven, result = study.imbalance, study.result
    name = uneven.variable if uneven else None
    variable = next((each for each in result.baseline.variables if each.name == name), None)
    tasks = len(study.optimized.loads)
    if not (uneven and variable and variable.shape and variable.shape[0] >= tasks):
        return
    title = f"Split {variable.name} over the ps tasks"
    why = f"It makes {host_name(uneven.task)} the busiest, and the other tasks wait for it."
    saves = uneven.excess_bytes * study.wire.byte_ms
    advice = partial(Advice, title, saves_ms=saves, elsewhere=config.cluster.kind == "local")
    if result.is_function:
        if isinstance(config.workload, PythonConfig):
            why += " In your job, give the strategy a variable_partitioner (not for Keras 3)."
            yield advice(why, overrides=(f"workload.shard_bytes={variable.bytes // tasks}",))
        return
    sharding, is_table = config.passes.fuse_and_shard, variable.name in _tables(study)
    is_small = variable.bytes < sharding.min_bytes
    # A lower `min_bytes` would split every middling table for the sake of one dense variable.
    can_shard = is_table if is_small else not sharding.num_shards
    if can_shard and _may_replace_variables(study, config):
        words = [f"{_TABLES}num_shards={tasks}"]
        words += [f"{_TABLES}min_bytes={variable.bytes}"] * is_small
        why += " Shards are ranges of rows, so the ids must be spread over the table." * is_table
        yield advice(why, overrides=tuple(words))
    elif not is_table:
        code = (
            f"parts = tf.compat.v1.fixed_size_partitioner({tasks})\n"
            f"weights = tf.compat.v1.get_variable(\n"
            f"    {json.dumps(variable.name)}, {list(variable.shape)}, partitioner=parts\n)"
        )
        yield advice(why, code=code)


def halve_the_bytes(study: Study, config: RunConfig) -> Iterator[Advice]:
    packing, ours = config.passes.fuse_transfers, study.result.optimized
    if packing.cast or not (config.runs("fuse_transfers") and study.optimized.loads):
        return
    words = [f"{_PACKS}cast=bfloat16"]
    limits = "max_bytes", "bucket_bytes"
    keys = [_PACKS + limit for limit in limits]
    alone = [t.bytes for cause in study.skipped if cause.setting in keys for t in cause.transfers]
    room = 1 << max(alone, default=0).bit_length()  # only what is packed is cast
    words += [f"{_PACKS}{limit}={room}" for limit in limits if packing[limit] < room]
    yield Advice(
        "Send floats in 16 bits",
        "It halves the bytes of weights and gradients by rounding them on the wire, so check the "
        "model's quality.",
        ours.bytes * (study.wire.byte_ms / 2 - _CAST_BYTE_MS),
        tuple(words),
        elsewhere=config.cluster.kind == "local",
    )


def merge_small_tables(study: Study, config: RunConfig) -> Iterator[Advice]:
    step, times = study.optimized.step, study.optimized.times
    if not (step and times and _may_replace_variables(study, config)):
        return
    if config.passes.fuse_and_shard.merge_tables:
        return
    rows = {each.name: each.shape[1:] for each in study.result.optimized.variables if each.shape}
    tables = {store.name for op, store in step.lookups.items() if op.type.startswith("Resource")}
    alike: dict[object, list[float]] = defaultdict(list)
    for op, store in (step.lookups | step.writes).items():
        if store.name in tables and store.name in rows and op.name in times.op_ms:
            alike[op.task, op.type, rows[store.name]].append(times.op_ms[op.name])
    groups = [group for group in alike.values() if len(group) >= _MANY_TABLES]
    yield Advice(
        "Merge the tables of each ps task",
        f"The step looks up and updates {len(tables):,} tables or parts of tables one by one. "
        "Checkpoints keep their names.",
        sum((len(group) - 1) * (min(group) + _TABLE_OP_MS) for group in groups),
        (f"{_TABLES}merge_tables=true",),
    )


def touch_only_the_rows(study: Study, config: RunConfig) -> Iterator[Advice]:
    """A penalty on a table, or an optimizer that decays its slots, passes over all its rows."""
    stock, step, times = study.stock.step, study.optimized.step, study.optimized.times
    if not (stock and step and times):
        return
    stored = {each.name: each.bytes for each in study.result.baseline.variables}
    used = stock.used_whole()
    written = {store for op, store in stock.writes.items() if _is_dense(op)}
    passed_over = set(map(stock.name_of, used | written))  # or their slots
    large = {
        store.name: stored[store.name]
        for op, store in stock.lookups.items()
        if stored.get(store.name, 0) > 4 * op.bytes and stock.name_of(store) in passed_over
    }
    sizes = set(large.values())

    def is_whole(op: TracedOp) -> bool:
        store = step.writes.get(op)
        if store and _is_dense(op):
            return stored.get(store.name) in sizes
        return op.bytes in sizes and step.kind(op) in (Kind.UPDATES, Kind.COMPUTE)

    dense = [op for op in step.ops if is_whole(op)]
    if not dense or not step.writes:
        return
    saves = sum(times.op_ms.get(op.name, 0) for op in dense)
    saves += study.wire.ms([t for t in study.result.optimized.transfers if t.bytes in sizes])
    first = max(large, key=large.__getitem__)
    why = f"Each step passes over every row of {first}, though it looks up few of them."
    if any(store.name in large for store in used):
        code = "penalty = tf.nn.l2_loss(rows)  # the result of the lookup, not the table"
        title = "Penalise only the rows that are looked up"
    else:
        code = "optimizer = tf.compat.v1.train.AdagradOptimizer(learning_rate)"
        title = "Give the tables an optimizer that moves only the rows that are looked up"
    yield Advice(title, f"{why} This changes what the model learns.", saves, code=code)


def use_one_ps(study: Study, config: RunConfig) -> Iterator[Advice]:
    ours, loads = study.result.optimized, study.optimized.loads
    fixed = config.cluster.kind == "remote" or isinstance(config.workload, FileConfig)
    light = ours.bytes < _LIGHT_STEP_BYTES and sum(ours.stored_bytes.values()) < _SMALL_MODEL_BYTES
    is_users = isinstance(config.workload, PythonConfig)
    if light and not fixed and len(loads) == config.cluster.ps_tasks > 1:
        # A pack of two tasks' tensors becomes one message. What travels alone still does.
        messages = [min(load.transfers, _PACKS_A_TASK) for load in loads.values()]
        yield Advice(
            "Use one ps task",
            f"The {len(loads)} tasks have little to send, and each adds messages to the step. "
            "Many workers may need them all."
            + " Tasks that your code names must change there."
            * is_users,
            (sum(messages) - max(messages)) * study.wire.message_ms,
            ("cluster.ps=1",),
        )


def loop_in_the_call(study: Study, config: RunConfig) -> Iterator[Advice]:
    result, workload = study.result, config.workload
    if not (result.is_function and study.optimized.loads and result.optimized.times):
        return
    title = f"Take {_STEPS_A_CALL} steps in each scheduled call"
    why = "They then share the coordinator's cost for a call. A run times a call as one step."
    saves = min(_CALL_MS, study.step_ms / 2) * (1 - 1 / _STEPS_A_CALL)
    if not isinstance(workload, StrategyModelConfig):
        code = (
            "@tf.function\ndef steps(iterator):\n"
            f"    for _ in tf.range({_STEPS_A_CALL}):\n"
            "        step(iterator)  # it must draw its own batch"
        )
        yield Advice(title, f"{why} In Keras, set steps_per_execution.", saves, code=code)
    elif workload.steps_per_call == 1:
        yield Advice(title, why, saves, (f"workload.steps_per_call={_STEPS_A_CALL}",))


def _is_dense(write: TracedOp) -> bool:
    return "Sparse" not in write.type and "Scatter" not in write.type


def _tables(study: Study) -> set[str]:
    step = study.stock.step
    return {store.name for store in step.lookups.values()} if step else set()


def _may_replace_variables(study: Study, config: RunConfig) -> bool:
    return not study.result.is_function and config.runs("fuse_and_shard")


REMEDIES: list[Remedy] = [
    restore_passes,
    loosen_limits,
    split_the_busy_variable,
    halve_the_bytes,
    merge_small_tables,
    touch_only_the_rows,
    use_one_ps,
    loop_in_the_call,
]
