"""Runs the GPU tests and benchmarks on this machine's GPU, and writes their table.

    python scripts/on_gpu.py [gpu_results.md]

Every case is verified before it is timed. Run it on an idle machine.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.cases import CASES
from benchmarks.measures import timed
from benchmarks.tables import SPEED, both

from graphopt.cluster.local import start_launcher
from graphopt.errors import GraphOptError

ROOT = Path(__file__).resolve().parents[1]
STREAMS = "workload=towers", "passes.assign_streams.num_streams=2"
RUNS = {name: case.words for name, case in CASES.items() if "gpu" in case.tables} | {
    f"streams-{policy}": (*STREAMS, f"passes.assign_streams.policy={policy}")
    for policy in ("marked", "embedding", "auto")
}
COLUMNS = SPEED | {"GPU copies, estimated": both("estimated_gpu_copies")}


def gpu_name():
    """Asked in another process, since this one must leave the GPU's memory to the workers."""
    code = (
        "import tensorflow as tf\n"
        "for gpu in tf.config.list_physical_devices('GPU')[:1]:\n"
        "    print(tf.config.experimental.get_device_details(gpu).get('device_name', gpu.name))"
    )
    asked = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    return asked.stdout.strip()


def measure(runs):
    """The table's lines, and whether every run was verified."""
    start_launcher()
    from graphopt.experiment.runner import Runner

    rows, failures = [["Case", *COLUMNS], ["---", *["---:"] * len(COLUMNS)]], []
    with Runner() as runner:
        for name, words in runs.items():
            print(name, file=sys.stderr, flush=True)
            try:
                figures = timed(runner, [*words, "cluster.gpus=1"])
                rows.append([f"`{name}`", *(form.format_map(figures) for form in COLUMNS.values())])
            except GraphOptError as error:
                failures += ["", f"`{name}` failed: {' '.join(str(error).split())}"]
    return [*(f"| {' | '.join(row)} |" for row in rows), *failures], not failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", nargs="?", type=Path, default=Path("gpu_results.md"))
    output = parser.parse_args().output
    if output.is_dir() or not output.parent.is_dir():
        parser.error(f"cannot write {output}")
    if not (gpu := gpu_name()):
        parser.error("TensorFlow sees no GPU here; is graphopt[and-cuda] installed?")
    tested = subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu"], cwd=ROOT).returncode == 0
    lines, verified = measure(RUNS)
    heading = f"On one {gpu}, with two ps tasks. The GPU tests {'passed' if tested else 'FAILED'}."
    output.write_text("\n".join([heading, "", *lines, ""]))
    print(output.read_text())
    return int(not (tested and verified))


if __name__ == "__main__":
    sys.exit(main())
