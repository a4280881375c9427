"""Refusing to evaluate with a placeholder: the range that a quantizer has until it sees data."""

import math
from typing import Any

from .._base import InvalidValue
from ..backend_api import Exact, Flag, Tensor, backend_of, both, selection, static
from .placeholder_scope import scope

_EXACT: Exact = selection.part("exact")


def checked(quantizer: Any, scale: Tensor, in_eval: Flag) -> Tensor:
    """Return the quantizer's `scale`, but raise if it is a placeholder and `in_eval` is true.

    A compiled graph gets an assertion. Some compilers drop those, so there the scale also becomes NaN.
    """
    if _is_allowed():
        return scale
    is_unseen = _EXACT.is_zero(quantizer.seen, not quantizer.training)
    if isinstance(is_unseen, bool):
        if is_unseen:
            _refuse(quantizer)
        return scale
    wrong = both(in_eval, is_unseen)
    b = backend_of(scale)
    return _EXACT.asserted(b.where(wrong, b.asarray(math.nan, scale), scale), wrong, _message("A quantizer"))


@static
def _is_allowed() -> bool:
    return scope.is_allowed


@static
def _message(subject: str) -> str:
    return (
        f"{subject} has seen no data, so its range is only a placeholder. Call mq.calibrate(model, inputs) on finite "
        f"data first, or mq.fit(model, data) with that part neither frozen nor in eval mode. {_EXACT.TRAINING_HINT}"
    )


@static
def _refuse(quantizer: Any) -> None:
    path = next((path for path, module in scope.modules().items() if module is quantizer), "")
    error = InvalidValue(_message(f"The quantizer {path!r}" if path else "This quantizer"))
    if not path:  # the modules that the error passes through add the path
        vars(error)["_origin"] = quantizer, str(error)
    raise error
