"""Write a checkpoint as ONNX, TFLite or C, and check the file on its runtime."""

import argparse
import dataclasses
import json
import re
from typing import Any

from .._base import InvalidValue
from ..reports import tables
from ..targets.catalog import TARGETS
from ..targets.interface import IO_TYPES
from . import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a checkpoint that mq.save wrote")
    parser.add_argument("out", metavar="OUT", help="a name that ends in .onnx, .tflite or .c")
    add_options(parser, checked="random ones", target="the model's own")


def add_options(parser: argparse.ArgumentParser, checked: str, target: str) -> None:
    """The arguments say what the defaults are."""
    parser.add_argument(
        "--check", action="extend", nargs="+", metavar="INPUT.npy", help=f"an array for each input; else {checked}"
    )
    parser.add_argument("--io", choices=IO_TYPES, default="float", help="the dtype of inputs and outputs, except in C")
    parser.add_argument("--target", metavar="NAME", help=f"one of {', '.join(TARGETS)}; else {target}")
    parser.add_argument(
        "--name", action="append", metavar="OLD=NEW", help="renames an input or output, as in input=mfcc"
    )
    parser.add_argument("--layout", choices=["channels_last"], help="for the file of a channels-first model")
    parser.add_argument(
        "--shape", action="append", metavar="NAME=SIZES", help="as in input=1,None,None,3, where None is a free size"
    )


def options_of(args: argparse.Namespace) -> dict[str, Any]:
    shapes, names = dict(map(_shape, args.shape or [])), dict(map(_name, args.name or []))
    return {"io": args.io, "shapes": shapes, "target": args.target, "names": names, "layout": args.layout}


def run(args: argparse.Namespace) -> int:
    options = options_of(args)
    files.check_targets([args.out], [args.file, *(args.check or [])])
    model, check = files.open_model(args.file), args.check and files.read_arrays(args.check)
    from ..workflow.export import export  # importing this settles the backend

    with files.plain_warnings():
        report = export(model, args.out, check=check, **options)
    lines = map(tables.printable, [str(dataclasses.replace(report, notes=[])), *(f"- {x}" for x in report.notes)])
    print(json.dumps(dataclasses.asdict(report), indent=2) if args.json else "\n".join(lines))
    return 0 if report.agrees or not report.samples else 1


def _name(text: str) -> tuple[str, str]:
    old, sign, new = text.partition("=")
    if not sign:
        raise InvalidValue(f"--name is {text!r}. Write it as in input=mfcc.")
    return old.strip(), new.strip()


def _shape(text: str) -> tuple[str, tuple[int | None, ...]]:
    name, _, sizes = text.partition("=")
    items = [item.strip().lower() for item in sizes.strip("() ").split(",")]
    if not all(re.fullmatch(r"none|[0-9]{1,9}", item) for item in items):
        raise InvalidValue(f"--shape is {text!r}. Write it as in input=1,None,None,3.")
    return name.strip(), tuple(None if item == "none" else int(item) for item in items)
