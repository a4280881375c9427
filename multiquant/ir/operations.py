"""The table of every graph operation's record, by the name that checkpoints store."""

from collections.abc import Sequence

from ..backend_api import Tensor
from ..ops import (
    attending,
    attributes,
    blocks,
    elementwise,
    layers,
    lengths,
    noise,
    norms,
    operators,
    picking,
    recurrent,
    reductions,
    resizing,
    shapes,
    transposed,
)
from ..ops.record import Op, Scale
from ..quant import affine, low_bit, min_max, stochastic


def _input(*, holds_bytes: bool = False, keyword: str = "", settings: tuple[str, ...] = ()) -> Tensor:
    raise AssertionError("inputs are given, not computed")


def _quantize(x: Tensor, *, quantizer: str) -> Tensor:
    return x


def _item(results: Sequence[Tensor], *, index: int) -> Tensor:
    return results[index]


_INPUT = {
    "holds_bytes": attributes.flag,
    "keyword": lambda x: isinstance(x, str),
    "settings": lambda x: isinstance(x, tuple) and all(isinstance(item, str) for item in x),
}
# These ops compute nothing. Passes detect them by `Node.is_input`, `Node.quantizer` and `Node.result_index`.
_STRUCTURE = (
    Op("input", _input, attrs=_INPUT, optional_attrs=tuple(_INPUT)),
    Op("quantize", _quantize, attrs={"quantizer": lambda x: isinstance(x, str)}, is_identity=True),
    Op("item", _item, Scale.KEEP, attrs={"index": attributes.whole(0)}),
)
_FAMILIES = [elementwise, layers, noise, operators, recurrent, reductions, resizing, shapes]
_FAMILIES += [attending, blocks, lengths, norms, picking, transposed, affine, low_bit, min_max, stochastic]

OPERATIONS: dict[str, Op] = {op.name: op for ops in (_STRUCTURE, *(file.RECORDS for file in _FAMILIES)) for op in ops}
