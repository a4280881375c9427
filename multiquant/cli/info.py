"""Show the backends, their versions and devices, and what to install."""

import argparse
import importlib.metadata
import json
import platform
from typing import Any

from .. import __version__
from ..backend_api import selection
from ..reports import tables
from .processes import JobFailed, run_job, side_by_side


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    selected = selection.requested() or selection.backend()
    report: dict[str, Any] = {
        "multiquant": __version__,
        "python": platform.python_version(),
        "numba": importlib.metadata.version("numba") if selection.is_installed("numba") else None,
        "selected": selected,
        "backends": side_by_side(_describe, selection.BACKENDS),
    }
    if args.json:
        print(json.dumps(report, indent=2))
        return 0
    kernels = f"numba {report['numba']}" if report["numba"] else "no numba, so no fused kernels (pip install numba)"
    print(f"multiquant {__version__}, Python {report['python']}, {kernels}\n")
    rows = [
        [
            name + " (selected)" * (name == selected),
            found["version"] or "",
            ", ".join(found["devices"]),
            found["problem"] or "",
        ]
        for name, found in report["backends"].items()
    ]
    print(tables.as_text(["backend", "version", "devices", "note"], rows))
    print("\nSet MULTIQUANT_BACKEND to choose a backend. numpy does inference only.")
    return 0


def _describe(name: str) -> dict[str, Any]:
    absent: dict[str, Any] = {"version": None, "devices": []}
    if not selection.is_installed(name):
        return absent | {"problem": f"not installed: {selection.install_hint(name)}"}
    try:
        (found,) = run_job(name, "describe")
    except JobFailed as failure:
        return absent | {"problem": f"cannot be loaded: {failure}"}
    return found | {"problem": None}
