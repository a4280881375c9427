"""The one source of randomness. It lives on the host, so every backend draws the same numbers."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from . import checks

_generator = np.random.default_rng()
_shared_stream = int(_generator.integers(2**32))
_listeners: list[Callable[[], None]] = []


def seed(n: int) -> None:
    """Fix initial weights, shuffling, dropout and stochastic rounding, alike on every backend.

    Call it before building the model: a layer takes its random stream when it is made.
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
    """The starting point for functions, which have no module to keep a counter in."""
    return _shared_stream


def on_seed(listener: Callable[[], None]) -> None:
    _listeners.append(listener)


@contextlib.contextmanager
def unchanged() -> Iterator[None]:
    """Undo the draws that are made in this block."""
    before = _generator.bit_generator.state
    try:
        yield
    finally:
        _generator.bit_generator.state = before
