"""The switch that makes recorders and integer models keep their intermediate values."""

import contextlib
import contextvars
import os
from collections.abc import Iterator

from .._base import InvalidType

_enabled: contextvars.ContextVar[bool | None] = contextvars.ContextVar("recording", default=None)


@contextlib.contextmanager
def recording(enable: bool) -> Iterator[None]:
    """A context manager that turns recording of intermediate values on or off for this thread.

    The previous setting is restored afterwards, even after an error. Outside such a block, recording is on only if the
    environment variable RECORDING_ENABLED is exactly 1.
    """
    if enable not in (True, False):
        raise InvalidType(f"recording takes True or False, but got {enable!r:.80}.")
    token = _enabled.set(bool(enable))
    try:
        yield
    finally:
        _enabled.reset(token)


def is_recording() -> bool:
    enabled = _enabled.get()
    return os.environ.get("RECORDING_ENABLED") == "1" if enabled is None else enabled
