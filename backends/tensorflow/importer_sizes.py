"""Gives a Keras model watched sizes, while the sizes at which its graph is right are searched."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tensorflow.python.framework.ops import _EagerTensorBase

from multiquant.backend_api import Function, Tensor

from .framework import tf

SIZE_OPS = ("Shape", "ShapeN", "Size", "Rank")
_KINDS = {
    **dict.fromkeys(("Less", "LessEqual", "Greater", "GreaterEqual", "Maximum", "Minimum"), "order"),
    **dict.fromkeys(("Equal", "NotEqual"), "equality"),
    **dict.fromkeys(("FloorDiv", "FloorMod", "RealDiv", "Div", "Mod", "TruncateDiv", "TruncateMod"), "division"),
    **dict.fromkeys(("Ceil", "Floor", "Round", "Rint", "Cast"), "rounding"),
    **dict.fromkeys(("Pow", "Sqrt", "Log", "BitwiseAnd", "RightShift", "Abs"), "unknown"),
}


class SizeTensors:
    """Follows the tensors that come from `tf.shape`, and notes what is decided by them."""

    def __init__(self, watch: Any, symbol_of: Function) -> None:
        self._watch, self._symbol_of = watch, symbol_of

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._watch.reading(_EagerTensorBase, self._symbol_of, _tensor_shape):
            yield

    def see(self, name: str, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        symbols = [symbol for symbol in map(self._symbol_of, inputs) if symbol is not None]
        if name in SIZE_OPS:
            if not any(symbol.from_input for symbol in symbols):
                return
            frame: Any = sys._getframe()
            while str(frame.f_globals.get("__name__")).startswith(("tensorflow", "multiquant.backends")):
                frame = frame.f_back
            self._watch.sizes_of(symbols[0], symbols[0].shape, frame)
        elif symbols or not any(getattr(x, "_multiquant_sizes", None) is self for x in inputs):
            return
        elif name in _KINDS:
            self._note(name, [np.asarray(x) for x in inputs])
        for tensor in outputs:
            tensor._multiquant_sizes = self

    def _note(self, name: str, operands: Sequence[Any]) -> None:
        kind, first, last = _KINDS[name], operands[0], operands[-1]
        if first.dtype == bool or (kind == "rounding" and first.dtype.kind != "f"):
            return
        values = first if kind == "rounding" else first / last if kind == "division" else first - last
        for value in np.ravel(values)[:8].tolist():
            self._watch.note(name, "division" if kind == "rounding" else kind, value, is_own=True)


def _tensor_shape(sizes: tuple[int, ...]) -> Any:
    shape = tf.TensorShape(None)
    shape._dims = sizes
    return shape
