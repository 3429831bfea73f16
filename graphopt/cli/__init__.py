"""The `graphopt` command. Heavy imports wait until needed, so help and mistakes answer at once."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

from graphopt.errors import ConfigError, GraphOptError


def main() -> NoReturn:
    # A scheduler's SIGTERM or a lost terminal frees the cluster and closes the runs, like Ctrl-C.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    sys.exit(run_command(sys.argv[1:]))


def run_command(argv: Sequence[str]) -> int:
    """Runs the command with these arguments and returns its exit status."""
    try:
        _dispatch(_Parser().parse_intermixed_args(argv))
    except GraphOptError as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        from graphopt.config.schema import redact

        print(f"error: {redact(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0


class _Parser(argparse.ArgumentParser):
    """The flags of a Hydra application that make sense here."""

    def __init__(self) -> None:
        super().__init__(add_help=False)
        self.add_argument("words", nargs="*")
        self.add_argument("-h", "--help", action="store_true")
        self.add_argument("--version", action="store_true")
        self.add_argument("-m", "--multirun", action="store_true")
        self.add_argument("-c", "--cfg", nargs="?", const="job", choices=["job", "hydra", "all"])
        self.add_argument("-p", "--package")
        self.add_argument("--resolve", action="store_true")
        self.add_argument("-cd", "--config-dir")

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see --help")


def _dispatch(args: argparse.Namespace) -> None:
    if args.version:
        print(f"graphopt {metadata.version('graphopt')}")
        return
    if args.help:
        from graphopt.cli.help import help_text

        print(help_text())
        return
    if not args.cfg and (args.package or args.resolve):
        raise ConfigError("--package and --resolve go with --cfg")

    from hydra.types import RunMode

    from graphopt.config.composer import CONFIG_NAME, Composer, hydra_errors, refuse_sweeps
    from graphopt.config.run import to_run_config

    composer = Composer(args.words, args.config_dir)
    composed = composer.compose(sweep=True)
    if args.cfg:
        to_run_config(composer.compose())
        with hydra_errors():
            composer.hydra.show_cfg(
                CONFIG_NAME, composer.words, args.cfg, args.package, args.resolve
            )
    elif args.multirun or composed.hydra.mode == RunMode.MULTIRUN:
        from graphopt.cli.space import Space

        space = Space.of(composer, composed)
        config = space.check(composer)
        from graphopt.cli.sweep import run_sweep

        run_sweep(composer, composed, space, config)
    else:
        refuse_sweeps(composer.words)
        config = to_run_config(composed)
        from graphopt.cli.single import run_single

        run_single(composer, config)
