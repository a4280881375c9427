"""Gradients, Adam and devices on torch."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from multiquant.backend_api import Function, Shape, Tensor, Variable, contract

from . import ops

# A huge step count switches off the bias correction in torch's fused Adam.
_ENDLESS_STEPS = torch.full((), 1e30, dtype=torch.float32, device="cpu")


def _compile(function: Function) -> Function:
    torch.compiler.reset()  # closures of one function would count as its recompilations
    return torch.compile(function, fullgraph=True, dynamic=False)


def _is_plain(x: Tensor) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu and x.dtype is torch.float32 and not x.is_sparse


class Training(contract.Training):
    # Older versions cannot take a model as one graph.
    COMPILERS: Mapping[str, Function] = {"torch.compile": _compile} if torch.__version__ >= "2.13.dev0" else {}

    def gradients(
        self, function: Function, args: Sequence[Tensor], variables: Sequence[Variable] | None
    ) -> tuple[Tensor, Any, list[Tensor]]:
        if variables is None:
            args = variables = [arg.detach().requires_grad_(arg.is_floating_point()) for arg in args]
        with torch.enable_grad():
            # Copies, since a function may edit its arguments in place, which torch forbids for leaves.
            value, extras = function(*([arg.clone() for arg in args] if args is variables else args))
        wanted = [variable for variable in variables if variable.requires_grad] if value.requires_grad else []
        found = torch.autograd.grad(value, wanted, allow_unused=True) if wanted else ()
        by_id = {id(variable): grad for variable, grad in zip(wanted, found, strict=True) if grad is not None}
        grads = [by_id[id(item)] if id(item) in by_id else torch.zeros_like(item) for item in variables]
        return value.detach(), tuple(extra.detach() for extra in extras), grads

    def no_gradients(self) -> contextlib.AbstractContextManager[Any]:
        return torch.no_grad()

    def adam(self, items: Sequence[tuple[Variable, ...]], rate: Tensor, eps: Tensor, betas: Shape) -> bool:
        # The kernel takes eps as a number, which a GPU would have to send to the host.
        if not ops.is_concrete(rate) or not all([_is_plain(x) and _is_plain(grad) for x, grad, _, _ in items]):
            return False
        parameters, grads, means, squares = map(list, zip(*items, strict=True))
        if not all([parameter.is_contiguous() for parameter in parameters]):  # the kernel pairs values by their address
            return False
        grads, steps = [grad.contiguous() for grad in grads], [_ENDLESS_STEPS] * len(items)
        options = {"lr": rate.item(), "eps": eps.item(), "beta1": betas[0], "beta2": betas[1], "weight_decay": 0.0}
        torch._fused_adam_(parameters, grads, means, squares, [], steps, amsgrad=False, maximize=False, **options)
        torch.autograd.graph.increment_version(parameters)
        return True

    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        if not all([x.dtype is torch.float32 and not x.is_sparse for x in tensors]):
            tensors = [(x.coalesce().values() if x.is_sparse else x).float() for x in tensors]
        norms = torch._foreach_norm(list(tensors))
        return torch.stack([norm.to(norms[0].device) for norm in norms]).square()

    def copies(self, variables: Sequence[Variable | None]) -> list[Any]:
        with torch.no_grad():
            return [None if item is None or item.layout is not torch.strided else item.clone() for item in variables]

    def move(self, module: Any, like: Variable) -> None:
        module.to(like.device)

    def wait(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
