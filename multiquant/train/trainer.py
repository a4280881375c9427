"""One training step."""

import contextlib
import math
import signal
import threading
from collections.abc import Iterator
from typing import Any

from .. import optim
from .._base import InvalidValue, trees
from ..backend_api import Array, Tensor, backend_of, to_numpy
from ..inference.batches import Batch, select, size_of
from ..inference.call_signature import call
from ..inference.predict import evaluating, native
from ..inference.scoring import Objective, Tally
from ..nn import state
from ..nn.gradients import as_scalar
from ..nn.module import RUNTIME
from ..simulate.graph_model import GraphModel
from .diagnosis import first_not_finite

_FEW_SAMPLES = 16


class Trainer:
    def __init__(self, model: Any, optimizer: optim.Optimizer, objective: Objective) -> None:
        self.objective = objective
        self._model, self._optimizer, self._rate = model, optimizer, optimizer.lr
        self._layout: Any = None
        self._outputs: Any = None
        self._marks: Any = None

    def check(self, batch: Batch, labels: Any) -> None:
        """Fail on data that does not fit the model, before any state has changed."""
        self._layout = trees.map_leaves(lambda _: 0, batch)
        # A graph takes any number of samples, and MindSpore never gives back what a whole batch needs in eval mode.
        if isinstance(self._model, GraphModel) and all([x.dtype.kind == "f" for x in batch[0]]):
            with contextlib.suppress(Exception):  # the loss may need all, and an error should name the real shapes
                self._evaluate(select(batch, slice(_FEW_SAMPLES)), labels)
                return
        self._evaluate(batch, labels)

    def _evaluate(self, batch: Batch, labels: Any) -> None:
        with evaluating(self._model):
            inputs, targets = native(self._model, batch)
            outputs = call(self._model, inputs)
            self.objective.prepare(outputs)
            self.objective.check_labels(labels)
            self.objective(outputs, targets)

    @contextlib.contextmanager
    def epoch(self) -> Iterator[None]:
        # A model in training mode may have parts that its owner has put in eval mode on purpose.
        in_training, self._rate = getattr(self._model, "training", False), self._optimizer.lr
        try:
            with contextlib.nullcontext() if in_training else state.mode(self._model, True):
                self._refresh()
                yield
        finally:
            self._optimizer.lr = self._rate

    def _refresh(self) -> None:
        """Compile afresh if a callback has frozen or released something, or changed a mode."""
        self._parameters, self._like = state.parameters(self._model), state.first_variable(self._model)
        modes = [getattr(module, "training", None) for module in state.modules(self._model).values()]
        if self._marks != (marks := (list(self._parameters), state.held(self._model), modes)):
            self._marks = marks
            self._compile()

    def _compile(self) -> None:
        self._train = RUNTIME.accelerate(self._differentiate_and_descend)

    def step(self, batch: Batch, factor: float, place: str, tally: Tally) -> None:
        """Train on a batch, and add its figures to `tally`. Weights stay as they are if the loss is not finite."""
        self.objective.check_labels(batch[1])
        self._optimizer.lr = self._rate * factor
        loss, hits = self._figures(batch, *self._train(*self._tensors(batch)))
        if not math.isfinite(loss):
            raise InvalidValue(self._diagnosis(loss, batch, place))
        tally.add(loss, size_of(batch), hits)

    def _tensors(self, batch: Batch) -> list[Tensor]:
        return [RUNTIME.tensor(array, self._like) for array in trees.leaves(batch)]

    def _figures(self, batch: Batch, value: Tensor, outputs: Any) -> tuple[float, Array | None]:
        """The loss, and which predictions were right."""
        return to_numpy(value).item(), self.objective.hits(trees.with_leaves(self._outputs, list(outputs)), batch[1])

    def _diagnosis(self, loss: float, batch: Batch, place: str) -> str:
        return f"The loss is {loss} at {place}. {first_not_finite(self._model, native(self._model, batch[0]))}"

    def _differentiate_and_descend(self, *tensors: Tensor) -> tuple[Tensor, Any]:
        value, outputs, grads = self._differentiate(*tensors)
        RUNTIME.when(backend_of(value).unary("isfinite", value), lambda: self._descend(*grads))
        return value, outputs

    def _differentiate(self, *tensors: Tensor) -> tuple[Tensor, Any, list[Tensor]]:
        inputs, labels = trees.with_leaves(self._layout, list(tensors))

        def loss() -> tuple[Tensor, tuple[Tensor, ...]]:
            outputs = call(self._model, inputs, training=True)
            self._outputs = trees.map_leaves(lambda _: 0, outputs)
            return as_scalar(self.objective(outputs, labels), "The loss"), tuple(trees.leaves(outputs))

        return RUNTIME.gradients(loss, (), list(self._parameters.values()))

    def _descend(self, *grads: Tensor) -> None:
        self._optimizer.step(dict(zip(self._parameters, grads, strict=True)))


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[list[int]]:
    """Let a first Ctrl-C wait, in the list that this gives, until the block has ended. A second does not wait."""
    waiting: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield waiting
        return

    def wait(number: int, frame: Any) -> None:
        waiting.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, wait)
    try:
        yield waiting
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if waiting:
        raise KeyboardInterrupt
