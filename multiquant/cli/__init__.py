"""The `multiquant` command. Exit status: 0; 1 for a failed check; 2 for bad input."""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__
from .._base import Error
from . import conformance, demo, export, info, inspect, quantize, run


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="multiquant", description="Quantization-aware training on PyTorch, TensorFlow and MindSpore."
    )
    parser.add_argument("--version", action="version", version=f"multiquant {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (demo, info, conformance, quantize, inspect, run, export):
        about = module.__doc__ or ""
        command = commands.add_parser(module.__name__.rpartition(".")[2], help=about, description=about)
        command.add_argument("--json", action="store_true", help="print JSON in place of the table")
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        return args.run(args)
    except Error as error:
        print(f"multiquant: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `multiquant info | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
