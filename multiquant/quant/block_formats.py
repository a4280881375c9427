"""MX and NVFP4, in which each block of values takes its scale from its own largest magnitude."""

from ..backend_api import Tensor, backend_of
from . import floats, grids, statistics
from .affine import reciprocal
from .elements import Element
from .scheme import Scheme


def round_blocks(scheme: Scheme, x: Tensor, draw: Tensor) -> Tensor:
    """Measure and fake-quantize float32 `x`. No scale was chosen to clip, so every value gets its gradient."""
    b, element = backend_of(x), scheme.element
    assert element is not None
    blocks, y = statistics.as_blocks(x, scheme.granularity, scheme.group_size, 0.0), None
    if scheme.block_scale == "pow2" and scheme.granularity == "block" and b.fuses(blocks):
        y = b.fused_mx_quant(element, blocks, draw)
    if y is None:
        low, high, _ = statistics.finite_range(b.stop_gradient(blocks))
        scale, inverse = _scale_and_inverse(scheme, element, grids.larger(-low, high))
        y = floats.round_to_element(element, blocks, scale, inverse, draw, "all")
    return statistics.from_blocks(y, x, scheme.granularity)


def _scale_and_inverse(scheme: Scheme, element: Element, peaks: Tensor) -> tuple[Tensor, Tensor]:
    if scheme.block_scale == "pow2":
        scale = grids.mx_scale(element, peaks)
        return scale, reciprocal(scale)
    # The reciprocal is taken in two steps, as NVIDIA's kernels and torchao take it. That decides ties.
    unit, factors = grids.two_level_scales(element, peaks)
    return unit * factors, backend_of(peaks).divide(reciprocal(unit), factors)
