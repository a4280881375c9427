"""The targets. Each is a record of one runtime: its file, its arithmetic, its placement, and what it takes."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from .._base import InvalidType, InvalidValue, nearest
from ..integer.arithmetics.micro import MicroBuilder
from ..integer.arithmetics.mlas import MlasBuilder
from ..integer.arithmetics.xnnpack import XnnpackBuilder
from ..integer.builder import Builder
from ..ir.operations import OPERATIONS
from ..ops.record import Scale
from ..passes.conventions import Conventions
from ..quant.scheme import Scheme

MOST_TFLITE_AXES = 5
# The ops that take one axis more, as the windows of an image need.
_WITH_SIX_AXES = ("reshape", "reshape_along", "transpose")


def most_tflite_axes(op: str) -> int:
    return MOST_TFLITE_AXES + (op in _WITH_SIX_AXES)


class Support(enum.Enum):
    """How a target runs an op at 8 bits. The values are the manual's words."""

    SAME = "same bits"
    NEAR = "within a step"
    CPU = "same bits, on the CPU"
    NEAR_ON_CPU = "within a step, on the CPU"
    SOME = "same bits, on the NPU at some sizes"
    LOOSE = "near"
    ISLAND = "within a step, in float"
    FLOAT = "in float"


# ONNX defines FP4 and MX scales too, but ONNX Runtime has no CPU kernels for them.
ONNX_FLOAT_FORMATS = ("fp8e4m3", "fp8e5m2")


@dataclasses.dataclass(frozen=True)
class Specs:
    """The specs that a target takes for weights or for activations.

    Attributes:
        most_code: The largest distance of a code from the zero point, or None for any.
        is_static: Whether activations need one stored range for the tensor, and weights one scale for each output.
    """

    most_code: int | None = None
    is_static: bool = False
    takes_float: bool = True
    takes_binary: bool = True
    float_formats: tuple[str, ...] = ()

    def takes(self, scheme: Scheme) -> bool:
        if scheme.format == "float":
            return self.takes_float
        if scheme.element is not None:
            return scheme.format in self.float_formats
        reach = scheme.qmax - scheme.qmin if scheme.has_zero_point else max(-scheme.qmin, scheme.qmax)
        is_static = scheme.granularity != "group" if scheme.for_weights else scheme.is_static_per_tensor
        if not scheme.for_weights and not is_static and not scheme.is_affine:
            return False
        # Above 8 bits, TFLite's activations have no zero point.
        fits = self.most_code is None or (reach <= self.most_code and (scheme.qmin < 0 or scheme.bits <= 8))
        return fits and (is_static or not self.is_static) and (self.takes_binary or not scheme.is_binary)


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """One runtime. docs/targets.md has a table that is made from these records.

    Attributes:
        format: The suffix of its files.
        runtimes: The modules of `runtimes/` that can check a file: its own, and then a stand-in.
        builder: Its arithmetic.
        ops: The graph ops that it takes.
        conventions: Where its quantizers go.
        packs: The layers whose weights of up to 4 bits are stored two to a byte, as (op, granularity).
        most_ram_to_unpack: If the runtime unpacks weights into RAM, the bytes by which that may raise the peak.
        on_indices: The ops that it takes on whole numbers without a scale, or None for all.
        only_8_bits: The ops whose results can have at most 8 bits.
        kept_in_float: The ops that the runtime gets wrong if it moves them onto codes, so that the file prevents it.
        has_int64: Whether it computes with 64-bit integers.
        has_fixed_sizes: Whether all sizes are fixed in the file, the batch at 1 by default.
        most_joined: The most tensors that one concatenation takes.
        most_sliced_axes: The most axes that a sliced tensor can have.
        plans_memory: Whether the file says where each tensor lies in the arena.
        compiler: The module of `runtimes/` that compiles the file for an NPU.
    """

    name: str
    format: str
    runtimes: tuple[str, ...]
    builder: type[Builder]
    ops: Mapping[str, Support]
    weights: Specs
    activations: Specs
    conventions: Conventions
    packs: frozenset[tuple[str, str]]
    most_ram_to_unpack: int | None = None
    on_indices: tuple[str, ...] | None = None
    only_8_bits: tuple[str, ...] = ()
    kept_in_float: tuple[str, ...] = ()
    has_int64: bool = True
    has_fixed_sizes: bool = False
    most_joined: int | None = None
    most_sliced_axes: int | None = None
    plans_memory: bool = False
    compiler: str | None = None


