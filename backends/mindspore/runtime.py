"""Modules and variables on MindSpore."""

import functools
import itertools
from typing import Any

import numpy as np

from multiquant._base import InvalidValue
from multiquant.backend_api import Array, Flag, Function, Tensor, Variable
from multiquant.backend_api.selection import wants_gpu

from ..module_copy import blank, copy_module
from ..scoped import temporarily
from . import checkpointing, nchw_views, precision
from .framework import is_compiling, jit_context, ms, nn, ops

_serial_numbers = itertools.count()
_BASE = nn.Cell()


def _announced(register: Function) -> Any:
    @functools.wraps(register)
    def announced(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._before_hooking()
        return register(self, *args, **kwargs)

    return announced


class Host(nn.Cell):
    forward: Function
    training: bool
    _product_dtype: Any = None

    register_forward_hook = _announced(nn.Cell.register_forward_hook)
    register_forward_pre_hook = _announced(nn.Cell.register_forward_pre_hook)
    register_backward_hook = _announced(nn.Cell.register_backward_hook)
    register_backward_pre_hook = _announced(nn.Cell.register_backward_pre_hook)

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        nn.Cell.__init__(self)
        # A compiled graph reads the mode from this parameter. It is not model state, so the cell does not register it.
        switch = ms.Parameter(ms.Tensor(1.0, ms.float32), f"training_{next(_serial_numbers)}", requires_grad=False)
        self.__dict__.update(_training_variable=switch, _names={})
        self._set_training(True)

    def _user_attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names if hasattr(self, name)}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = copy_module(self, memo, _copy_variable)
        twin._add_hooks(self._hooks())
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        buffers = {name: is_buffer(variable) for name, variable in members(self)[0].items()}  # pickling loses these
        return blank, (type(self),), (self._user_attributes(), buffers, self.training, self._hooks())

    def __setstate__(self, state: Any) -> None:
        attributes, buffers, training, hooks = state
        for name, value in attributes.items():
            if name in buffers:
                value._is_buffer, value.name = buffers[name], name
            self._attach(name, value)
        self._set_training(training)
        self._add_hooks(hooks)
        self._restored()

    def _hooks(self) -> list[tuple[str, Function, dict[str, bool]]]:
        """The kind, the function and the options of each of this cell's hooks."""
        options = {"with_kwargs": "with_kwargs", "always_call": "always_called"}
        return [
            (
                kind,
                hook,
                {name: True for name, table in options.items() if key in vars(self).get(f"_{kind}_{table}", ())},
            )
            for kind in ("forward_pre_hook", "forward_hook", "backward_pre_hook", "backward_hook")
            for key, hook in getattr(self, f"_{kind}").items()
        ]

    def _add_hooks(self, hooks: list[tuple[str, Function, dict[str, bool]]]) -> None:
        for kind, hook, options in hooks:
            getattr(nn.Cell, f"register_{kind}")(self, hook, **options)

    def insert_child_to_cell(self, child_name: str, child_cell: Any) -> None:
        self._check_change(child_name, child_cell)
        super().insert_child_to_cell(child_name, child_cell)

    def recompute(self, **options: Any) -> None:
        self._check_alone("recompute only")
        super().recompute(**options)

    def _attach(self, name: str, value: Any) -> None:
        names = self.__dict__.get("_names")
        if names is not None and name == "training":
            self._set_training(value)
            return
        if names is not None and not hasattr(_BASE, name) and not name.startswith(("__", "_func_graph")):
            same_kind = name in self._cells and isinstance(value, nn.Cell)
            if name in names and hasattr(self, name) and not same_kind:
                nn.Cell.__delattr__(self, name)
            names[name] = None
        if isinstance(value, (list, tuple)) or name == "_recompute_cell":  # which is no part of the model
            object.__setattr__(self, name, value)
        elif isinstance(value, nn.Cell):  # as Cell does it, but for any name, not only ASCII words
            for path, parameter in value.parameters_and_names():
                parameter.name = f"{name}.{path}"
            self._cells[name] = value
        else:
            nn.Cell.__setattr__(self, name, value)

    def _store(self, name: str, value: Tensor) -> None:
        ops.assign(getattr(self, name), ops.stop_gradient(value))

    def add_flags(self, **flags: Any) -> Any:  # set_train ends here
        if "training" in flags and flags["training"] != self.training:
            write(self._training_variable, ms.Tensor(float(flags["training"]), ms.float32))
        asked = [dtype for flag, dtype in precision.FLAGS.items() if flags.get(flag)]
        if asked and self._is_ours():
            self.__dict__.update(_product_dtype=asked[0], mixed_precision_type=precision.OFF)
            flags = {name: value for name, value in flags.items() if name not in precision.FLAGS}
        return super().add_flags(**flags)

    def _is_ours(self) -> bool:
        return (type(self).forward.__module__ or "").startswith("multiquant.")

    def _set_training(self, mode: bool) -> None:
        self.add_flags(training=mode)

    def _mode(self) -> Flag:
        return self._training_variable > 0 if is_compiling() else self.training

    def _runs_no_user_code(self) -> bool:
        """Whether a call runs none but the library's own code."""
        is_built_in = (type(self).forward.__module__ or "").startswith(("multiquant.nn.", "multiquant.simulate."))
        is_changed = "forward" in vars(self) or "construct" in vars(self) or type(self).construct is not Host.construct
        hooks = self._forward_pre_hook, self._forward_hook, self._backward_pre_hook, self._backward_hook
        if not is_built_in or is_changed or any(hooks) or self._recompute_cell is not None or self.has_bprop:
            return False
        return all([isinstance(cell, Host) and cell._runs_no_user_code() for cell in self._cells.values()])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if jit_context() is not None:
            raise InvalidValue(
                "mindspore.jit(capture_mode='trace') cannot see multiquant's kernels, and would repeat the results of "
                "its first call. Leave capture_mode out."
            )
        if self._cells and not nchw_views.scope.tracks_sources and self._runs_no_user_code():
            with temporarily(vars(nchw_views.scope), tracks_sources=True):
                return nchw_views.without_sources(self._call_cell(args, kwargs))
        return self._call_cell(args, kwargs)

    def _call_cell(self, args: Any, kwargs: Any) -> Any:
        if self._product_dtype is not None:
            with temporarily(vars(precision.current), dtype=self._product_dtype):
                return super().__call__(*args, **kwargs)
        # The library reads its state through `read`. A user's forward reads buffers directly, and the backward pass
        # would then see later assignments. So the buffers that it saves are copied.
        is_ours = self._is_ours()
        buffers = () if is_ours else {item.data_ptr() for item in members(self)[0].values() if is_buffer(item)}
        if not buffers:
            return super().__call__(*args, **kwargs)
        with ms.saved_tensors_hooks(
            lambda saved: saved * 1 if saved.data_ptr() in buffers else saved, lambda saved: saved
        ):
            return super().__call__(*args, **kwargs)

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return self.forward(*args, **kwargs)
        return checkpointing.run(self, self.forward, args, kwargs)


