"""In eval mode, a layer from `quantize_layers` keeps its rounded weight for as long as nothing has changed."""

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ..backend_api import Exact, LayerAdapters, Tensor, Tools, selection

_EXACT: Exact = selection.part("exact")
_TOOLS: Tools = selection.part("tools")
_is_on = contextvars.ContextVar("keeps_rounded_weights", default=True)
# By quantizer: the stamps of the weight, of the state and of the result, and the result. Copies and files lack them.
_kept: weakref.WeakKeyDictionary[Any, tuple[list[Any], Tensor]] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


@contextlib.contextmanager
def not_kept() -> Iterator[None]:
    """A block that spares the memory for a second copy of the weights."""
    token = _is_on.set(False)
    try:
        yield
    finally:
        _is_on.reset(token)


def forget(quantizer: Any) -> None:
    _kept.pop(quantizer, None)


def kept_or_made(layer: Any, quantizer: Any, weight: Tensor, make: Callable[[], Tensor]) -> Tensor:
    """`make()`, which rounds `weight` in an eager call, or its last result."""
    if not _can_keep(layer, quantizer):
        return make()
    with _lock:
        known, result = _kept.get(quantizer, ([], None))
        if result is None or known != _stamps(quantizer, weight, result):
            forget(quantizer)
            result = _EXACT.lasting(make())
            if None not in (stamps := _stamps(quantizer, weight, result)):
                _kept[quantizer] = stamps, result
        return result


def _stamps(quantizer: Any, weight: Tensor, result: Tensor) -> list[Any]:
    return [_EXACT.stamp(x) for x in (weight, result, *quantizer._read(quantizer._stored + quantizer._refinement))]


def _can_keep(layer: Any, quantizer: Any) -> bool:
    repeats_itself = getattr(type(quantizer), "_repeats_itself", None)
    if not _is_on.get() or repeats_itself is None or not repeats_itself(quantizer) or _EXACT.records_gradients():
        return False
    layers: LayerAdapters = selection.part("layers")
    return not (layers.is_training(layer) or _TOOLS.has_hooks(quantizer))
