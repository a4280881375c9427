"""Calling a runtime in its own process. The process is kept for the next file, and ends with this one."""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...backend_api import Array
from ..ports import Port
from . import RUNTIMES
from .worker import READY

_START = "import sys; sys.path[:] = sys.argv[2:]; from {} import worker; worker.serve(sys.argv[1])"
_LOG_TAIL, _SECONDS_TO_END = 400, 5


class RuntimeFailed(Exception):
    """A runtime raised an error or crashed. The text has its last words."""


class Process:
    def __init__(self, runtime: str) -> None:
        self.label, self._log = RUNTIMES[runtime].label, tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        paths = [str(Path(__file__).parents[3]), *(str(entry) for entry in sys.path if Path(entry).is_absolute())]
        command = [sys.executable, "-c", _START.format(__package__), runtime, *paths]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        try:
            self._child: Any = subprocess.Popen(command, cwd=tempfile.gettempdir(), **pipes)
        except OSError as error:
            self._log.close()
            raise RuntimeFailed(f"Its process could not be started: {error}.") from None
        self._is_ready = False

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def call(self, name: str, *arguments: Any) -> Any:
        """Call a method of `worker.Worker`."""
        try:
            if not self._is_ready:
                self._is_ready = READY in self._child.stdout
            else:
                self._log.seek(0)  # the child writes at the same position
                self._log.truncate(0)
            pickle.dump((name, arguments), self._child.stdin, pickle.HIGHEST_PROTOCOL)
            self._child.stdin.flush()
            succeeded, answer = pickle.load(self._child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_SECONDS_TO_END)
            printed = self.printed()
            self.end()
            status = self._child.returncode
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise RuntimeFailed(f"It crashed ({cause}). {printed[-_LOG_TAIL:]}".strip()) from None
        except BaseException:  # such as Ctrl-C, after which the answers would be out of step
            self.end()
            raise
        if not succeeded:
            raise RuntimeFailed(f"{answer.strip():.600} {self.printed()[-_LOG_TAIL:]}".strip())
        return answer

    def printed(self) -> str:
        """What the runtime printed during the last call, on one line."""
        self._log.seek(0)
        return " ".join(self._log.read().decode(errors="replace").split())

    def end(self) -> None:
        self._child.kill()
        self._child.wait()
        for stream in (self._child.stdin, self._child.stdout, self._log):
            with contextlib.suppress(OSError):
                stream.close()


class Session:
    """A file that is open in a runtime."""

    def __init__(self, process: Process, *arguments: Any) -> None:
        self.process = process
        self.inputs: list[Port]
        self.outputs: list[Port]
        self.inputs, self.outputs = process.call("open", *arguments)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self.process.call("ask_session", "run", inputs)

    def seconds(self, inputs: Sequence[Array]) -> float:
        return self.process.call("seconds", inputs)


# By the id of the process that started them, so that a fork starts its own.
_idle: dict[tuple[int, str], list[Process]] = defaultdict(list)


@contextlib.contextmanager
def started(runtime: str) -> Iterator[Process]:
    """A process of the runtime, for this thread alone."""
    idle = _idle[os.getpid(), runtime]
    try:
        process = idle.pop()
    except IndexError:
        process = Process(runtime)
    if not process.is_alive:
        process.end()
        process = Process(runtime)
    try:
        yield process
    finally:
        with contextlib.suppress(RuntimeFailed):
            if process.is_alive:
                process.call("close")
                idle.append(process)


@contextlib.contextmanager
def opened(runtime: str, *arguments: Any) -> Iterator[Session]:
    with started(runtime) as process:
        yield Session(process, *arguments)


@atexit.register
def _end_all() -> None:
    for (owner, _), processes in _idle.items():
        while processes and owner == os.getpid():
            processes.pop().end()
