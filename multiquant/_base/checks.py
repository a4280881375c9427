"""Checks of plain Python arguments. Each returns the value converted to built-in ints or floats."""

import math
import numbers
from typing import Any

from .errors import InvalidType, InvalidValue


def whole(value: Any, name: str, minimum: int = 1, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidType(f"{name} must be a whole number, but got {value!r}.")
    if int(value) < minimum or (maximum is not None and int(value) > maximum):
        bounds = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise InvalidValue(f"{name} must be {bounds}, but got {value!r}.")
    return int(value)


def real(value: Any, name: str, minimum: float = 0.0, maximum: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidType(f"{name} must be a number, but got {value!r}.")
    if not (math.isfinite(value) and minimum <= float(value) <= maximum):
        bounds = f"at least {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
        raise InvalidValue(f"{name} must be finite and {bounds}, but got {value!r}.")
    return float(value)


def per_axis(value: Any, name: str, axes: int, minimum: int = 1) -> tuple[int, ...]:
    """A tuple with one integer per spatial axis, from a single integer or a sequence."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,) * axes
    if len(values) != axes:
        raise InvalidValue(f"{name} must be one number or {axes}, but got {value!r}.")
    return tuple(whole(item, name, minimum) for item in values)
