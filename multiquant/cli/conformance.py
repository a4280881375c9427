"""Check values, gradients and state on each installed backend, eagerly and compiled."""

import argparse
import json
from typing import Any

from .._base import InvalidValue
from ..backend_api import selection
from ..reports import tables
from . import model_check
from .processes import JobFailed, run_job, side_by_side, status_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="FILE",
        help="check your own model: a checkpoint, or script.py:function for a function that returns (model, example)",
    )
    parser.add_argument("--backend", action="append", metavar="NAME", help="only this backend; may be repeated")
    parser.add_argument("--case", default="", metavar="TEXT", help="only the cases with this in their name")
    parser.add_argument("--eager", action="store_true", help="leave out the compilers, which take minutes")


def run(args: argparse.Namespace) -> int:
    selection.requested()  # a misspelt variable is a fault of the installation too
    backends = [selection.canonical(name, "--backend") for name in args.backend or ()]
    for name in backends:
        selection.require(name)
    installed = list(filter(selection.is_installed, selection.BACKENDS))
    absent = [] if backends else [name for name in selection.BACKENDS if name not in installed]
    if args.model is not None:
        if args.case:
            raise InvalidValue("--case picks built-in cases, and --model runs none of them. Leave one of the two out.")
        return model_check.run(args.model, list(dict.fromkeys(backends or installed)), absent, args.eager, args.json)

    with status_line() as show:

        def check(backend: str) -> list[dict[str, Any]]:
            found = []
            try:
                for result in run_job(backend, "conformance", pattern=args.case, eager_only=args.eager):
                    show(f"{backend}, {result['mode']}: {result['case']}")
                    found.append({"backend": backend, **result})
            except JobFailed as failure:
                found.append({"backend": backend, "case": "(its process)", "mode": "eager", "error": str(failure)})
            return found

        results = [
            item for found in side_by_side(check, dict.fromkeys(backends or installed)).values() for item in found
        ]
    if not results:
        raise InvalidValue(f"--case is {args.case!r}, which is in no case's name. Leave it out to see them all.")
    failures = [result for result in results if result["error"] is not None]
    if args.json:
        print(
            json.dumps({"passed": len(results) - len(failures), "failed": len(failures), "results": results}, indent=2)
        )
    else:
        print(_table(results))
        for failure in failures:
            print("\n{case} on {backend}, {mode}: {error}".format(**failure))
        print(
            f"\n{len(results) - len(failures)} passed, {len(failures)} failed"
            + f"; not installed: {', '.join(absent)}" * bool(absent)
        )
    return 1 if failures else 0


def _table(results: list[dict[str, Any]]) -> str:
    cells: dict[str, dict[str, str]] = {}
    columns: dict[str, None] = {}
    for result in results:
        column = result["backend"] if result["mode"] == "eager" else result["mode"]
        columns[column] = None
        cells.setdefault(result["case"], {})[column] = "ok" if result["error"] is None else "FAILED"
    return tables.as_text(
        ["case", *columns], [[case, *(row.get(name, "-") for name in columns)] for case, row in cells.items()]
    )
