"""Validators for op attrs. Values read from a file must pass them before anything is computed or allocated."""

import math
from collections.abc import Callable
from typing import Any

# Size limits for any tensor. The number of values is per sample.
MOST_VALUES, MOST_AXES = 2**31, 8

Test = Callable[[Any], bool]


def whole(least: int, most: int = MOST_VALUES) -> Test:
    return lambda x: type(x) is int and least <= x <= most


def optional(test: Test) -> Test:
    return lambda x: x is None or test(x)


def each(test: Test, length: int | None = None) -> Test:
    return lambda x: isinstance(x, tuple) and len(x) <= MOST_AXES and length in (None, len(x)) and all(map(test, x))


def one_of(*choices: Any) -> Test:
    return lambda x: x in choices


def number(x: Any) -> bool:
    return type(x) is float or int64(x)


def finite(least: float = -math.inf, most: float = math.inf) -> Test:
    return lambda x: number(x) and math.isfinite(x) and least <= x <= most


def pairs(length: int | None = None) -> Test:
    return each(each(whole(0), 2), length)


flag, int64, axis = one_of(True, False), whole(-(2**63), 2**63 - 1), whole(-MOST_AXES, MOST_AXES - 1)
