"""All that graphopt takes from the private API of TensorFlow and Keras.

tests/functions/test_tf_private.py checks each item against the installed TensorFlow.
"""

import contextlib
import copy
import ctypes
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.core.function.polymorphism.function_type import from_structured_signature
from tensorflow.python import _pywrap_tfe, pywrap_tfe
from tensorflow.python.client import pywrap_tf_session as c_api
from tensorflow.python.client import timeline
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.distribute.coordinator import cluster_coordinator
from tensorflow.python.distribute.cross_device_ops import CollectiveAllReduce
from tensorflow.python.distribute.cross_device_utils import CollectiveReplicaLauncher
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.framework import c_api_util
from tensorflow.python.framework.kernels import get_registered_kernels_for_op
from tensorflow.python.ops.resource_variable_ops import get_eager_safe_handle_data
from tensorflow.python.saved_model import save_context
from tensorflow.python.saved_model.load import Loader

# The class of every tf.function. ClusterCoordinator.schedule traces only its instances.
Function: Any = tf.__internal__.function.Function


def reduces_retracing(function: Any) -> bool:
    return bool(function._reduce_retracing)


def copy_parameters(source: Any, target: Any) -> None:
    """Names, defaults and input signature. A loaded function's Python code shows none of them."""
    target._function_type, target._default_values = source._function_type, source._default_values
    target._key_for_call_stats = target._python_function  # or all wrappers count as one retracing


def clone(function: Any, python_function: Any) -> Any:
    """The same options around other code. `Strategy.run` asks this of what it is given."""
    return function._clone(python_function)


def create_slots(optimizer: Any, variables: list[Any]) -> None:
    """A `compat.v1` optimizer would make them in the first trace, which is then done again."""
    optimizer._create_slots(variables)


def is_compiling() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def is_saving() -> bool:
    return bool(save_context.in_save_context())


def variable_behind(handle: Any) -> Any:
    """A proto with the variable's `dtype` and `shape`, or None for any other tensor."""
    if handle.dtype != tf.resource:
        return None
    held: Any = getattr(get_eager_safe_handle_data(handle), "shape_and_type", [])
    return held[0] if len(held) == 1 else None  # a table has two types, and an iterator none


def functions_of(graph: Any) -> list[Any]:
    """The FunctionDefs that a graph under construction can call."""
    return [function.cached_definition for function in graph._functions.values()]


def redirect_call(call: Any, name: str, functions: Iterable[Any]) -> None:
    """Makes a call op run the function `name`, one of the new `functions`, callees first.

    They are registered here and on the cluster for as long as the op's graph lives. The op keeps
    its gradient, which is that of the function that it was made for.
    """
    for function in functions:
        call.graph._add_function(_registered(function, list(call.graph._functions.values())))
    call._set_func_attr("f", name)


@contextlib.contextmanager
def instance_keys_in_blocks(graph: Any) -> Iterator[None]:
    """Has the trace `graph` draw each replica's collective instance keys at once.

    TensorFlow draws them one by one in Python at every call: five for each sparse gradient. The
    counters move just as far, so optimized and plain functions can be called in turn.
    """
    capture = graph.capture_call_time_value
    blocks: dict[Any, _KeyBlock] = {}

    def capture_in_block(closure: Any, spec: Any, **options: Any) -> Any:
        launcher: Any = getattr(closure, "__self__", None)
        if not isinstance(launcher, CollectiveReplicaLauncher):
            return capture(closure, spec, **options)
        counter = launcher._collective_keys, launcher._group_key, launcher._device
        if counter not in blocks:
            blocks[counter] = _KeyBlock(*counter)
            blocks[counter].first = capture(blocks[counter].draw, spec)
        return blocks[counter].extend()

    with mock.patch.object(graph, "capture_call_time_value", capture_in_block):
        yield


@dataclass
class _KeyBlock:
    keys: Any
    group: int
    device: str
    first: Any = None
    size: int = 0

    def extend(self) -> Any:
        self.size += 1
        with tf.device("CPU:0"):
            return tf.raw_ops.AddV2(x=self.first, y=self.size - 1)

    def draw(self) -> Any:
        with self.keys._lock:
            counters = self.keys._instance_key_table[self.group]
            first = counters[self.device]
            counters[self.device] += self.size
        with tf.device("CPU:0"):
            return tf.constant(first, tf.int32)


def partition_graphs_of(run: Any) -> Any:
    """Calls `run`, and gives the RunMetadata of the functions that this process ran for it."""
    context.context().clear_kernel_cache()  # only a function that is set up anew shows them
    context.enable_run_metadata()
    try:
        # The graphs of functions that ran earlier are handed over with the next op.
        tf.raw_ops.Neg(x=1.0)
        context.export_run_metadata()
        run()
        return context.export_run_metadata()
    finally:
        context.disable_run_metadata()


