"""Train one quantized model on each framework, open each checkpoint on the other backends, and export one."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .._base import FileError, InvalidValue, MissingPackage, atomic, checks, paths
from ..backend_api import Array, selection
from ..reports import tables
from ..targets.file_formats import FORMATS
from .demo_data import load_data
from .processes import JobFailed, run_job, status_line

# By default, enough epochs to see about this many samples.
_SAMPLES, _MOST_EPOCHS = 17_000, 50
_RELAY = "relay"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="PATH", help="Fashion-MNIST's IDX folder, or an .npz with x and y")
    parser.add_argument("--epochs", type=int, metavar="N", help="by default 12 for the digits, fewer for more data")
    parser.add_argument("--out", metavar="FOLDER", default="multiquant-demo", help="where the files go")


def run(args: argparse.Namespace) -> int:
    trainers = _trainers()
    (x, _), (_, y_test) = load_data(args.data)
    default = min(_MOST_EPOCHS, -(-_SAMPLES // len(x)))
    epochs = default if args.epochs is None else checks.whole(args.epochs, "--epochs")
    data = None if args.data is None else str(paths.as_folder(args.data).resolve())
    out = _made_folder(args.out)
    absent = [name for name in selection.FRAMEWORKS if not selection.is_installed(name)]
    absent += [name for name in (*FORMATS, "report") if not selection.has_extra(name)]
    with tempfile.TemporaryDirectory() as folder, status_line() as show:
        demo = _Demo(data, y_test, Path(folder), show)
        demo.train(trainers, epochs)
        for reader in filter(selection.is_installed, selection.BACKENDS):
            demo.open_on(reader)
        shipped = demo.ship(out)
    exports, page = shipped["exports"], shipped["page"]
    rows, failures = list(demo.rows.values()), demo.failures
    missing = {name: selection.install_hint(name) for name in absent}
    if args.json:
        report = {"data": args.data or "digits", "epochs": epochs, "runs": rows, **shipped, "missing": missing}
        print(json.dumps(report, indent=2))
    else:
        print(f"Test accuracy on {args.data or 'the UCI handwritten digits'}, after {epochs} epoch(s),")
        print("with 7-bit weights and 8-bit activations\n")
        print(_table(rows))
        if _RELAY in demo.rows:
            print(f"\nThe relay is one run, handed on by its checkpoint: {', then '.join(trainers)}.")
        if exports:
            print(f"\nThe last of these, exported and checked on each runtime:\n\n{_exports_table(exports)}")
        if page:
            print(f"\nSee what quantization did to it in {tables.printable(page)}")
        for name, hint in missing.items():
            print(f"\n{name} is not installed, so it was left out: {hint}.")
    for failure in failures:
        print(f"multiquant: {failure}", file=sys.stderr)
    return 1 if failures else 0


def _made_folder(path: str) -> Path:
    folder = paths.as_folder(path)
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise FileError(f"Cannot make the folder {path!r}: {error.strerror}. Give another with --out.") from None
    for suffix in ("safetensors", "html", "c", "h", *FORMATS):
        atomic.check_writable(folder / f"demo.{suffix}")
    return folder.resolve()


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


class _Demo:
    def __init__(self, data: str | None, labels: Array, folder: Path, show: Callable[[str], None]) -> None:
        self.rows: dict[str, dict[str, Any]] = {}
        self.failures: list[str] = []
        self._data, self._labels, self._folder, self._show = data, labels, folder, show
        self._classes: dict[str, Array] = {}

    def train(self, trainers: list[str], epochs: int) -> None:
        relay = str(self._folder / _RELAY) if 1 < len(trainers) <= epochs else None
        legs = []
        for index, name in enumerate(trainers):
            self._show(f"training on {name}")
            options = {
                "path": str(self._folder / name),
                "relay": relay,
                "relay_until": epochs * (index + 1) // len(trainers),
            }
            try:
                whole, *leg = run_job(name, "train", data=self._data, epochs=epochs, **options)
            except JobFailed as failure:
                self.failures.append(f"Training on {name} failed: {failure}")
                continue
            self._add(name, whole["seconds"], whole["classes"])
            legs += leg
        if len(legs) == len(trainers):
            self._add(_RELAY, sum(leg["seconds"] for leg in legs), legs[-1]["classes"])

    def _add(self, name: str, seconds: float, classes: list[int]) -> None:
        self._classes[name] = np.array(classes)
        accuracy = float(np.mean(self._labels == classes))
        self.rows[name] = {"backend": name, "seconds": round(seconds, 1), "accuracy": accuracy, "opened_on": {}}

    def open_on(self, reader: str) -> None:
        sources = [name for name in self.rows if name != reader]
        self._show(f"opening the checkpoints on {reader}")
        paths = [str(self._folder / name) for name in sources]
        try:
            results = list(run_job(reader, "classify", data=self._data, paths=paths)) if sources else []
        except JobFailed as failure:
            self.failures.append(f"Opening the checkpoints on {reader} failed: {failure}")
            return
        for name, found in zip(sources, results, strict=True):
            self.rows[name]["opened_on"][reader] = float(np.mean(self._labels == found))
            if changed := int(np.sum(self._classes[name] != found)):
                self.failures.append(f"On {reader}, {name}'s checkpoint changes {changed} of its predictions.")

    def ship(self, folder: Path) -> dict[str, Any]:
        """Export the last model that was trained, and write a page about it."""
        self._show("exporting")
        for name in list(self.rows)[-1:]:
            try:
                (shipped,) = run_job("numpy", "ship", data=self._data, path=str(self._folder / name), out=str(folder))
            except JobFailed as failure:
                self.failures.append(f"Exporting failed: {failure}")
                break
            self.failures += [
                f"{x['path']} agrees poorly with the model." for x in shipped["exports"] if not x["agrees"]
            ]
            return shipped
        return {"exports": [], "page": None}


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


def _exports_table(reports: list[dict[str, Any]]) -> str:
    header = ["file", "target", "run on", "bytes", "accuracy", "outputs identical to eval mode's"]
    cells = [
        [
            Path(x["path"]).name,
            x["target"],
            x["runtime"],
            f"{x['bytes']:,}",
            f"{x['accuracy']:.2%}",
            f"{x['identical']:.2%}",
        ]
        for x in reports
    ]
    return tables.as_text(header, cells, right=header[3:])
