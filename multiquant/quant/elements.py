"""The element types of the float formats: the values that one number can take before it is scaled."""

import dataclasses
import functools
import math

import numpy as np

from ..backend_api import Array


@dataclasses.dataclass(frozen=True)
class Element:
    """A small float type, or a table of values. The fields are plain numbers, which compilers can read.

    Attributes:
        top_power: The largest power of two that is no more than `largest`.
        reach: Half a step past `largest`. A value beyond it counts as clipped.
        least_step: The distance between the values nearest to 0.
        relative_step: The distance between larger values, as a share of the power of two below them.
        table: The values, if they are no floats. One above `thresholds[i]` is nearer to `table[i + 1]`.
    """

    largest: float
    top_power: float
    reach: float
    least_step: float = 0.0
    relative_step: float = 0.0
    table: tuple[float, ...] = ()
    thresholds: tuple[float, ...] = ()
    gaps: tuple[float, ...] = ()


def _small_float(mantissa_bits: int, least_exponent: int, largest: float) -> Element:
    top_power, relative_step = 2.0 ** (math.frexp(largest)[1] - 1), 2.0**-mantissa_bits
    least_step = 2.0 ** (least_exponent - mantissa_bits)
    return Element(largest, top_power, largest + top_power * relative_step / 2, least_step, relative_step)


def _table(*numbers: float) -> Element:
    table = np.array(numbers, np.float32)
    middles, gaps = (table[:-1].astype(np.float64) + table[1:]) / 2, np.diff(table)
    thresholds = middles.astype(np.float32)
    thresholds = np.where(thresholds > middles, np.nextafter(thresholds, -np.inf), thresholds)
    values, below, between = (tuple(x.tolist()) for x in (table, thresholds, gaps))
    return Element(values[-1], 1.0, float(table[-1] + gaps[-1] / 2), table=values, thresholds=below, gaps=between)


E4M3 = _small_float(3, -6, 448.0)
E5M2 = _small_float(2, -14, 57344.0)
E2M3 = _small_float(3, 0, 7.5)
E2M1 = _small_float(1, 0, 6.0)
MX_INT8 = _small_float(6, 0, 127 / 64)  # it ends before its steps would grow
# Quantiles of the normal distribution (Dettmers et al. 2023, arXiv:2305.14314), to four places as torchao has them.
NF4 = _table(
    -1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0,
    0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0,
)  # fmt: skip


@functools.cache
def values_of(element: Element) -> Array:
    """All values in rising order, with one zero."""
    if element.table:
        return np.array(element.table, np.float32)
    values = [element.least_step]
    while (last := values[-1]) < element.largest:
        values.append(last + max(element.least_step, 2.0 ** (math.frexp(last)[1] - 1) * element.relative_step))
    return np.array([*(-value for value in reversed(values)), 0.0, *values], np.float32)


@functools.cache
def _middles(element: Element) -> Array:
    values = values_of(element)
    return (values[:-1] + values[1:]) / 2


def places_of(element: Element, x: Array) -> Array:
    """For each of `x`, the index of a nearest one of `values_of`. Ties go down, unlike a quantizer's."""
    return np.searchsorted(_middles(element), x)


def snapped(element: Element, x: Array) -> Array:
    return values_of(element)[places_of(element, x)]
