"""The `mse` observer: shrinks the min-max range by the factor that gives the least squared quantization error."""

import numpy as np

from ..backend_api import Array, Shape, Tensor, backend_of, static
from ..ops.shapes import count
from . import floats
from .affine import nearest_values, reciprocal
from .grids import SCALE_FLOOR, grid_of, larger
from .scheme import Scheme
from .statistics import finite_or_zero, finite_range

# Shrink factors: a coarse search down to 1/200, and then a fine one around the best coarse factor.
_COARSE = tuple(2.0 ** (-step / 3) for step in range(24))
_FINE = tuple(2.0 ** (step / 18) for step in range(-5, 6))
# In a large block, the search uses both tails, which decide the clipping error, and a sample of the middle.
_TAIL, _SAMPLE = 1024, 4096
_VALUES_AT_ONCE = 2**22


def least_error_range(scheme: Scheme, blocks: Tensor) -> tuple[Tensor, Tensor]:
    b = backend_of(blocks)
    low, high, _ = finite_range(blocks)
    values, size = finite_or_zero(blocks), b.shape(blocks)[1]  # 0 has no error in any range
    if not isinstance(size, int) or size < 2 * (_TAIL + _SAMPLE):
        return shrink_range(scheme, values, b.asarray(1.0, values), low, high)
    stride = (size - 2 * _TAIL) // _SAMPLE
    ordered = b.sort(values, 1)
    middle = ordered[:, _TAIL + stride // 2 : size - _TAIL : stride]
    sample = b.concat([ordered[:, :_TAIL], middle, ordered[:, size - _TAIL :]], 1)
    weights = b.pad(b.zeros_like(middle[:1, :, :1]) + float(stride), ((0, 0), (_TAIL, _TAIL), (0, 0)), 1.0)
    return shrink_range(scheme, sample, weights, low, high)


def least_error_of_histogram(scheme: Scheme, values: Array, counts: Array) -> tuple[float, float]:
    block, weights = (part.astype(np.float32).reshape(1, -1, 1) for part in (values, counts))
    extremes = block.min(1, keepdims=True, initial=0), block.max(1, keepdims=True, initial=0)
    low, high = shrink_range(scheme, block, weights, *extremes)
    return low.item(), high.item()


def shrink_range(scheme: Scheme, values: Tensor, weights: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Shrink low..high to minimize the squared error of the finite `values`, each weighted by `weights`."""
    b = backend_of(values)
    coarse = b.reshape(b.asarray(_COARSE, values), (-1, 1, 1, 1)) + b.zeros_like(low)
    fine = b.reshape(b.asarray(_FINE, values), (-1, 1, 1, 1)) * _best(scheme, values, weights, low, high, coarse)
    factor = _best(scheme, values, weights, low, high, b.where(fine > 1.0, b.asarray(1.0, fine), fine))
    return low * factor, high * factor


def _best(scheme: Scheme, values: Tensor, weights: Tensor, low: Tensor, high: Tensor, factors: Tensor) -> Tensor:
    b = backend_of(values)
    scale, zero_point = grid_of(scheme, low * factors, high * factors)
    unit = larger(larger(-low, high), b.asarray(SCALE_FLOOR, low))  # keeps the squares finite
    qmin, qmax = float(scheme.qmin), float(scheme.qmax)
    errors = []
    for start, stop in _chunks(factors.shape[0], b.shape(values)):
        tried = scale[start:stop]
        if scheme.element is None:
            rounded = nearest_values(values, tried, zero_point[start:stop], qmin, qmax)
        else:
            rounded = floats.values_and_mask(scheme.element, values, tried, reciprocal(tried), None)[0]
        error = (rounded - values) / unit
        errors.append(b.reduce("sum", error * error * weights, (2,), True))
    error = b.concat(errors, 0)
    is_least = error == b.reduce("min", error, (0,), True)
    return b.reduce("max", b.where(is_least, factors, b.asarray(0.0, factors)), (0,), False)


@static
def _chunks(candidates: int, shape: Shape) -> tuple[tuple[int, int], ...]:
    size = count(shape)
    step = max(1, _VALUES_AT_ONCE // max(size, 1)) if isinstance(size, int) else 1
    return tuple([(start, min(start + step, candidates)) for start in range(0, candidates, step)])
