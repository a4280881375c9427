"""Imports MindSpore without its notices."""

import contextlib
import io

import numpy as np

from ..shared import silenced

with silenced():
    import mindspore as ms
    from mindspore import mint, nn, ops
    from mindspore.common._grad_function import _Function as GradientFunction

    # With NumPy 2, the first operation prints a traceback and raises. All later ones work.
    with contextlib.suppress(SystemError), contextlib.redirect_stderr(io.StringIO()):
        (ms.Tensor(np.ones(1, np.float32)) + 1).asnumpy()

__all__ = ["GradientFunction", "is_compiling", "mint", "ms", "nn", "ops"]


class _IsCompiling(ops.PrimitiveWithInfer):
    """True where the compiler evaluates it, and False where Python calls it."""

    def __init__(self) -> None:
        super().__init__("multiquant_is_compiling")
        self.set_const_prim(True)

    def __infer__(self) -> dict[str, object]:
        return {"dtype": None, "shape": None, "value": True}

    def __call__(self) -> bool:
        return False


is_compiling = _IsCompiling()