def _each(support: Support, *ops: str) -> dict[str, Support]:
    return dict.fromkeys(ops, support)


def _layers(ops: tuple[str, ...], *granularities: str) -> frozenset[tuple[str, str]]:
    return frozenset((op, granularity) for op in ops for granularity in granularities)


_CONVOLUTIONS = ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")
_RECURRENT = ("lstm", "gru")
_STRUCTURE = ("input", "item", *(name for name, op in OPERATIONS.items() if op.is_identity))
_BY_LENGTH = ("reshape_along", "positions")
_MOVES = ("reshape", "flatten", "transpose", "slice", "concat", "pad", "roll", "upsample", "zeros_like", *_BY_LENGTH)
_REARRANGING = ("depth_to_space", "space_to_depth", "channel_shuffle", "flip", "resize_nearest")
_PICKING = ("take", "take_along", "argmax")
_MASKS = ("compare", "where", "logical_and", "logical_or", "logical_not")
_SELECTIONS = ("relu", "max_pool2d", "min", "max")
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "negative")
_AVERAGES = ("batch_norm", "mean", "sum", "avg_pool2d", "resize")
_CLIPS = ("relu6", "clip", "maximum", "minimum")
_ACTIVATIONS = ("sigmoid", "tanh", "silu", "hardswish", "leaky_relu", "prelu", "abs")
# TFLite has no integer operator for these, so they are looked up by GATHER. A square is a product.
_LOOKED_UP = ("gelu", "exp", "log", "sqrt", "power", "sign", "round", "floor", "sin", "cos", "erf")
# Nor for these, or only one that overflows or has a fixed range.
_NOT_IN_TFLITE = ("group_norm", "normalize", "cumsum")
_IN_BLOCKS = ("attention", "masked_softmax", "matmul", "layer_norm", "rms_norm")
_FLOAT_ONLY = ("resize_cubic",)

