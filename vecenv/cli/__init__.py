"""The `vecenv` command. Its interface is the command line; `main` is only the entry point."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from vecenv.cli import _bench, _check


class _Parser(argparse.ArgumentParser):
    """Reports a bad argument in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="vecenv", description="Many reinforcement-learning environments as one.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in (("bench", _bench), ("check", _check)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("env_id", metavar="ENV_ID", help="a Gymnasium id, or module:id")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    if "" not in sys.path:
        sys.path.append("")  # So that `module:id` finds the user's module, as `python -m` would.
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        print(f"vecenv {arguments.command}: {arguments.env_id!r}: {cause}", file=sys.stderr)
        return 1
