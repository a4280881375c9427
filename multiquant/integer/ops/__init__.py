"""The integer form of each op. Each file has `LOWERINGS`, keyed by graph op, and `KERNELS`, keyed by step op."""

from ...ir.operations import OPERATIONS
from ...ir.resolved import Unsupported
from ...ops.record import ELEMENTWISE
from ..builder import Lowering
from ..context import Kernel
from . import elementwise, layers, masks, moves, norms, products, recurrent, reductions

_FAMILIES = (elementwise, layers, masks, moves, norms, products, recurrent, reductions)
_FLOAT_ONLY = (
    *("fake_quant", "fake_quant_min_max", "binary", "ternary"),
    *("dorefa_weight", "dorefa_activation", "stochastic_round"),
)
_ADVICE = "Use an nn.Quantizer, or write it with the ops of docs/integers.md and ops.straight_through"

LOWERINGS: dict[str, Lowering] = {
    # An elementwise op becomes a look-up table, unless an entry below says otherwise.
    **{name: elementwise.lower_table for name, op in OPERATIONS.items() if op.axes is ELEMENTWISE},
    **{name: Unsupported(f"is a {name}, which has no integer form. {_ADVICE}") for name in _FLOAT_ONLY},
    "resize_cubic": Unsupported(
        "is a bicubic resize, which has no integer form. Use bilinear, or export to ONNX, which runs it in float"
    ),
    **{name: lowering for family in _FAMILIES for name, lowering in family.LOWERINGS.items()},
}
KERNELS: dict[str, Kernel] = {name: kernel for family in _FAMILIES for name, kernel in family.KERNELS.items()}
