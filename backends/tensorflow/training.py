"""Gradients, Adam and training steps as graphs, on TensorFlow."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from multiquant.backend_api import Function, Shape, Tensor, Variable, contract

from . import host
from .framework import tf
from .ops import cast, cond
from .runtime import devices

# With more batch shapes than this, tracing would cost more time than it saves.
_MOST_TRACES = 4


def _traced(step: Function, args: Sequence[Tensor]) -> Function:
    try:
        with host.call_state(fixed_modes=True):
            return tf.function(lambda *args: step(*args), autograph=False).get_concrete_function(*args)
    except Exception:
        # Python that reads tensors' values works only eagerly. Any other error is raised again by the eager step.
        return step


def _watchable(variable: Any) -> Any:
    """Outside `strategy.run`, a variable from a strategy's scope is read from its first local copy."""
    in_run = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    if in_run or not isinstance(variable, tf.distribute.DistributedValues):
        return variable
    return variable.distribute_strategy.experimental_local_results(variable)[0]


class Training(contract.Training):
    COMPILERS: Mapping[str, Function] = {
        "tf.function": tf.function,
        "XLA": functools.partial(tf.function, jit_compile=True),
    }

    def gradients(
        self, function: Function, args: Sequence[Tensor], variables: Sequence[Variable] | None
    ) -> tuple[Tensor, Any, list[Tensor]]:
        if variables is None:
            # Copies, so that one tensor passed twice gets each argument's own gradient.
            args = sources = [tf.identity(arg) for arg in args]
        else:
            sources = [_watchable(variable.value) for variable in variables]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([source for source in sources if source.dtype.is_floating])
            value, extras = function(*args)
        found = iter(tape.gradient(value, [source for source in sources if source.dtype.is_floating]))
        grads = [next(found) if source.dtype.is_floating else None for source in sources]
        pairs = zip(grads, sources, strict=True)
        return value, extras, [tf.zeros_like(x) if grad is None else tf.convert_to_tensor(grad) for grad, x in pairs]

    def adam(self, items: Sequence[tuple[Variable, ...]], rate: Tensor, eps: Tensor, betas: Shape) -> bool:
        variables = [variable.value for item in items for variable in (item[0], *item[2:])]
        if not all([x.dtype == tf.float32 and not isinstance(x, tf.distribute.DistributedValues) for x in variables]):
            return False
        # Powers of 0 switch off the bias correction in TensorFlow's Adam.
        first, second, zero = tf.constant(betas[0]), tf.constant(betas[1]), tf.constant(0.0)
        options = {
            "beta1_power": zero,
            "beta2_power": zero,
            "lr": rate,
            "beta1": first,
            "beta2": second,
            "epsilon": eps,
        }
        for parameter, grad, mean, square in items:
            handles = {"var": parameter.value.handle, "m": mean.value.handle, "v": square.value.handle}
            tf.raw_ops.ResourceApplyAdam(grad=tf.cast(grad, tf.float32), **handles, **options)
        return True

    def constrain(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            if variable.constraint is not None:
                variable.assign(variable.constraint(variable))

    def penalties(self, model: Any) -> list[Tensor]:
        return [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in model.losses]

    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        return 2 * tf.stack([tf.nn.l2_loss(cast(x, "float32")) for x in tensors])

    def copies(self, variables: Sequence[Variable | None]) -> list[Any]:
        # TensorFlow copies on write, so reading is enough.
        return [None if item is None else tf.convert_to_tensor(item) for item in variables]

    def accelerate(self, step: Function) -> Function:
        graphs: dict[Any, Function] = {}

        def run(*args: Tensor) -> Any:
            key = tuple((arg.dtype, tuple(arg.shape)) for arg in args)
            if key not in graphs:
                graphs[key] = _traced(step, args) if len(graphs) < _MOST_TRACES else step
            return graphs[key](*args)

        return run

    def when(self, condition: Tensor, action: Callable[[], None]) -> None:
        def act() -> tuple[Tensor]:
            action()
            return (condition,)

        if isinstance(condition, bool):
            super().when(condition, action)
        else:
            cond(condition, act, lambda: (condition,))

    def wait(self) -> None:
        if "gpu" in devices():
            tf.test.experimental.sync_devices()
