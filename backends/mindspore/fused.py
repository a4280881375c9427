"""The shared CPU kernels, on zero-copy views of MindSpore tensors."""

from typing import Any

import numpy as np

from multiquant.contract import Array, Tensor

from .framework import GradientFunction, ms


def takes(x: Tensor) -> bool:
    return x.size > 0 and x.device == "CPU"


def _view(x: Tensor) -> Array:
    return np.asarray(x.asnumpy(), order="C")


# Unlike a Cell with a bprop, this can carry the mask to the backward pass without making it an output.
class _FakeQuant(GradientFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, grid: Any) -> Tensor:
        y, ctx.inside = np.empty(x.shape, np.float32), np.empty(x.shape, np.bool_)
        grid.quantize(_view(x), y, ctx.inside)
        ctx.grid = grid
        ctx.x = _view(x).copy() if ctx.needs_input_grad[1] else None
        return ms.Tensor.from_numpy(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        from .. import kernels

        incoming, x_grad = _view(grad), np.empty(grad.shape, np.float32)
        kernels.mask_gradient(incoming, ctx.inside, x_grad)
        scale_grad = None if ctx.x is None else ms.Tensor(ctx.grid.scale_gradient(incoming, ctx.x))
        return ms.Tensor.from_numpy(x_grad), scale_grad, None


def fake_quant(
    x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor, qmin: float, qmax: float, learn: bool
) -> Tensor:
    from .. import kernels  # numba is slow to import

    grid = kernels.Grid(x.shape, _view(scale), _view(zero_point), draw, qmin, qmax)
    return _FakeQuant.apply(x, scale if learn else None, grid)


def finite_range(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from .. import kernels

    low, high, found = kernels.finite_range(_view(blocks))
    return ms.Tensor(low), ms.Tensor(high), ms.Tensor(found > 0)
