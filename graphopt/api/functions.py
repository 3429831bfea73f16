"""The library call for `tf.function`s."""

import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from copy import copy
from typing import Any

import tensorflow as tf

from graphopt import tf_private
from graphopt.api.binding import bind_variables
from graphopt.api.fallback import attempt, log, logger, tell_peers_of_mismatch
from graphopt.api.gpus import for_function
from graphopt.api.settings import is_disabled, load_settings
from graphopt.compiler.driver import Compiler, refuse_new_layouts
from graphopt.config.loading import Source
from graphopt.config.optimizer import OptimizerConfig
from graphopt.errors import GraphError
from graphopt.formats.function import Argument
from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.library import Library
from graphopt.graph.node import Node
from graphopt.graph.protos import shape_from_proto
from graphopt.pass_report import Report, left_whole

# Other workers may not have had this one's fault, and all must exchange gradients in one way.
_AGREED = "fuse_collectives"
_tracing_with: ContextVar[OptimizerConfig | None] = ContextVar("tracing_with", default=None)


def optimize(
    function: Callable[..., Any] | None = None,
    overrides: Sequence[str] = (),
    config: Source = None,
) -> Any:
    """A `tf.function` that does what `function` does, with each trace rewritten to run faster.

    Use it as `step = optimize(step)`, `@optimize` or `@optimize(overrides=[...])`. A plain Python
    function is made a `tf.function` first. `overrides` are words as on the command line, and apply
    on top of `config`, a YAML file or a dict.
    """
    settings = None if is_disabled(config) else load_settings(overrides, config)
    if settings:
        refuse_new_layouts(settings, "your program")
    if function is None:
        return functools.partial(optimize, config=settings)
    if not callable(function):
        raise GraphError(
            f"optimize takes a tf.function, not a {type(function).__name__}; "
            "for a graph, use optimize_graph"
        )
    if not isinstance(function, tf_private.Function):
        function = tf.function(function)
    if settings is None:  # the program may still look at what an optimized function has
        vars(function).update(original=function, reports=[], report=None)
        return function
    return OptimizedFunction(function, settings)


