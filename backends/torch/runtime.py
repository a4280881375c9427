"""Modules, variables and gradients on torch."""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from multiquant.backend_api.contract import Array, Flag, Function, Shape, Tensor, Variable
from multiquant.backend_api.selection import wants_gpu

from . import ops

# Where each buffer was first attached.
_owners = WeakTensorKeyDictionary()
# After these, the bias corrections in its own Adam are 1.
_ENDLESS_STEPS = torch.full((), 1e30, dtype=torch.float32, device="cpu")


class Host(torch.nn.Module):
    _tied: tuple[str, ...] = ()

    def _attach(self, name: str, value: Any) -> None:
        if name in self._parameters or name in self._buffers or name in self._modules:
            same_kind = name in self._modules and isinstance(value, torch.nn.Module)
            if not same_kind:
                delattr(self, name)
        torch.nn.Module.__setattr__(self, name, value)
        if name in self._buffers:
            owner, other = _owners.setdefault(value, (weakref.ref(self), name))
            if (owner(), other) != (self, name) and owner() is not None:
                self._tied += (name,)
                owner()._tied += (other,)

    def _store(self, name: str, value: Tensor) -> None:
        # Replacing a buffer leaves what an earlier forward pass saved as it is, but would undo a tie.
        if name not in self._buffers or name in self._tied:
            getattr(self, name).data.copy_(value.detach())
        elif torch.compiler.is_compiling():
            self._buffers[name] = value.detach().clone()
        else:
            self._buffers[name] = torch.nn.Buffer(value.detach().clone())
            _owners[self._buffers[name]] = weakref.ref(self), name

    def _set_training(self, mode: bool) -> None:
        self.training = mode

    def _mode(self) -> Flag:
        return self.training


def _compile(function: Function) -> Function:
    torch.compiler.reset()  # closures of one function would count as its recompilations
    return torch.compile(function, fullgraph=True, dynamic=False)


HOST: type = Host
MODULE_TYPE: type = torch.nn.Module
COMPILERS: Mapping[str, Callable[[Function], Function]] = {"torch.compile": _compile}


def version() -> str:
    return str(torch.__version__)


def devices() -> list[str]:
    return ["cpu", "gpu"] if torch.cuda.is_available() else ["cpu"]


def tensor(array: Array, like: Variable = None) -> Tensor:
    device = like.device if like is not None else "cuda" if wants_gpu("gpu" in devices()) else "cpu"
    return torch.from_numpy(np.array(array, order="C")).to(device)


def variable(array: Array, trainable: bool, buffer: bool, like: Variable = None) -> Variable:
    value = tensor(array, like)
    return torch.nn.Buffer(value) if buffer else torch.nn.Parameter(value, requires_grad=trainable)


def is_variable(value: Any) -> bool:
    return isinstance(value, (torch.nn.Parameter, torch.nn.Buffer))


def is_trainable(variable: Variable) -> bool:
    return isinstance(variable, torch.nn.Parameter) and variable.requires_grad


def is_buffer(variable: Variable) -> bool:
    return not isinstance(variable, torch.nn.Parameter)


def set_trainable(variable: Variable, trainable: bool) -> None:
    variable.requires_grad_(trainable)


def read(variable: Variable) -> Tensor:
    return variable


def write(variable: Variable, value: Tensor) -> None:
    with torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext():
        variable.copy_(value)


def has_reached(variable: Variable, level: float) -> bool:
    if torch.compiler.is_compiling() or type(variable) is not torch.Tensor:
        return False
    if variable.is_meta:  # it has no value to wait for
        return True
    # A write changes the version or replaces the tensor, unless it goes through `.data`.
    now = None if ops.is_concrete(variable) or variable.is_inference() else (level, variable._version)
    if now is None or vars(variable).get("_reached") != now:
        if not variable >= level:
            return False
        variable.__dict__["_reached"] = now
    return True


def members(module: Any) -> tuple[dict[str, Variable], dict[str, Any]]:
    variables = {**module._parameters, **module._buffers}
    return (
        {name: value for name, value in variables.items() if value is not None},
        {name: value for name, value in module._modules.items() if value is not None},
    )


def move(module: Any, like: Variable) -> None:
    module.to(like.device)


def set_training(module: Any, mode: bool) -> None:
    module.training = mode


def gradients(
    function: Function, args: Sequence[Tensor], variables: Sequence[Variable] | None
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


def adam(items: Sequence[tuple[Variable, Tensor, Variable, Variable]], rate: Tensor, eps: Tensor, betas: Shape) -> bool:
    # The kernel takes eps as a number, which a GPU would have to send to the host.
    if not ops.is_concrete(rate) or not all([_is_plain(x) and _is_plain(grad) for x, grad, _, _ in items]):
        return False
    parameters, grads, means, squares = map(list, zip(*items, strict=True))
    if not all([parameter.is_contiguous() for parameter in parameters]):  # it pairs values by their place in memory
        return False
    grads, steps = [grad.contiguous() for grad in grads], [_ENDLESS_STEPS] * len(items)
    options = {"lr": rate.item(), "eps": eps.item(), "beta1": betas[0], "beta2": betas[1], "weight_decay": 0.0}
    torch._fused_adam_(parameters, grads, means, squares, [], steps, amsgrad=False, maximize=False, **options)
    torch.autograd.graph.increment_version(parameters)
    return True


def _is_plain(x: Tensor) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu and x.dtype is torch.float32 and not x.is_sparse


def when(condition: Tensor, action: Callable[[], None]) -> None:
    if condition:
        action()


def no_gradients() -> contextlib.AbstractContextManager[Any]:
    return torch.no_grad()


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def accelerate(step: Function) -> Function:
    return step
