import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name):
    """The last figure of each of the first two lines is a loss."""
    done = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return *(float(line.split()[-1]) for line in done.stdout.splitlines()[:2]), done


def test_parameter_server():
    stock, optimized, done = run("parameter_server.py")
    assert optimized < stock < 0.69  # it goes on learning
    assert "fuse_transfers" in done.stdout


def test_keras_fit():
    stock, optimized, done = run("keras_fit.py")
    assert optimized == pytest.approx(stock, abs=0.002) and stock < 0.69
    assert "fuse_collectives" in done.stderr


def test_monitored_session():
    stock, optimized, done = run("monitored_session.py")
    assert optimized == pytest.approx(stock, abs=0.002) and stock < 0.69
    assert "fuse_transfers" in done.stdout


def test_mirrored_workers():
    stock, optimized, done = run("mirrored_workers.py")
    assert optimized < stock < 0.693  # it goes on learning
    assert "fuse_collectives: 1" in done.stdout


def test_compare():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "compare.py"], text=True)
    assert "95% interval" in printed and "rewritten by" in printed and "Verified" in printed
    assert printed.endswith("has counted: 0\n")
