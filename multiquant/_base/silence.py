"""Hiding the start-up messages that frameworks print."""

import contextlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator

# Two threads at once would restore each other's temporary file as standard error.
_REDIRECTING = threading.RLock()


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Capture standard error, including output from C++, and print it only if the block raises."""
    with _REDIRECTING, _redirected():
        yield


@contextlib.contextmanager
def _redirected() -> Iterator[None]:
    try:
        saved = os.dup(2)
    except OSError:
        yield
        return
    with tempfile.TemporaryFile("w+", errors="replace") as held:
        sys.stderr.flush()
        os.dup2(held.fileno(), 2)
        failed = True
        try:
            yield
            failed = False
        finally:
            sys.stderr.flush()
            os.dup2(saved, 2)
            os.close(saved)
            if failed:
                held.seek(0)
                sys.stderr.write(held.read())
