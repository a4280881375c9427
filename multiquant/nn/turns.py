"""Threads take turns with a model.

Work that changes a model for a while, such as its mode or its observers, takes an exclusive turn. Work that only runs
or reads it takes a shared one. A turn covers modules and not models, because two models may have a part in common.
A thread never waits for itself, so turns can be nested.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from .._base import InvalidValue
from ..backend_api import Exact, selection
from . import state

_EXACT: Exact = selection.part("exact")
_Result = TypeVar("_Result")


def exclusive(model: Any) -> "_Turn":
    """A block in which no other thread uses any part of the model."""
    return _Turn(model, True)


def shared(model: Any) -> "_Turn":
    """A block in which other threads may run the model, but not change it."""
    return _Turn(model, False)


def alone(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Make a function run in an exclusive turn with its first argument."""

    @functools.wraps(function)
    def in_turn(model: Any, *args: Any) -> _Result:
        with exclusive(model):
            return function(model, *args)

    return in_turn


class _Turn:
    def __init__(self, model: Any, is_exclusive: bool) -> None:
        self.modules, self.is_exclusive = set(map(id, state.modules(model).values())), is_exclusive
        self.thread, self.has_started = threading.get_ident(), False

    def __enter__(self) -> None:
        try:
            with _lock:
                _queue.append(self)
                while len(_queue) > 1 and self._blockers():
                    self._check_no_deadlock()
                    _ended.wait()
                self.has_started = True
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        with _lock:
            if self in _queue:
                _queue.remove(self)
            if _queue:
                _ended.notify_all()

    def _conflicts_with(self, other: "_Turn") -> bool:
        if not _EXACT.ALLOWS_THREADS:
            return True
        return (self.is_exclusive or other.is_exclusive) and not self.modules.isdisjoint(other.modules)

    def _blockers(self) -> list["_Turn"]:
        """The turns to wait for. Those that came earlier go first, unless they may be waiting for this thread."""
        rivals = [turn for turn in _queue if turn.thread != self.thread and self._conflicts_with(turn)]
        if not rivals:
            return rivals
        earlier = _queue[: _queue.index(self)]
        is_nested = any(turn.thread == self.thread for turn in earlier)
        return [turn for turn in rivals if turn.has_started or (turn in earlier and not is_nested)]

    def _check_no_deadlock(self) -> None:
        waiting, pending = {turn.thread: turn for turn in _queue if not turn.has_started}, self._blockers()
        for turn in pending:  # it grows by what each blocker's thread waits for
            if turn.thread == self.thread:
                raise InvalidValue(
                    "Two threads each use a model and need the other's, so both would wait for ever. "
                    "Put both models in eval mode first, or give each thread its own copies."
                )
            if turn.thread in waiting:
                pending += waiting.pop(turn.thread)._blockers()


# The turns that have started or are waiting, in the order in which they were asked for.
_queue: list[_Turn] = []
_lock = threading.RLock()
_ended = threading.Condition(_lock)


def _forget_other_threads() -> None:
    """A forked process, such as a data loader's worker, has only the thread that forked."""
    global _lock, _ended
    _queue[:] = [turn for turn in _queue if turn.thread == threading.get_ident()]
    _lock = threading.RLock()
    _ended = threading.Condition(_lock)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
