"""A small model for the command's tests, which can also make something go wrong as it is built."""

import signal
from pathlib import Path

import tensorflow as tf


def build(fault=None, variables=40):
    if fault == "error":
        raise ValueError("no [bold]model[/] today")
    if fault == "interrupt":
        signal.raise_signal(signal.SIGINT)
    if fault == "ruin_store":
        Path("mlflow.db").write_bytes(b"not a database" * 1000)
    v1 = tf.compat.v1
    total = v1.placeholder(tf.float32, [64], name="x")
    for index in range(variables):
        total += v1.get_variable(f"w{index}", [64])
    return v1.train.GradientDescentOptimizer(0.01).minimize(tf.reduce_sum(tf.sin(total)))
