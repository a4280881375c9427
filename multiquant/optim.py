"""Optimizers, written once so that they take the same steps on every backend."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ._base import InvalidType, InvalidValue, checks, quote_names
from .backend_api import Tensor, Variable, backend_of, selection, to_numpy
from .nn.state import modules, parameters, variables
from .ops.arguments import check_same_shape

__all__ = ["SGD", "Adam"]

_STEP_RATE, _MOST_SHARE = 8.0, 0.05


class CheckedGradients(dict[str, Tensor]):
    """Gradients that are known to be finite, so that `step` need not read them again."""


def gradient_problem(names: Iterable[str], sums_of_squares: Tensor) -> str:
    """The end of a message about the gradients that no step should use, or "" if there are none.

    A gradient whose square overflows counts too, because it would make Adam's state infinite.
    """
    spoilt = [name for name, total in zip(names, to_numpy(sums_of_squares), strict=True) if not np.isfinite(total)]
    if not spoilt:
        return ""
    return (
        f"the gradient of {quote_names(spoilt)} is NaN, infinite or too large to square. Look for an operation whose "
        "slope is infinite, such as a square root or a norm at 0, and add a small number to its input. Or lower lr."
    )


class Optimizer:
    def __init__(self, model: Any, lr: float, weight_decay: float, slots: tuple[str, ...]) -> None:
        self._runtime, self._slots = selection.runtime(), slots
        if not parameters(model):
            raise InvalidValue(
                f"This {type(model).__name__} has no trainable parameters. Give it some, or unfreeze it."
            )
        self._weight_decay = checks.real(weight_decay, "weight_decay")
        self._state: dict[str, Variable] = {}
        self._follow(model)
        # A variable, so that a compiled step sees it change.
        self._rate = self._new_variable((), next(iter(self._parameters.values())))
        self.lr = lr

    def _follow(self, model: Any) -> None:
        """Take the model's present parameters, which a load may have changed. A new one's slots start at zero."""
        from .nn.quantizer_factory import quantizer_variables  # importing it selects the backend

        # Frozen parameters are included, since they may be unfrozen later.
        self._parameters = {name: item for name, item in variables(model).items() if not self._runtime.is_buffer(item)}
        exempt = quantizer_variables(model)
        self._decayed = {name for name, variable in self._parameters.items() if id(variable) not in exempt}
        old, self._state = self._state, {key: scalar for key, scalar in self._state.items() if "." not in key}
        for kind, (name, variable) in itertools.product(self._slots, self._parameters.items()):
            key = f"{kind}.{name}"
            fits = key in old and tuple(old[key].shape) == tuple(variable.shape)
            self._state[key] = old[key] if fits else self._new_variable(tuple(variable.shape), variable)

    @property
    def lr(self) -> float:
        """The learning rate. It can be set between steps."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = checks.real(value, "lr")
        self._runtime.write(self._rate, self._runtime.tensor(np.array(self._lr, np.float32), self._rate))

    def step(self, grads: Mapping[str, Tensor]) -> None:
        """Update the parameters from gradients by name, as `mq.value_and_grad(fn, model)` gives them.

        A parameter that is frozen or has no gradient stays as it is. If a gradient is not finite, this raises and
        changes nothing. That check is made only in eager mode on a CPU, where it need not wait for the values.
        A Keras variable's constraint is applied after its update.
        """
        if not isinstance(grads, Mapping):
            raise InvalidType(
                f"step takes a dict of gradients by name, but got a {type(grads).__name__}. "
                "Get one from mq.value_and_grad(fn, wrt=model)."
            )
        if unknown := [name for name in grads if name not in self._parameters]:
            raise InvalidValue(
                f"step got gradients for {quote_names(unknown)}, which this optimizer does not train. "
                "Make the optimizer from the same model, after quantizing it."
            )
        checked = {}
        for name, grad in grads.items():
            variable = self._parameters[name]
            if not self._runtime.is_trainable(variable):
                continue
            b = backend_of(variable, grad)
            checked[name] = b.asarray(grad, variable)
            check_same_shape(b.shape(checked[name]), tuple(variable.shape), f"The gradient of {name!r}")
        with self._runtime.no_gradients():
            if not isinstance(grads, CheckedGradients):
                self._check_finite(checked)
            self._apply(checked, self._runtime.read(self._rate))
            self._runtime.constrain(map(self._parameters.__getitem__, checked))

    def _check_finite(self, grads: Mapping[str, Tensor]) -> None:
        tensors = list(grads.values())
        is_readable = bool(tensors) and all([backend_of(grad).is_concrete(grad) for grad in tensors])
        problem = gradient_problem(grads, self._runtime.sums_of_squares(tensors)) if is_readable else ""
        if problem:
            raise InvalidValue(f"The optimizer has taken no step, because {problem}")

    def _apply(self, grads: Mapping[str, Tensor], lr: Tensor) -> None:
        raise NotImplementedError

    def _new_variable(self, shape: tuple[int, ...], like: Variable) -> Variable:
        return self._runtime.variable(np.zeros(shape, np.float32), trainable=False, buffer=True, like=like)

    def _blend(self, key: str, value: Tensor, keep: float, add: float) -> Tensor:
        """Set a slot to keep * slot + add * value, and return that."""
        blended = self._runtime.read(self._state[key]) * keep + value * add
        self._runtime.write(self._state[key], blended)
        return blended


