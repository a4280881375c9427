"""Run a checkpoint's integer program on arrays, with NumPy alone."""

import argparse
import io
import json
from typing import Any

import numpy as np

from .._base import InvalidValue, atomic, trees
from ..integer import vectors
from ..quant.recording import recording
from ..reports import tables
from . import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a checkpoint that mq.save wrote")
    parser.add_argument("inputs", nargs="+", metavar="INPUT.npy", help="an array for each input, batch first")
    parser.add_argument("-o", "--output", required=True, metavar="OUT.npy", help="an .npz for several outputs")
    parser.add_argument("--codes", action="store_true", help="take and give integer codes in place of floats")
    parser.add_argument("--record", metavar="FILE.npz", help="also write each step's integers, as test vectors")


def run(args: argparse.Namespace) -> int:
    if not args.output.lower().endswith((".npy", ".npz")):
        raise InvalidValue(f"The output {args.output!r} would be a NumPy file. End it in .npy or .npz.")
    files.check_targets([args.output, args.record], [args.file, *args.inputs])
    loaded, inputs = files.open_model(args.file), files.read_arrays(args.inputs)
    from ..workflow.convert import convert  # importing this settles the backend

    with files.plain_warnings():
        model = convert(loaded)
    is_archive = args.output.lower().endswith(".npz")
    if len(model.outputs) > 1 and not is_archive:
        raise InvalidValue(
            f"This model has {len(model.outputs)} outputs, and {args.output!r} holds one. End it in .npz."
        )
    with recording(args.record is not None):
        results = trees.leaves(model.run(inputs) if args.codes else model(inputs))
    outputs: dict[str, Any] = {value.name: y for value, y in zip(model.outputs, results, strict=True)}
    buffer = io.BytesIO()
    if is_archive:
        np.savez(buffer, **outputs)
    else:
        np.save(buffer, results[0])
    record = {} if args.record is None else {atomic.as_path(args.record): vectors.as_npz(model)}
    atomic.write_all(record | {atomic.as_path(args.output): buffer.getvalue()})
    if args.json:
        print(json.dumps([{"name": name, "shape": y.shape, "dtype": y.dtype.name} for name, y in outputs.items()]))
    else:
        print(tables.as_text(["name", "shape", "dtype"], [[n, str(y.shape), y.dtype.name] for n, y in outputs.items()]))
    return 0
