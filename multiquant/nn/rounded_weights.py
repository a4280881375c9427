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
_lock = threading.Lock()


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


def kept_or_made(layer: Any, quantizer: Any, weight: Tensor, make: Callable[[Tensor], Tensor]) -> Tensor:
    """`make(weight)`, which rounds it in an eager call, or its last result."""
    if not _can_keep(layer, quantizer):
        return make(weight)
    known, result = _kept.get(quantizer, ([], None))
    source = _stamps(weight)  # before the rounding, so that a write by another thread meanwhile is noticed too
    if result is None or known != source + _stamps(result, *_state_of(quantizer)):
        forget(quantizer)
        result = _EXACT.lasting(make(weight * 1.0))  # a kernel that reads the weight itself would spoil its stamp
        if None not in (stamps := source + _stamps(result, *_state_of(quantizer))):
            _kept[quantizer] = stamps, result
    return result


def _state_of(quantizer: Any) -> list[Tensor]:
    return list(quantizer._read(quantizer._stored + quantizer._refinement))


def _stamps(*tensors: Tensor) -> list[Any]:
    with _lock:
        return [_EXACT.stamp(x) for x in tensors]


def _can_keep(layer: Any, quantizer: Any) -> bool:
    repeats_itself = getattr(type(quantizer), "_repeats_itself", None)
    if not _is_on.get() or repeats_itself is None or not repeats_itself(quantizer) or _EXACT.records_gradients():
        return False
    layers: LayerAdapters = selection.part("layers")
    return not (layers.is_training(layer) or _TOOLS.has_hooks(quantizer) or _TOOLS.is_checkpointing())
