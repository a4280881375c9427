"""Train one 8-bit model on each framework, and open each checkpoint on the other backends."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .. import checks, selection
from ..contract import Array
from ..errors import InvalidValue, MissingPackage
from ..reports import tables
from .demo_data import load_data
from .processes import JobFailed, run_job, status_line

# By default, enough epochs to see about this many samples.
_SAMPLES, _MOST_EPOCHS = 17_000, 50
# Float sums differ between backends, which may tip a prediction that was nearly tied.
_LEAST_AGREEMENT = 0.99


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="PATH", help="Fashion-MNIST's IDX folder, or an .npz with x and y")
    parser.add_argument("--epochs", type=int, metavar="N", help="by default 12 for the digits, fewer for more data")


def run(args: argparse.Namespace) -> int:
    trainers = _trainers()
    (x, _), (_, y_test) = load_data(args.data)
    default = min(_MOST_EPOCHS, -(-_SAMPLES // len(x)))
    epochs = default if args.epochs is None else checks.whole(args.epochs, "--epochs")
    data = None if args.data is None else str(Path(args.data).resolve())
    with tempfile.TemporaryDirectory() as folder, status_line() as show:
        rows, failures = _train_and_open(trainers, data, epochs, y_test, Path(folder), show)
    missing = {name: selection.install_hint(name) for name in selection.FRAMEWORKS if not selection.is_installed(name)}
    if args.json:
        print(json.dumps({"data": args.data or "digits", "epochs": epochs, "runs": rows, "missing": missing}, indent=2))
    else:
        print(f"8-bit test accuracy on {args.data or 'the UCI handwritten digits'}, after {epochs} epoch(s)\n")
        print(_table(rows))
        for name, hint in missing.items():
            print(f"\n{name} is not installed, so it was left out: {hint}.")
    for failure in failures:
        print(f"multiquant: {failure}", file=sys.stderr)
    return 1 if failures else 0


def _trainers() -> list[str]:
    named = selection.requested()
    if named == "numpy":
        raise InvalidValue("The numpy backend cannot train. Unset MULTIQUANT_BACKEND, or name a framework.")
    if named is not None:
        selection.require(named)
        return [named]
    if installed := list(filter(selection.is_installed, selection.FRAMEWORKS)):
        return installed
    raise MissingPackage(f"The demo needs a framework to train on: {selection.install_hint('torch')}.")


def _train_and_open(
    trainers: list[str], data: str | None, epochs: int, labels: Array, folder: Path, show: Callable[[str], None]
) -> tuple[list[dict[str, Any]], list[str]]:
    rows: dict[str, dict[str, Any]] = {}
    classes: dict[str, Array] = {}
    failures = []
    for name in trainers:
        show(f"training on {name}")
        try:
            (result,) = run_job(name, "train", data=data, epochs=epochs, path=str(folder / name))
        except JobFailed as failure:
            failures.append(f"Training on {name} failed: {failure}")
            continue
        classes[name] = np.array(result["classes"])
        rows[name] = {
            "backend": name,
            "seconds": round(result["seconds"], 1),
            "bytes": (folder / name).stat().st_size,
            "accuracy": float(np.mean(classes[name] == labels)),
            "opened_on": {},
        }
    for reader in filter(selection.is_installed, selection.BACKENDS):
        sources = [name for name in rows if name != reader]
        show(f"opening the checkpoints on {reader}")
        try:
            results = (
                list(run_job(reader, "classify", data=data, paths=[str(folder / n) for n in sources]))
                if sources
                else []
            )
        except JobFailed as failure:
            failures.append(f"Opening the checkpoints on {reader} failed: {failure}")
            continue
        for name, found in zip(sources, results, strict=True):
            rows[name]["opened_on"][reader] = float(np.mean(labels == found))
            if (agreement := np.mean(classes[name] == found)) < _LEAST_AGREEMENT:
                failures.append(f"On {reader}, {name}'s checkpoint keeps only {agreement:.1%} of its predictions.")
    return list(rows.values()), failures


def _table(rows: list[dict[str, Any]]) -> str:
    readers = [name for name in selection.BACKENDS if any(name in row["opened_on"] for row in rows)]
    header = ["trained on", "seconds", "accuracy", *(f"on {name}" for name in readers)]
    cells = [
        [
            row["backend"],
            f"{row['seconds']:.1f}",
            f"{row['accuracy']:.2%}",
            *(f"{row['opened_on'][name]:.2%}" if name in row["opened_on"] else "-" for name in readers),
        ]
        for row in rows
    ]
    return tables.as_text(header, cells, right=header[1:])
