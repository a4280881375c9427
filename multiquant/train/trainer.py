"""One training step, which is either taken whole or leaves the model and the optimizer as they were."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import optim
from .._base import InvalidValue, trees
from .._base.interrupts import Interrupts
from ..backend_api import Flag, Function, Tensor, backend_of, framework_of, to_numpy
from ..frontends.call_signature import call
from ..inference.batches import Batch, input_arrays, is_array, select, size_of
from ..inference.predict import evaluating, native
from ..inference.scoring import Marks, Objective, Tally
from ..nn import state
from ..nn.gradients import as_scalar
from ..nn.module import RUNTIME
from ..simulate.graph_model import GraphModel
from .diagnosis import first_not_finite
from .rollback import Rollback

_FEW_SAMPLES = 16
# Batches with more layouts than this, as when each holds a list of file names, are not worth compiling for.
_MOST_COMPILED = 8


class Trainer:
    def __init__(self, model: Any, optimizer: optim.Optimizer, objective: Objective, interrupts: Interrupts) -> None:
        self.objective = objective
        # Whether a step may have changed some state without being counted. Whoever counts the step resets this.
        self.is_midway = False
        self._model, self._optimizer, self._rate, self._interrupts = model, optimizer, optimizer.lr, interrupts
        self._layout: Any = None  # the present batch, with ... in place of each array
        self._layout_key = ""
        self._output_layouts: dict[str, Any] = {}
        self._compiled: dict[Any, Function] = {}
        self._marks: Any = None

    def check(self, batch: Batch, labels: Any) -> None:
        """Fail on data that does not fit the model, before any state has changed."""
        # A graph takes any number of samples, and MindSpore never gives back what a whole batch needs in eval mode.
        if isinstance(self._model, GraphModel) and all([x.dtype.kind == "f" for x in input_arrays(batch[0])]):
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
            self._reset()

    def _reset(self) -> None:
        self._compiled, self._rollback = {}, Rollback(self._model)

    def step(self, batch: Batch, factor: float, place: str, tally: Tally) -> None:
        """Train on a batch, and add its figures to `tally`. The caller defers interrupts."""
        self.objective.check_labels(batch[1])
        self._optimizer.lr = self._rate * factor
        self.is_midway = True
        value, outputs, squares, before = self._call(self._differentiate_and_descend, batch)
        loss, marks = self._figures(batch, value, outputs)
        if not are_finite(loss, squares):
            self._rollback.restore(before)
            self._refuse(loss, squares, batch, place)
        tally.add(loss, size_of(batch), marks)

    def _call(self, method: Function, batch: Batch, variant: Any = None) -> Any:
        """Call a method on the batch's tensors, in its fastest form. The batch's other values are constants of that."""
        self._layout = trees.map_leaves(lambda leaf: ... if is_array(leaf) else leaf, batch)
        self._layout_key = repr(self._layout)
        key = self._layout_key, variant
        if key not in self._compiled and len(self._compiled) < _MOST_COMPILED:
            self._compiled[key] = RUNTIME.accelerate(method)
        tensors = [RUNTIME.tensor(leaf, self._like) for leaf in trees.leaves(batch) if is_array(leaf)]
        return self._compiled.get(key, method)(*tensors)

    def _figures(self, batch: Batch, value: Tensor, outputs: Any) -> tuple[float, Marks]:
        """The loss, and which predictions were right."""
        nested = trees.with_leaves(self._output_layouts[self._layout_key], list(outputs))
        return to_numpy(value).item(), self.objective.marks(nested, batch[1])

    def _refuse(self, loss: float, squares: Tensor, batch: Batch, place: str) -> None:
        if math.isfinite(loss):
            problem = f"The loss is {loss:.4g} at {place}, but {optim.gradient_problem(self._parameters, squares)}"
        else:
            problem = f"The loss is {loss} at {place}. {first_not_finite(self._model, native(self._model, batch[0]))}"
        raise InvalidValue(f"{problem} The model and the optimizer are as they were before this step.")

    @contextlib.contextmanager
    def _abandonable(self) -> Iterator[list[Any]]:
        """A block for a forward and backward pass, which an error or a second Ctrl-C ends without a trace.

        Gives the copies that `Rollback.restore` takes.
        """
        self.is_midway, before = True, self._rollback.copies()
        try:
            with self._interrupts.deferred(patience=1):
                yield before
        except BaseException:
            self._rollback.restore(before)
            self.is_midway = False
            raise

    def _differentiate_and_descend(self, *tensors: Tensor) -> tuple[Tensor, Any, Tensor, list[Any]]:
        with self._abandonable() as before:
            value, outputs, grads, squares = self._differentiate(*tensors)
        RUNTIME.when(_is_sound(value, squares), lambda: self._descend(*grads))
        return value, outputs, squares, before

    def _differentiate(self, *tensors: Tensor) -> tuple[Tensor, Any, list[Tensor], Tensor]:
        """The loss, the model's output tensors, the gradients, and each gradient's sum of squares."""
        remaining = iter(tensors)
        inputs, labels = trees.map_leaves(lambda leaf: next(remaining) if leaf is ... else leaf, self._layout)

        def loss() -> tuple[Tensor, tuple[Tensor, ...]]:
            outputs = call(self._model, inputs, training=True)
            kept = trees.map_leaves(lambda leaf: leaf if framework_of(leaf) else None, outputs)
            self._output_layouts[self._layout_key] = trees.map_leaves(lambda _: 0, kept)
            penalties = RUNTIME.penalties(self._model)  # first, since a loss may call the model again
            value = as_scalar(self.objective(outputs, labels), "The loss")
            for penalty in penalties:
                value = backend_of(value).cast(value, "float32") + penalty
            return value, tuple(trees.leaves(kept))

        value, outputs, grads = RUNTIME.gradients(loss, (), list(self._parameters.values()))
        return value, outputs, grads, RUNTIME.sums_of_squares(grads or [backend_of(value).zeros_like(value)])

    def _descend(self, *grads: Tensor) -> None:
        self._optimizer.step(optim.CheckedGradients(zip(self._parameters, grads, strict=True)))


def are_finite(loss: float, squares: Tensor) -> bool:
    return math.isfinite(loss) and bool(np.isfinite(to_numpy(squares)).all())


def _is_sound(value: Tensor, squares: Tensor) -> Flag:
    """`are_finite`, also for tensors whose values cannot be read."""
    b = backend_of(value)
    if b.is_concrete(value):
        return are_finite(b.to_numpy(value).item(), squares)
    return b.unary("isfinite", value) & b.unary("isfinite", b.reduce("max", b.asarray(squares), (0,), False))
