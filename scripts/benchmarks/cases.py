"""Every case, in the command's own words. Those of one workload are neighbours, to share it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import jobs
from benchmarks.copies import gpu_copies
from benchmarks.measures import across_hosts, memory, timed, traffic, with_cost

MODELS = Path(__file__).resolve().parents[1] / "models"


@dataclass(frozen=True)
class Case:
    tables: tuple[str, ...]
    words: tuple[str, ...]
    measure: Callable


def case(tables, *words, measure=timed):
    return Case(tuple(tables.split()), words, measure)


def model(factory, **arguments):
    file, _, function = factory.partition(":")
    return (
        "workload=python",
        f"workload.factory='{MODELS / file}.py:{function or 'build'}'",
        *(f"+workload.args.{key}={value}" for key, value in arguments.items()),
    )


def both_sizes(table, name, factory, *words):
    return {
        name: case(table, *model(factory), *words),
        f"{name}-x10": case(table, *model(factory, scale=10), *words),
    }


def mirrored(factory, workers=2, **arguments):
    return case("mirrored", *model(f"mirrored:{factory}", **arguments), *mirrored_on(workers))


def mirrored_on(workers):
    return "cluster.strategy=mirrored", f"cluster.workers={workers}"


def one_host(optimizer, *settings, scale=1):
    words = model("keras_embeddings", optimizer=optimizer, scale=scale)
    return case("one-host", *words, *mirrored_on(1), *settings)


def hosts(*words, **network):
    return case("hosts", *words, measure=partial(across_hosts, **network))


def table_bytes(factory, **arguments):
    return case("bytes", *model(f"tables:{factory}", **arguments), measure=traffic)


def on_gpus(*words, ps_gpus=0):
    return case("gpu", *words, measure=partial(gpu_copies, ps_gpus=ps_gpus))


def balance(skewed):
    shards = ("cluster.ps=4", "passes.fuse_and_shard.num_shards=4")
    return case("balance", *model("tables:lopsided", skewed=skewed), *shards, measure=traffic)


CRITEO, CRITEO_TF2, MANY = "workload=criteo", "workload=criteo_tf2", "workload=many_features"
WHOLE, SPLIT = "workload.partitioned=false", "workload.shard_bytes=262144"
CONTROL = "pipeline=[coalesce_control]"
GRAPHS = ("feature_columns", "deepfm", "attention", "two_tower", "inference", "large_mlp")

CASES = {
    "mirrored-90-tables": mirrored("many_tables"),
    "mirrored-30-keras-layers": mirrored("keras_tables"),
    "mirrored-24-ragged-bags": mirrored("ragged_bags"),
    "mirrored-criteo_tf2": case("mirrored", CRITEO_TF2, *mirrored_on(2)),
    "mirrored-dense": mirrored("dense"),
    "mirrored-10-tables": mirrored("many_tables", tables=10),
    "mirrored-400-tables": mirrored("many_tables", tables=400, rows=2000),
    "mirrored-30-tables-batch-32": mirrored("many_tables", tables=30, batch=32),
    "mirrored-30-tables-batch-4096": mirrored("many_tables", tables=30, batch=4096),
    "mirrored-30-tables-4-workers": mirrored("many_tables", 4, tables=30),
    **both_sizes("functions", "tf_keras-l2-adam-auc", "library:deepfm"),
    **both_sizes("functions", "tf_keras-hashed-adagrad", "library:hashed"),
    **both_sizes("functions", "keras-dlrm-adagrad", "library:dlrm"),
    "keras-dlrm-l2-adam": case("functions", *model("library:dlrm", optimizer="adam", l2=1e-5)),
    "criteo_tf2": case("functions", CRITEO_TF2),
    "criteo_tf2-10-steps-a-call": case("functions", CRITEO_TF2, "workload.steps_per_call=10"),
    **{
        f"tf_keras-{name}": case("functions", *model(f"keras_steps:{name}"), SPLIT)
        for name in ("deepfm", "attention", "rnn", "inference")
    },
    **{
        f"keras-{name}": case("functions", *model(f"keras_steps:{name}"))
        for name in ("mobilenet", "large_mlp", "unimprovable")
    },
    "criteo": case("graphs cost", CRITEO, measure=with_cost),
    "control-grappler-on": case("control", CRITEO, CONTROL),
    "control-grappler-off": case("control", CRITEO, CONTROL, "timing.dependency_optimizer=false"),
    "memory-criteo": case("memory", CRITEO, measure=memory),
    "criteo-whole": case("graphs", CRITEO, WHOLE),
    "many_features": case("graphs cost", MANY, measure=with_cost),
    "many_features-merged": case("graphs", MANY, "passes.fuse_and_shard.merge_tables=true"),
    "many_features-whole": case("graphs", MANY, WHOLE),
    "many_features-8ps": case("graphs cost", MANY, "cluster.ps=8", measure=with_cost),
    "wide_deep": case("graphs cost", "workload=wide_deep", measure=with_cost),
    "keras_tables": case("graphs", "workload=keras_tables"),
    **both_sizes("graphs", "fm-l2", "library:fm"),
    **{k: v for name in GRAPHS for k, v in both_sizes("graphs", name, name).items()},
    **{
        name: case("graphs", *model(name))
        for name in ("hash_tables", "small_variables", "rnn", "mobilenet")
    },
    "one-host-sgd": one_host("SGD"),
    "one-host-adagrad": one_host("Adagrad"),
    "one-host-adam": one_host("Adam"),
    "one-host-adagrad-x10": one_host("Adagrad", scale=10),
    "one-host-adagrad-trusted": one_host("Adagrad", "passes.fuse_updates.trust_accumulators=true"),
    "one-host-adam-x10": one_host("Adam", scale=10),
    "session_hook": case(
        "jobs", *model("feature_columns", scale=4), measure=jobs.monitored_session
    ),
    "optimize_fit": case("jobs", measure=jobs.mirrored_fit),
    "hosts-criteo": hosts(CRITEO),
    "hosts-criteo-1ms": hosts(CRITEO, delay_ms=1),
    "hosts-criteo-4-workers": hosts(CRITEO, workers=4),
    "hosts-criteo-8ps": hosts(CRITEO, ps=8),
    "hosts-fm-l2": hosts(*model("library:fm")),
    "hosts-fm-l2-4-workers": hosts(*model("library:fm"), workers=4),
    "gpu-26-keras-tables": on_gpus("workload=keras_tables"),
    "gpu-56-feature-columns": on_gpus(*model("feature_columns", scale=4)),
    "gpu-170-split-tables": on_gpus(MANY, "workload.tables=170"),
    "gpu-two_tower-ps-gpus": on_gpus(*model("two_tower"), ps_gpus=1),
    "gpu-mobilenet-v2": on_gpus(*model("mobilenet", network="MobileNetV2", alpha=0.35)),
    "bytes-keras-100k-rows": table_bytes("keras_table", rows=100_000),
    "bytes-keras-1m-rows": table_bytes("keras_table", rows=1_000_000),
    "bytes-bags": table_bytes("bags", distinct=100_000),
    "bytes-bags-2-parts": table_bytes("bags", distinct=100_000, parts=2),
    "bytes-bags-20-ids": table_bytes("bags", distinct=20, parts=2),
    "balance-uniform": balance(skewed=False),
    "balance-zipf": balance(skewed=True),
}

# The rows of the README's table.
HEADLINE = {
    "mirrored-90-tables": "2 mirrored workers: 90 tables, SGD",
    "mirrored-30-keras-layers": "2 mirrored workers: 30 Keras 3 `Embedding` layers",
    "mirrored-dense": "2 mirrored workers: no tables",
    "tf_keras-l2-adam-auc": "2 ps tasks: tf_keras DeepFM with L2, Adam and AUC",
    "tf_keras-hashed-adagrad": "2 ps tasks: tf_keras with hashed strings and Adagrad",
    "keras-dlrm-adagrad": "2 ps tasks: Keras 3 DLRM with Adagrad",
    "fm-l2": "2 ps tasks: a factorization machine's graph, with L2",
    "criteo": "2 ps tasks: `criteo`, 26 tables",
    "many_features": "2 ps tasks: `many_features`, 200 tables",
    "large_mlp": "2 ps tasks: a large MLP, bound by compute",
    "one-host-adagrad": "One host: 26 Keras 3 tables, Adagrad",
}
