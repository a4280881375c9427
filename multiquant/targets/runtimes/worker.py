"""The process in which a runtime runs. It reads pickled calls from its parent, and answers each one."""

import importlib
import os
import pickle
import signal
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

# Ends whatever Python printed while it started.
READY = b"multiquant worker\n"
_LEAST_RUNS, _MOST_RUNS, _SECONDS = 5, 50, 0.1


class Worker:
    """Holds one open file. A runtime's module has `Session(content, ...)`, with `inputs`, `outputs` and `run`."""

    def __init__(self, runtime: str) -> None:
        self._runtime, self._session = runtime, None

    @property
    def _module(self) -> Any:
        return importlib.import_module(f".{self._runtime}", __package__)

    def open(self, *arguments: Any) -> Any:
        self.close()
        self._session = session = self._module.Session(*arguments)
        return session.inputs, session.outputs

    def close(self) -> None:
        self._session = None

    def ask_session(self, name: str, *arguments: Any) -> Any:
        return getattr(self._session, name)(*arguments)

    def ask_module(self, name: str, *arguments: Any) -> Any:
        return getattr(self._module, name)(*arguments)

    def seconds(self, inputs: Sequence[Any]) -> float:
        """The median time of a run, after two that are not counted."""
        times: list[float] = []
        while len(times) < _LEAST_RUNS + 2 or (len(times) < _MOST_RUNS and sum(times[2:]) < _SECONDS):
            start = time.perf_counter()
            self.ask_session("run", inputs)
            times.append(time.perf_counter() - start)
        return statistics.median(times[2:])


def serve(runtime: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    calls, answers, worker = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb"), Worker(runtime)
    sys.stdout.flush()
    os.dup2(2, 1)  # runtimes print to both
    answers.write(b"\n" + READY)
    answers.flush()
    while calls.peek(1):
        name, arguments = pickle.load(calls)
        try:
            answer = True, getattr(worker, name)(*arguments)
        except (Exception, SystemExit) as error:  # each runtime has its own exception types
            answer = False, str(error)
        sys.stdout.flush()
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
