"""Primitives on torch tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from multiquant.backend_api import Array, Function, Pairs, Shape, Tensor
from multiquant.backend_api.operands import number_dtype, plain_array


def asarray(value: Any, like: Tensor = None) -> Tensor:
    if isinstance(value, torch.Tensor):
        return value
    like = like if isinstance(like, torch.Tensor) else None
    device = None if like is None else like.device
    if isinstance(value, (int, float)):
        name = number_dtype(value, None if like is None else dtype(like))
        return torch.full((), value, dtype=getattr(torch, name), device=device)
    if torch.compiler.is_compiling():
        made = torch.as_tensor(value, device=device)
        return made.float() if made.dtype == torch.float64 else made
    return torch.from_numpy(plain_array(value).copy()).to(device)


def to_numpy(x: Tensor) -> Array:
    return (x.float() if x.dtype == torch.bfloat16 else x).detach().cpu().numpy().copy()


def is_eager() -> bool:
    """False inside a compiler, a tracer or a function transform such as vmap."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())


def in_forward_mode() -> bool:
    """Whether derivatives are being carried forward, as by `torch.func.jvp`."""
    return not torch.compiler.is_compiling() and torch.autograd.forward_ad._current_level >= 0


def is_concrete(x: Tensor) -> bool:
    return is_eager() and x.is_cpu and type(x) in (torch.Tensor, torch.nn.Parameter)


def dtype(x: Tensor) -> str:
    return "float32" if x.dtype == torch.float32 else str(x.dtype)[len("torch.") :]


def cast(x: Tensor, dtype: str) -> Tensor:
    return x if dtype == "float32" and x.dtype == torch.float32 else x.to(getattr(torch, dtype))


def shape(x: Tensor) -> Shape:
    return tuple(x.shape)


def arange(size: Any, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)


def _sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x.detach(), torch.sign(x))  # torch.sign makes NaN 0


_UNARY: dict[str, Function] = {
    "relu6": functional.relu6,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sign": _sign,
}
_BITWISE = {"and": torch.bitwise_and, "xor": torch.bitwise_xor, "shift_right": torch.bitwise_right_shift}


def unary(name: str, x: Tensor) -> Tensor:
    return _UNARY[name](x) if name in _UNARY else getattr(torch, name)(x)


def bitwise(name: str, x: Tensor, other: Any) -> Tensor:
    return _BITWISE[name](x, other)


def divide(a: Tensor, b: Tensor) -> Tensor:
    # Compiled code, and GPU kernels for a scalar divisor, may multiply by the reciprocal instead.
    if a.is_cpu and not torch.compiler.is_compiling():
        return a / b
    return (a.double() / b.double()).float()


def exact_sqrt(x: Tensor) -> Tensor:
    return x.double().sqrt().float()


def optimization_barrier(x: Tensor) -> Tensor:
    return x


def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


_updates: list[tuple[Function, Any]] = []


@torch.compiler.assume_constant_result
def _number_of(update: Function, settings: Any) -> int:
    if (update, settings) not in _updates:
        _updates.append((update, settings))
    return _updates.index((update, settings))


# A custom op hides this from torch.compile, which is slow to compile a branch that runs once. torch.cond fails on it.
@torch.library.custom_op(
    "multiquant::update_if",
    mutates_args=(),
    schema="(Tensor condition, SymInt number, Tensor x, Tensor[] state) -> Tensor[]",
)
def _opaque_update_if(
    condition: torch.Tensor, number: int, x: torch.Tensor, state: list[torch.Tensor]
) -> list[torch.Tensor]:
    update, settings = _updates[number]
    return [item.clone() for item in (update(settings, x, tuple(state)) if condition else state)]


_opaque_update_if.register_fake(lambda condition, number, x, state: [torch.empty_like(item) for item in state])


def update_if(condition: Tensor, update: Function, settings: Any, x: Tensor, state: Shape) -> Any:
    if torch.compiler.is_compiling():
        return tuple(_opaque_update_if(condition, _number_of(update, settings), x, list(state)))
    return update(settings, x, state) if condition else state


_REDUCE = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin, "max": torch.amax}


def reduce(name: str, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return _REDUCE[name](x, dim=axes, keepdim=keepdims)


def softmax(x: Tensor, axis: int, log: bool) -> Tensor:
    return torch.log_softmax(x, axis) if log else torch.softmax(x, axis)


def sort(x: Tensor, axis: int) -> Tensor:
    return torch.sort(x, axis).values


def take(table: Tensor, indices: Tensor) -> Tensor:
    return functional.embedding(indices, table) if table.ndim == 2 else table[indices]


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def reshape(x: Tensor, shape: Shape) -> Tensor:
    return x.reshape(shape)


def index(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    return x[index]


def transpose(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return x.permute(axes)


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat(list(tensors), axis)


def pad(x: Tensor, widths: Pairs, value: float) -> Tensor:
    if (
        x.ndim == 2 and isinstance(x.shape[0], int) and x.shape[0] == 0 == sum(widths[0])
    ):  # torch 2.6 pads no empty tensor
        return x.reshape(0, x.shape[1] + sum(widths[1]))
    return functional.pad(x, [width for pair in reversed(widths) for width in pair], value=value)


def zeros_like(x: Tensor) -> Tensor:
    return torch.zeros_like(x)


# Both are views without a copy: torch's kernels accept NHWC memory under NCHW axes.
def nchw(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def conv2d(x: Tensor, weight: Tensor, stride: Shape, padding: Pairs, dilation: Shape, groups: int) -> Tensor:
    (top, bottom), (left, right) = padding
    if top != bottom or left != right:
        x, top, left = pad(x, ((0, 0), *padding, (0, 0)), 0.0), 0, 0
    if groups > 1 and 1 in weight.shape[:2] and torch.compiler.is_compiling():
        # Inductor gives the copy below a stride of 0 on such an axis, and the grouped kernel then reads it wrongly.
        kernel = weight.permute(3, 2, 0, 1)
    else:
        kernel = nchw(weight.permute(3, 0, 1, 2).contiguous())
    return nhwc(functional.conv2d(nchw(x), kernel, None, stride, (top, left), dilation, groups))


def pool2d(name: str, x: Tensor, size: Shape, stride: Shape) -> Tensor:
    pool = functional.max_pool2d if name == "max" else functional.avg_pool2d
    return nhwc(pool(nchw(x), size, stride))


def stop_gradient(x: Tensor) -> Tensor:
    return x.detach()


# Not surrogate + (value - surrogate).detach(): that sum rounds, and is NaN at infinity.
class _StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, surrogate: Tensor) -> Tensor:
        return value.clone()  # an input returned as it is could not be edited in place

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


# A class of its own, since torch.compile refuses any function that has a `jvp`.
class _StraightThroughForward(_StraightThrough):
    @staticmethod
    def jvp(ctx: Any, of_value: Tensor, of_surrogate: Tensor) -> Tensor:
        return of_surrogate.clone()


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    return (_StraightThroughForward if in_forward_mode() else _StraightThrough).apply(value.detach(), surrogate)


class _ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.clamp(-1, 1)


def clip_gradient(x: Tensor) -> Tensor:
    return _ClipGradient.apply(x)
