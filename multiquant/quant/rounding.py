"""A scheme's last step: moving values onto its grid."""

from ..backend_api.contract import Tensor
from ..backend_api.dispatch import backend_of
from ..ops.shapes import count
from . import affine, low_bit
from .scheme import Scheme
from .statistics import as_blocks, per_scale


def round_values(scheme: Scheme, x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor) -> Tensor:
    """Quantize float32 `x`: at random if `draw` numbers a random draw, and to nearest if it is None."""
    if scheme.granularity != "group":
        return _round(scheme, x, scale, zero_point, draw, x)
    b = backend_of(x)
    shape = b.shape(x)
    blocks = as_blocks(x, "group", scheme.group_size, 0.0)
    rows = b.reshape(_round(scheme, blocks, scale, zero_point, draw, x), (count(b.shape(blocks)[:2]), shape[-1]))
    return b.reshape(rows[: count(shape[:-1])], shape)


def _round(scheme: Scheme, x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor, whole: Tensor) -> Tensor:
    b = backend_of(x)
    if scheme.is_affine:
        learn = scheme.rule == "learned"
        return affine.round_to_grid(x, scale, zero_point, draw, float(scheme.qmin), float(scheme.qmax), learn)
    if scheme.format == "binary":
        return low_bit.binarize(x, scale, draw)
    if scheme.format == "ternary":
        threshold = low_bit.ternary_threshold(as_blocks(b.stop_gradient(whole), scheme.granularity, scheme.group_size))
        return low_bit.ternarize(x, scale, per_scale(threshold, whole, scheme.granularity))
    if not scheme.for_weights:
        return low_bit.dorefa_activation(x, scheme.bits)
    # The ratio is exactly 1, unless a bias has widened the scale.
    widening = b.divide(scale, b.divide(b.asarray(1.0, x), b.asarray(float(scheme.qmax), x)))
    return low_bit.dorefa_weight(x, scheme.bits) * widening
