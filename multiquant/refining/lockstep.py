"""Pausing a model's `forward` at a layer, for models that have no graph to run in parts.

Each call of the model gets a thread, which only serves to keep its place: one thread runs at a time.
"""

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._base import InvalidValue

# A call is stuck if the process uses less than this share of a core for so many seconds.
_IDLE_SHARE, _PATIENCE, _STEPS = 0.02, 30.0, 10
_local = threading.local()


class _Abandoned(BaseException):
    """Unwinds a paused call. It is no Exception, so that the model's own handlers let it pass."""


class PausedCall:
    """`waits_at` is what the call passed to `pause`, or None unless it is paused."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.waits_at: Any = None
        self._function, self._is_abandoned = function, False
        self._error: BaseException | None = None
        self._may_run, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._run,), daemon=True)

    def resume(self) -> None:
        """Run up to the next `pause` or the end. An error of the call is raised here."""
        if self._thread.ident is None:
            self._thread.start()
        self.waits_at = None
        self._may_run.release()
        times = [time.process_time()]  # in steps, so that a process that was suspended does not count as stuck
        while not self._has_stopped.acquire(timeout=_PATIENCE / _STEPS):
            times.append(time.process_time())
            if len(times) > _STEPS and times[-1] - times[-1 - _STEPS] < _IDLE_SHARE * _PATIENCE:
                raise InvalidValue(
                    f"The model's forward has done nothing for {_PATIENCE:g} seconds. It may wait for a lock, which "
                    "another batch holds while refine pauses it at a layer. Remove the lock while refining, or use "
                    "mq.quantize, which needs no pauses."
                )
        if self._error is not None:
            raise self._error

    def abandon(self, timeout: float) -> None:
        self._is_abandoned = True
        self._may_run.release()
        if self._thread.ident is not None:
            self._thread.join(timeout)

    def _run(self) -> None:
        _local.call = self
        try:
            self._wait()
            self._function()
        except _Abandoned:
            pass
        except BaseException as error:
            self._error = error
        self.waits_at = None
        self._has_stopped.release()

    def _wait(self) -> None:
        if not self._is_abandoned:
            self._may_run.acquire()
        if self._is_abandoned:
            raise _Abandoned


def pause(place: Any) -> None:
    """Inside a `PausedCall`, wait until it is resumed. Elsewhere, do nothing."""
    if (call := getattr(_local, "call", None)) is not None:
        call.waits_at = place
        call._has_stopped.release()
        call._wait()


@contextlib.contextmanager
def paused_calls(functions: Sequence[Callable[[], Any]]) -> Iterator[list[PausedCall]]:
    """Calls that have not started. When the block ends, so have their threads."""
    calls = [PausedCall(function) for function in functions]
    try:
        yield calls
    finally:
        # One call may be running, so it goes first. If it waits for a paused one, it ends in the second round.
        for timeout in (_PATIENCE / 10, _PATIENCE):
            for call in sorted(calls, key=lambda call: call.waits_at is not None):
                call.abandon(timeout)
