"""Show what a checkpoint or a float ONNX file holds, and whether it converts to integers."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from .._base import InvalidValue, as_path
from ..backend_api import selection
from ..frontends.files import is_onnx, read_onnx
from ..integer.model import IntegerModel
from ..ir import checkpoint
from ..ir.model import Model
from ..passes.resolve import resolve
from ..reports import tables
from ..reports.rows import graph_rows
from ..reports.summary import Summary
from ..targets.programs import own_program
from . import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a checkpoint that mq.save wrote, or a float .onnx file")


def run(args: argparse.Namespace) -> int:
    path = as_path(args.file)
    saved = _from_onnx(path) if is_onnx(path) else checkpoint.read(path)
    report: dict[str, Any] = {
        "config": saved.config,
        "target": saved.graph and saved.graph.target,
        "specs": saved.specs,
        "arrays": {name: {"shape": x.shape, "dtype": x.dtype.name} for name, x in saved.state.items()},
        "nodes": None,
    }
    if saved.graph is not None:
        model = Model(saved.graph, saved.state, config=saved.config)
        report |= {"nodes": graph_rows(model, quantized=saved.config is not None)} | _integers(model)
    if is_onnx(path):
        report["problem"] = "This is a float model. Give it to multiquant quantize."
    print(json.dumps(report, indent=2) if args.json else _as_text(report))
    return 0


def _from_onnx(path: Path) -> checkpoint.Checkpoint:
    selection.prefer("numpy")
    with files.plain_warnings():
        model = read_onnx(path, None)
    return checkpoint.Checkpoint(model.values, {}, model.graph)


def _integers(saved: Model) -> dict[str, Any]:
    try:
        model = IntegerModel(saved.graph, own_program(resolve(saved)))
    except InvalidValue as error:
        return {"problem": str(error)}
    inputs, outputs = (list(map(dataclasses.asdict, values)) for values in (model.inputs, model.outputs))
    return {"problem": None, "steps": len(model.steps), "inputs": inputs, "outputs": outputs}


def _as_text(report: dict[str, Any]) -> str:
    if report["nodes"] is None:
        rows = [[name, x["dtype"], str(x["shape"])] for name, x in report["arrays"].items()]
        return f"{tables.as_text(['name', 'dtype', 'shape'], rows)}\n\nIt has no graph, so it loads only with into=."
    if report["problem"] is not None:
        return "\n".join(
            [str(Summary(report["nodes"], report["target"])), *map(tables.printable, report["problem"].split("\n"))]
        )
    rows = [
        [x["name"], str(x["shape"]), x["dtype"], f"{x['scale']:.9g}" if x["scale"] else "", str(x["zero_point"])]
        for x in report["inputs"] + report["outputs"]
    ]
    ports = tables.as_text(["name", "shape", "dtype", "scale", "zero point"], rows, ["scale", "zero point"])
    return f"{Summary(report['nodes'], report['target'])}\nIt converts to {report['steps']} integer step(s).\n\n{ports}"
