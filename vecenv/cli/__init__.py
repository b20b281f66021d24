"""The `vecenv` command. Its interface is the command line; `main` is only the entry point."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from vecenv.cli import _bench, _check
from vecenv.cli._options import json_object
from vecenv.cli._target import BadTarget


class _Parser(argparse.ArgumentParser):
    """Reports a bad argument in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="vecenv", description="Many reinforcement-learning environments as one.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in (("bench", _bench), ("check", _check)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        add = command.add_argument
        add("env_id", metavar="ENV", help="a Gymnasium id, module:id or module:factory")
        add("--kwargs", type=json_object, default={}, metavar="JSON", help="keywords for each env")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        # As under `python -m`, the user's module is found here first. Workers inherit the path.
        sys.path.insert(0, os.getcwd())
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        kind = "" if isinstance(error, BadTarget) else f"{type(error).__name__}: "
        cause = " ".join(f"{kind}{error}".split())
        print(f"vecenv {arguments.command}: {arguments.env_id!r}: {cause}", file=sys.stderr)
        return 1
