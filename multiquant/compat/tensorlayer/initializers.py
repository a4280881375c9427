"""Initializers: functions from a shape to an array. They follow `mq.seed`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._base import InvalidType, InvalidValue, rng
from ...backend_api import Array, numeric_array

Initializer = Callable[..., Any]


def zeros(shape: Sequence[int]) -> Array:
    return np.zeros(shape)


def normal(shape: Sequence[int], mean: float = 0.0, stddev: float = 0.05) -> Array:
    return rng.generator().normal(mean, stddev, shape)


def truncated_normal(shape: Sequence[int], mean: float = 0.0, stddev: float = 0.05) -> Array:
    """Normal values, redrawn if they are more than two standard deviations from the mean."""
    values = rng.generator().normal(size=shape)
    while (outside := np.abs(values) > 2).any():
        values[outside] = rng.generator().normal(size=int(outside.sum()))
    return mean + stddev * values


def narrow_truncated_normal(shape: Sequence[int], mean: float = 0.0, stddev: float = 0.02) -> Array:
    return truncated_normal(shape, mean, stddev)


def checked(init: Any, name: str, optional: bool = False) -> Any:
    if not callable(init) and not (optional and init is None):
        raise InvalidType(f"{name} must be a function from a shape to an array, such as np.ones, but got {init!r:.80}.")
    return init


def draw(init: Initializer, shape: tuple[int, ...], name: str, arguments: Mapping[str, Any] | None = None) -> Array:
    values = numeric_array(init(shape, **(arguments or {})), f"What {name} returns")
    if values.shape not in (shape, ()):
        raise InvalidValue(f"{name} was asked for shape {shape}, but returned shape {values.shape}.")
    return np.broadcast_to(values, shape).astype(np.float32)
