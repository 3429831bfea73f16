"""Sets up `.venv` from `uv.lock`, then runs a command in it.

Any Python 3 starts it. uv then finds or downloads the one in `.python-version`, and replaces a
`.venv` that was made with another.

python3 scripts/bootstrap.py run.py     # the main job
python3 scripts/bootstrap.py pytest     # the tests
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV_HOME = ROOT / ".uv"  # a private copy of uv, for machines that have none


def find_uv():
    """The path of uv, which is installed first if need be."""
    private = UV_HOME / "bin" / "uv"
    if found := shutil.which("uv") or shutil.which(private):
        return found
    print(f"Installing uv into {UV_HOME}", file=sys.stderr)
    # Some distributions ship Python without pip, and others without venv.
    if succeeds(sys.executable, "-m", "venv", UV_HOME):
        succeeds(UV_HOME / "bin" / "python", "-m", "pip", "install", "--quiet", "uv")
    else:
        succeeds(sys.executable, "-m", "pip", "install", "--quiet", "-U", "-t", UV_HOME, "uv")
    if not private.exists():
        sys.exit("error: could not install uv; install it (https://docs.astral.sh/uv/) and retry")
    return private


def succeeds(*command):
    return subprocess.run(command).returncode == 0


def main():
    uv = find_uv()
    # uv installs no bytecode, so without a cache every task would compile TensorFlow anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    command = sys.argv[1:] or [ROOT / "run.py"]
    os.execv(uv, [uv, "run", "--frozen", "--project", ROOT, *command])


if __name__ == "__main__":
    main()
