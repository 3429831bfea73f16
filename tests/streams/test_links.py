"""fuse_transfers between the CPU and the GPUs of one host."""

import numpy as np
import pytest
import tensorflow as tf

import graphopt
from graphopt.graph import kernels
from graphopt.graph.graph import Graph
from tests.harness import model, names
from tests.streams.support import gpu, gpus_of, settings

v1 = tf.compat.v1
CPU, GPU_0, GPU_1 = "/device:CPU:0", "/device:GPU:0", "/device:GPU:1"
PACKED = [tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.int16, tf.int64]
FUSE = ["pipeline=[fuse_transfers]"]

pytestmark = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="no GPU kernels")


def many_shapes(dtype, source, destination):
    """Scalars, and tensors of static and dynamic shapes, that all go one way."""
    with v1.device(source):
        x = tf.identity(tf.cast(v1.placeholder(tf.int64, [None, 2], name="x"), dtype))
        sent = [x, x[1:], x[:, 0], x[0], x[1], x[0, 0], x[0, 1], tf.transpose(x), x[:, :0]]
    with v1.device(destination):
        return tf.identity_n([tf.identity(each) for each in sent])[:1]


def packs(result):
    return [r.detail for done in result.report.passes for r in done.rewrites if r.kind == "pack"]


def test_the_registry_knows_kernels_and_host_memory():
    assert kernels.find("SplitV", "GPU", T=tf.float32).on_host == {"size_splits", "split_dim"}
    assert "value" in kernels.find("SplitV", "GPU", T=tf.int32).on_host
    assert kernels.find("SplitV", "GPU", T=tf.int64) is None
    assert kernels.find("SplitV", "CPU", T=tf.int64) is not None
    assert kernels.find("NoOp", "GPU") is not None  # registered for any device


@pytest.mark.parametrize("ends", [(CPU, GPU_0), (GPU_0, CPU), (GPU_0, GPU_1)])
@pytest.mark.parametrize("dtype", PACKED)
def test_a_pack_has_kernels_and_crosses_in_device_memory_once(dtype, ends):
    with model() as graph:
        out = many_shapes(dtype, *ends)
    result = graphopt.optimize_graph(graph, names(out), overrides=FUSE)
    assert packs(result) == ["9 tensors"]
    added = [node for node in Graph(result.graph_def) if node.name.startswith("graphopt/")]

    def kind(node):
        return "GPU" if "GPU" in node.proto.device else "CPU"

    assert all(kernels.runs_on(node, kind(node)) for node in added)
    copies = set()
    for node in added:
        for index, tensor in enumerate(node.inputs):
            made = kernels.made_on_host(tensor, kind(tensor.node)) or tensor.node.proto.device
            read = kernels.read_on_host(node, index, kind(node)) or node.proto.device
            copies |= {tensor} if made != read else set()
    assert len(copies) == 1


@pytest.mark.parametrize("dtype", [tf.float32, tf.int64, tf.int16])
@pytest.mark.parametrize("grappler", [True, False])
def test_every_bit_arrives_even_with_a_lossy_wire_type(emulated, dtype, grappler):
    with model() as graph:
        out = many_shapes(dtype, CPU, GPU_0)[0].op.outputs
    overrides = [*FUSE, "passes.fuse_transfers.cast=bfloat16"]
    nan_bits = 0x7FF0_0000_0000_7C01  # as a float64, and as a float16
    with emulated(graph, out, overrides, grappler=grappler) as both:
        both.run({"x:0": np.array([[1, -1], [nan_bits, 123457], [-(1 << 63), 0]])})
    assert packs(both.result)


@pytest.mark.parametrize(
    ("dtype", "reason"),
    [(tf.int32, "host memory"), (tf.bool, "no GPU kernels"), (tf.uint8, "no GPU kernels")],
)
def test_what_a_gpu_cannot_unpack_travels_alone(dtype, reason):
    with model() as graph:
        out = many_shapes(dtype, CPU, GPU_0)
    result = graphopt.optimize_graph(graph, names(out), overrides=FUSE)
    assert not packs(result) and reason in str(result.report)


def test_an_argument_in_host_memory_stays_out_of_the_pack():
    with model() as graph:
        ids = [v1.placeholder(tf.int64, [2], name=f"ids_{index}") for index in range(3)]
        with gpu():
            out = tf.reshape(ids[0] * ids[1], ids[2])
    result = graphopt.optimize_graph(graph, [out], overrides=FUSE)
    assert packs(result) == ["2 tensors"]
    assert "host memory" in result.report.why_left()["ids_2:0"].reason


def test_streams_of_one_gpu_are_no_link_and_each_unpacks_its_own(emulated):
    with model() as graph:
        inputs = [v1.placeholder(tf.float32, [None]) for _ in range(4)]
        with gpu(1):
            here = [tf.sin(x) for x in inputs[:2]]
            with graphopt.stream(1):
                out = tf.add_n([*here, *map(tf.cos, inputs[2:])])
    overrides = settings(2, pipeline="assign_streams,fuse_transfers")
    with emulated(graph, [out], overrides) as both:
        both.run({x: [index, 2] for index, x in enumerate(inputs)})
    assert packs(both.result) == ["2 tensors"] * 2
    assert sorted(g for n, g in gpus_of(both.result).items() if n.endswith("SplitV")) == [2, 3]
    again = graphopt.optimize_graph(both.result.graph_def, [out], overrides=FUSE)
    assert not packs(again)
