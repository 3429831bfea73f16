"""Writes graphopt/graph/op_history.txt from the wheels of past TensorFlow releases.

    pip download --no-deps --python-version 3.11 --platform manylinux2014_x86_64 \
        -d wheels tensorflow-cpu==2.15.1    # and so on, for each release in the file's heading
    python scripts/op_history.py wheels/*.whl

The wheels are only read, so they need not suit this Python.
"""

import re
import sys
from pathlib import Path
from zipfile import ZipFile

from graphopt.graph import ops
from graphopt.graph.history import HISTORY


def read(wheel):
    """Its graph version, its name, and for each op the words of its generated Python wrappers."""
    words = {}
    with ZipFile(wheel) as files:
        header = next(n for n in files.namelist() if n.endswith("/core/public/version.h"))
        version = re.search(rb"#define TF_GRAPH_DEF_VERSION (\d+)", files.read(header))
        for name in files.namelist():
            if re.search(r"/python/(ops|training)/gen_\w+\.py$", name):
                code = re.sub(r'(?s)""".*?"""', "", files.read(name).decode())
                for function in code.split("\ndef "):
                    if op := re.search(r'(?:_apply_op_helper\(\s*|\.execute\(b)"(\w+)"', function):
                        words.setdefault(op[1], set()).update(re.findall(r'"(\w+)"', function))
    return int(version[1]), Path(wheel).name.split("-")[1], words


def main(wheels):
    releases, since = sorted(map(read, wheels)), {}
    for version, _, words in releases:
        for op in filter(ops.op_def, words):
            known = since.setdefault(op, {op: version})
            for attr in ops.op_def(op).attr:
                if attr.HasField("default_value") and attr.name in words[op]:
                    known.setdefault(attr.name, version)
    lines = [
        "# Made by scripts/op_history.py. Each op, and each of its attributes that has a default,",
        "# with the graph version of the first of these TensorFlow releases to have it:",
        "# " + " ".join(f"{name}={version}" for version, name, _ in releases),
        *(" ".join(f"{name}={v}" for name, v in since[op].items()) for op in sorted(since)),
    ]
    HISTORY.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
