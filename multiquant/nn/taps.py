"""Watching or changing what passes through a layer's quantizers, for the length of a block."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..backend_api import Tensor


class Tap:
    """Stands in a layer's slot for its quantizer, or for none."""

    def __init__(
        self, quantizer: Any, before: Callable[[], None] | None, after: Callable[[Tensor], None] | None
    ) -> None:
        self._quantizer, self._before, self._after = quantizer, before, after

    def __call__(self, x: Tensor) -> Tensor:
        if self._before is not None:
            self._before()
        y = x if self._quantizer is None else self._quantizer(x)
        if self._after is not None:
            self._after(y)
        return y

    def __getattr__(self, name: str) -> Any:
        return getattr(self._quantizer, name)


class Negation(Tap):
    """Negates its input, in place of rounding it."""

    def __init__(self, quantizer: Any) -> None:
        super().__init__(quantizer, None, None)

    def __call__(self, x: Tensor) -> Tensor:
        return -x


@contextlib.contextmanager
def shadowed(layer: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for a block, without the framework's knowledge."""
    before = {name: vars(layer)[name]} if name in vars(layer) else {}
    vars(layer)[name] = value
    try:
        yield
    finally:
        vars(layer).pop(name, None)
        vars(layer).update(before)
