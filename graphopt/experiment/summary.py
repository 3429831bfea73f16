"""A run's result in words and rows, shared by the terminal, the report and MLflow."""

from collections.abc import Callable

from graphopt.experiment.result import Measurement, RunResult, Speedup, Verification

EMULATED = "CPU devices stood in for the GPUs, so these times say nothing of GPU speed."


def roughly(number: float) -> str:
    """To two digits, with no exponent."""
    return f"{float(f'{number:.2g}'):g}"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} GB"


def interval(speedup: Speedup) -> str:
    return f"{speedup.ratio:.2f}x (95% interval {speedup.low:.2f} to {speedup.high:.2f})"


def outcome(speedup: Speedup | None, changed: bool) -> str:
    """One of "faster", "slower" and, if the run shows neither, "even"."""
    if speedup and changed and speedup.low > 1:
        return "faster"
    return "slower" if speedup and changed and speedup.high < 1 else "even"


def is_faster(result: RunResult) -> bool:
    return outcome(result.speedup, result.report.changed) == "faster"


def is_slower(result: RunResult) -> bool:
    return outcome(result.speedup, result.report.changed) == "slower" and not result.emulated_gpus


def verdict(result: RunResult) -> str:
    if result.speedup:
        where = " on emulated GPUs" if result.emulated_gpus else ""
        return timed(result.speedup, result.report.changed, where)
    if not result.report.changed:
        return "No pass changed the graph."
    before, after = len(result.baseline.transfers), len(result.optimized.transfers)
    kind = "Transfers" if result.optimized.counted else "Estimated transfers"
    kind = "Collectives" if result.mirrored else f"{kind} between hosts"
    return f"{kind} went from {before:,} to {after:,} a step. Not timed."


def timed(speedup: Speedup, changed: bool, where: str = "") -> str:
    if not changed:
        return f"No pass changed the graph. Timed against itself: {interval(speedup)}."
    words = {"faster": "Faster than", "slower": "Slower than", "even": "Within noise of"}
    return f"{words[outcome(speedup, changed)]} stock TensorFlow{where}: {interval(speedup)}."


def verified(check: Verification) -> str:
    percent = 1000 * check.compared // check.changed / 10  # rounded down, so that 100 means all
    text = (
        f"Verified: {check.tensors:,} fetches and variables agree with stock after {check.steps} "
        f"steps (largest difference {check.max_abs_diff:.2g}). Compared {percent:g}% of the "
        f"{check.changed:,} values that the steps fetched or changed"
    )
    if not check.not_finite:
        return f"{text}."
    first, *others = check.not_finite
    more = f" and {len(others)} more" if others else ""
    return f"{text}; stock makes the rest NaN or infinite, in {first}{more}."


def notes(result: RunResult) -> list[str]:
    """What was checked, and what a reader must know before trusting the figures."""
    check = result.verification
    found = [verified(check) if check else "Not verified: the two graphs were not compared."]
    if is_slower(result):
        found.append("Keep the original: these settings make this step slower on this cluster.")
    if result.emulated_gpus and result.speedup:
        found.append(EMULATED)
    if result.synthetic_feeds and result.cluster:
        found.append("The feeds were synthetic; workload.batches takes real ones.")
    return [*found, *result.remarks]


def cluster_shape(result: RunResult) -> str:
    shape = ", ".join(f"{tasks} {job}" for job, tasks in result.cluster.items()) or "none"
    return f"{shape} (mirrored)" if result.mirrored else shape


def subject(result: RunResult) -> str:
    return f"{result.workload} on {cluster_shape(result)}" if result.cluster else result.workload


def alone(result: RunResult) -> str:
    """How the reference step differs from stock's."""
    return "with no exchange" if result.mirrored else "on one host"


def comparison(result: RunResult) -> list[tuple[str, str, str]]:
    """Rows of (figure, stock, optimized)."""
    rows = []

    def add(label: str, show: Callable[[Measurement], str]) -> None:
        rows.append((label, show(result.baseline), show(result.optimized)))

    if (before := result.baseline.times) and (after := result.optimized.times):
        rows += [
            ("Step, median", f"{before.median_ms:.2f} ms", f"{after.median_ms:.2f} ms"),
            ("Step, 95th percentile", f"{before.p95_ms:.2f} ms", f"{after.p95_ms:.2f} ms"),
            ("First step", f"{before.first_step_s:.2f} s", f"{after.first_step_s:.2f} s"),
        ]
        if result.one_host:
            rows.insert(1, (f"Step {alone(result)}", f"{result.one_host.median_ms:.2f} ms", ""))
        if len(before.by_worker_ms) > 1:
            totals = f"{before.steps_per_s:.1f}", f"{after.steps_per_s:.1f}"
            rows.append(("Steps a second, all workers", *totals))
            pairs = zip(before.worker_medians_ms, after.worker_medians_ms, strict=True)
            for index, (stock, ours) in enumerate(pairs):
                rows.append((f"Step, worker {index}", f"{stock:.2f} ms", f"{ours:.2f} ms"))
    estimated = "" if result.optimized.counted else " (estimated)"
    kind = "Collectives" if result.mirrored else "Transfers"
    add(f"{kind} a step{estimated}", lambda side: f"{len(side.transfers):,}")
    if result.has_bytes:
        add("Bytes a step", lambda side: size(side.bytes))
    if not result.mirrored:
        add("Control edges between hosts", lambda side: f"{side.control_edges:,}")
    copies = result.report.before.gpu_copies, result.report.after.gpu_copies
    if None not in copies:
        rows.append(("GPU copies a step (estimated)", f"{copies[0]:,}", f"{copies[1]:,}"))
    add("Nodes", lambda side: f"{side.nodes:,}")
    return rows


def tags(result: RunResult) -> dict[str, str]:
    return {
        "workload": result.workload,
        "input_hash": result.input_hash,
        "optimized_hash": result.optimized_hash,
        "cluster": cluster_shape(result),
        "version.tensorflow": result.tensorflow_version,
        "verified": str(result.verification is not None).lower(),
        "synthetic_feeds": str(result.synthetic_feeds).lower(),
        "emulated_gpus": str(result.emulated_gpus).lower(),
        "transfers": "counted" if result.optimized.counted else "estimated",
    }