class OptimizedFunction(tf_private.Function):  # type: ignore[misc]
    """Each of its traces is one call of the original, whose callee is then swapped.

    So TensorFlow itself sees to arguments, captures, new variables and gradients.
    `reports` has a Report for each trace, oldest first.
    """

    autograph_info__ = None  # AutoGraph skips TensorFlow's own classes, and those marked like this

    def __init__(self, original: Any, settings: OptimizerConfig) -> None:
        self.original, self.settings = original, settings
        self.reports: list[Report] = []
        self._methods: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._caller = threading.local()
        self._unbound: weakref.WeakSet[Any] = weakref.WeakSet()  # the graphs of rewritten traces

        def traced(*args: Any, **kwargs: Any) -> Any:
            return self._trace(args, kwargs)

        name = getattr(original, "__name__", original.name)
        self.__name__ = traced.__name__ = name
        self.__doc__ = original.__doc__
        self._signature = inspect.signature(original.python_function)
        vars(traced).update(__wrapped__=original.python_function, __signature__=self._signature)
        super().__init__(
            traced,
            original.name,
            autograph=False,
            reduce_retracing=tf_private.reduces_retracing(original),
        )
        tf_private.copy_parameters(original, self)

    @property
    def report(self) -> Report | None:
        """That of the latest trace, or None before the first."""
        return self.reports[-1] if self.reports else None

    @property
    def python_function(self) -> Any:
        return self.original.python_function

    def _clone(self, python_function: Any) -> OptimizedFunction:
        clone = OptimizedFunction(tf_private.clone(self.original, python_function), self.settings)
        clone.reports = self.reports
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy wraps a copy of the original, and makes its own traces."""
        return OptimizedFunction, (self.original, self.settings)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _tracing_with.get() is self.settings:  # its caller's rewrite takes it in, and knows more
            return self.original(*args, **kwargs)
        return self._noting(super().__call__, args, kwargs)

    def get_concrete_function(self, /, *args: Any, **kwargs: Any) -> Any:
        """This is what `ClusterCoordinator.schedule` asks for, at each call."""
        trace = self._noting(super().get_concrete_function, args, kwargs)
        if tf.executing_eagerly() and trace.graph in self._unbound:
            self._unbound.discard(trace.graph)
            self.bind(trace)
        return trace

    def bind(self, trace: Any) -> None:
        if self.settings.bind_variables:
            with attempt(self.name, self.settings):
                bind_variables(trace)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        bound = self.original.__get__(instance, owner)
        if not isinstance(bound, tf_private.Function):  # the instance is an argument like any other
            return types.MethodType(self, instance)
        if instance not in self._methods:
            self._methods[instance] = OptimizedFunction(bound, self.settings)
        return self._methods[instance]

    def _noting(self, method: Any, args: Any, kwargs: Any) -> Any:
        """A trace sees stand-ins for the variables among its arguments, which have no device."""
        self._caller.given = args, kwargs
        try:
            return method(*args, **kwargs)
        except tf.errors.OpError as error:
            tell_peers_of_mismatch(error)
            raise
        finally:
            self._caller.given = None

    def _trace(self, args: Any, kwargs: Any) -> Any:
        if tf.executing_eagerly():  # under tf.config.run_functions_eagerly
            return self.original(*args, **kwargs)
        stand_ins = self._variables_among((args, kwargs))
        given = self._variables_among(getattr(self._caller, "given", None)) if stand_ins else []
        passed = {a.handle.ref(): b.handle for a, b in zip(stand_ins, given, strict=False)}
        graph = tf.compat.v1.get_default_graph()
        with _tracing_with.set(self.settings), tf_private.instance_keys_in_blocks(graph):
            result = self.original(*args, **kwargs)
        calls = [op for op in graph.get_operations() if op.type in ops.CALLS]
        if calls:
            self.reports.append(_rewrite_or_keep(self.name, calls[-1], passed, self.settings))
            log(self.name, self.reports[-1])
            if self.reports[-1].changed:
                self._unbound.add(graph)
        return result

    def _variables_among(self, call: Any) -> list[Any]:
        if call is None:
            return []
        bound = self._signature.bind_partial(*call[0], **call[1])
        bound.apply_defaults()
        found: list[Any] = []
        for leaf in tf.nest.flatten(dict(bound.arguments)):
            if isinstance(leaf, tf.Variable) or type(leaf).__name__ == "ShardedVariable":
                found += getattr(leaf, "variables", [leaf])
        return [variable for variable in found if not hasattr(variable, "values")]  # not mirrored


def _rewrite_or_keep(
    name: str, call: Any, passed: dict[Any, Any], settings: OptimizerConfig
) -> Report:
    with attempt(name, settings) as tried:
        return _rewrite(call, passed, settings)
    kept = left_whole(name, str(tried.fault))
    if settings.runs(_AGREED):
        alone = copy(settings)
        alone.pipeline = [_AGREED]
        with attempt(name, settings):
            if (report := _rewrite(call, passed, alone)).changed:
                logger.warning("%s still has %s applied, as its peers have", name, _AGREED)
                return report
    return kept


def _rewrite(call: Any, passed: dict[Any, Any], settings: OptimizerConfig) -> Report:
    library = Library(tf_private.functions_of(call.graph))
    known, name = set(library), call.get_attr("f").name
    settings, no_streams = for_function(settings, library)
    compiler = Compiler(library, settings, portable=True)
    if reason := library.why_whole(Node(call.node_def)) or _why_not_here():
        return left_whole(name, reason)
    captured = {inner.ref(): outer for outer, inner in call.graph.captures} | passed
    arguments = [_describe(tensor, captured.get(tensor.ref())) for tensor in call.inputs]
    new_name, report = compiler.function(name, arguments, _caller())
    report.passes += [no_streams] if no_streams.skipped else []
    if new_name != name:
        # A function is rewritten after those inside it, which is the order they are needed in.
        new = [function for key, function in library.items() if key not in known]
        tf_private.redirect_call(call, new_name, new)
    return report


def _caller() -> Device:
    """A mirrored worker runs its own traces. Any other trace may be scheduled on any worker."""
    server = tf_private.collective_server()
    return Device() if server is None else Device(server.job_name, None, server.task_index)


def _why_not_here() -> str | None:
    if tf_private.is_compiling():
        return "its caller is compiled by XLA"
    if tf_private.is_saving():
        return "it was traced for a SavedModel, which must stay differentiable"
    return None


def _describe(tensor: Any, source: Any) -> Argument:
    """`source` is the tensor outside the trace that `tensor` stands for, if that is known."""
    if tensor.dtype != tf.resource:
        return Argument(None if tensor.shape.rank is None else tuple(tensor.shape.as_list()))
    device = Device.parse("" if source is None else source.device)
    if device.job == "localhost":  # there is no cluster
        device = Device(type=device.type, number=device.number)
    if (held := tf_private.variable_behind(tensor)) is None:
        return Argument(device=str(device))
    return Argument(shape_from_proto(held.shape), str(device), held.dtype)
