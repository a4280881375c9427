"""Running a job on another backend. A process has only one, so each job gets its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.text import Text

# Frameworks write to standard output too, so a job's own lines carry a mark.
MARK = "@multiquant "
_Result = TypeVar("_Result")


class JobFailed(Exception):
    pass


def run_job(backend: str, job: str, **arguments: Any) -> Iterator[Any]:
    """Yield what a function of `jobs` yields, as it comes."""
    search = [str(Path(__file__).parents[2]), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    path = os.pathsep.join(str(Path(entry).resolve()) for entry in search)
    command = [sys.executable, "-m", f"{__package__}.jobs", job, json.dumps(arguments)]
    # In a folder of its own, since MindSpore's compiler leaves files where it runs.
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as log:
        environment = os.environ | {"MULTIQUANT_BACKEND": backend, "PYTHONPATH": path}
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, errors="replace", cwd=folder, env=environment
        ) as process:
            yield from (json.loads(line.partition(MARK)[2]) for line in process.stdout or () if MARK in line)
        if process.returncode < 0:  # what it printed last has nothing to do with that
            raise JobFailed(f"its process crashed ({signal.strsignal(-process.returncode)})")
        if process.returncode:
            log.seek(0)
            last = log.read().strip().splitlines()[-1:] or [f"its process ended with status {process.returncode}"]
            raise JobFailed(last[0])


def side_by_side(function: Callable[[str], _Result], backends: Iterable[str]) -> dict[str, _Result]:
    names = list(backends)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(names, pool.map(function, names), strict=True))


@contextlib.contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Gives a function that shows what is going on, if a person is watching."""
    if not sys.stderr.isatty():
        yield lambda text: None
        return
    with Console(stderr=True).status("starting") as status:
        yield lambda text: status.update(Text(text))
