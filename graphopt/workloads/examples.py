"""Made-up `tf.train.Example`s, with every feature that a graph's parser asks for."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

_CARRIERS = {"Identity", "Reshape", "Squeeze", "ExpandDims", "Pack", "PlaceholderWithDefault"}
_PARSERS = {"ParseExample", "ParseExampleV2", "ParseSingleExample"}


class Feature(NamedTuple):
    key: bytes
    dtype: Any
    length: int | None  # unless it varies


def features_parsed_from(tensor: Any) -> list[Feature]:
    found = []
    for op in tensor.consumers():
        if op.type in _PARSERS and op.inputs[0] is tensor:
            found += _features(op)
        elif op.type in _CARRIERS:
            found += features_parsed_from(op.outputs[0])
    return found


def _features(parser: Any) -> list[Feature]:
    attr = parser.get_attr
    dense_types, varied_types = attr("Tdense"), attr("sparse_types")
    if parser.type == "ParseSingleExample":
        sparse, dense = attr("sparse_keys"), attr("dense_keys")
    elif parser.type == "ParseExample":  # TensorFlow 1 takes each key as an input of its own
        count = len(varied_types)
        keys = [_keys(key)[0] for key in parser.inputs[2 : 2 + count + len(dense_types)]]
        sparse, dense = keys[:count], keys[count:]
    else:
        sparse, dense, ragged = map(_keys, parser.inputs[2:5])
        sparse, varied_types = sparse + ragged, [*varied_types, *attr("ragged_value_types")]
    counts = [math.prod(dim or 1 for dim in tf.TensorShape(s)) for s in attr("dense_shapes")]
    varied = (Feature(*each, None) for each in zip(sparse, varied_types, strict=False))
    return [*map(Feature, dense, dense_types, counts, strict=False), *varied]


def _keys(tensor: Any) -> list[bytes]:
    value = tf.get_static_value(tensor)
    return [b""] if value is None else list(np.ravel(np.array(value, object)))


def example(
    features: list[Feature], rng: np.random.Generator, tokens: Callable[[int], Any], longest: int
) -> bytes:
    """Serialised. Features of varying length get up to `longest` values."""
    made = tf.train.Example()
    varied = int(rng.integers(1, longest + 1))  # one for all, since some are others' weights
    counts = [count or varied for _, _, count in features]
    for (key, dtype, _), count in zip(features, counts, strict=True):
        feature = made.features.feature[key.decode(errors="replace")]
        if dtype == tf.string:
            feature.bytes_list.value[:] = list(tokens(count))
        elif dtype == tf.int64:
            feature.int64_list.value[:] = rng.integers(0, 2, count).tolist()
        else:
            feature.float_list.value[:] = rng.random(count).tolist()
    return bytes(made.SerializeToString(deterministic=True))
