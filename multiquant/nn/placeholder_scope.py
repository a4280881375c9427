"""Whether this thread may use placeholder ranges. It stands apart from the check, which loads the backend."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Modules = Callable[[], Mapping[str, Any]]


class _Scope(threading.local):
    is_allowed = False
    modules: Modules = dict


scope = _Scope()


@contextlib.contextmanager
def allowed(is_allowed: bool, modules: Modules = dict) -> Iterator[None]:
    """Whether this thread may use placeholders, as the library does when it runs a model for its shapes or structure.

    Args:
        modules: Returns the model's modules by path, so that a refusal can name the quantizer.
    """
    before = scope.is_allowed, scope.modules
    scope.is_allowed, scope.modules = is_allowed, modules
    try:
        yield
    finally:
        scope.is_allowed, scope.modules = before
