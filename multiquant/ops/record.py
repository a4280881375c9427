"""`Op`, the record that describes a graph operation to the passes.

Each file of ops ends with a `RECORDS` tuple, which `ir/operations.py` collects. docs/architecture.md shows how to add
an op.
"""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from ..backend_api import Function, Shape

Attrs: TypeAlias = Mapping[str, Any]


class Scale(enum.Enum):
    """Where a result gets its scale and zero point."""

    NEW = enum.auto()  # from a new output quantizer
    KEEP = enum.auto()  # from the input, because the op only selects or rearranges values
    REROUND = enum.auto()  # from the input; the op averages values, so the result is rounded again
    JOIN = enum.auto()  # from one quantizer that all the inputs share
    PROBABILITY = enum.auto()  # from the fixed range 0..1
    SIGNED_UNIT = enum.auto()  # from the fixed range -1..1
    LOG_PROBABILITY = enum.auto()  # from the fixed range -16..0


class Axes:
    """How an op treats the axes of its input. This base class assumes nothing, which is safe for any op."""

    def keeps_samples_apart(self, attrs: Attrs, ndim: int) -> bool:
        """Whether each sample's result depends on that sample alone."""
        return False

    def before_transpose(self, attrs: Attrs, order: tuple[int, ...]) -> Attrs | None:
        """The attrs that give the same result if the op is moved in front of a transpose by `order`, or None."""
        return None

    def dropped(self, attrs: Attrs) -> tuple[int, ...]:
        """The input axes that the op removes."""
        return ()


class _PerSample(Axes):
    def keeps_samples_apart(self, attrs: Attrs, ndim: int) -> bool:
        return True


class _Elementwise(_PerSample):
    def before_transpose(self, attrs: Attrs, order: tuple[int, ...]) -> Attrs:
        return attrs


class _AlongAxis(Axes):
    def keeps_samples_apart(self, attrs: Attrs, ndim: int) -> bool:
        return not {0, -ndim}.intersection(np.ravel(attrs["axis"]).tolist())

    def before_transpose(self, attrs: Attrs, order: tuple[int, ...]) -> Attrs:
        axis = attrs["axis"]
        return {**attrs, "axis": order[axis] if isinstance(axis, int) else tuple(sorted(order[i] for i in axis))}

    def dropped(self, attrs: Attrs) -> tuple[int, ...]:
        return tuple(np.ravel(attrs["axis"]).tolist()) if attrs.get("keepdims") is False else ()


OPAQUE = Axes()
ELEMENTWISE = _Elementwise()  # value by value; several operands broadcast
PER_SAMPLE = _PerSample()  # on (batch, ..., channels), one sample at a time
ALONG_AXIS = _AlongAxis()  # along the axes in attrs["axis"]


@dataclasses.dataclass(frozen=True)
class Weight:
    """An operand that gets a weight quantizer.

    The first weight's quantizer is `Node.weight_quant`. Any other weight's is `Node.inner_quant[place]`.
    """

    ndim: int
    place: str | None = None


@dataclasses.dataclass(frozen=True)
class Inner:
    """An activation quantizer inside an op, such as on an LSTM's gates.

    `place` is its key in `Node.inner_quant`. It has `width` times as many channels as the op's first result.
    """

    place: str
    scale: Scale = Scale.NEW
    width: int = 1


@dataclasses.dataclass(frozen=True)
class Result:
    """One result of an op that has several.

    `label` is the name suffix of the node that selects the result. `place` is the key of the result's quantizer in
    `Node.inner_quant`.
    """

    label: str
    place: str


