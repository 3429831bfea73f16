"""What TensorFlow's op registry says of an op type, and the kinds of op that passes tell apart."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf

from graphopt.errors import ConfigError

ENTER = frozenset({"Enter", "RefEnter"})
EXIT = frozenset({"Exit", "RefExit"})
MERGE = frozenset({"Merge", "RefMerge"})
SWITCH = frozenset({"Switch", "RefSwitch", "_SwitchN"})
NEXT_ITERATION = frozenset({"NextIteration", "RefNextIteration"})
CONTROL_FLOW = ENTER | EXIT | MERGE | SWITCH | NEXT_ITERATION | {"LoopCond", "ControlTrigger"}
LOOPS = frozenset({"While", "StatelessWhile"})
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
FUNCTIONAL = CALLS | LOOPS | BRANCHES
PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"})
VIEWS = frozenset({"Identity", "Reshape", "Squeeze", "ExpandDims"})  # share their input's buffer
REF_VARIABLES = frozenset({"Variable", "VariableV2"})
VARIABLES = REF_VARIABLES | {"VarHandleOp"}

# Stateful to TensorFlow, yet running one needlessly leaves no trace: it reads, checks, makes a
# handle, or works on scratch state that ends with the step.
_TRACELESS = re.compile(
    r"Variable(V2)?|VarHandleOp|ReadVariableOp|ResourceGather(Nd)?|VariableShape|Assert"
    r"|VarIsInitializedOp|IsVariableInitialized|Ref(Identity|Enter|Exit|Merge|Switch|NextIteration)"
    r"|(Mutable(Dense)?)?HashTable(OfTensors)?(V2)?|LookupTable(Find|Size|Export)(V2)?"
    r"|Stack(Push|Pop)?(V2)?|TensorArray.*|Iterator(V2)?|GuaranteeConst"
)
# May wait for another step or another worker, or hide an op that does.
_BLOCKING = re.compile(
    r"Queue|Barrier|[Ss]tage|Mutex|Collective|Accumulator|PyFunc|Call|If|Case|While"
)
# Their only state is a random generator's.
_SAMPLER = re.compile(
    r"Random(Uniform(Int)?|StandardNormal|Gamma|PoissonV2|Shuffle)|TruncatedNormal|Multinomial"
    r"|(Uniform|LogUniform|FixedUnigram)CandidateSampler"
)
_LOWER = "_lower_using_switch_merge"
SEEDS = ("seed", "seed2")


@functools.cache
def _registry() -> Any:
    return tf.Graph()


@functools.cache
def _registered(op: str) -> Any:
    return _registry().op_def_for_type(op)


def op_def(op: str) -> Any:
    """The OpDef, or None if no such op is registered (it may name a library function)."""
    try:
        return _registered(op)
    except RuntimeError, tf.errors.NotFoundError:
        return None


def load_libraries(paths: Iterable[str]) -> None:
    """Registers the custom ops of these shared libraries in this process."""
    for path in paths:
        try:
            tf.load_op_library(str(Path(path).expanduser().absolute()))
        except tf.errors.OpError as error:
            raise ConfigError(f"cluster.op_libraries: {error.message}") from None
        for answers in (is_pure, has_effect, takes_seeds, may_block):
            answers.cache_clear()


@functools.cache
def is_pure(op: str) -> bool:
    """Its outputs depend on its inputs alone, so it can be moved, copied or dropped."""
    known = op_def(op)
    return not (
        known is None
        or known.is_stateful
        or op in CONTROL_FLOW
        or op in PLACEHOLDERS
        or any(arg.is_ref for arg in known.input_arg)
    )


@functools.cache
def has_effect(op: str) -> bool:
    """Running it once more can be noticed: it writes, consumes, prints or draws random numbers."""
    known = op_def(op)
    if known is None:
        return True
    touches_state = known.is_stateful or any(arg.is_ref for arg in known.input_arg)
    return touches_state and not _TRACELESS.fullmatch(op)


@functools.cache
def takes_seeds(op: str) -> bool:
    """By the op's definition, since a graph may leave out attributes that have their default."""
    known = op_def(op)
    return known is not None and {attr.name for attr in known.attr} >= {*SEEDS}


def is_sampler(op: str) -> bool:
    return bool(_SAMPLER.fullmatch(op))


def is_unseeded(proto: Any) -> bool:
    return takes_seeds(proto.op) and not any(proto.attr[k].i for k in SEEDS if k in proto.attr)


def leaves_trace(proto: Any) -> bool:
    """Like `has_effect`, but nobody can tell that an unseeded sampler drew once more."""
    return has_effect(proto.op) and not (is_sampler(proto.op) and is_unseeded(proto))


@functools.cache
def may_block(op: str) -> bool:
    return has_effect(op) and (op_def(op) is None or bool(_BLOCKING.search(op)))


def attr_default(op: str, name: str) -> Any:
    """The AttrValue that a node has when it leaves the attribute out, or None."""
    attrs = known.attr if (known := op_def(op)) else ()
    return next((a.default_value for a in attrs if a.name == name and a.default_value), None)


def is_lowered(proto: Any) -> bool:
    """Whether a session replaces this branch or loop by the nodes of its functions."""
    return _LOWER in proto.attr and proto.attr[_LOWER].b