def set_replicas_per_worker(strategy: Any, gpus: int) -> None:
    """A ParameterServerStrategy has no such argument, and takes every logical GPU."""
    strategy.extended._num_gpus_per_worker = gpus


def mirroring_on(devices: list[str]) -> Any:
    """A scope for making a MultiWorkerMirroredStrategy, which would use one CPU device at most."""
    kind = tf.DeviceSpec.from_string(devices[0]).device_type

    def chosen(_: Any, resolver: Any, worker: str) -> tuple[tuple[str, ...], str]:
        return tuple(worker + device for device in devices), kind

    return mock.patch.object(CollectiveAllReduceExtended, "_initialize_local_devices", chosen)


def connecting_without_the_gil() -> Any:
    """A scope for the same. TensorFlow's binding keeps the GIL until every worker has come, so no
    thread could confine the server or keep a deadline. ctypes lets go of it."""
    library, pointer = ctypes.CDLL(_pywrap_tfe.__file__), ctypes.c_void_p
    library.TF_NewStatus.restype, library.TF_Message.restype = pointer, ctypes.c_char_p
    inside = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    def connect(handle: Any, server_def: bytes) -> None:
        status, size = pointer(library.TF_NewStatus()), ctypes.c_size_t(len(server_def))
        library.TFE_EnableCollectiveOps(
            pointer(inside(handle, b"TFE_Context")), server_def, size, status
        )
        code, message = library.TF_GetCode(status), library.TF_Message(status).decode()
        library.TF_DeleteStatus(status)
        if code:
            raise tf.errors.OpError(None, None, message, code)

    return mock.patch.object(pywrap_tfe, "TFE_EnableCollectiveOps", connect)


def sending_nothing() -> Any:
    """A scope for tracing a mirrored step in which each all-reduce gives back its own input."""

    def own(_: Any, reduction: Any, value: Any, *rest: Any) -> Any:
        return value

    return mock.patch.object(CollectiveAllReduce, "_all_reduce", own)


def ordering_tokens(strategy: Any) -> list[Any]:
    """The handles of the variables by which a strategy keeps its collectives in order."""
    reducers = [e for e in vars(strategy.extended).values() if isinstance(e, CollectiveAllReduce)]
    return [launcher._get_ordering_token() for each in reducers for launcher in each._launchers]


def collective_server() -> Any:
    """The ServerDef of this process's MultiWorkerMirroredStrategy, or None."""
    runtime = context.context()
    return runtime._collective_ops_server_def if runtime.coordination_service else None


def publish(key: str, text: str) -> None:
    """Stores it once and for all in the coordination service of that strategy."""
    context.context().set_config_key_value(key, text)


def published(key: str, timeout_s: float) -> str:
    return str(context.context().get_config_key_value(key, int(timeout_s * 1000)))


def abort_collectives_everywhere(message: str) -> None:
    with contextlib.suppress(tf.errors.OpError):  # a worker may report only once
        context.context().report_error_to_cluster(tf.errors.INVALID_ARGUMENT, message)


def workers_of(coordinator: Any) -> int:
    return len(coordinator._cluster.workers)


def as_scheduled(args: Any) -> Any:
    """What `ClusterCoordinator.schedule` traces with: a spec for each per-worker value."""
    firsts = cluster_coordinator._select_worker_slice(0, args)
    return tf.nest.map_structure(cluster_coordinator._maybe_as_type_spec, firsts)


def with_captures(trace: Any, swaps: dict[Any, Any]) -> Any:
    """A concrete function like `trace` that uses `swaps[handle.ref()]` for each of those."""
    for handle, swap in swaps.items():
        swap._handle_data = handle.deref()._handle_data
    twin = copy.copy(trace)
    twin.set_external_captures(
        [each if callable(each) else swaps.get(each.ref(), each) for each in trace._captured_inputs]
    )
    return twin


def build_for_fit(model: Any, batch: Any) -> None:
    """Keras 3 must make its variables ahead of a distributed step. tf_keras makes them in it."""
    if hasattr(model, "_symbolic_build"):
        model._symbolic_build(data_batch=batch)


