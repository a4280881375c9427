"""The table of number formats: for each, its codes, and how it measures and rounds a tensor."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

from ..backend_api import Tensor, backend_of
from . import affine, block_formats, elements, floats, low_bit, statistics
from .elements import Element
from .scheme import Scheme


@dataclasses.dataclass(frozen=True)
class Format:
    """A number format, such as int, uint or binary.

    Attributes:
        bits: The least and the greatest width. If they differ, a spec writes the width after the name.
        codes: The lowest and highest code, from the width, whether `switch` is on, and whether it is for weights.
        measure: Takes `statistics.as_blocks` of a tensor, and returns (min, max, whether any value was finite).
        round: `round(scheme, x, scale, zero_point, draw, whole)`, where `x` is the tensor `whole`, or its groups.
        element: A float format's values. Without one, each is a whole multiple of the scale, as integer programs need.
        block_size: If the format brings its own scales, how many values share one.
        block_scale: How such a scale is stored: "pow2" (MX), or "e4m3" under one float32 scale (NVFP4).
        is_affine: Whether values go to the nearest code, on a range that any range rule can choose.
        is_binary: Whether the only codes are -1 and 1.
        weight_spacing: The distance between the codes that weights take. With 2, these are the odd ones.
        has_zero_point: Whether the zero point can be nonzero.
        switch: The option that adds or drops the lowest code.
        default_range: By role, a fixed range to use if the spec names no rule.
        takes_options: Whether a spec may have anything after the format.
        refuses: Maps each unsupported role, range rule or switch to the reason, for error messages.
    """

    bits: tuple[int, int]
    codes: Callable[[int, bool, bool], tuple[int, int]]
    measure: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
    round: Callable[[Scheme, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    _: dataclasses.KW_ONLY
    element: Element | None = None
    block_size: int = 0
    block_scale: str = ""
    is_affine: bool = False
    is_binary: bool = False
    weight_spacing: int = 1
    has_zero_point: bool = False
    switch: str = ""
    default_range: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    takes_options: bool = True
    refuses: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def is_sized(self) -> bool:
        return self.bits[0] != self.bits[1]

    @property
    def is_integer(self) -> bool:
        """Whether it is intN or uintN."""
        return self.is_affine and self.element is None


def _mean_range(blocks: Tensor, threshold: Tensor = None) -> tuple[Tensor, Tensor, Tensor]:
    high, found = statistics.mean_magnitude(blocks, threshold)
    return -high, high, found


def _ternary_range(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _mean_range(blocks, low_bit.ternary_threshold(blocks))[:2] + _mean_range(blocks)[2:]


def _round_affine(scheme: Scheme, x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor, whole: Tensor) -> Tensor:
    learn = scheme.range_update == "learned"
    return affine.round_to_grid(x, scale, zero_point, draw, float(scheme.qmin), float(scheme.qmax), learn)


def _round_float(scheme: Scheme, x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor, whole: Tensor) -> Tensor:
    assert scheme.element is not None
    gradient = "all" if scheme.block_scale != "" else "learned" if scheme.range_update == "learned" else "inside"
    inverse = affine.reciprocal(backend_of(x).stop_gradient(scale))
    return floats.round_to_element(scheme.element, x, scale, inverse, draw, gradient)


def _round_binary(scheme: Scheme, x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor, whole: Tensor) -> Tensor:
    return low_bit.binarize(x, scale, draw)


def _round_ternary(scheme: Scheme, x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor, whole: Tensor) -> Tensor:
    blocks = statistics.as_blocks(backend_of(x).stop_gradient(whole), scheme.granularity, scheme.group_size)
    threshold = statistics.per_scale(low_bit.ternary_threshold(blocks), whole, scheme.granularity)
    return low_bit.ternarize(x, scale, threshold)


def _round_dorefa(scheme: Scheme, x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor, whole: Tensor) -> Tensor:
    if not scheme.for_weights:
        return low_bit.dorefa_activation(x, scheme.bits)
    b = backend_of(x)
    # The ratio is exactly 1, unless a bias has widened the scale.
    widening = b.divide(scale, b.divide(b.asarray(1.0, x), b.asarray(float(scheme.qmax), x)))
    return low_bit.dorefa_weight(x, scheme.bits) * widening


def _signed_codes(bits: int, full: bool, for_weights: bool) -> tuple[int, int]:
    return 1 - 2 ** (bits - 1) - full, 2 ** (bits - 1) - 1


def _unsigned_codes(bits: int, narrow: bool, for_weights: bool) -> tuple[int, int]:
    return int(narrow), 2**bits - 1


def _dorefa_codes(bits: int, switch: bool, for_weights: bool) -> tuple[int, int]:
    return 1 - 2**bits if for_weights else 0, 2**bits - 1  # weights take the odd codes


def _signs(bits: int, switch: bool, for_weights: bool) -> tuple[int, int]:
    return -1, 1


def _float_format(bits: int, element: Element, block_size: int = 0, block_scale: str = "") -> Format:
    ends = -int(element.largest), int(element.largest)
    return Format(
        (bits, bits),
        lambda *_: ends,
        statistics.finite_range,
        _round_float,
        element=element,
        block_size=block_size,
        block_scale=block_scale,
        is_affine=True,
    )


_ODD = functools.partial(Format, weight_spacing=2)
_AFFINE = functools.partial(Format, (2, 16), measure=statistics.finite_range, round=_round_affine, is_affine=True)
_UNIT, _SIGNED_UNIT = {"weights": (-1.0, 1.0), "activations": (0.0, 1.0)}, {"activations": (-1.0, 1.0)}
_OWN_THRESHOLD = "ternary finds its own threshold. For a fixed one or random rounding, use int2/fixed(-1,1)."
_WEIGHTS_ONLY = "its threshold is a statistic of a layer's weights. Use int2/fixed(-1,1)."
_NOT_TERNARY = {"fixed": _OWN_THRESHOLD, "stochastic": _OWN_THRESHOLD, "activations": _WEIGHTS_ONLY}
FORMATS: dict[str, Format] = {
    "int": _AFFINE(_signed_codes, switch="full"),
    "uint": _AFFINE(_unsigned_codes, switch="narrow", has_zero_point=True),
    "dorefa": _ODD((1, 16), _dorefa_codes, _mean_range, _round_dorefa, default_range=_UNIT, takes_options=False),
    "binary": _ODD((1, 1), _signs, _mean_range, _round_binary, default_range=_SIGNED_UNIT, is_binary=True),
    "ternary": Format((2, 2), _signs, _ternary_range, _round_ternary, refuses=_NOT_TERNARY),
    "fp8e4m3": _float_format(8, elements.E4M3),
    "fp8e5m2": _float_format(8, elements.E5M2),
    "fp4e2m1": _float_format(4, elements.E2M1),
    "nf4": _float_format(4, elements.NF4),
    "mxfp8": _float_format(8, elements.E4M3, 32, "pow2"),
    "mxfp6": _float_format(6, elements.E2M3, 32, "pow2"),
    "mxfp4": _float_format(4, elements.E2M1, 32, "pow2"),
    "mxint8": _float_format(8, elements.MX_INT8, 32, "pow2"),
    "nvfp4": _float_format(4, elements.E2M1, 16, "e4m3"),
    # A float quantizer returns its input before it measures or rounds. The fixed range leaves it without state.
    "float": Format((32, 32), _signs, _mean_range, lambda _, x, *grid: x, default_range=_UNIT, takes_options=False),
}


def round_values(scheme: Scheme, x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor) -> Tensor:
    """Fake-quantize float32 `x`. `draw` is the random counter for stochastic rounding, or None to round to nearest.

    If `scale` is None, the blocks of a block format are measured.
    """
    if scale is None:
        return block_formats.round_blocks(scheme, x, draw)
    rounding = FORMATS[scheme.format].round
    if scheme.granularity != "group":
        return rounding(scheme, x, scale, zero_point, draw, x)
    blocks = statistics.as_blocks(x, "group", scheme.group_size, 0.0)
    return statistics.from_blocks(rounding(scheme, blocks, scale, zero_point, draw, x), x, "group")
