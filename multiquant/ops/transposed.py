"""The transposed convolution, as an ordinary one that computes each block of output pixels in its channels.

That multiplies no inserted zeros of the input, and every runtime has fast integer kernels for it.
"""

import math
from collections.abc import Sequence

from .._base import InvalidValue
from ..backend_api import Pairs, Shape, Tensor, backend_of, record, static, traced
from . import attributes
from .arguments import as_pair, show
from .blocks import depth_to_space
from .layers import add_bias, check_input, conv
from .picking import picked
from .record import PER_SAMPLE, Attrs, Op, Scale, Weight


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    *,
    stride: Shape,
    padding: Pairs,
    dilation: Shape,
    groups: int,
    layer: str = "ConvTranspose",
) -> Tensor:
    """Input i times tap k is added to output i * stride + k * dilation - before. The weight is (..., in / groups, out).

    `padding` has what is cut off before and after, for each axis. A negative amount after adds outputs.
    """
    if traced(x, weight):
        op = "conv_transpose1d" if weight.ndim == 3 else "conv_transpose2d"
        return record(op, x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)
    x, weight = as_pair(x, weight)
    b = backend_of(x)
    kernel = b.shape(weight)
    check_input(b.shape(x), len(kernel), kernel[-2] * groups, layer)
    _check_has_outputs(b.shape(x), kernel, stride, padding, dilation, layer)
    taps, pairs, gaps, cut = sub_pixel_form(kernel[:-2], stride, padding, dilation)
    spread = sub_pixel_weight(weight, taps, groups)
    y = conv(x, spread, stride=(1,) * len(stride), padding=pairs, dilation=gaps, groups=groups, layer=layer)
    y = depth_to_space(y, stride, order=block_order(groups))
    return add_bias(y if len(cut) == 0 else b.index(y, _as_slices(cut)), bias)


@static
def _as_slices(cut: Shape) -> tuple[slice, ...]:
    return tuple([slice(*item) for item in cut])


@static
def _check_has_outputs(shape: Shape, kernel: Shape, stride: Shape, padding: Pairs, dilation: Shape, layer: str) -> None:
    for size, length, step, pair, gap in zip(shape[1:-1], kernel, stride, padding, dilation, strict=False):
        if isinstance(size, int) and (size < 1 or (size - 1) * step + (length - 1) * gap < sum(pair)):
            raise InvalidValue(
                f"{layer} has the padding {padding}, which leaves no output for an input of shape {show(shape)}. "
                "Use a larger input, or less padding."
            )


def block_order(groups: int) -> str:
    """Runtimes have an operator for "DCR", but a group's channels must stay together."""
    return "DCR" if groups == 1 else "CRD"


@static
def sub_pixel_form(size: Shape, stride: Shape, padding: Pairs, dilation: Shape) -> tuple[Shape, Pairs, Shape, Shape]:
    """The ordinary convolution's taps, padding and dilation, and the index that crops its blocks, if they need it.

    For each axis, the taps have a row for each of the new kernel's and a column for each pixel of a block. An entry
    is the number of a tap of the given kernel, or that kernel's size for a zero.
    """
    taps, pairs, gaps, cut = [], [], [], [(None, None, None)]
    for length, step, (before, after), gap in zip(size, stride, padding, dilation, strict=True):
        extent = (length - 1) * gap + 1
        blocks = math.ceil(extent / step)
        lead = -before % step if extent + -before % step <= blocks * step else 0  # saves a crop, and costs no tap
        skipped, beyond = min((before + lead) // step, blocks - 1), extent - step + lead - after
        added, kept_gap = max(math.ceil(beyond / step), 0), gap if step == 1 else 1
        places = [[start * step + pixel - lead for pixel in range(step)] for start in range(0, blocks, kept_gap)][::-1]
        taps.append(
            tuple([tuple([x // gap if 0 <= x < extent and x % gap == 0 else length for x in row]) for row in places])
        )
        pairs.append((blocks - 1 - skipped, added))
        gaps.append(kept_gap)
        cut.append((before + lead - skipped * step or None, beyond - added * step or None, None))
    return tuple(taps), tuple(pairs), tuple(gaps), tuple(cut) if len(set(cut)) > 1 else ()


def sub_pixel_weight(weight: Tensor, taps: Shape, groups: int) -> Tensor:
    """The ordinary convolution's weight. Its outputs are in the `block_order`."""
    b, axes = backend_of(weight), len(taps)
    y = b.pad(weight, ((0, 1),) * axes + ((0, 0), (0, 0)), 0)
    for axis in range(axes):
        y = picked(y, b.asarray(taps[axis], weight), 2 * axis)
    order, shape = _outputs_last(b.shape(y), groups)
    return b.reshape(b.transpose(y, order), shape)


@static
def _outputs_last(shape: Shape, groups: int) -> tuple[tuple[int, ...], Shape]:
    """From (tap, pixel, ..., in, out) to (tap, ..., in, pixels and out)."""
    last = len(shape) - 1
    taps, pixels = range(0, last - 1, 2), range(1, last - 1, 2)
    order = (*taps, last - 1, *((*pixels, last) if block_order(groups) == "DCR" else (last, *pixels)))
    return order, (*[shape[axis] for axis in taps], shape[-2], math.prod(shape[1::2]))


def _deployed_shape(attrs: Attrs, shape: Shape) -> Shape:
    taps = sub_pixel_form(shape[:-2], attrs["stride"], attrs["padding"], attrs["dilation"])[0]
    return (*map(len, taps), shape[-2], shape[-1] * math.prod(attrs["stride"]))


def _least_sizes(attrs: Attrs, shapes: Sequence[Shape]) -> list[int]:
    axes = zip(shapes[0][1:], shapes[1], attrs["stride"], attrs["padding"], attrs["dilation"], strict=False)
    return [0, *(((n or 1) - 1) * step + ((k or 1) - 1) * gap + 1 - sum(pair) for n, k, step, pair, gap in axes), 0]


def _record(axes: int) -> Op:
    def are_crops(pairs: Shape) -> bool:
        return attributes.each(attributes.each(attributes.whole(-_MOST, _MOST), 2), axes)(pairs) and all(
            before >= 0 for before, _ in pairs
        )

    attrs = dict.fromkeys(("stride", "dilation"), attributes.each(attributes.whole(1, _MOST), axes))
    return Op(
        f"conv_transpose{axes}d",
        conv_transpose,
        Scale.NEW,
        PER_SAMPLE,
        attrs | {"padding": are_crops, "groups": attributes.whole(1)},
        weights=(Weight(axes + 2),),
        has_bias=True,
        least_sizes=_least_sizes,
        deployed_shape=_deployed_shape,
        decomposed_as=(*("reshape", "pad", "reshape") * axes, f"conv{axes}d"),
    )


_MOST = 2**12
RECORDS = (_record(1), _record(2))
