"""Modules and variables for inference without a framework."""

from typing import Any

import numpy as np

from multiquant.backend_api import Array, Flag, Function, Tensor, Variable


class _Variable(np.ndarray[Any, Any]):
    """An array that a module owns. What is computed from it, or cut from it, is a plain array."""

    trainable = False
    buffer = False

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __deepcopy__(self, memo: Any) -> Any:
        return variable(self, self.trainable, self.buffer)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return variable, (np.asarray(self), self.trainable, self.buffer)


class Host:
    forward: Function
    _restored: Function

    def __init__(self) -> None:
        self.training = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with np.errstate(all="ignore"):
            return self.forward(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._restored()

    def _attach(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _store(self, name: str, value: Tensor) -> None:
        write(getattr(self, name), value)

    def _mode(self) -> Flag:
        return self.training


HOST: type = Host
MODULE_TYPE: type = Host


def version() -> str:
    return np.__version__


def devices() -> list[str]:
    return ["cpu"]


def tensor(array: Array, like: Variable = None) -> Tensor:
    return np.array(array)


def variable(array: Array, trainable: bool, buffer: bool, like: Variable = None) -> Variable:
    made = np.array(array).view(_Variable)
    made.trainable, made.buffer = trainable, buffer
    return made


def is_variable(value: Any) -> bool:
    return isinstance(value, _Variable)


def is_trainable(variable: Variable) -> bool:
    return variable.trainable


def is_buffer(variable: Variable) -> bool:
    return variable.buffer


def set_trainable(variable: Variable, trainable: bool) -> None:
    variable.trainable = trainable


def read(variable: Variable) -> Tensor:
    return np.array(variable)


def write(variable: Variable, value: Tensor) -> None:
    variable[...] = value


def has_reached(variable: Variable, level: float) -> bool:
    return bool(variable >= level)


def members(module: Any) -> tuple[dict[str, Variable], dict[str, Any]]:
    items = vars(module).items()
    return (
        {name: value for name, value in items if is_variable(value)},
        {name: value for name, value in items if isinstance(value, Host)},
    )


def set_training(module: Any, mode: bool) -> None:
    module.training = mode
