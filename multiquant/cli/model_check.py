"""`multiquant conformance --model`: one process for each backend, and one table of what they found."""

import dataclasses
import json
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from .._base import Error, InvalidValue, MissingFile
from ..conformance.model_check.differences import BOUNDS
from ..conformance.model_check.source import Source, parse
from ..reports import tables
from . import files
from .processes import JobFailed, run_job, side_by_side, status_line

Row = dict[str, Any]


def run(text: str, backends: Sequence[str], absent: Sequence[str], eager_only: bool, as_json: bool) -> int:
    source = parse(text)
    if source.function is None:
        _check_checkpoint(source.path)
    with tempfile.TemporaryDirectory() as folder, status_line() as show:
        check = _Check(source, folder, show)
        rows = check.run(backends, eager_only)
    failed = sum(not _has_passed(row) for row in rows)
    if as_json:
        counts = {"passed": len(rows) - failed, "failed": failed}
        print(json.dumps({"reference": check.reference, **counts, "results": rows, "notes": check.notes}, indent=2))
    else:
        paragraphs = [*_findings(rows, check.reference), *check.notes]
        total = f"{len(rows) - failed} passed, {failed} failed" + f"; not installed: {', '.join(absent)}" * bool(absent)
        print("\n\n".join([_table(rows, check.reference), *map(tables.printable, paragraphs), total]))
    return 1 if failed else 0


def _check_checkpoint(path: str) -> None:
    try:
        files.open_model(path)
    except MissingFile:
        raise
    except Error as error:
        other = "--model also takes script.py:function, for a function that returns (model, example)."
        raise InvalidValue(f"{error} {other}") from None


class _Check:
    def __init__(self, source: Source, folder: str, show: Callable[[str], None]) -> None:
        self.reference: str | None = None
        self.notes: list[str] = []
        self._source, self._folder, self._show = source, folder, show

    def run(self, backends: Sequence[str], eager_only: bool) -> list[Row]:
        # NumPy has no gradients, and a native model can be built only on its own framework.
        backends = sorted(backends, key=lambda name: (name == "numpy", name not in self._source.imports))
        attempts = self._record(backends)
        if self.reference is None:
            return [_failed(name, "eager", attempt["error"]) for name, attempt in attempts.items()]
        recorded = attempts[self.reference]
        if recorded["is_native"]:
            self.notes.append(
                f"The model is a native one. It was traced on {self.reference}, and its graph was checked."
            )
        if not recorded["is_finite"]:
            self.notes.append("Some outputs are NaN, so less was checked. Use a function that returns real samples.")

        def replay(backend: str) -> list[Row]:
            is_reference = backend == self.reference
            if is_reference and (eager_only or backend == "numpy"):
                return []
            return self._replay(
                backend, is_native=recorded["is_native"], eager=not is_reference, compiled=not eager_only
            )

        backends = sorted(backends, key=lambda name: name != self.reference)
        rows = [{"backend": self.reference, **recorded["row"]}]
        rows += [row for found in side_by_side(replay, backends).values() for row in found]
        if len(rows) == 1:
            self.notes.append("Only one backend ran, so it was compared with nothing but itself.")
        return rows

    def _record(self, backends: Sequence[str]) -> dict[str, Row]:
        """Try the backends until one has recorded the model. If all refuse it, the file is at fault."""
        attempts: dict[str, Row] = {}
        for backend in backends:
            attempts[backend] = attempt = self._attempt(backend)
            if attempt["error"] is None:
                self.reference = backend
                return attempts
            # NumPy starts at once. If it fails in the same way, the other frameworks are not worth waiting for.
            is_first_failure = len(attempts) == 1 and len(backends) > 2 and attempt["is_bad_input"]
            if attempt["is_final"] or (is_first_failure and self._attempt("numpy")["error"] == attempt["error"]):
                break
        if all(attempt["is_bad_input"] for attempt in attempts.values()):
            backend = next((name for name in attempts if attempts[name]["is_final"]), backends[0])
            start = "" if attempts[backend]["is_final"] else f"{self._source} fails on {backend}: "
            raise InvalidValue(tables.printable(start + attempts[backend]["error"]))
        return attempts

    def _attempt(self, backend: str) -> Row:
        self._show(f"{backend}: recording the reference")
        crash = {"error": "its process ended early", "is_bad_input": False, "is_final": False}
        try:
            source = dataclasses.asdict(self._source)
            messages = list(run_job(backend, "record_model", source=source, folder=self._folder))
        except JobFailed as failure:
            return crash | {"error": str(failure)}
        return messages[0] if messages else crash

    def _replay(self, backend: str, **options: bool) -> list[Row]:
        rows, modes, problem = [], ["eager" if options["eager"] else "compiled"], "its process ended early"
        try:
            source = dataclasses.asdict(self._source)
            for message in run_job(backend, "replay_model", source=source, folder=self._folder, **options):
                modes = message.get("modes", modes)
                if "note" in message:
                    self.notes.append(message["note"])
                if "row" in message:
                    rows.append({"backend": backend, **message["row"]})
                if len(rows) < len(modes):
                    self._show(f"{backend}, {modes[len(rows)]}")
        except JobFailed as failure:
            problem = str(failure)
        return rows + [_failed(backend, mode, problem) for mode in modes[len(rows) :]]


