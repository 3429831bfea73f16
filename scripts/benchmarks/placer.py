"""TensorFlow's own placer, Grappler and partitioner, over GPUs that need not exist.

Nothing is executed. It needs a C++ compiler and a TensorFlow build with GPU kernels, such as the
wheel for Linux. The library is compiled once, into the user's cache folder.
"""

import ctypes
import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.config_pb2 import CallableOptions, ConfigProto

SOURCE = Path(__file__).with_suffix(".cc")
COMPILER = shutil.which(os.environ.get("CXX", "g++"))


class PlacementError(Exception):
    """TensorFlow's reason for refusing the graph."""


@dataclass(frozen=True)
class Machines:
    """One worker, which is the client, and its ps tasks."""

    gpus: int = 1
    ps: int = 2
    ps_gpus: int = 0
    soft: bool = False  # allow_soft_placement


@dataclass(frozen=True)
class Placed:
    devices: dict[str, str]  # of every node, by its name
    step: list  # the NodeDefs of all partitions, after Grappler

    @property
    def receives(self) -> list:
        return [
            node
            for node in self.step
            if node.op in ("_Recv", "_HostRecv") and not node.attr["client_terminated"].b
        ]

    @property
    def copies(self) -> list[str]:
        """The tensors and control signals that the step copies to or from a GPU."""
        ends = ("send_device", "recv_device")
        return [
            node.attr["tensor_name"].s.decode()
            for node in self.receives
            if any(b"GPU" in node.attr[end].s for end in ends)
        ]


def why_unavailable() -> str | None:
    if not tf.test.is_built_with_gpu_support():
        return "needs a TensorFlow build with GPU kernels"
    return None if COMPILER or _library_path().exists() else "needs a C++ compiler"


def place(
    graph_def, machines: Machines, fetches: Sequence[str] = (), feeds: Sequence[str] = ()
) -> Placed:
    """Without `fetches`, it only places the graph, which is much quicker."""
    step = CallableOptions(feed=feeds)
    for name in fetches:
        (step.fetch if ":" in name else step.target).append(name)
    hosts = [_Host(b"/job:worker/replica:0/task:0", machines.gpus)]
    hosts += [
        _Host(b"/job:ps/replica:0/task:%d" % task, machines.ps_gpus) for task in range(machines.ps)
    ]
    graphs, errors = [], []
    _library().plan(
        *map(_Bytes.of, (graph_def, ConfigProto(allow_soft_placement=machines.soft), step)),
        (_Host * len(hosts))(*hosts),
        ctypes.c_size_t(len(hosts)),
        _collect_into(graphs),
        _collect_into(errors),
    )
    if errors:
        raise PlacementError(errors[0].decode(errors="replace"))
    whole, *partitions = map(GraphDef.FromString, graphs)
    return Placed(
        {node.name: node.device for node in whole.node},
        [node for partition in partitions for node in partition.node],
    )


class _Bytes(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t))

    @classmethod
    def of(cls, proto):
        data = proto.SerializeToString()
        return cls(data, len(data))


class _Host(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("gpus", ctypes.c_int))


def _collect_into(found: list[bytes]):
    receiver = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
    return receiver(lambda data, size: found.append(ctypes.string_at(data, size)))


def _library_path() -> Path:
    key = hashlib.sha256(SOURCE.read_bytes() + tf.version.GIT_VERSION.encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "graphopt" / f"placer-{tf.__version__}-{key}.so"


@functools.cache
def _library():
    path = _library_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test processes share one compilation
        if not path.exists():
            draft = path.with_suffix(".partial")
            flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
            command = [COMPILER, "-shared", "-fPIC", "-w", "-DNDEBUG", SOURCE, "-o", draft, *flags]
            subprocess.run(command, check=True)
            draft.replace(path)
    return ctypes.CDLL(str(path))