HOST: type = Host
MODULE_TYPE: type = nn.Cell


def version() -> str:
    return str(ms.__version__)


def devices() -> list[str]:
    return ["cpu"] if ms.get_context("device_target") == "CPU" else ["cpu", "gpu"]


def tensor(array: Array, like: Variable = None) -> Tensor:
    has_gpu = "gpu" in devices()
    if not wants_gpu(has_gpu) and has_gpu:  # MindSpore has one device for the whole process
        ms.set_device("CPU")
    return ms.Tensor(np.array(array, order="C"))


def variable(array: Array, trainable: bool, buffer: bool, like: Variable = None) -> Variable:
    made = ms.Parameter(tensor(array), requires_grad=trainable)
    made._is_buffer = buffer
    return made


def _copy_variable(value: Any) -> Variable:
    return variable(value.asnumpy(), value.requires_grad, is_buffer(value)) if is_variable(value) else None


def is_variable(value: Any) -> bool:
    return isinstance(value, ms.Parameter)


def is_trainable(variable: Variable) -> bool:
    return is_variable(variable) and variable.requires_grad


def is_buffer(variable: Variable) -> bool:
    return not is_variable(variable) or getattr(variable, "_is_buffer", not variable.requires_grad)


def set_trainable(variable: Variable, trainable: bool) -> None:
    variable.requires_grad = trainable


def read(variable: Variable) -> Tensor:
    # MindSpore reads a Parameter late, so without a copy the backward pass would see later assignments.
    if is_compiling():
        return variable.value().copy()
    return variable * 1 if is_variable(variable) and is_buffer(variable) else variable


def write(variable: Variable, value: Tensor) -> None:
    if is_variable(variable):
        ops.assign(variable, value)
    else:  # a registered buffer may be a view, which takes no assignment
        variable.assign_value(value)


def has_reached(variable: Variable, level: float) -> bool:
    return not is_compiling() and bool(variable.asnumpy() >= level)


def _saved_buffers(module: Any) -> dict[str, Tensor]:
    """What a native cell has from `register_buffer`, without the tables that it makes anew."""
    skipped = module._buffers if isinstance(module, Host) else module._non_persistent_buffers_set
    return {name: x for name, x in module._buffers.items() if not (x is None or name in skipped or x.is_complex())}


def members(module: Any) -> tuple[dict[str, Variable], dict[str, Any]]:
    variables = {**module._params, **_saved_buffers(module)} if module._buffers else module._params
    return (
        {name: value for name, value in variables.items() if value is not None},
        {name: value for name, value in module._cells.items() if value is not None},
    )


def set_training(module: Any, mode: bool) -> None:
    module.add_flags(training=mode)