def _failed(backend: str, mode: str, error: str) -> Row:
    return {"backend": backend, "mode": mode, **dict.fromkeys(BOUNDS), "first_difference": None, "error": error}


def _has_passed(row: Row) -> bool:
    return row["first_difference"] is None and row["error"] is None


def _table(rows: Sequence[Row], reference: str | None) -> str:
    def cell(found: Row | None) -> str:
        if found is None:
            return "-"
        number = "" if found["difference"] is None else f"{found['difference']:.2g}"
        return number if found["ok"] else f"{number} FAILED".strip()

    def result(row: Row) -> str:
        if first := row["first_difference"]:
            return "differs as a whole" if first["node"] is None else f"differs at {first['node']!r}"
        is_reference = (row["backend"], row["mode"]) == (reference, "eager")
        return "could not run" if row["error"] else "reference" if is_reference else "ok"

    lines = [[row["backend"], row["mode"], *(cell(row[kind]) for kind in BOUNDS), result(row)] for row in rows]
    table = tables.as_text(["backend", "mode", *BOUNDS, "result"], lines)
    legend = f"\n\nEach number is the largest relative difference from {reference} at any node, given the same inputs."
    return table + legend * (reference is not None)


def _findings(rows: Sequence[Row], reference: str | None) -> list[str]:
    """A paragraph for each problem. The modes of a backend share one if they fail at the same place."""
    groups: dict[tuple[str, str], tuple[list[str], str]] = {}
    for row in rows:
        if first := row["first_difference"]:
            place = "The model differs as a whole"
            place = place if first["node"] is None else f"The first node that differs is {first['node']!r}"
            groups.setdefault((row["backend"], place), ([], f"{place}: {first['problem']}."))[0].append(row["mode"])
        if row["error"]:
            hint = "" if row["mode"] == "eager" else " (--eager leaves the compilers out.)"
            groups.setdefault((row["backend"], row["error"]), ([], row["error"] + hint))[0].append(row["mode"])
    found = [f"{backend} ({', '.join(modes)}): {text}" for (backend, _), (modes, text) in groups.items()]
    return found + _about_the_reference(rows, reference)


def _about_the_reference(rows: Sequence[Row], reference: str | None) -> list[str]:
    eager = {row["backend"]: row["first_difference"] for row in rows if row["mode"] == "eager"}
    if eager.pop(reference, None):
        return [f"The model differs from itself on {reference}. Does it draw random numbers, or keep state in Python?"]
    if eager.get("numpy") is None:  # it may have passed only for its lack of gradients
        eager.pop("numpy", None)
    if len(eager) > 1 and all(eager.values()) and len({first["node"] for first in eager.values()}) == 1:
        return [f"{' and '.join(eager)} differ at the same place, so the fault may be on {reference}."]
    return []