_EXACT = _each(Support.SAME, *_STRUCTURE, *_MOVES, *_REARRANGING, *_PICKING, *_MASKS, *_SELECTIONS)
_COMPUTED = (
    *("linear", *_CONVOLUTIONS, "embedding", "softmax", "narrow"),
    *(*_ARITHMETIC, *_AVERAGES, *_CLIPS, *_ACTIVATIONS, *_LOOKED_UP),
)
_ONNX_OPS = _EXACT | _each(Support.NEAR, *_COMPUTED, "where") | _each(Support.FLOAT, *_FLOAT_ONLY)
_ONNX_OPS |= _each(Support.ISLAND, *_IN_BLOCKS, *_NOT_IN_TFLITE, "log_softmax")
_ONNX_RUNTIME = Target(
    "onnxruntime",
    "onnx",
    ("onnx_runtime",),
    MlasBuilder,
    _ONNX_OPS | _each(Support.SAME, "linear", *_CONVOLUTIONS, *_RECURRENT, "add", "multiply", "mean"),
    Specs(float_formats=ONNX_FLOAT_FORMATS),
    Specs(float_formats=ONNX_FLOAT_FORMATS),
    Conventions(fills_storage=True, in_blocks="dynamic"),
    _layers(("linear", *_CONVOLUTIONS, "embedding", *_RECURRENT), "tensor", "channel", "group"),
)
_ON_ANY_INDICES = (*_STRUCTURE, *_MASKS, "argmax", "add", "subtract", "multiply", "negative", "zeros_like")
_ON_ANY_INDICES += ("transpose", "positions", "reshape_along")
_ONLY_8_BITS_ON_MICRO = (*_LOOKED_UP, *_PICKING, "embedding", "resize", "min", "max", "log_softmax")
_MICRO = Target(
    "tflite-micro",
    "tflite",
    ("micro", "litert_reference"),
    MicroBuilder,
    _EXACT | _each(Support.SAME, *_COMPUTED, *_RECURRENT, *_IN_BLOCKS) | _each(Support.NEAR, "log_softmax"),
    Specs(most_code=127, is_static=True, takes_float=False),
    Specs(most_code=2**15, is_static=True, takes_float=False, takes_binary=False),
    Conventions(
        {"sigmoid": Scale.PROBABILITY, "tanh": Scale.SIGNED_UNIT, "log_softmax": Scale.LOG_PROBABILITY},
        fills_storage=True,
        is_signed_if_wide=True,
        with_operators=frozenset((*_ARITHMETIC, *_CLIPS, *_ACTIVATIONS)),
        only_8_bits=_ONLY_8_BITS_ON_MICRO,
    ),
    _layers(_CONVOLUTIONS, "tensor", "channel") | _layers(("linear",), "tensor"),
    most_ram_to_unpack=2**13,
    on_indices=(*_ON_ANY_INDICES, "reshape", "flatten", "slice", "concat", "pad", "roll", "maximum", "minimum", "clip"),
    only_8_bits=_ONLY_8_BITS_ON_MICRO,
    has_fixed_sizes=True,
    most_joined=10,
    most_sliced_axes=4,
    plans_memory=True,
)
_ALL = (
    _ONNX_RUNTIME,
    dataclasses.replace(
        _ONNX_RUNTIME,
        name="openvino",
        runtimes=("open_vino", "onnx_runtime"),
        ops=_ONNX_OPS | _each(Support.LOOSE, *_RECURRENT),
        weights=Specs(is_static=True),
        activations=Specs(most_code=255),  # it loads 16-bit ones, but its results are far off
        kept_in_float=("sum", *_CLIPS),
        has_int64=False,
        conventions=Conventions(fills_storage=True, in_blocks=""),
    ),
    Target(
        "litert",
        "tflite",
        ("litert",),
        XnnpackBuilder,
        dict(_MICRO.ops)
        | _each(Support.NEAR, "sigmoid", "tanh", "silu", "softmax")
        | _each(Support.LOOSE, *_RECURRENT)
        | _each(Support.ISLAND, *_IN_BLOCKS, *_NOT_IN_TFLITE, "log_softmax"),
        _MICRO.weights,
        _MICRO.activations,
        dataclasses.replace(
            _MICRO.conventions,
            fixed_ranges={"sigmoid": Scale.PROBABILITY, "tanh": Scale.SIGNED_UNIT},
            only_8_bits=("max_pool2d", "avg_pool2d", "resize", "erf"),
            in_blocks="token/dynamic",
        ),
        _layers(("linear",), "tensor", "channel"),
        on_indices=(*_ON_ANY_INDICES, *_MOVES, *_PICKING, "cumsum", "flip", "min", "max", "maximum", "minimum", "clip"),
        only_8_bits=_LOOKED_UP,
    ),
    _MICRO,
    # Vela compresses weights and plans memory by itself.
    dataclasses.replace(
        _MICRO,
        name="ethos-u",
        ops=dict(_MICRO.ops)
        | _each(Support.CPU, *_LOOKED_UP, *_MASKS, "embedding", "flip", "take", "take_along")
        | _each(Support.SOME, *_IN_BLOCKS)
        | _each(Support.NEAR_ON_CPU, "log_softmax")
        | _each(Support.SOME, "upsample", "resize", "resize_nearest", "argmax"),
        packs=frozenset(),
        plans_memory=False,
        compiler="vela",
    ),
    Target(
        "c",
        "c",
        ("host_c",),
        Builder,
        _EXACT | _each(Support.SAME, *_COMPUTED, *_RECURRENT, *_IN_BLOCKS, *_NOT_IN_TFLITE, "log_softmax"),
        Specs(is_static=True, takes_float=False),
        Specs(is_static=True, takes_float=False),
        Conventions(),
        frozenset(),
        has_fixed_sizes=True,
    ),
)
TARGETS = {target.name: target for target in _ALL}


def target_named(name: Any) -> Target | None:
    """The target that a user or a file names, or None for None."""
    if name is None:
        return None
    if not isinstance(name, str):
        raise InvalidType(f"target must be a name such as 'litert', or None, but got {name!r:.80}.")
    if (found := TARGETS.get(name.strip().lower().replace("_", "-"))) is None:
        closest = nearest({"tflite": "litert", "onnx": "onnxruntime"}.get(name.lower(), name.lower()), TARGETS)
        raise InvalidValue(
            f"There is no target {name!r:.80} (the closest is {closest}). Use one of {', '.join(TARGETS)}."
        )
    return found
