"""What a backend must provide.

A backend is a package `backends/NAME` with the members `OPS`, `RUNTIME` and `WORKERS`, which meet the
protocols below. It holds no quantization policy, and may assume that arguments were checked.

Four more of its modules load at first use, and each has its protocol beside the code that uses it:
`exact` (integer/arithmetic.py), `importer` (graph/importing/importer.py), `layers` (nn/sites.py) and
`records` (fixedpoint/backend.py).

Its tensors must support `+ - * /`, unary minus, comparisons, `& | ~` on booleans, `ndim` and basic
slicing. Dtypes are named as in NumPy. Activations are channels-last, and weights outputs-last.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Tensor: TypeAlias = Any
Variable: TypeAlias = Any
Shape: TypeAlias = tuple[Any, ...]
Pairs: TypeAlias = tuple[tuple[Any, Any], ...]
# A switch: a Python bool, or a boolean tensor where a compiled graph has to see it change.
Flag: TypeAlias = Any
Function: TypeAlias = Callable[..., Any]


class Norm(NamedTuple):
    """A BatchNorm that normalises by the batch. `state` is the variables weight, bias, running mean and variance."""

    state: tuple[Variable, ...]
    eps: float
    momentum: float


class Ops(Protocol):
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

    def batch_norm(self, x: Tensor, state: Shape, eps: float, momentum: float) -> tuple[Tensor, Tensor, Tensor] | None:
        """Normalise by the batch: the result, and the next running mean and unbiased variance.

        `state` is the weight, the bias and those two, which stay as they are.
        None means that the framework has nothing faster than the composed operations.
        """

    def class_loss(self, log_p: Tensor, labels: Tensor) -> Tensor | None:
        """Minus the mean of (rows, classes) at each row's int64 label, or None as above."""

    def stop_gradient(self, x: Tensor) -> Tensor: ...

    def straight_through(self, value: Tensor, surrogate: Tensor) -> Tensor:
        """Exactly `value`, with `surrogate`'s gradient. Their shapes and dtypes are equal."""

    def clip_gradient(self, x: Tensor) -> Tensor:
        """`x`, whose gradient is clipped to -1..1 on its way back."""

    def fuses(self, x: Tensor) -> bool:
        """Whether the functions below can take this float32 tensor, and are worth it."""

    def fused_fake_quant(
        self, x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor, qmin: float, qmax: float, learn: bool
    ) -> Tensor:
        """`quant.affine.composed_fake_quant` in one pass, with the same bits."""

    def fused_finite_range(self, blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`quant.statistics.composed_finite_range` in one pass."""

    def fused_activations(
        self, scheme: Any, kept: Sequence[Variable], x: Tensor, norm: Norm | None, activation: str
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """In training: `norm`, then "relu", "relu6" or "", then a quantizer whose scheme `is_fusable`.

        It updates the statistics, and `kept`, the variables of the range. It
        returns the result, and the scale and zero point without a gradient; or None, with nothing changed, to
        leave it to the composed operations.
        """

    def fused_weights(
        self,
        scheme: Any,
        kept: Sequence[Variable],
        weight: Tensor,
        bias: Tensor,
        norm: Norm | None,
        input_scale: Tensor,
        limit: float,
    ) -> tuple[Tensor, Tensor] | None:
        """The same for a layer's weight and bias, as `graph.runner.weights_and_bias` gives them.

        `norm` only widens the scales, and leaves the bias float. So does an `input_scale` of None.
        """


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

    def _set_training(self, mode: bool) -> None:
        """Set this module's own mode."""

    def _mode(self) -> Flag:
        """The mode, as a tensor inside a compiler that would not notice a Python flag change."""


class Runtime(Protocol):
    """Variables, modules and gradients. Only the selected backend's are used."""

    HOST: type
    MODULE_TYPE: type
    # For conformance, by the name that users know them by, such as "torch.compile".
    COMPILERS: Mapping[str, Callable[[Function], Function]]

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

    def move(self, module: Any, like: Variable) -> None:
        """Put a new module on the device of another's variable, if devices are the module's affair."""

    def set_training(self, module: Any, mode: bool) -> None:
        """Set the own mode of any native module."""

    def gradients(
        self, function: Function, args: Sequence[Tensor], variables: Sequence[Variable] | None
    ) -> tuple[Tensor, Any, list[Tensor]]:
        """Differentiate `function(*args)`, which returns a scalar and a tuple of other tensors.

        Returns those two and a dense gradient for each variable, or for each argument if
        `variables` is None. One that the scalar does not depend on gets zeros.
        """

    def adam(
        self, items: Sequence[tuple[Variable, Tensor, Variable, Variable]], rate: Tensor, eps: Tensor, betas: Shape
    ) -> bool:
        """Update each (parameter, gradient, mean, square) by the framework's fused kernel, or return False.

        After blending the gradient into both, it subtracts rate * mean / (sqrt(square) + eps).
        """

    def when(self, condition: Tensor, action: Callable[[], None]) -> None:
        """Call `action` if `condition` holds, also inside `accelerate`."""

    def no_gradients(self) -> AbstractContextManager[Any]: ...

    def wait(self) -> None:
        """Return when the device has done all the work that it was given."""

    def accelerate(self, step: Function) -> Function:
        """The fastest safe form of a function of tensors that is called often, in fixed modes."""


class Workers(Protocol):
    """Data parallelism, by the framework's own collectives. None of them needs a gradient."""

    def index(self) -> int:
        """This process's number among those that the framework's launcher started, or 0."""

    def count(self) -> int:
        """How many there are, or 1."""

    def connect(self) -> None:
        """Join the others, unless that has been done. Every worker calls it before a collective."""

    def unwrapped(self, model: Any) -> Any:
        """The model inside the framework's data-parallel wrapper, or `model` itself."""

    def replicas(self) -> int:
        """How many replicas of a user's own data-parallel loop make the present call together, or 1."""

    def gather(self, x: Tensor, live: Flag) -> Tensor:
        """Each one's float32 or int32 `x`, all of one shape, along a new first axis. Also in a compiled graph.

        It spans the replicas if there are several, and else the workers. Where `live` does not hold,
        the values are not used.
        """

    def total(self, x: Tensor) -> Tensor:
        """The sum of the workers' float32 vectors, with the same bits on all. Outside graphs only."""

    def can_run_eagerly(self) -> bool:
        """Whether `run_eagerly` works here."""

    def run_eagerly(self, update: Function, settings: Any, x: Tensor, state: Shape) -> Any:
        """For the inside of `Ops.update_if`: call `update` such that it can read values, and gather."""

    def seeded_loaders(self, seed: int) -> AbstractContextManager[Any]:
        """A block in which a loader that starts a pass shuffles by `seed`, if that can be set from outside."""