class SGD(Optimizer):
    """Gradient descent with momentum, by torch's rule. Weight decay skips quantizers' parameters."""

    def __init__(self, model: Any, lr: float, *, momentum: float = 0, weight_decay: float = 0) -> None:
        self._momentum = checks.real(momentum, "momentum", 0, 1)
        super().__init__(model, lr, weight_decay, ("velocity",) if self._momentum else ())

    def _apply(self, grads: Mapping[str, Tensor], lr: Tensor) -> None:
        for name, grad in grads.items():
            value = self._runtime.read(self._parameters[name])
            if self._weight_decay and name in self._decayed:
                grad = grad + value * self._weight_decay
            if self._momentum:
                grad = self._blend(f"velocity.{name}", grad, self._momentum, 1.0)
            self._runtime.write(self._parameters[name], value - lr * grad)


class Adam(Optimizer):
    """Adam with decoupled weight decay, by torch's AdamW rule. Decay skips quantizers' parameters.

    Args:
        relative_steps: Update each learned quantizer step by a share of its size: about 8 * lr, and at most 5%.
            Plain Adam moves it by about lr, which is too much for a small step. `fit` sets this for "adam".
    """

    def __init__(
        self,
        model: Any,
        lr: float,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        relative_steps: bool = False,
    ) -> None:
        if not isinstance(betas, (tuple, list)) or len(betas) != 2:
            raise InvalidType(f"betas must be two numbers, such as (0.9, 0.999), but got {betas!r}.")
        # Rounded now, since fused kernels take 1 - beta in float32, and the corrections have to match.
        self._betas = [float(np.float32(checks.real(beta, "Each of betas", 0, 1 - 1e-7))) for beta in betas]
        if not isinstance(relative_steps, bool):
            raise InvalidType(f"relative_steps must be True or False, but got {relative_steps!r:.80}.")
        self._eps, self._relative_steps = checks.real(eps, "eps", 1e-30), relative_steps
        super().__init__(model, lr, weight_decay, ("mean", "square"))
        self._state |= {key: self._new_variable((), self._rate) for key in ("mean_weight", "square_weight")}

    def _follow(self, model: Any) -> None:
        super()._follow(model)
        steps = {id(item.step) for item in modules(model).values() if _learns_a_step(item) and self._relative_steps}
        # Adam moves one of these from 0 in place of each learned step. It is then the step's relative change.
        self._shares = {
            name: self._new_variable(tuple(variable.shape), variable)
            for name, variable in self._parameters.items()
            if id(variable) in steps
        }

    def _apply(self, grads: Mapping[str, Tensor], lr: Tensor) -> None:
        b = backend_of(lr)
        first, second = self._betas
        # The bias corrections, 1 - beta^t, are the same averages taken of the constant 1.
        step_size = lr / self._blend("mean_weight", 1.0, first, 1 - first)
        root_weight = b.unary("sqrt", self._blend("square_weight", 1.0, second, 1 - second))
        rate, eps = step_size * root_weight, root_weight * self._eps
        for name in grads if self._weight_decay else ():
            if name in self._decayed:
                parameter = self._parameters[name]
                self._runtime.write(parameter, self._runtime.read(parameter) * (1.0 - lr * self._weight_decay))
        self._descend(
            {name: grad for name, grad in grads.items() if name not in self._shares}, self._parameters, rate, eps
        )
        if steps := {name: grad for name, grad in grads.items() if name in self._shares}:
            factor = b.where(lr > _MOST_SHARE / _STEP_RATE, _MOST_SHARE / lr, b.asarray(_STEP_RATE, lr))
            self._descend(steps, self._shares, rate * factor, eps)
            for name in steps:
                step, share = self._runtime.read(self._parameters[name]), b.asarray(self._shares[name])
                self._runtime.write(self._parameters[name], step + b.unary("abs", step) * share)
                self._runtime.write(self._shares[name], b.zeros_like(share))

    def _descend(
        self, grads: Mapping[str, Tensor], variables: Mapping[str, Variable], rate: Tensor, eps: Tensor
    ) -> None:
        b, (first, second), slots = backend_of(rate), self._betas, self._state
        items = [(variables[name], grads[name], slots[f"mean.{name}"], slots[f"square.{name}"]) for name in grads]
        if not items or self._runtime.adam(items, rate, eps, (first, second)):
            return
        for name, grad in grads.items():
            mean = self._blend(f"mean.{name}", grad, first, 1 - first)
            square = self._blend(f"square.{name}", grad * grad, second, 1 - second)
            value = self._runtime.read(variables[name])
            self._runtime.write(variables[name], value - rate * mean / (b.unary("sqrt", square) + eps))


def _learns_a_step(module: Any) -> bool:
    return getattr(getattr(module, "_scheme", None), "range_update", None) == "learned"