def build_from_own_batch(model: Any) -> None:
    """Keras 3 builds a model from all workers' mean batch, which they cannot take of a tuple."""

    def build(iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None:
            batch = next(next(iter(iterator))[-1])
            data_batch = model.distribute_strategy.experimental_local_results(batch)[0]
        type(model)._maybe_symbolic_build(model, data_batch=data_batch)

    model._maybe_symbolic_build = build


def loading_order(object_graph: Any) -> list[int]:
    """The numbers of a SavedModel's objects, in the order that `tf.saved_model.load` makes them."""
    loader = Loader.__new__(Loader)
    loader._proto, loader._filtered_nodes, loader._loaded_nodes = object_graph, None, {}
    return list(loader._generate_ordered_node_ids())


def attr_scope(graph: Any, attrs: dict[str, Any]) -> Any:
    """A context in which each new op gets these attributes."""
    return graph._attr_scope(attrs)


def kernels_for(op: str) -> Any:
    """The KernelDefs that this build registers."""
    return get_registered_kernels_for_op(op).kernel


def chrome_trace(step_stats: Any) -> str:
    return str(timeline.Timeline(step_stats).generate_chrome_trace_format(show_dataflow=False))


def upload_graph(session: Any) -> None:
    session._extend_graph()


def bare_run(
    session: Any, feeds: list[Any], fetches: list[Any], ops: list[Any]
) -> Callable[[Any], Any]:
    """What `Session.run` ends in, without its Python work. It takes an array for each feed."""
    keys, outputs = ([tensor._as_tf_output() for tensor in each] for each in (feeds, fetches))
    run, targets = session._call_tf_sessionrun, [op._c_op for op in ops]
    return lambda values: run(None, dict(zip(keys, values, strict=True)), outputs, targets, None)


def set_input(op: Any, index: int, tensor: Any) -> None:
    op._update_input(index, tensor)


@contextlib.contextmanager
def unfinalized(graph: Any) -> Iterator[None]:
    was_final = graph.finalized
    graph._unsafe_unfinalize()
    try:
        yield
    finally:
        if was_final:
            graph.finalize()


def reroute_runs(session: Any, route: Callable[[Any, Any, Any], Any]) -> None:
    """`route` gets each run's ops, tensors and feed by tensor reference, and gives those to use."""
    run, owner = type(session)._do_run, weakref.ref(session)  # it closes once it is dropped

    def rerouted(partial: Any, targets: Any, fetches: Any, feed: Any, *rest: Any) -> Any:
        asked = route(targets, fetches, feed) if partial is None else (targets, fetches, feed)
        return run(owner(), partial, *asked, *rest)

    session._do_run = rerouted


def fixed_captures(trace: Any) -> dict[int, Any]:
    """The captured tensors that are the same in every call, by their place among its arguments."""
    first = len(trace.inputs) - len(trace.captured_inputs)
    fixed = {id(capture) for capture in trace._captured_inputs if not callable(capture)}
    captures = enumerate(trace.captured_inputs, first)
    return {place: capture for place, capture in captures if id(capture) in fixed}


def shorten_calls(trace: Any, function: Any, left_out: dict[int, Any]) -> None:
    """Has each eager call that no tape records run `function`, which lacks these captures."""
    short = _registered(function, [trace._inference_function])
    whole, owner = type(trace)._call_flat, weakref.ref(trace)
    kept = [place for place in range(len(trace.inputs)) if place not in left_out]

    def call(tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
        trace: Any = owner()
        given = tensor_inputs + captured_inputs
        is_swapped = any(given[place] is not capture for place, capture in left_out.items())
        if is_swapped or not tf.executing_eagerly() or record.could_possibly_record():
            return whole(trace, tensor_inputs, captured_inputs)
        return trace.function_type.pack_output(short.call_flat(*(given[place] for place in kept)))

    trace._call_flat = call


def _registered(function: Any, callees: list[Any]) -> Any:
    """It stays registered, here and on the cluster, for as long as the result lives."""
    runtime, signature = context.context(), function.signature
    if not runtime.has_function(signature.name):
        runtime.add_function_def(function)
    inputs, outputs = (
        tuple(tf.TensorSpec(None, tf.as_dtype(arg.type)) for arg in args)
        for args in (signature.input_arg, signature.output_arg)
    )
    kind = from_structured_signature((inputs, {}), outputs)
    return AtomicFunction(signature.name, runtime, kind, callees)


class InferredShapes:
    """TensorFlow's import of a GraphDef, with a Python object only for the ops asked about."""

    def __init__(self, graph_def: Any) -> None:
        self._graph, options = tf.Graph(), c_api_util.ScopedTFImportGraphDefOptions()
        with (
            c_api_util.tf_buffer(graph_def.SerializeToString()) as data,
            self._graph._c_graph.get() as graph,
        ):
            c_api_util.ScopedTFImportGraphDefResults(
                c_api.TF_GraphImportGraphDefWithResults(graph, data, options.options)
            )
        self._ops = {c_api.TF_OperationName(op): op for op in self._graph.new_operations()}

    def of(self, node: str, port: int) -> tuple[int | None, ...] | None:
        if not isinstance(op := self._ops[node], tf.Operation):
            op = self._ops[node] = tf.Operation._from_c_op(op, self._graph)
        dims, is_unknown = op.outputs[port]._shape
        return None if is_unknown else tuple(dims)
