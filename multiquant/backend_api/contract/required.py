"""What every backend provides: `OPS`, `RUNTIME`, and the base class for modules that `RUNTIME.HOST` names.

A backend's tensors must support `+ - * /`, unary minus, comparisons, `& | ~` on booleans, `ndim` and basic
slicing. Dtypes are named as in NumPy. Activations have their channels last, and weights their outputs last.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Tensor: TypeAlias = Any
Variable: TypeAlias = Any
Shape: TypeAlias = tuple[Any, ...]
Pairs: TypeAlias = tuple[tuple[Any, Any], ...]
# A switch: a Python bool, or a boolean tensor where a compiled graph has to see the switch change.
Flag: TypeAlias = Any
Function: TypeAlias = Callable[..., Any]


class RequiredOps(Protocol):
    """Tensor primitives. `backend_of(x)` picks them by the type of `x`, whichever backend is selected."""

    def asarray(self, value: Any, like: Tensor = None) -> Tensor:
        """A tensor from a tensor, variable, array or number, on `like`'s device.

        Arrays of float64 become float32. A number takes `like`'s dtype if that can hold it.
        """

    def to_numpy(self, x: Tensor) -> Array:
        """A copy that shares no memory. bfloat16 becomes float32."""

    def is_concrete(self, x: Tensor) -> bool:
        """Whether the values are on the host now, so that reading them is possible and cheap."""

    def dtype(self, x: Tensor) -> str: ...

    def cast(self, x: Tensor, dtype: str) -> Tensor: ...

    def shape(self, x: Tensor) -> Shape:
        """The sizes as ints, or as scalar tensors where they are known only when a graph runs."""

    def arange(self, size: Any, like: Tensor) -> Tensor:
        """The numbers 0 to size - 1 as int64, on the device of `like`."""

    def unary(self, name: str, x: Tensor) -> Tensor:
        """One of relu, relu6, gelu (by erf), silu, sigmoid, tanh, exp, log, sin, cos, erf, sqrt, abs, sign,
        round (ties to even), floor, isnan and isfinite.

        NaN stays NaN. The gradients of relu, relu6 and abs are 0 at their corners.
        """

    def bitwise(self, name: str, x: Tensor, other: Any) -> Tensor:
        """Apply and, xor or shift_right to a non-negative int64 tensor and another tensor or a number."""

    def divide(self, a: Tensor, b: Tensor) -> Tensor:
        """The correctly rounded float32 quotient, also under a compiler."""

    def exact_sqrt(self, x: Tensor) -> Tensor:
        """The correctly rounded float32 square root, also under a compiler."""

    def optimization_barrier(self, x: Tensor) -> Tensor:
        """Return `x`, and keep compilers from merging the operation that made it with the next one, as in an FMA."""

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor: ...

    def update_if(self, condition: Tensor, update: Function, settings: Any, x: Tensor, state: Shape) -> Any:
        """`update(settings, x, state)` if `condition` holds, else `state`, without computing both.

        `state` is a tuple of tensors, and so is the result, in the same shapes. It needs no gradient.
        """

    def reduce(self, name: str, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
        """Reduce by sum, mean, min or max. NaN propagates, and tied extremes share the gradient evenly."""

    def softmax(self, x: Tensor, axis: int, log: bool) -> Tensor: ...

    def sort(self, x: Tensor, axis: int) -> Tensor:
        """Sort in ascending order. `x` has no NaN, and the result needs no gradient."""

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        """Gather rows of `table`. The gradient is dense."""

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """The matrix product of operands with two or more axes. The leading axes broadcast."""

    def reshape(self, x: Tensor, shape: Shape) -> Tensor: ...

    def index(self, x: Tensor, index: tuple[Any, ...]) -> Tensor:
        """x[index], where each item is an int, None, or a slice with a positive step."""

    def transpose(self, x: Tensor, axes: tuple[int, ...]) -> Tensor: ...

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor: ...

    def pad(self, x: Tensor, widths: Pairs, value: float) -> Tensor: ...

    def zeros_like(self, x: Tensor) -> Tensor: ...

    def conv2d(
        self, x: Tensor, weight: Tensor, stride: Shape, padding: Pairs, dilation: Shape, groups: int
    ) -> Tensor: ...

    def pool2d(self, name: str, x: Tensor, size: Shape, stride: Shape) -> Tensor:
        """Max or avg pooling without padding. Of tied maxima, the first gets the gradient."""

    def stop_gradient(self, x: Tensor) -> Tensor: ...

    def straight_through(self, value: Tensor, surrogate: Tensor) -> Tensor:
        """The straight-through estimator: exactly `value`, with the gradient of `surrogate`.

        The two have the same shape and dtype.
        """

    def clip_gradient(self, x: Tensor) -> Tensor:
        """Return `x`, and clip its gradient to -1..1 in the backward pass."""


class Host:
    """The base class of `nn.Module`: a native module whose calls end in `forward`.

    Each backend has its own, derived from its framework's. Type checkers see this one in their place.
    Copying or unpickling a module has to end with a call of its `_restored`.
    """

    training: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`, with the framework's hooks."""

    def _attach(self, name: str, value: Any) -> None:
        """Set an attribute. A module or variable is registered, in place of any earlier one."""

    def _store(self, name: str, value: Tensor) -> None:
        """Write a variable. This must work in a compiled graph, and leave a pending backward pass its old value."""

    def _mode(self) -> Flag:
        """Whether the module is training. Inside a compiler that would miss a Python flag's change, it is a tensor."""


class RequiredRuntime(Protocol):
    """Variables and modules. Only the selected backend's runtime is used."""

    HOST: type
    MODULE_TYPE: type

    def version(self) -> str: ...

    def devices(self) -> list[str]:
        """Which of "cpu" and "gpu" the framework sees."""

    def tensor(self, array: Array, like: Variable = None) -> Tensor:
        """A copy of the array, on the device of `like` or else on the selected device."""

    def variable(self, array: Array, trainable: bool, buffer: bool, like: Variable = None) -> Variable: ...

    def is_variable(self, value: Any) -> bool: ...

    def is_trainable(self, variable: Variable) -> bool: ...

    def set_trainable(self, variable: Variable, trainable: bool) -> None: ...

    def is_buffer(self, variable: Variable) -> bool: ...

    def read(self, variable: Variable) -> Tensor:
        """The variable's value as a differentiable tensor, which a later `Host._store` does not change."""

    def write(self, variable: Variable, value: Tensor) -> None:
        """Overwrite a variable in place, while no backward pass is pending."""

    def has_reached(self, variable: Variable, level: float) -> bool:
        """Whether a scalar variable is known to be at least `level`.

        After the first True, further calls must not read a GPU's memory.
        """

    def members(self, module: Any) -> tuple[dict[str, Variable], dict[str, Any]]:
        """A native module's own variables and its children, by attribute name."""

    def set_training(self, module: Any, mode: bool) -> None:
        """Set the mode of any native module, but not of its children."""


class Part:
    """The base of the optional parts. Their defaults are written with the backend's required part."""

    def __init__(self, backend: str, ops: RequiredOps, runtime: RequiredRuntime) -> None:
        self._backend, self._ops, self._runtime = backend, ops, runtime
