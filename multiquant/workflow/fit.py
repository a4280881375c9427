"""The training loop."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import checks, optim, rng, trees
from ..contract import Function, Tensor
from ..dispatch import to_numpy
from ..errors import InvalidType, InvalidValue
from ..nn import state
from ..nn.gradients import as_scalar
from ..nn.module import RUNTIME
from .data import Batch, Batches, size_of
from .inference import evaluating, native, score
from .progress import progress_bar
from .scoring import Objective, Tally

History = dict[str, list[float]]

_SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
}


def fit(
    model: Any,
    data: Any,
    *,
    epochs: int = 1,
    batch_size: int = 128,
    lr: float = 1e-3,
    optimizer: str | optim.Optimizer = "adam",
    schedule: str | Callable[[float], float] = "cosine",
    loss: Function | None = None,
    validation: Any = None,
    seed: int | None = None,
    callback: Callable[[History], Any] | None = None,
    progress: bool = True,
) -> History:
    """Train a model in place, and return lists by epoch of `loss` and `accuracy`.

    With `validation` there are `val_loss` and `val_accuracy` too. The accuracies are left out if
    the labels are not classes. The model ends in the mode that it had.

    Args:
        data: `(inputs, labels)`, which is shuffled for each epoch, or a re-iterable of such batches.
        lr: The rate for an optimizer given by name. An instance has its own.
        optimizer: "adam", "sgd", or an instance from `mq.optim` for this model.
        schedule: "cosine", "constant", or a function from progress in 0..1 to a factor for the rate.
        loss: A function of `(outputs, labels)`. The default is cross-entropy, of probabilities if
            the model ends in a softmax.
        seed: Fixes the shuffling. None follows `mq.seed`.
        callback: Gets the history after each epoch, and stops training by returning true.
        progress: Whether to draw a bar. There is none if standard error is not a terminal.
    """
    state.check_model(model)
    epochs = checks.whole(epochs, "epochs")
    factor = _schedule(schedule)
    if callback is not None and not callable(callback):
        raise InvalidType(f"callback must be a function of the history, but got {callback!r:.80}.")
    batches = Batches(model, data, batch_size, labelled=True, what="data", passes=epochs)
    held_out = None
    if validation is not None:
        held_out = Batches(model, validation, batch_size, labelled=True, what="validation", passes=epochs)
    seed = rng.new_stream() if seed is None else checks.whole(seed, "seed", minimum=0)
    steps = len(batches)
    state.build_pending(model, lambda: model(*native(model, next(iter(batches))[0])))
    trainer = _Trainer(model, _optimizer(model, optimizer, lr), Objective(model, loss))
    for source in (batches, held_out):
        if source is not None and source.arrays is not None:
            trainer.check(next(iter(source)), source.arrays[1])

    history: History = {}
    with trainer.running(), progress_bar(epochs * steps, progress) as advance:
        for epoch in range(epochs):
            tally = Tally()
            for index, batch in enumerate(batches.shuffled(np.random.default_rng([seed, epoch]))):
                done = (epoch + min(index / max(steps, 1), 1.0)) / epochs
                value, hits = trainer.step(batch, checks.real(factor(done), f"The schedule's factor at {done:g}"))
                if not math.isfinite(value):
                    raise InvalidValue(
                        f"The loss is {value} at step {index + 1} of epoch {epoch + 1}. "
                        "Check the data for NaN and infinities, or lower lr."
                    )
                tally.add(value, size_of(batch), hits)
                advance(f"epoch {epoch + 1}/{epochs}", tally.means())
            figures = tally.means()
            if held_out is not None:
                figures |= {f"val_{name}": x for name, x in score(model, held_out, trainer.objective).items()}
            for name, figure in figures.items():
                history.setdefault(name, []).append(figure)
            if callback is not None and callback(history):
                break
    return history


def _schedule(schedule: Any) -> Callable[[float], float]:
    if callable(schedule):
        return schedule
    if not isinstance(schedule, str) or schedule.lower() not in _SCHEDULES:
        raise InvalidValue(
            f"schedule must be 'cosine', 'constant' or a function of progress, but got {schedule!r:.80}."
        )
    return _SCHEDULES[schedule.lower()]


def _optimizer(model: Any, optimizer: Any, lr: float) -> optim.Optimizer:
    if isinstance(optimizer, str) and optimizer.lower() in ("adam", "sgd"):
        return optim.Adam(model, lr) if optimizer.lower() == "adam" else optim.SGD(model, lr)
    if not isinstance(optimizer, optim.Optimizer):
        raise InvalidValue(
            f"optimizer must be 'adam', 'sgd' or an instance from mq.optim, but got {optimizer!r:.80}. "
            "A framework's own optimizer goes in that framework's own loop."
        )
    own = state.variables(model)
    if any(own.get(name) is not variable for name, variable in optimizer._parameters.items()):
        raise InvalidValue("This optimizer was made for another model. Make it from this one, after mq.quantize.")
    return optimizer


class _Trainer:
    def __init__(self, model: Any, optimizer: optim.Optimizer, objective: Objective) -> None:
        self.objective = objective
        self._model, self._optimizer, self._rate = model, optimizer, optimizer.lr
        self._parameters = {name: item for name, item in optimizer._parameters.items() if RUNTIME.is_trainable(item)}
        self._fast_step = RUNTIME.accelerate(self._step)
        self._layout: Any = None
        self._outputs: Any = None

    def check(self, batch: Batch, labels: Any) -> None:
        """Fail on data that does not fit the model, before any state has changed."""
        with evaluating(self._model):
            inputs, targets = native(self._model, batch)
            outputs = self._model(*inputs)
            self.objective.prepare(outputs)
            self.objective.check_labels(labels)
            self.objective(outputs, targets)
        self._layout = trees.map_leaves(lambda _: 0, batch)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # A model in training mode may have parts that its owner has put in eval mode on purpose.
        in_training = getattr(self._model, "training", False)
        try:
            with contextlib.nullcontext() if in_training else state.mode(self._model, True):
                yield
        finally:
            self._optimizer.lr = self._rate

    def step(self, batch: Batch, factor: float) -> tuple[float, Any]:
        if self._layout is None:
            self.check(batch, batch[1])
        self.objective.check_labels(batch[1])
        self._optimizer.lr = self._rate * factor
        value, *outputs = self._fast_step(*trees.leaves(native(self._model, batch)))
        return to_numpy(value).item(), self.objective.hits(trees.with_leaves(self._outputs, outputs), batch[1])

    def _step(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, labels = trees.with_leaves(self._layout, list(tensors))

        def loss() -> tuple[Tensor, tuple[Tensor, ...]]:
            outputs = self._model(*inputs)
            self._outputs = trees.map_leaves(lambda _: 0, outputs)
            return as_scalar(self.objective(outputs, labels), "The loss"), tuple(trees.leaves(outputs))

        value, outputs, grads = RUNTIME.gradients(loss, (), list(self._parameters.values()))
        self._optimizer.step(dict(zip(self._parameters, grads, strict=True)))
        return value, *outputs
