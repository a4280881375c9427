"""The shared CPU kernels, on zero-copy views of torch tensors."""

from typing import Any

import torch

from multiquant.contract import Array, Tensor


def _view(x: Tensor) -> Array:
    return x.detach().contiguous().numpy()


class _FakeQuant(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, grid: Any) -> Tensor:
        y = torch.empty(x.shape, dtype=torch.float32, device="cpu")
        inside = torch.empty(x.shape, dtype=torch.bool, device="cpu")
        grid.quantize(_view(x), y.numpy(), inside.numpy())
        ctx.grid = grid
        ctx.save_for_backward(inside, x if ctx.needs_input_grad[1] else None)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        from .. import kernels

        inside, x = ctx.saved_tensors
        x_grad = scale_grad = None
        if ctx.needs_input_grad[0] and grad.requires_grad:  # a second derivative is being taken
            x_grad = torch.where(inside, grad, 0.0)
        elif ctx.needs_input_grad[0]:
            x_grad = torch.empty(grad.shape, dtype=torch.float32, device="cpu")
            kernels.mask_gradient(_view(grad), inside.numpy(), x_grad.numpy())
        if ctx.needs_input_grad[1]:
            scale_grad = torch.from_numpy(ctx.grid.scale_gradient(_view(grad), _view(x)))
        return x_grad, scale_grad, None


def fake_quant(
    x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor, qmin: float, qmax: float, learn: bool
) -> Tensor:
    from .. import kernels  # numba is slow to import

    grid = kernels.Grid(tuple(x.shape), _view(scale), _view(zero_point), draw, qmin, qmax)
    return _FakeQuant.apply(x, scale if learn else None, grid)


def finite_range(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from .. import kernels

    low, high, found = torch.from_numpy(kernels.finite_range(_view(blocks)))
    return low, high, found > 0
