"""What a backend may add. Each part is a class, and the bodies of its methods are the defaults.

To provide a part, a backend has the module that `PARTS` names, with a subclass of the same name as
the part. The subclass overrides only what the framework does differently or faster.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..._base import InvalidValue
from ..._base.fingerprints import fingerprint
from .layers import LayerAdapters, Pretrained
from .required import Array, Flag, Function, Part, Shape, Tensor, Variable


class Norm(NamedTuple):
    """A BatchNorm in training mode. `state` holds the variables for weight, bias, running mean and running variance."""

    state: tuple[Variable, ...]
    eps: float
    momentum: float


class Kernels(Part):
    """Faster forms of computations that the core can also compose from primitives.

    The core calls these as methods of `backend_of(x)`. A result of None means that the kernel
    has changed nothing, and that the core runs its composed definition instead.
    """

    def fuses(self, x: Tensor) -> bool:
        """Whether the `fused_` methods can take this float32 tensor, and are worth calling for it."""
        return False

    def cumsum(self, x: Tensor, axis: int) -> Tensor | None:
        """The running sum. It is needed only where the size of an axis can be unknown."""
        return None

    def power_below(self, x: Tensor, least: float) -> Tensor | None:
        """`quant.floats.power_below` from the bits of the exponent, which compilers handle far better."""

    def fused_fake_quant(
        self, x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor, qmin: float, qmax: float, learn: bool
    ) -> Tensor:
        """`quant.affine.composed_fake_quant` in one pass, with the same bits. Needed if `fuses` can be true."""
        raise NotImplementedError

    def fused_float_quant(
        self, element: Any, x: Tensor, scale: Tensor, inverse: Tensor, draw: Tensor, clips: bool
    ) -> Tensor | None:
        """`quant.floats.composed_float_quant` in one pass. With `clips`, clipped values get no gradient."""

    def fused_mx_quant(self, element: Any, blocks: Tensor, draw: Tensor) -> Tensor | None:
        """Measure and round MX blocks of shape (blocks, size, 1) in one pass, as `quant.block_formats` does."""

    def fused_finite_range(self, blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`quant.statistics.composed_finite_range` in one pass. Needed if `fuses` can be true."""
        raise NotImplementedError

    def fused_activations(
        self, scheme: Any, kept: Sequence[Variable], x: Tensor, norm: Norm | None, activation: str
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """In training, apply `norm`, then `activation` ("relu", "relu6" or ""), then a quantizer.

        The quantizer has a `scheme` that `is_fusable`, and stores its range in the variables `kept`.
        The call updates that range and the BatchNorm's running statistics. It returns the output, the
        scale and the zero point; the last two have no gradient.
        """

    def fused_tracking(self, scheme: Any, kept: Sequence[Variable], x: Tensor) -> bool:
        """Update a running range as `fused_activations` does, without rounding. Returns whether it did."""
        return False

    def fused_weights(
        self, scheme: Any, kept: Sequence[Variable], weight: Tensor, bias: Tensor, norm: Norm | None,
        input_scale: Tensor, limit: float,
    ) -> tuple[Tensor, Tensor] | None:  # fmt: skip
        """In training, quantize a layer's weight and bias as the simulation's runner does, and update `kept`.

        The weight's scales are widened until the bias's codes are within `limit`. With `norm`, that
        goes for the folded bias, and the bias returned stays float. It also stays float if `input_scale` is None.
        """

    def batch_norm(self, x: Tensor, state: Shape, eps: float, momentum: float) -> tuple[Tensor, Tensor, Tensor] | None:
        """BatchNorm in training mode: the output, the next running mean, and the next (unbiased) running variance.

        `state` holds the weight, bias, running mean and running variance, and is not changed.
        """

    def dropout_mask(self, like: Tensor, draw: Tensor, p: float) -> Tensor | None:
        """`ops.noise.uniform(like, draw) >= p` in one pass."""

    def gelu(self, x: Tensor) -> Tensor | None:
        """GELU, if the primitive takes several passes."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor | None:
        """LayerNorm over the last axis. The bias may be None."""

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, causal: bool, scale: float) -> Tensor | None:
        """`ops.attention`. The mask holds booleans, and is None if `causal` is true."""

    def class_loss(self, log_p: Tensor, labels: Tensor) -> Tensor | None:
        """The mean negative log-likelihood, for `log_p` of shape (rows, classes) and an int64 label for each row."""

    def with_logits(self, y: Tensor, logits: Tensor, op: str, training: Flag) -> Tensor:
        """`y`, a model's output from the op "softmax" or "sigmoid", marked for losses that train on that op's input."""
        return y


class Training(Part):
    """Gradients, compilers and devices. The core calls these as methods of `selection.runtime()`."""

    # The compilers that conformance runs under, by the names that users know, such as "torch.compile".
    COMPILERS: Mapping[str, Function] = {}

    def gradients(
        self, function: Function, args: Sequence[Tensor], variables: Sequence[Variable] | None
    ) -> tuple[Tensor, Any, list[Tensor]]:
        """Differentiate `function(*args)`, which returns a scalar and a tuple of other tensors.

        Returns those two results and a dense gradient for each variable, or for each argument if
        `variables` is None. The gradient is zeros where the scalar does not depend on the variable.
        """
        raise InvalidValue(
            f"The {self._backend} backend has no gradients, so it cannot train. "
            "Install a framework, and set MULTIQUANT_BACKEND to torch, tensorflow or mindspore."
        )

    def no_gradients(self) -> AbstractContextManager[Any]:
        """A block in which the framework records nothing for a backward pass."""
        return contextlib.nullcontext()

    def adam(self, items: Sequence[tuple[Variable, ...]], rate: Tensor, eps: Tensor, betas: Shape) -> bool:
        """Update each (parameter, gradient, first moment, second moment) with a fused kernel, or return False.

        The kernel updates both moments, and subtracts rate * first / (sqrt(second) + eps) with no bias correction.
        """
        return False

    def constrain(self, variables: Iterable[Variable]) -> None:
        """After an update, apply the constraints that the framework keeps with these variables."""

    def penalties(self, model: Any) -> list[Tensor]:
        """After a forward pass, the float32 scalars that the framework's own training would add to the loss."""
        return []

    def adapted_loss(self, loss: Function) -> Function:
        """A user's function of `(outputs, labels)`, in a form that takes integer labels as int64."""
        return loss

    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """A float32 vector, or an array, with the sum of each tensor's squares. `fit` calls this at every step."""
        b = self._ops
        flat = [b.reshape(b.cast(x, "float32"), (-1,)) for x in tensors]
        return b.concat([b.reduce("sum", x * x, (0,), True) for x in flat], 0)

    def copies(self, variables: Sequence[Variable | None]) -> list[Any]:
        """The variables' present values, as tensors or arrays that no write changes. `fit` calls this at every step.

        The result has None for None, and may have it for a variable that is taken to be constant.
        """
        return [None if item is None else self._ops.to_numpy(item) for item in variables]

    def accelerate(self, step: Function) -> Function:
        """The fastest safe form of `step`, a function of tensors that is called often while no module changes mode."""
        return step

    def when(self, condition: Tensor, action: Callable[[], None]) -> None:
        """Call `action` if `condition` holds. This must also work inside a step that `accelerate` has compiled."""
        if condition:
            action()

    def move(self, module: Any, like: Variable) -> None:
        """Put a new module on the device of `like`, in a framework where each module has its own device."""

    def wait(self) -> None:
        """Return when the device has finished all queued work."""


class Exact(Part):
    """What eval mode needs to check a model's state, and to run the integer program on the framework's kernels."""

    # Whether several threads may be inside the framework at once.
    ALLOWS_THREADS = True
    # Whether a compiled graph may have sizes that are tensors, and take any value of them without compiling again.
    HAS_OPEN_SIZES = False
    # For error messages: how a call of a model comes to update its ranges.
    TRAINING_HINT = "A call updates ranges only in training mode."

    def view(self, x: Tensor) -> Array:
        """The values of a tensor or variable, without a copy if possible. The caller neither writes nor keeps them."""
        return np.asarray(x) if isinstance(x, np.ndarray) else self._ops.to_numpy(x)

    def is_zero(self, variable: Variable, in_eval: bool) -> Flag:
        """Whether a variable without negative values is all zeros: a bool, or a tensor if only a later run can tell.

        Args:
            in_eval: Whether the variable's module is in eval mode now, so that running it leaves the variable as it is.
        """
        x = self._runtime.read(variable)
        if self.place(x) is None:
            return self._ops.reduce("sum", self._ops.reshape(x, (-1,)), (0,), False) == 0.0
        return not self.view(x).any()

    def asserted(self, x: Tensor, wrong: Tensor, message: str) -> Tensor:
        """`x`, but if the compiler has assertions, the graph raises before it uses `x` when `wrong` is true."""
        return x

    def place(self, x: Tensor) -> str | None:
        """The name of a tensor's device, or None if it has no values now, as inside a compiler."""
        return "default" if self._ops.is_concrete(x) else None

    def records_gradients(self) -> bool:
        """Whether a gradient may later be taken of what is computed now. A backend that trains overrides this."""
        return False

    def stamp(self, x: Tensor) -> Any:
        """A value that equals an earlier one only if the tensor has the same values, or None if that would be slow."""
        return fingerprint([self.view(x)])

    def lasting(self, x: Tensor) -> Tensor:
        """The tensor, or a copy of it whose `stamp` is quicker."""
        return x

    def constant(self, array: Array, like: Tensor) -> Tensor:
        """A tensor with the array's dtype, on the device of `like`."""
        return self._runtime.tensor(array, like)

    def product(self, function: Function, x: Tensor, weight: Tensor) -> Tensor:
        """Call a convolution or matmul on whole numbers in float32, avoiding algorithms that round their sums."""
        return function(x, weight)

    def scale_and_round(self, x: Tensor, bias: Tensor, factor: Tensor, low: float, high: float) -> Tensor | None:
        """A fast form of `integer.arithmetic.composed_scale_and_round`, or None to have the core run that."""
        read = self._ops.to_numpy
        y = np.asarray(np.add(read(x), read(bias), dtype=np.float64) * read(factor))
        return self._ops.asarray(np.clip(np.rint(y, out=y), low, high, out=y).astype(np.float32), x)


class Workers(Part):
    """Data parallelism with the framework's collectives, which need no gradients. The default is a single worker."""

    def index(self) -> int:
        """This process's rank among those that the framework's launcher started."""
        return 0

    def count(self) -> int:
        """The number of those processes."""
        return 1

    def connect(self) -> None:
        """Join the other workers, unless that has been done. Every worker calls this before a collective."""

    def unwrapped(self, model: Any) -> Any:
        """The model inside the framework's data-parallel wrapper, or `model` itself if it is not wrapped."""
        return model

    def replicas(self) -> int:
        """How many replicas of a user's own data-parallel loop are making the present call together."""
        return 1

    def gather(self, x: Tensor, live: Flag) -> Tensor:
        """All-gather a float32 or int32 tensor along a new first axis, also in a compiled graph.

        It spans the replicas if there are several, and otherwise the workers. If `live` is false,
        the caller does not use the values.
        """
        return x[None]

    def total(self, x: Tensor) -> Tensor:
        """All-reduce a float32 vector by summing, with the same bits on every worker. Never called in a graph."""
        return x

    def can_run_eagerly(self) -> bool:
        """Whether `run_eagerly` works in the present call."""
        return True

    def run_eagerly(self, update: Function, settings: Any, x: Tensor, state: Shape) -> Any:
        """Inside `update_if`, call `update(settings, x, state)` so that it can read tensors' values and gather."""
        return update(settings, x, state)

    def seeded_loaders(self, seed: int) -> AbstractContextManager[Any]:
        """A block in which the framework's data loaders shuffle by `seed`, if that can be set from outside."""
        return contextlib.nullcontext()


class Storage(Part):
    """Tensors that fixed-point recorders and variables keep between calls. By default, they are plain copies."""

    def copy(self, value: Tensor) -> Tensor:
        """A tensor without gradient that shares no memory with `value`, a tensor or an array."""
        return self._runtime.tensor(self._ops.to_numpy(self._ops.asarray(value)))

    def keep(self, value: Tensor, shape: Shape) -> Any:
        """A new store for a copy of `value`, which no module, optimizer or checkpoint tracks.

        `shape` has None for each size that may change later.
        """
        return self.copy(value)

    def start(self, kept: Any, value: Tensor) -> None:
        """Store `value` only if `keep` got a symbolic tensor, of a graph that has not run yet."""

    def read(self, kept: Any) -> Tensor:
        """A copy of the stored tensor."""
        return self.copy(kept)

    def replace(self, kept: Any, value: Tensor) -> Any:
        """Store a copy of `value`, and return the store to use from now on."""
        return self.copy(value)

    def is_eager(self, x: Tensor) -> bool:
        """Whether the values can be read now, on whichever device they are."""
        return self._ops.is_concrete(x)

    def fail_later_if(self, wrong: Tensor, message: str, values: Sequence[Tensor]) -> None:
        """Add an assertion that no element of `wrong` is true to the graph being built, if the framework can."""


class Tools(Part):
    """What the framework's own fine-tuning tools need from a model."""

    # Whether modules take hooks. Their `Host` then calls `_before_hooking` when one is registered.
    HAS_HOOKS = False
    # If the framework's tools find BatchNorms by class: base classes by the input's rank, with None for any rank.
    BATCH_NORMS: Mapping[int | None, type] = {}
    # If its users find dropout layers by class: a base class for ours.
    DROPOUT: type = object
    # Whether a tensor that is assigned to a buffer's attribute becomes the buffer, and is not copied into it.
    REPLACES_BUFFERS = False

    def has_hooks(self, module: Any) -> bool:
        """Whether any forward or backward hook is registered on the module itself."""
        return False

    def forward_hooks(self, module: Any) -> list[Any]:
        """A key for each forward hook and pre-hook of the module itself. A later hook never gets the same key."""
        return []

    def is_checkpointing(self) -> bool:
        """Whether activation checkpointing needs each module that is called now to be called in its other run too."""
        return False

    def variables_changed(self, modules: Mapping[str, Any]) -> None:
        """Called with a model's modules by path, after quantizers in it have gained or lost variables."""

    def state_loaded(self, modules: Mapping[str, Any]) -> None:
        """Called with a model's modules by path after loading, for layers that keep copies of their variables."""

    def without_compilers(self, modules: Iterable[Any]) -> AbstractContextManager[Any]:
        """A block in which those of the modules that their author has compiled run as plain Python."""
        return contextlib.nullcontext()

    def uncompiled(self, function: Function) -> Function:
        """The function in a form that runs as plain Python, also when a compiler meets the call."""
        return function


class Watcher(Protocol):
    """Intercepts the framework's operations during one run of a native model, for an `Importer`."""

    def watching(self) -> AbstractContextManager[Any]:
        """A block in which each of the framework's operations is passed to `Session.operation`."""

    def mark(self, tensor: Tensor, mark: Any) -> None:
        """Associate `mark` with a tensor or variable, if possible without keeping its memory in use."""

    def mark_of(self, tensor: Tensor) -> Any:
        """The tensor's mark, or None."""

    def stand_in(self, shape: Shape, like: Tensor) -> Tensor:
        """A new tensor with the dtype and device of `like`. Its values do not matter, so make it cheaply."""


class Importer(Part):
    """What tracing a native model needs. `WATCHER`, `METHOD`, `PACKAGE` and `call` have no default."""

    # A class whose instances are made with the `frontends.native.session.Session` that they report to.
    WATCHER: Callable[[Any], Watcher]
    # The name of the method in which a native module computes, such as "forward".
    METHOD: str
    # The prefix of the framework's own Python modules, such as "torch.".
    PACKAGE: str
    # Rules for the layers that are translated whole, keyed by their METHOD. A rule is called as
    # `rule(session, layer, *args, **kwargs)` with symbols and arrays for tensors. It returns symbols or raises Missing.
    LAYERS: Mapping[Function, Function] = {}

    def call(self, model: Any, inputs: Any, training: bool) -> Any:
        """Run the model eagerly and without gradients, on a list of arguments or a dict of keywords.

        Modules that store a mode have already been put in this one.
        """
        raise NotImplementedError

    def read_keras_file(self, path: Path) -> tuple[Any, list[str]]:
        """The model in a `.keras` file, and the names of its inputs if it has any."""
        raise InvalidValue(f"{str(path)!r} needs the tensorflow backend, and this process has {self._backend}.")

    def tensor(self, model: Any, array: Array) -> Tensor:
        """An input for the model, on its device and at its precision."""
        return self._runtime.tensor(array)

    def is_buffer(self, module: Any, variable: Variable) -> bool:
        """Whether a module's variable is state that never trains. A frozen parameter is not a buffer."""
        return self._runtime.is_buffer(variable)

    def overwrite(self, variable: Variable, array: Array) -> None:
        """Give a parameter other values for a moment. A backward pass that is pending must not notice."""
        self._runtime.write(variable, self._runtime.tensor(array, variable))

    def builds_in(self, variable: Variable) -> bool:
        """Whether a graph holds this buffer's value as a constant, and not as state under its name."""
        return False

    def call_with_gradients(self, session: Any, model: Any, inputs: Any) -> Any:
        """Override this if `call` switches gradients off. It gets a run of its own, to add to `session.dropped`."""
        return self.call(model, inputs, session.recorder.training)

    def gradient_stop(self) -> str | None:
        """What has switched gradients off at this moment of that run, if anything has."""
        return None

    def refusal(self, module: Any) -> str | None:
        """Why no graph can hold this module, and what to do, if that is known without running it."""
        return None

    def dropped(self, module: Any) -> list[str]:
        """The features of this module, but not its children, that a graph loses, such as "a forward hook"."""
        return []

    def dropped_at_ends(self, model: Any, outputs: Sequence[Any], has_keys: bool) -> list[str]:
        """What a graph loses of the model's inputs, and of the `outputs` of a call, such as a mask that one carries.

        `has_keys` tells that the example was a dict, whose keys the graph keeps.
        """
        return []


class StateGuard(Part):
    """Makes the framework's own loaders refuse state that is in the other layout, and take refined codes."""

    _is_installed = False

    def install(self) -> None:
        """Called for each weight quantizer, and each graph of a native model. Until then nothing is wrapped."""
        if not self._is_installed:
            self._is_installed = True
            self.wrap_calls()

    def wrap_calls(self) -> None:
        """Put the checks in place. State that has nothing to do with this library must load as before."""


class NumpyInterop(Protocol):
    """What `kernels.fused.NumbaKernels`, a ready-made `Kernels`, needs from a framework with zero-copy NumPy views."""

    # Returns the address of the framework's GOMP_parallel and its number of threads. None means one thread.
    openmp: Any

    def empty(self, shape: tuple[int, ...]) -> Array:
        """An uninitialised, contiguous float32 array for a result."""

    def view(self, x: Tensor) -> Array:
        """A tensor's values as a contiguous array, which is only read."""

    def memory(self, variables: Sequence[Variable]) -> list[Array] | None:
        """Writable views of the variables, or None unless all are contiguous float32 on the CPU."""

    def tensor(self, array: Array) -> Tensor:
        """A tensor on the array's memory."""

    def as_stored(self, x: Tensor) -> tuple[Tensor, bool]:
        """An NCHW view of `x` and True if its memory is in that order, and otherwise `x` and False."""

    def channels_last(self, x: Tensor) -> Tensor:
        """An NHWC view of an NCHW tensor."""

    def round(self, round_pass: Any, values: Array, x: Tensor, scale: Tensor) -> Tensor:
        """Run a `RoundPass` on `values`, the view of `x`, with gradients for `x` and for `scale` unless it is None."""

    def normalize(self, norm_pass: Any, values: Array, x: Tensor, weight: Tensor, bias: Tensor, step: Tensor) -> Tensor:
        """Run a `NormPass` in the same way, with gradients for `x`, `weight`, `bias` and any `step`."""

    def replace(self, values: Array, x: Tensor) -> Tensor:
        """A tensor that has `values`, and passes its gradient straight through to `x`."""


# Each part, by the name of the backend's module that provides it.
PARTS: Mapping[str, type[Part]] = {
    "kernels": Kernels,
    "training": Training,
    "exact": Exact,
    "workers": Workers,
    "storage": Storage,
    "tools": Tools,
    "layers": LayerAdapters,
    "pretrained": Pretrained,
    "importer": Importer,
    "state_guard": StateGuard,
}
