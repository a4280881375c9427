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
# A switch: a Python bool, or a boolean tensor where a compiled graph has to see it change.
Flag: TypeAlias = Any
Function: TypeAlias = Callable[..., Any]


class RequiredOps(Protocol):
    """Tensor primitives. They are picked by a tensor's type, whichever backend is selected."""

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
        """Sizes: ints, or scalar tensors for those that are known only when a graph runs."""

    def arange(self, size: Any, like: Tensor) -> Tensor:
        """0, 1, ... as int64."""

    def unary(self, name: str, x: Tensor) -> Tensor:
        """One of relu, relu6, gelu (by erf), silu, sigmoid, tanh, exp, log, sqrt, abs, sign,
        round (ties to even), floor, isnan and isfinite.

        NaN stays NaN. The gradients of relu, relu6 and abs are 0 at their corners.
        """

    def bitwise(self, name: str, x: Tensor, other: Any) -> Tensor:
        """One of and, xor and shift_right, of non-negative int64 and a tensor or a number."""

    def divide(self, a: Tensor, b: Tensor) -> Tensor:
        """The correctly rounded float32 quotient, also under a compiler."""

    def exact_sqrt(self, x: Tensor) -> Tensor:
        """The correctly rounded float32 square root, also under a compiler."""

    def optimization_barrier(self, x: Tensor) -> Tensor:
        """`x`, shielded so that no compiler merges the operation that made it with the next."""

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor: ...

    def update_if(self, condition: Tensor, update: Function, settings: Any, x: Tensor, state: Shape) -> Any:
        """`update(settings, x, state)` if `condition` holds, else `state`, without computing both.

        `state` is a tuple of tensors, and so is the result, in the same shapes. It needs no gradient.
        """

    def reduce(self, name: str, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
        """One of sum, mean, min and max. NaN wins, and tied extremes share the gradient evenly."""

    def softmax(self, x: Tensor, axis: int, log: bool) -> Tensor: ...

    def sort(self, x: Tensor, axis: int) -> Tensor:
        """Ascending, of values without NaN. It needs no gradient."""

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        """Rows of `table`, with a dense gradient."""

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """Of operands with two or more axes; the leading ones broadcast."""

    def reshape(self, x: Tensor, shape: Shape) -> Tensor: ...

    def index(self, x: Tensor, index: tuple[Any, ...]) -> Tensor:
        """x[index], of positions, None, and slices with positive steps."""

    def transpose(self, x: Tensor, axes: tuple[int, ...]) -> Tensor: ...

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor: ...

    def pad(self, x: Tensor, widths: Pairs, value: float) -> Tensor: ...

    def zeros_like(self, x: Tensor) -> Tensor: ...

    def conv2d(
        self, x: Tensor, weight: Tensor, stride: Shape, padding: Pairs, dilation: Shape, groups: int
    ) -> Tensor: ...

    def pool2d(self, name: str, x: Tensor, size: Shape, stride: Shape) -> Tensor:
        """max or avg, without padding. Of tied maxima, the first gets the gradient."""

    def stop_gradient(self, x: Tensor) -> Tensor: ...

    def straight_through(self, value: Tensor, surrogate: Tensor) -> Tensor:
        """Exactly `value`, with `surrogate`'s gradient. Their shapes and dtypes are equal."""

    def clip_gradient(self, x: Tensor) -> Tensor:
        """`x`, whose gradient is clipped to -1..1 on its way back."""


class Host:
    """The base class of `nn.Module`: a native module whose calls end in `forward`.

    Each backend has its own, derived from its framework's. Type checkers see this one in their place.
    """

    training: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`, with the framework's hooks."""

    def _attach(self, name: str, value: Any) -> None:
        """Set an attribute. A module or variable is registered, in place of any earlier one."""

    def _store(self, name: str, value: Tensor) -> None:
        """Write a variable, also in a compiled graph, and without spoiling a pending backward pass."""

    def _mode(self) -> Flag:
        """The mode, as a tensor inside a compiler that would not notice a Python flag change."""


class RequiredRuntime(Protocol):
    """Variables, modules and gradients. Only the selected backend's are used."""

    HOST: type
    MODULE_TYPE: type

    def version(self) -> str: ...

    def devices(self) -> list[str]:
        """Those that the framework sees, of "cpu" and "gpu"."""

    def tensor(self, array: Array, like: Variable = None) -> Tensor:
        """A copy, on `like`'s device or else the selected one."""

    def variable(self, array: Array, trainable: bool, buffer: bool, like: Variable = None) -> Variable: ...

    def is_variable(self, value: Any) -> bool: ...

    def is_trainable(self, variable: Variable) -> bool: ...

    def set_trainable(self, variable: Variable, trainable: bool) -> None: ...

    def is_buffer(self, variable: Variable) -> bool: ...

    def read(self, variable: Variable) -> Tensor:
        """The present value, with gradient, which a later `_store` leaves as it is."""

    def write(self, variable: Variable, value: Tensor) -> None:
        """Overwrite in place, between passes."""

    def has_reached(self, variable: Variable, level: float) -> bool:
        """Whether a scalar is known to be at `level` or above. Once it is, asking again reads no device's memory."""

    def members(self, module: Any) -> tuple[dict[str, Variable], dict[str, Any]]:
        """A native module's own variables and its children, by attribute name."""

    def set_training(self, module: Any, mode: bool) -> None:
        """Set the own mode of any native module."""
