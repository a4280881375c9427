"""Finds the backend that a value belongs to.

Code that runs inside a `forward` has to get through `mindspore.jit`, which compiles Python source and accepts only
a part of the language. docs/architecture.md lists the rules. `static` exempts a function from them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar, cast

import numpy as np

from .._base import InvalidType
from . import primitives, selection
from .contract import Array, Flag, Ops, Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def static(function: _Function) -> _Function:
    """Mark a function of shapes and settings, never of tensors, to run as plain Python.

    `mindspore.jit` compiles every Python function that it meets, but merely calls a partial
    object, which `torch.compile` in turn can follow.
    """
    return cast(_Function, functools.partial(function))


class Traced:
    """A stand-in for a tensor while a model is traced. Operations on it add nodes to a graph."""

    def record(self, op: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def refuse(self, problem: str) -> NoReturn:
        """Stop the trace, naming the module whose `forward` is running."""
        raise NotImplementedError


def traced(*values: Any) -> bool:
    for value in values:  # noqa: SIM110 (a generator would cost more than the loop)
        if isinstance(value, Traced):
            return True
    return False


_session: Any = None  # the run of a native model that is being traced


@contextlib.contextmanager
def recording_in(session: Any) -> Iterator[None]:
    """A block in which `session.follows` tells the framework's tensors that `session.record` takes."""
    global _session
    before, _session = _session, session
    try:
        yield
    finally:
        _session = before


def recorded(*values: Any) -> bool:
    """`traced`, or else tensors inside a native model that is being traced.

    It is for an op whose primitives do not trace, or lose their gradient. Those of the others are recorded one by one.
    """
    return traced(*values) or (_session is not None and _session.follows(values))


def record(op: str, *operands: Any, **attrs: Any) -> Any:
    return next((value for value in operands if isinstance(value, Traced)), _session).record(op, operands, attrs)


_PLAIN = (float, int, np.ndarray, np.generic, list, tuple, type(None))


def framework_of(value: Any) -> str:
    """The framework of a tensor or variable, or "" for any other value.

    It tests for attributes, because that needs no import and every compiler can evaluate it.
    """
    if isinstance(value, _PLAIN):
        return ""
    if hasattr(value, "__torch_function__"):
        return "torch"
    if hasattr(value, "__tf_tensor__"):
        return "tensorflow"
    return "mindspore" if hasattr(value, "masked_fill") else ""


def backend_of(*values: Any) -> Ops:
    """The primitives of these values' framework, or NumPy's if all of them are arrays and numbers."""
    found = ""
    for value in values:
        name = framework_of(value)
        if name != "" and name != found:
            if found != "":
                _refuse_mixture(found, name)
            found = name
    return getattr(primitives, _loaded(found))


@static
def _loaded(framework: str) -> str:
    """Load a backend and return its name. `mindspore.jit` sees only attributes of `primitives` that already exist."""
    name = framework or "numpy"
    getattr(primitives, name)
    return name


@static
def _refuse_mixture(first: str, second: str) -> None:
    raise InvalidType(
        f"One operation got both a {first} tensor and a {second} tensor. Convert one of them with mq.to_numpy first."
    )


def is_float(dtype: str) -> bool:
    return dtype in ("float32", "float16", "bfloat16", "float64")


def select(flag: Flag, if_true: Tensor, if_false: Tensor) -> Tensor:
    if isinstance(flag, bool):
        return if_true if flag else if_false
    return backend_of(flag).where(flag, if_true, if_false)


def both(a: Flag, b: Flag) -> Flag:
    if isinstance(a, bool):
        return b if a else False
    if isinstance(b, bool):
        return a if b else False
    return a & b


def negate(flag: Flag) -> Flag:
    return not flag if isinstance(flag, bool) else ~flag


def settled(flag: Tensor) -> Flag:
    """Turn a flag into a Python bool if reading it is cheap, so that the branch not taken can be skipped."""
    return bool(flag) if backend_of(flag).is_concrete(flag) else flag


def may_be_true(flag: Flag) -> bool:
    """False only if the flag is known to be off, so that the work behind it can be skipped."""
    return flag if isinstance(flag, bool) else True


def to_numpy(t: Any) -> Array:
    """A NumPy copy of any framework's tensor or variable, or of an array or number."""
    if isinstance(t, (list, tuple)):
        return np.array([to_numpy(item) for item in t])
    return backend_of(t).to_numpy(t)


def numeric_array(value: Any, what: str) -> Array:
    """`value` as an array of numbers in this machine's byte order, with float64 cast to float32.

    An array is copied only for those two changes.
    """
    try:
        array = np.asarray(value) if isinstance(value, np.ndarray) else to_numpy(value)
    except ValueError as error:
        raise InvalidType(f"{what} must be an array of numbers, but got {value!r:.80}.") from error
    if array.dtype.kind not in "biuf":
        raise InvalidType(f"{what} must be an array of numbers, but got {value!r:.80}.")
    if array.dtype.kind == "f" and array.itemsize > 4:
        return array.astype(np.float32)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def tensor(array: Any, dtype: Any = None) -> Tensor:
    """A native tensor of the selected backend, copied from `array`.

    float64 becomes float32 unless `dtype`, a NumPy dtype or its name, says otherwise.
    """
    values = numeric_array(array, "The argument of mq.tensor")
    if dtype is None:
        return selection.runtime().tensor(values)
    if isinstance(dtype, str) and dtype == "bfloat16":
        made = selection.runtime().tensor(values.astype(np.float32))
        return backend_of(made).cast(made, dtype)
    try:
        wanted = np.dtype(dtype).newbyteorder("=")
    except TypeError as error:
        raise InvalidType(f"mq.tensor got dtype={dtype!r}. Give a name such as 'float32'.") from error
    return selection.runtime().tensor(to_numpy(array).astype(wanted))
