"""Binary, ternary and DoReFa quantizers."""

from .._base import checks
from ..backend_api import Tensor, backend_of, record, recorded, static
from ..ops import attributes
from ..ops.arguments import as_float
from ..ops.elementwise import clip
from ..ops.noise import uniform
from ..ops.record import Op
from .statistics import as_blocks, mean_magnitude

_THRESHOLD = 0.7


def binary(x: Tensor) -> Tensor:
    """Two values: -a and +a.

    Formula: y = a if x >= 0, else -a; a = mean(|x|).
    Gradient: dy/dx is 1 where |x| <= 1, and 0 elsewhere; none flows through a.
    Paper: Rastegari et al. 2016, arXiv:1603.05279.
    """
    if recorded(x):
        return record("binary", x)
    x = as_float(x)
    b = backend_of(x)
    values = b.cast(x, "float32")
    magnitude, _ = mean_magnitude(as_blocks(b.stop_gradient(values), "tensor", 0))
    return b.cast(binarize(values, b.reshape(magnitude, ()), None), b.dtype(x))


def binarize(x: Tensor, scale: Tensor, draw: Tensor) -> Tensor:
    b = backend_of(x)
    plain = b.stop_gradient(x)
    positive = (
        plain >= 0.0 if draw is None else uniform(x, draw) < b.optimization_barrier(1.0 + b.divide(plain, scale)) * 0.5
    )
    y = b.where(b.unary("isnan", plain), plain, b.where(positive, scale, -scale))
    return b.straight_through(y, b.where(b.unary("abs", plain) <= 1.0, x, b.asarray(0.0, x)))


def ternary(x: Tensor) -> Tensor:
    """Three values: -a, 0 and +a.

    Formula: y = a * sign(x) where |x| > t, else 0; t = 0.7 * mean(|x|); a = the mean of the |x| above t.
    Gradient: dy/dx is 1; none flows through a or t.
    Paper: Li et al. 2016, arXiv:1605.04711.
    """
    if recorded(x):
        return record("ternary", x)
    x = as_float(x)
    b = backend_of(x)
    values = b.cast(x, "float32")
    blocks = as_blocks(b.stop_gradient(values), "tensor", 0)
    threshold = ternary_threshold(blocks)
    magnitude, _ = mean_magnitude(blocks, threshold)
    return b.cast(ternarize(values, b.reshape(magnitude, ()), b.reshape(threshold, ())), b.dtype(x))


def ternary_threshold(blocks: Tensor) -> Tensor:
    return mean_magnitude(blocks)[0] * _THRESHOLD


def ternarize(x: Tensor, scale: Tensor, threshold: Tensor) -> Tensor:
    b = backend_of(x)
    plain = b.stop_gradient(x)
    y = b.where(b.unary("abs", plain) <= threshold, b.asarray(0.0, x), b.unary("sign", plain) * scale)
    return b.straight_through(y, x)


@static
def _steps(bits: int) -> float:
    return float(2 ** checks.whole(bits, "bits", 1, 16) - 1)


def round_to_steps(x: Tensor, steps: float) -> Tensor:
    """rint(x * steps) / steps, without a gradient."""
    b = backend_of(x)
    return b.divide(b.unary("round", b.optimization_barrier(b.stop_gradient(x)) * steps), b.asarray(steps, x))


def dorefa_weight(x: Tensor, bits: int) -> Tensor:
    """2^bits evenly spaced values from -1 to 1, without 0. One bit is `binary`.

    Formula: y = 2 * rint(clip(x / 2 + 1/2, 0, 1) * n) / n - 1, with n = 2^bits - 1.
    Gradient: dy/dx is 1 where |x| <= 1, and 0 elsewhere.
    Paper: Zhou et al. 2016, arXiv:1606.06160, without its tanh.
    """
    if recorded(x):
        return record("dorefa_weight", x, bits=bits)
    if _steps(bits) == 1.0:
        return binary(x)
    x = as_float(x)
    b = backend_of(x)
    values = b.cast(x, "float32")
    y = round_to_steps(clip(b.optimization_barrier(values) * 0.5 + 0.5, 0.0, 1.0), _steps(bits)) * 2.0 - 1.0
    surrogate = b.where(b.unary("abs", values) <= 1.0, values, b.asarray(0.0, values))
    return b.cast(b.straight_through(y, surrogate), b.dtype(x))


def dorefa_activation(x: Tensor, bits: int) -> Tensor:
    """2^bits evenly spaced values from 0 to 1.

    Formula: y = rint(clip(x, 0, 1) * n) / n, with n = 2^bits - 1.
    Gradient: dy/dx is 1 where 0 <= x <= 1, and 0 elsewhere.
    Paper: Zhou et al. 2016, arXiv:1606.06160.
    """
    if recorded(x):
        return record("dorefa_activation", x, bits=bits)
    x = as_float(x)
    b = backend_of(x)
    values = b.cast(x, "float32")
    surrogate = b.where((values >= 0.0) & (values <= 1.0), values, b.asarray(0.0, values))
    return b.cast(b.straight_through(round_to_steps(clip(values, 0.0, 1.0), _steps(bits)), surrogate), b.dtype(x))


RECORDS = (
    Op("binary", binary, is_estimator=True),
    Op("ternary", ternary, is_estimator=True),
    Op("dorefa_weight", dorefa_weight, attrs={"bits": attributes.whole(1, 16)}, is_estimator=True),
    Op("dorefa_activation", dorefa_activation, attrs={"bits": attributes.whole(1, 16)}, is_estimator=True),
)
