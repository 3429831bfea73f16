"""The conclusions of a study, each in a sentence."""

from collections import Counter

from graphopt.experiment.explain.breakdown import Breakdown
from graphopt.experiment.explain.study import Study
from graphopt.experiment.explain.work import SEVERAL, Kind
from graphopt.experiment.result import RunResult
from graphopt.experiment.summary import alone, is_faster, roughly, size

_COMPUTE_BOUND = 0.7  # of the step
_NOTABLE_BYTES, _NOTABLE_SHARE = 100_000, 0.1
_NO_ROOM = 1.05  # stock's step over the one-host step


def is_compute_bound(study: Study) -> bool:
    own_ms = 0.0
    if times := study.optimized.times:
        own_ms = times.step[Kind.COMPUTE]
    elif (one_host := study.result.one_host) and study.result.baseline.transfers:
        own_ms = min(one_host.median_ms, study.step_ms - study.wire.total_ms)
    return own_ms > _COMPUTE_BOUND * study.step_ms


def largest_cost(study: Study) -> str | None:
    ours, times = study.result.optimized, study.optimized.times
    if not ours.times:
        return None
    traffic = f"{len(ours.transfers):,} {study.messages}"
    if study.result.has_bytes:
        traffic += f" of {size(ours.bytes)} in all"
    if not times:
        if is_compute_bound(study):
            return (
                f"Compute-bound: {study.messages} take an estimated {study.wire.total_ms:.1f} of "
                f"{study.step_ms:.1f} ms, and the rest is the step's own work."
            )
        if not ours.transfers:
            return None
        return (
            f"What is left, {traffic}, costs an estimated {study.wire.total_ms:.1f} of "
            f"{study.step_ms:.1f} ms."
        )
    kind = max(times.step, key=times.step.__getitem__)
    if is_compute_bound(study):
        return (
            f"Compute-bound: {times.step[kind] / study.step_ms:.0%} of the step is the model's "
            f"own arithmetic, which no pass shortens{_most_time(times, kind)}."
        )
    amount = f"{times.step[kind]:.1f} of {study.step_ms:.1f} ms"
    if kind != Kind.WAITING:
        return f"The largest cost left is {kind}, {amount}{_most_time(times, kind)}."
    if not ours.transfers:
        return f"The largest cost left is starting the step and its ops, {amount}."
    return f"The largest cost left is waiting on {traffic}, {amount}{_most_traffic(study)}."


def gain_taken(result: RunResult) -> str | None:
    """How far the optimized step got from stock's towards stock's on one host."""
    where = alone(result)
    if result.why_no_one_host:
        return f"Stock was not timed {where}: {result.why_no_one_host}"
    if not (result.one_host and result.baseline.times and result.optimized.times):
        return None
    sides = result.baseline.times, result.optimized.times, result.one_host
    stock, ours, limit = (times.median_ms for times in sides)
    if not result.baseline.transfers:
        return "The stock step already runs on one host."
    if stock < _NO_ROOM * limit:
        return f"Stock is about as fast as {where}, so sending less can gain little."
    if not is_faster(result):
        return f"The run shows no gain, of the {stock - limit:.1f} ms that stock saves {where}."
    if ours < limit:
        return f"The optimized step beats even stock {where}, by {limit - ours:.1f} ms."
    taken = max(0.0, stock - ours) / (stock - limit)
    return (
        f"The rewrite took {taken:.0%} of the possible gain: "
        f"{ours - limit:.1f} ms are left above stock {where}."
    )


def basis(study: Study) -> str:
    """What the figures rest on."""
    result = study.result
    if not result.optimized.counted:
        return "Nothing ran, so this rests on the graph alone."
    if study.optimized.times:
        return (
            "Work is each op's usual time in traced steps. Waiting is what that leaves of the "
            "timed step: transfers, packing them, and the start of the step."
        )
    missing = "The steps were not timed" if study.optimized.step else "TensorFlow gave no trace"
    sizes = "their bytes" if result.has_bytes else "their sizes as guessed from shapes"
    limit = f"the step's time {alone(result)}, " if result.one_host else ""
    return (
        f"{missing}, so there is no breakdown by op. Costs are estimates from the counted "
        f"{study.messages}, {sizes}, {limit}and what a message and a byte typically take."
    )


def _most_time(times: Breakdown, kind: Kind) -> str:
    named = [cost for cost in times.costs if cost.kind == kind and cost.owner != SEVERAL]
    if named and named[0].ms >= _NOTABLE_SHARE * times.step[kind]:
        return f"; {named[0].owner} takes the most, {roughly(named[0].ms)} ms"
    owners = "layers" if kind in (Kind.COMPUTE, Kind.INPUT) else "variables"
    return f"; it is spread over {len(named):,} {owners}" if named[1:] else ""


def _most_traffic(study: Study) -> str:
    """Names a variable only if it accounts for a fair part of the bytes."""
    step = study.optimized.step
    reads = (step.bytes_read(task) for task in study.optimized.loads) if step else ()
    read = sum(reads, Counter[str]())
    read.pop(SEVERAL, None)
    for name, count in read.most_common(1):
        if count >= max(_NOTABLE_BYTES, _NOTABLE_SHARE * study.result.optimized.bytes):
            return f"; reading {name} takes the most, {size(count)}"
    return ""
