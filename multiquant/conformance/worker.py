"""Runs the cases on this process's backend, and reports each as it ends."""

import fnmatch
import traceback
from collections.abc import Iterator
from typing import Any

from ..backend_api import selection
from . import cases  # noqa: F401 (registers them)
from .harness import CASES, EAGER, Run, modes


def results(pattern: str, eager_only: bool) -> Iterator[dict[str, Any]]:
    for case in CASES:
        for mode in [EAGER] if eager_only else modes():
            if case.applies(selection.backend(), mode) and fnmatch.fnmatchcase(case.name, f"*{pattern}*"):
                yield {"case": case.name, "mode": mode, "error": _error(case.check, mode)}


def _error(check: Any, mode: str) -> str | None:
    try:
        check(Run(mode))
    except AssertionError as failure:
        return str(failure) or traceback.format_exc(-1)
    except Exception as failure:
        return f"{type(failure).__name__}: {str(failure).strip()[:600]}"
    return None