@dataclasses.dataclass(frozen=True)
class Pattern:
    """A decomposition of an op into simpler ops, as frameworks or earlier releases record it.

    Attributes:
        tree: `(op, *operands)`, or `(op, attrs, *operands)`. An operand is another tree, a number, None, "x" for the
            input, "weight" for a second operand that does not depend on the model's inputs, or any other word for a
            number. A value in `attrs` may be a word too.
        holds: Takes those other words as keywords, and tells whether the tree equals the op for them.
        attrs: Takes them too, and gives the op's attrs.
    """

    tree: tuple[Any, ...]
    holds: Callable[..., bool] = lambda **words: True
    attrs: Callable[..., dict[str, Any]] = dict


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """One graph operation. Most ops need only the first five attributes.

    Operands come in this order: the input, the `weights`, the bias, and the state.

    Attributes:
        name: The op's name in checkpoints, so it must never change.
        run: The float definition in eval mode. It takes a node's operands, and its attrs as keywords.
        scale: Where the result gets its scale.
        axes: How the op treats its input's axes.
        attrs: For each attr, a validator for values that are read from a file.
        weights: The operands that get weight quantizers.
        has_bias: Whether a bias follows the weights. It may be None.
        normalizes: Whether the second and third operands are a gain and an offset for each channel.
        state: What training updates: the "statistics" in the last two operands, which fold into the
            weights of a layer before it, or a "counter" of random draws in the last operand.
        takes_indices: Whether the input holds row numbers, which must not be quantized.
        picks_by_index: Whether the second operand holds indices into the first.
        ranks: Whether the result is the place of the input's largest value, which ties would spoil.
        multiplies_matrices: Whether it is the product of two matrices, neither of which counts as a weight.
        attends: Whether it is attention, whose operands are the queries, keys, values, mask, bias and dropout counter.
        is_masked: Whether its second operand is a mask, which may have fewer axes than the first.
        scales_rows: Whether it is a norm of each vector on the last axis, whose input needs more than 8 bits.
        counts_places: Whether it reads only the length of its operand, and not the values.
        narrows: Whether placement put it before a layer, to round a value that other readers take at more bits.
        compares: Whether the op compares its two operands by the attr `relation`.
        results: The results, if there are several.
        inner: The activation quantizers inside the op, other than those of its results.
        run_rounded: For an op with inner quantizers: `run_rounded(operands, attrs, rounding, context)`,
            which calls `rounding(context, place, x)` at each inner quantizer. Attention calls it for dropout.
        clamp: The bounds, for an op that only clips, such as ReLU. Such an op is fused into the preceding node.
        makes_zeros: Whether a KEEP op can output zeros, which binary codes cannot represent.
        is_identity: Whether the op returns its input unchanged in eval mode. Files leave out its other operands.
        is_estimator: Whether its gradient is a straight-through estimate.
        is_random: Whether the op draws random numbers in eval mode too.
        is_arithmetic: Whether it is a sum, a difference, a product, a quotient or a negation, which need no table.
        commutes: Whether its two operands can be swapped.
        adds: Whether the result is the sum of its two operands, so that an error in one can cancel that in the other.
        mask: The op's role in attention masking. It "makes" a mask from a huge constant, "carries" a mask on
            (and can also make one), or "ends" the mask, as softmax does.
        patterns: Decompositions of the op that occur in imported models. Each match is merged into one node.
        decomposed_as: The ops that earlier releases imported in its place, where no pattern fits. Their names stay
            taken, so that other nodes keep theirs, and they select this node in overrides.
        was_unrolled: Whether earlier releases imported it step by step. The names of those nodes select it too.
        deployed_shape: For a transposed convolution: takes the attrs and the weight's shape, and gives that of the
            ordinary convolution's weight which files hold.
        infer: Gives the result's shape and dtype, where `axes` cannot and `run` would be slow or have side effects.
        inner_shapes: Takes the operands' shapes and the attrs, and gives by label those of values between its steps.
        least_sizes: Takes the attrs and the operands' shapes, and returns the minimum size of each axis of the
            result. This stops a damaged file from allocating more memory than it declares.
        generalize: Takes the attrs, the input's shapes and the result's shapes of traces at several sizes,
            and returns attrs that are valid for all those sizes, or None.
        following: For a resize: the attrs with which it takes its height and width from a second operand.
        follows_aspect: Takes the attrs and the result's shape, and tells whether the attrs may depend on the input's
            aspect ratio. A graph with such a node is traced at other ratios too before its sizes count as free.
        optional_attrs: The attrs that a node may lack.
    """

    name: str
    run: Function
    scale: Scale = Scale.NEW
    axes: Axes = OPAQUE
    attrs: Mapping[str, Callable[[Any], bool]] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    weights: tuple[Weight, ...] = ()
    has_bias: bool = False
    normalizes: bool = False
    state: Literal["statistics", "counter"] | None = None
    takes_indices: bool = False
    picks_by_index: bool = False
    ranks: bool = False
    multiplies_matrices: bool = False
    attends: bool = False
    is_masked: bool = False
    scales_rows: bool = False
    counts_places: bool = False
    narrows: bool = False
    compares: bool = False
    results: tuple[Result, ...] = ()
    inner: tuple[Inner, ...] = ()
    run_rounded: Function | None = None
    clamp: tuple[float, float] | None = None
    makes_zeros: bool = False
    is_identity: bool = False
    is_estimator: bool = False
    is_random: bool = False
    is_arithmetic: bool = False
    commutes: bool = False
    adds: bool = False
    mask: Literal["makes", "carries", "ends"] | None = None
    patterns: tuple[Pattern, ...] = ()
    decomposed_as: tuple[str, ...] = ()
    was_unrolled: bool = False
    deployed_shape: Callable[[Attrs, Shape], Shape] | None = None
    infer: Callable[..., tuple[Shape, Any]] | None = None
    inner_shapes: Callable[[Sequence[Shape], Attrs], Mapping[str, Shape]] | None = None
    least_sizes: Callable[[Attrs, Sequence[Shape]], Sequence[int]] | None = None
    generalize: Callable[[Sequence[Attrs], Sequence[Shape], Sequence[Shape]], Attrs | None] | None = None
    following: Attrs = dataclasses.field(default_factory=dict)
    follows_aspect: Callable[[Attrs, Shape], bool] = lambda attrs, shape: False
    optional_attrs: tuple[str, ...] = ()

    @property
    def is_layer(self) -> bool:
        """Whether it is a dense, convolution or embedding layer: one weight, and one result."""
        return bool(self.weights) and not self.results

    @property
    def is_dense(self) -> bool:
        return self.is_layer and self.has_bias and self.weights[0].ndim == 2

    @property
    def has_parameters(self) -> bool:
        return bool(self.weights) or self.normalizes

    @property
    def is_transposed(self) -> bool:
        return self.deployed_shape is not None

    @property
    def folds(self) -> bool:
        return self.state == "statistics"
