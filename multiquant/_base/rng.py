"""The library's only random number generator. It runs on the host, so every backend draws the same numbers."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from . import checks

_generator = np.random.default_rng()
_shared_stream = int(_generator.integers(2**32))
_listeners: list[Callable[[], None]] = []


def seed(n: int) -> None:
    """Seed weight initialization, shuffling, dropout and stochastic rounding, identically on every backend.

    Call this before building the model, because each layer gets its random stream when it is created.
    """
    global _generator, _shared_stream
    _generator = np.random.default_rng(checks.whole(n, "The seed", minimum=0))
    _shared_stream = new_stream()
    for listener in _listeners:
        listener()


def generator() -> np.random.Generator:
    return _generator


def new_stream() -> int:
    """A starting point for a counter-based random stream."""
    return int(_generator.integers(2**32))


def shared_stream() -> int:
    """The start of the random stream that plain functions share, since they have no module to store a counter in."""
    return _shared_stream


def on_seed(listener: Callable[[], None]) -> None:
    _listeners.append(listener)


@contextlib.contextmanager
def unchanged() -> Iterator[None]:
    """Restore the generator's state when the block ends."""
    before = _generator.bit_generator.state
    try:
        yield
    finally:
        _generator.bit_generator.state = before
