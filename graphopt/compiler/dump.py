"""Writes a graph after each pass, as event files that TensorBoard opens."""

import itertools
import re
import time
from pathlib import Path

import tensorflow as tf
from tensorflow.core.util.event_pb2 import Event

from graphopt.errors import OutputError
from graphopt.graph.graph import Graph


class Dump:
    """`<root>/<number>_<graph>/<number>_<pass>/` is one run of TensorBoard's."""

    def __init__(self, root: str, graph: Graph) -> None:
        self._graph, self._numbers = graph, itertools.count()
        label = re.sub(r"\W+", "_", graph.name, flags=re.ASCII).strip("_")[:80]
        try:
            Path(root).expanduser().mkdir(parents=True, exist_ok=True)
            self._folder = _new_folder(Path(root).expanduser(), label)
        except OSError as error:
            raise OutputError(f"dump: cannot write in {root}: {error.strerror}") from None

    def write(self, stage: str) -> None:
        folder = self._folder / f"{next(self._numbers):02}_{stage}"
        graph_def = self._graph.to_graph_def().SerializeToString()
        event = Event(wall_time=time.time(), graph_def=graph_def)
        try:
            tf.io.gfile.makedirs(str(folder))
            with tf.io.TFRecordWriter(str(folder / "events.out.tfevents.graph")) as file:
                file.write(event.SerializeToString())
        except tf.errors.OpError as error:
            raise OutputError(f"dump: {error.message}") from None


def _new_folder(root: Path, label: str) -> Path:
    """Other traces, workers and points of a sweep may be writing beside it."""
    number = sum(1 for _ in root.iterdir())
    while True:
        try:
            (folder := root / f"{number:03}_{label}").mkdir()
            return folder
        except FileExistsError:
            number += 1
