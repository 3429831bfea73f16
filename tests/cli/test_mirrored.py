from tests.mirrored.support import factory

SWEEP = "passes.fuse_collectives.enabled=true,false"


def test_a_sweep_on_mirrored_workers_records_each_points_collectives(command):
    brief = ["verify.enabled=false", "timing.enabled=false"]
    done = command(
        "-m", *factory(), "cluster.strategy=mirrored", "cluster.workers=2", SWEEP, *brief
    )

    assert done.status == 0, done.err
    _, fused, plain = (run.data for run in command.runs())
    assert fused.tags["cluster"] == "2 worker (mirrored)"
    assert fused.metrics["optimized/collectives"] < plain.metrics["optimized/collectives"] == 9
    assert plain.metrics["optimized/bytes"] == plain.metrics["baseline/bytes"] > 0
