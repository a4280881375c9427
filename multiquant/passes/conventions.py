"""The activation specs that integer runtimes need in place of the config's."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ..ir.graph import Graph, Node
from ..ops.record import Scale
from ..quant.formats import FORMATS
from ..quant.spec import Spec, scheme_of
from .blocks import wide_values

FLOAT = Spec.parse("float")
_WIDE_BITS = 16
_FIXED = (Scale.PROBABILITY, Scale.SIGNED_UNIT)


@dataclasses.dataclass(frozen=True)
class Conventions:
    """What a runtime's kernels need of activation quantizers.

    Attributes:
        fixed_ranges: The ops, other than softmax, whose kernels give only a fixed range.
        fills_storage: Whether int8 and int16 use their lowest code, as kernels do unless a further op clips it.
        is_signed_if_wide: Whether codes of more than 8 bits have no zero point.
        with_operators: The elementwise ops that it runs better one by one than as one table. If it has any, it has no
            tables of more than 8 bits.
        only_8_bits: The ops that take and give at most 8 bits, even in a transformer's blocks.
        in_blocks: If it is better served by floats between the layers of those blocks, the range rule and granularity
            of the dense layers' inputs there. "" keeps the config's.
    """

    fixed_ranges: Mapping[str, Scale] = dataclasses.field(default_factory=dict)
    fills_storage: bool = False
    is_signed_if_wide: bool = False
    with_operators: frozenset[str] = frozenset()
    only_8_bits: tuple[str, ...] = ()
    in_blocks: str | None = None

    def wide_values(self, graph: Graph, source: Any) -> set[str]:
        """The values that get more bits than the config's `source`, which must have one stored range for that."""
        if not isinstance(source, Spec) or source == FLOAT or source.bits >= _WIDE_BITS:
            return set()
        is_static = scheme_of(source, "activations").is_static_per_tensor
        return wide_values(graph, self.in_blocks is not None, self.only_8_bits) if is_static else set()

    def widened(self, source: Spec) -> Spec:
        if self.in_blocks is not None:
            return FLOAT
        # A rule that clips would gain nothing at 16 bits, and lose the outliers.
        return Spec("int", _WIDE_BITS, range="minmax", pow2=source.pow2, full=True)

    def narrowed(self, source: Any) -> Any:
        """The spec for the input of dense layers that floats lie between. A config that names a range rule keeps it."""
        is_usual = _is_wide(source) and source.bits == 8 and source.range is None and not source.pow2
        return Spec.parse(f"uint8/{self.in_blocks}") if self.in_blocks and is_usual else source

    def adapted(self, source: Any) -> Any:
        """The activation spec that stands for `source` on this runtime."""
        if not isinstance(source, Spec) or not FORMATS[source.format].is_integer:
            return source
        if self.is_signed_if_wide and source.bits > 8:
            source = dataclasses.replace(source, format="int", narrow=False)
        fills = self.fills_storage and source.bits in (8, 16) and FORMATS[source.format].switch == "full"
        return dataclasses.replace(source, full=True) if fills else source

    def fixed_spec(self, node: Node, source: Any) -> Any:
        """The spec for a node with a fixed output range; for any other, `source`."""
        return self.spec_for(self.fixed_ranges.get(node.op, node.operation.scale), source)

    def spec_for(self, scale: Scale, source: Any) -> Any:
        if self.is_signed_if_wide and _is_wide(source) and source.bits > 8:
            return for_scale(Scale.SIGNED_UNIT, dataclasses.replace(source, bits=16)) if scale in _FIXED else source
        return for_scale(scale, source)

    def prefers_table(self, nodes: Sequence[Node], source: Any) -> bool:
        """Whether a chain with these nodes, whose result has the spec `source`, is better as one table."""
        computing = [node for node in nodes if not node.keeps_grid]
        if isinstance(source, Spec) and source.bits > 8:  # such a table takes 128 KB
            return not self.with_operators and not all(node.operation.is_arithmetic for node in computing)
        return any(node.op not in self.with_operators for node in computing)


def _is_wide(source: Any) -> bool:
    return isinstance(source, Spec) and FORMATS[source.format].is_integer and source.bits >= 8


def for_edge(source: Any) -> Any:
    return source if _is_wide(source) else Spec("uint", 8, range="ema", pow2=isinstance(source, Spec) and source.pow2)


def for_scale(scale: Scale, source: Any) -> Any:
    """The spec for an op with a fixed output range, as integer runtimes have it; for any other op, `source`."""
    bits = source.bits if _is_wide(source) else 8
    if scale is Scale.PROBABILITY:
        return Spec("uint", bits, range="fixed", range_args=(0.0, 1 - 2.0**-bits))
    if scale is Scale.LOG_PROBABILITY:
        return Spec("uint", 8, range="fixed", range_args=(-255 / 16, 0.0))
    if scale is Scale.SIGNED_UNIT:
        return Spec("int", bits, range="fixed", range_args=(-1.0, 1 - 2.0 ** (1 - bits)), full=True)
    return source
