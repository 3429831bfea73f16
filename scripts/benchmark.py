"""Runs the benchmark's cases beside stock TensorFlow, and prints or publishes their tables.

    python scripts/benchmark.py criteo 'mirrored-*'   # print these cases
    python scripts/benchmark.py --write               # run all, and update docs/benchmarks.md
    python scripts/benchmark.py --write 'rnn*'        # update only these rows
    python scripts/benchmark.py --list

Every case is verified before it is timed, and a wrong result fails the command. Run it on an idle
machine. The `hosts-` cases need root, and the `gpu-` cases a C++ compiler.
"""

import argparse
import logging
import os
import signal
import sys
import time
import warnings
from fnmatch import fnmatch

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from benchmarks import tables
from benchmarks.cases import CASES

from graphopt.cluster.local import start_launcher
from graphopt.errors import GraphOptError

BRIEF = ["timing.seconds=3", "timing.blocks=12", "timing.warmup_steps=4", "verify.steps=2"]


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", help="patterns of cases, and key=value settings")
    parser.add_argument("--write", action="store_true", help=f"update {tables.PAGE.name}")
    parser.add_argument("--list", action="store_true", help="show the cases and their settings")
    asked = parser.parse_intermixed_args()
    asked.settings = [word for word in asked.words if "=" in word]
    patterns = [word for word in asked.words if "=" not in word] or ["*"]
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in CASES):
            parser.error(f"no case matches {pattern!r}; see --list")
    asked.names = [name for name in CASES if any(fnmatch(name, each) for each in patterns)]
    if asked.write and not all(word.startswith("timing.") for word in asked.settings):
        parser.error("--write takes timing settings only: others would change what a row means")
    return asked


def run(names, settings):
    """Gives each case's name and figures, or its error."""
    start_launcher()
    from graphopt.experiment.runner import Runner

    with Runner() as runner:
        for name in names:
            case = CASES[name]
            try:
                yield name, case.measure(runner, [*BRIEF, *case.words, *settings])
            except GraphOptError as error:
                yield name, {"error": " ".join(str(error).split())}


def main():
    asked = parse()
    if asked.list:
        print("\n".join(f"{name:32}{' '.join(CASES[name].words)}" for name in asked.names))
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that namespaces are removed
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    results, start = {}, time.perf_counter()
    for name, figures in run(asked.names, asked.settings):
        results[name] = figures
        if asked.write:
            tables.publish({name: figures})
        row = tables.table(CASES[name].tables[0], {name: figures}).splitlines()[-1]
        print(f"{row} ({time.perf_counter() - start:.0f} s)", file=sys.stderr, flush=True)
        start = time.perf_counter()
    print("\n\n".join(filter(None, (tables.table(name, results) for name in tables.COLUMNS))))
    return int(any("error" in figures for figures in results.values()))


if __name__ == "__main__":
    sys.exit(main())
