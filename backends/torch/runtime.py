"""Modules and variables on torch."""

import contextlib
import functools
import sys
import weakref
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from multiquant._base import Error
from multiquant.backend_api import Array, Flag, Function, Tensor, Variable
from multiquant.backend_api.selection import wants_gpu

from . import checkpointing, ops

# The module and name under which each buffer was first attached, to find buffers that modules share.
_owners = WeakTensorKeyDictionary()


def _announced(register: Function) -> Any:
    @functools.wraps(register)
    def announced(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._before_hooking()
        return register(self, *args, **kwargs)

    return announced


class Host(torch.nn.Module):
    _tied: tuple[str, ...] = ()

    register_forward_hook = _announced(torch.nn.Module.register_forward_hook)
    register_forward_pre_hook = _announced(torch.nn.Module.register_forward_pre_hook)
    register_backward_hook = _announced(torch.nn.Module.register_backward_hook)
    register_full_backward_hook = _announced(torch.nn.Module.register_full_backward_hook)
    register_full_backward_pre_hook = _announced(torch.nn.Module.register_full_backward_pre_hook)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if checkpointing.may_be_active():
            return checkpointing.run(self, super().__call__, args, kwargs)
        return super().__call__(*args, **kwargs)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._restored()

    def add_module(self, name: str, module: Any) -> None:
        self._check_change(name, module)
        super().add_module(name, module)

    def register_parameter(self, name: str, param: Any) -> None:
        if name.endswith("_orig") and name.removesuffix("_orig") in self._parameters:  # the first step of pruning
            self._check_reparametrizing("prune")
        if name.endswith("_g") and (caller := sys._getframe(1)).f_globals["__name__"] == "torch.nn.utils.weight_norm":
            self._check_weight_norm(name.removesuffix("_g"), caller.f_locals["weight"])
        super().register_parameter(name, param)

    def _check_weight_norm(self, name: str, weight: Variable) -> None:
        try:
            self._check_reparametrizing("apply weight_norm to")
        except Error:  # torch has already taken the weight out, and only its own frame still has it
            object.__setattr__(self, "_parameters", {name: weight, **self._parameters})
            raise

    def _attach(self, name: str, value: Any) -> None:
        if name in self._parameters or name in self._buffers or name in self._modules:
            same_kind = name in self._modules and isinstance(value, torch.nn.Module)
            stays_buffer = name in self._buffers and isinstance(value, torch.Tensor) and is_buffer(value)
            if not same_kind and not stays_buffer:
                torch.nn.Module.__delattr__(self, name)
        torch.nn.Module.__setattr__(self, name, value)
        if name in self._buffers:
            owner, other = _owners.setdefault(value, (weakref.ref(self), name))
            if (owner(), other) != (self, name) and owner() is not None:
                self._tied += (name,)
                owner()._tied += (other,)

    def _store(self, name: str, value: Tensor) -> None:
        # A buffer is replaced, so that a pending backward pass keeps its old value. A shared one is written in place.
        if name not in self._buffers or name in self._tied:
            getattr(self, name).data.copy_(value.detach())
        elif torch.compiler.is_compiling():
            self._buffers[name] = value.detach().clone()
        else:
            self._buffers[name] = torch.nn.Buffer(value.detach().clone())
            _owners[self._buffers[name]] = weakref.ref(self), name

    def _mode(self) -> Flag:
        return self.training


HOST: type = Host
MODULE_TYPE: type = torch.nn.Module


def version() -> str:
    return str(torch.__version__)


def devices() -> list[str]:
    return ["cpu", "gpu"] if torch.cuda.is_available() else ["cpu"]


def tensor(array: Array, like: Variable = None) -> Tensor:
    device = like.device if like is not None else "cuda" if wants_gpu("gpu" in devices()) else "cpu"
    return torch.from_numpy(np.array(array, order="C")).to(device)


def variable(array: Array, trainable: bool, buffer: bool, like: Variable = None) -> Variable:
    with torch.inference_mode(False):  # or it could never be written outside that mode
        value = tensor(array, like).clone()  # into torch's own memory, which `stamps` can watch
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
    if not torch.compiler.is_compiling():
        torch.clear_autocast_cache()  # which would keep the earlier values until its block ends
    with torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext():
        variable.copy_(value)


def has_reached(variable: Variable, level: float) -> bool:
    if torch.compiler.is_compiling() or type(variable) is not torch.Tensor:
        return False
    if variable.is_meta:  # it has no value to wait for
        return True
    # The answer is cached by the tensor's version, which every write changes unless it goes through `.data`.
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


def set_training(module: Any, mode: bool) -> None:
    module.training = mode
