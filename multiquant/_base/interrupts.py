"""Making Ctrl-C wait until it does no harm."""

import contextlib
import math
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interrupts:
    """Counts the presses of Ctrl-C that are waiting. It leaves alone a handler that the user has installed."""

    def __init__(self) -> None:
        self.presses = 0
        self._patience = 0.0

    @contextlib.contextmanager
    def deferred(self, patience: float = math.inf) -> Iterator[None]:
        """In this block, up to `patience` presses wait, and a further one raises KeyboardInterrupt at once.

        Blocks can be nested, and the innermost counts. What still waits is raised when the outermost ends.
        """
        is_main = threading.current_thread() is threading.main_thread()
        is_outermost = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        outer, self._patience = self._patience, patience
        try:
            if is_outermost:
                self.presses = 0
                signal.signal(signal.SIGINT, self._pressed)
            self._raise_if_due()
            yield
        except Exception:
            if self.presses > patience:  # a framework has wrapped the KeyboardInterrupt in an error of its own
                raise KeyboardInterrupt from None
            raise
        finally:
            if is_outermost:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            self._patience = outer
        self._raise_if_due()

    def _pressed(self, number: int, frame: Any) -> None:
        self.presses += 1
        self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self.presses > self._patience:
            raise KeyboardInterrupt
