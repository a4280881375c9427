"""Imports MindSpore without its notices."""

import contextlib
import io
import os
from collections.abc import Iterator

import numpy as np

from multiquant._base.silence import silenced

from ..scoped import temporarily

with silenced():
    import mindspore as ms
    from mindspore import mint, nn, ops
    from mindspore.common._grad_function import _Function as GradientFunction
    from mindspore.common.api import _pynative_executor
    from mindspore.graph.jit_context import jit_context

__all__ = ["GradientFunction", "is_compiling", "jit_context", "mint", "ms", "nn", "ops", "records_gradients"]

_FEW_CORES = 4


def _warm_up() -> None:
    on_cpu = ms.get_context("device_target") == "CPU"
    if on_cpu and (os.cpu_count() or 1) <= _FEW_CORES and "MS_DEV_LAUNCH_BLOCKING" not in os.environ:
        ms.runtime.launch_blocking()  # or its dispatch threads would spin on the cores that kernels need
    if on_cpu and (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        with contextlib.suppress(RuntimeError, ValueError):  # set already, or out of its range
            ms.device_context.cpu.op_tuning.threads_num(int(threads))
    # With NumPy 2, the first operation prints a traceback and raises. All later ones work.
    with contextlib.suppress(SystemError), contextlib.redirect_stderr(io.StringIO()):
        (ms.Tensor(np.ones(1, np.float32)) + 1).asnumpy()
    if on_cpu:
        pixel = ms.Tensor(np.ones((1, 1, 1, 1), np.float32))
        # With AVX-512, MindSpore's oneDNN convolves by its reference code, some 70 times slower than with AVX2.
        # Each framework's copy of oneDNN reads this variable once, so setting it briefly affects no other.
        is_chosen = "ONEDNN_MAX_CPU_ISA" in os.environ or "DNNL_MAX_CPU_ISA" in os.environ
        with contextlib.nullcontext() if is_chosen else temporarily(os.environ, ONEDNN_MAX_CPU_ISA="AVX2"):
            ops.conv2d(pixel, pixel).asnumpy()


with silenced():
    _warm_up()


def records_gradients() -> bool:
    return _pynative_executor.requires_grad()


@contextlib.contextmanager
def in_this_thread() -> Iterator[None]:
    """Unless launches block, MindSpore hands some operations to a thread of its own, past any dispatch mode."""
    was_off = _pynative_executor.disable_frontend_and_bprop_pipeline()
    try:
        yield
    finally:
        if not was_off:
            _pynative_executor.enable_frontend_and_bprop_pipeline()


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
