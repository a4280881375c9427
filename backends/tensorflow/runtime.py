"""Variables and gradients on TensorFlow."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from multiquant.backend_api.contract import Array, Function, Shape, Tensor, Variable
from multiquant.backend_api.selection import wants_gpu

from . import fused_ops, host, steps
from .framework import keras, tf

HOST: type = host.Host
MODULE_TYPE: type = keras.layers.Layer
COMPILERS: Mapping[str, Callable[[Function], Function]] = {
    "tf.function": tf.function,
    "XLA": functools.partial(tf.function, jit_compile=True),
}
is_buffer = host.is_buffer
accelerate = steps.accelerate


def version() -> str:
    return str(tf.__version__)


@functools.cache
def devices() -> list[str]:
    return ["cpu", "gpu"] if tf.config.list_physical_devices("GPU") else ["cpu"]


def _placed() -> contextlib.AbstractContextManager[Any]:
    has_gpu = "gpu" in devices()
    return tf.device("/CPU:0") if not wants_gpu(has_gpu) and has_gpu else contextlib.nullcontext()


def tensor(array: Array, like: Variable = None) -> Tensor:
    with _placed():
        return tf.constant(array.copy())


def variable(array: Array, trainable: bool, buffer: bool, like: Variable = None) -> Variable:
    with _placed():
        return host.new_variable(array.copy(), trainable, buffer)


def is_variable(value: Any) -> bool:
    return isinstance(value, keras.Variable)


def is_trainable(variable: Variable) -> bool:
    return variable.trainable


def set_trainable(variable: Variable, trainable: bool) -> None:
    variable.trainable = trainable


def read(variable: Variable) -> Tensor:
    return tf.convert_to_tensor(variable)


def write(variable: Variable, value: Tensor) -> None:
    variable.assign(value)


def has_reached(variable: Variable, level: float) -> bool:
    return tf.executing_eagerly() and "CPU" in (value := read(variable)).device and bool(value.numpy() >= level)


def members(module: Any) -> tuple[dict[str, Variable], dict[str, Any]]:
    if isinstance(module, host.Host):
        items = module._user_attributes()
    else:
        public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
        named = {id(value) for value in public.values()}
        tracked = [*module._trainable_variables, *module._non_trainable_variables, *module._layers]
        items = public | {item.name: item for item in tracked if id(item) not in named}
    return (
        {name: value for name, value in items.items() if is_variable(value)},
        {name: value for name, value in items.items() if isinstance(value, keras.layers.Layer)},
    )


def move(module: Any, like: Variable) -> None:
    pass


def set_training(module: Any, mode: bool) -> None:
    if isinstance(module, host.Host):  # other Keras layers have no mode of their own
        module._set_training(mode)


def _watchable(variable: Any) -> Any:
    """Outside `strategy.run`, a variable from a strategy's scope is read from its first local copy."""
    in_run = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    if in_run or not isinstance(variable, tf.distribute.DistributedValues):
        return variable
    return variable.distribute_strategy.experimental_local_results(variable)[0]


def gradients(
    function: Function, args: Sequence[Tensor], variables: Sequence[Variable] | None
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


def adam(items: Sequence[tuple[Variable, Tensor, Variable, Variable]], rate: Tensor, eps: Tensor, betas: Shape) -> bool:
    variables = [variable.value for item in items for variable in (item[0], *item[2:])]
    if not all([x.dtype == tf.float32 and not isinstance(x, tf.distribute.DistributedValues) for x in variables]):
        return False
    # With powers of 0, its own bias corrections are 1.
    first, second, zero = tf.constant(betas[0]), tf.constant(betas[1]), tf.constant(0.0)
    options = {"beta1_power": zero, "beta2_power": zero, "lr": rate, "beta1": first, "beta2": second, "epsilon": eps}
    for parameter, grad, mean, square in items:
        handles = {"var": parameter.value.handle, "m": mean.value.handle, "v": square.value.handle}
        tf.raw_ops.ResourceApplyAdam(grad=tf.cast(grad, tf.float32), **handles, **options)
    return True


def when(condition: Tensor, action: Callable[[], None]) -> None:
    def act() -> tuple[Tensor]:
        action()
        return (condition,)

    fused_ops.cond(condition, act, lambda: (condition,))


def no_gradients() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def wait() -> None:
    if "gpu" in devices():
        tf.test.experimental.sync_devices()
