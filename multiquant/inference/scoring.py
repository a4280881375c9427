"""Loss and accuracy over batches, for `fit` and `evaluate`."""

import dataclasses
import functools
import inspect
import math
import warnings
from typing import Any

import numpy as np

from .. import ops
from .._base import InvalidType, InvalidValue, trees
from ..backend_api import Array, Function, Tensor, backend_of, to_numpy
from ..ir.graph import Graph, Node
from ..nn.module import RUNTIME
from ..ops.losses import are_soft_labels, check_classes, check_probabilities
from ..ops.record import Scale
from ..simulate.graph_model import GraphModel
from . import class_axis, label_weights


def _binary_threshold(loss: Function | None) -> float | None:
    """For binary cross-entropy, the output above which the answer is yes."""
    if getattr(loss, "func", loss) is not ops.binary_cross_entropy:
        return None
    return 0.0 if getattr(loss, "keywords", {}).get("from_logits", True) else 0.5


class Objective:
    """A model's loss function. The first outputs decide whether the default loss takes logits or probabilities."""

    def __init__(self, model: Any, loss: Function | None) -> None:
        if loss is not None and not callable(loss):
            raise InvalidType(f"loss must be a function of (outputs, labels), such as ops.mse, but got {loss!r:.80}.")
        self._model, self._classifies = model, loss is None or loss is ops.cross_entropy
        self._loss = loss if loss is None or self._classifies else RUNTIME.adapted_loss(_outputs_first(loss))
        self._threshold = _binary_threshold(loss)
        self._class_axis: int | None = None  # as the latest batch showed it
        self._scores_shape: tuple[int, ...] | None = None
        self._label_weights = label_weights.of_loss(loss)
        self._divides_by_weights: bool | None = None  # None until a batch has shown it
        last = self._last_node(("reshape", "flatten", "transpose", "slice")) if self._threshold == 0 else None
        if last is not None and last.op == "sigmoid":
            raise InvalidValue(
                f"The model ends in the sigmoid {last.name!r}, and ops.binary_cross_entropy would apply another. "
                "Remove the sigmoid, or pass loss=functools.partial(ops.binary_cross_entropy, from_logits=False)."
            )

    def prepare(self, outputs: Any) -> None:
        if not self._classifies or self._scores_shape is not None:
            return
        outputs = scores_of(outputs)
        if len(found := trees.leaves(outputs)) != 1 or found[0] is not outputs:
            raise InvalidValue(
                f"The model returns {len(found)} outputs in a {type(outputs).__name__}, and the default loss takes "
                "one tensor. Pass loss=lambda outputs, labels: ..."
            )
        scores = to_numpy(outputs)
        self._scores_shape = scores.shape[1:]
        if self._loss is None:
            self._loss = functools.partial(ops.cross_entropy, from_logits=not self._gives_probabilities(scores))

    def _last_node(self, moves: tuple[str, ...] = ("reshape", "flatten")) -> Node | None:
        """The node that computes a graph model's first output."""
        if not isinstance(self._model, GraphModel):
            return None
        nodes, name = self._model._graph.by_name(), self._model._graph.outputs[0]
        while name in nodes and (nodes[name].quantizer or nodes[name].op in moves):
            name = str(nodes[name].inputs[0])
        return nodes.get(name)

    def _gives_probabilities(self, scores: Array) -> bool:
        if isinstance(self._model, GraphModel):
            if (last := self._last_node()) is not None and last.operation.scale is Scale.PROBABILITY:
                return True
            return _follows_exponential(self._model._graph) and _are_rounded_probabilities(scores)
        return bool(scores.ndim > 1 and (scores >= 0).all() and np.allclose(scores.sum(-1), 1, atol=1e-4))

    def check_labels(self, labels: Any) -> None:
        """Raise for labels that a compiled step could only turn into NaN."""
        if self._scores_shape is None:
            return
        if isinstance(labels, tuple):
            raise InvalidValue(f"The default loss takes one array of labels, but got {len(labels)}. Pass loss=.")
        scores = (len(labels), *self._scores_shape)
        if labels.ndim >= len(scores) - 1 > 1:  # a sequence's length may differ from batch to batch
            scores = (*labels.shape[: len(scores) - 1], scores[-1])
        if are_soft_labels(scores, labels.shape):
            check_probabilities(labels)
        else:
            check_classes(labels, scores[-1])

    def __call__(self, outputs: Any, labels: Any) -> Tensor:
        assert self._loss is not None, "prepare comes first"
        return self._loss(scores_of(outputs) if self._classifies else outputs, labels)

    def marks(self, outputs: Any, labels: Any) -> "Marks":
        scores = scores_of(outputs)
        if isinstance(labels, tuple) or isinstance(scores, (tuple, list, dict)):
            return Marks()
        scores = to_numpy(scores)
        if self._threshold is not None:
            return Marks((scores > self._threshold) == (labels.reshape(scores.shape) > 0.5))
        if scores.ndim < 2:
            return Marks()
        if labels.shape == scores.shape:
            is_one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(-1) == 1).all()
            has_classes = scores.shape[-1] > 1 and (self._classifies or is_one_hot)
            return Marks(scores.argmax(-1) == labels.argmax(-1) if has_classes else None)
        if not self._classifies and labels.dtype.kind != "i":
            return Marks()
        axes = class_axis.fitting(scores.shape, labels.shape)
        axis = self._choose_axis(outputs, labels) if len(axes) > 1 else axes[0] if axes else None
        if axis is None or (scores.shape[axis] == 1 and not self._classifies):
            return Marks()
        self._class_axis, guesses, classes = axis, scores.argmax(axis), scores.shape[axis]
        hits = (guesses.reshape(labels.shape) == labels)[self._label_weights.counted(labels, classes)]
        weights = self._label_weights.of(labels, classes)
        if self._divides_by_weights is None and (weights != 1).any():
            loss = functools.partial(self._loss_of, outputs)
            self._divides_by_weights = self._label_weights.divide(loss, scores.shape, classes, labels)
        return Marks(hits, float(weights.mean()) if self._divides_by_weights and weights.size else 1.0)

    def _loss_of(self, outputs: Any, scores: Array, labels: Array) -> float:
        """The loss with made-up scores in place of those in `outputs`."""
        like = scores_of(outputs)
        given = backend_of(like).cast(RUNTIME.tensor(scores, like), backend_of(like).dtype(like))
        if like is not outputs:
            given = trees.map_leaves(lambda leaf: given if leaf is like else leaf, outputs)
        return to_numpy(self(given, RUNTIME.tensor(labels, like))).item()

    def _choose_axis(self, outputs: Any, labels: Array) -> int | None:
        """The axis of the classes, for labels that fit both axis 1 and the last. None if it cannot be told."""
        if self._class_axis is not None or self._loss is ops.cross_entropy:
            return self._class_axis or -1
        shape = tuple(scores_of(outputs).shape)
        if self._classifies:
            warnings.warn(
                f"The scores have shape {shape}, so the classes could be along axis 1 or the last axis. The default "
                "loss takes the last. If that is right and the scores are logits, pass loss=ops.cross_entropy. If the "
                "channels come first, pass your framework's loss, as in loss=torch.nn.CrossEntropyLoss().",
                stacklevel=2,
            )
            return -1
        if (axis := class_axis.favoured_by(lambda x: self._loss_of(outputs, x, labels), shape, labels)) is None:
            warnings.warn(
                f"The accuracy is left out, because the scores have shape {shape}, and the loss does not show whether "
                "the classes are along axis 1 or the last axis. Compute it from mq.predict.",
                stacklevel=2,
            )
        return axis


def _follows_exponential(graph: Graph) -> bool:
    """Whether the first output comes from a softmax or an exponential, with no layer between them."""
    reached = {graph.outputs[0]}
    for node in reversed(graph.nodes):
        if node.name in reached and not node.is_input and not node.operation.weights:
            if node.operation.scale is Scale.PROBABILITY or node.op == "exp":
                return True
            reached.update(x for x in node.inputs if isinstance(x, str))
    return False


def _are_rounded_probabilities(scores: Array) -> bool:
    if scores.ndim < 2 or not scores.size:
        return False
    lost = min(0.15 + scores.shape[-1] / 1024, 0.5)  # small ones round to 0
    return bool(scores.min() >= 0 and abs(np.median(scores.sum(-1)) - 1) < lost)


def _outputs_first(loss: Function) -> Function:
    """Adapt a Keras-style loss(y_true, y_pred) to (outputs, labels). Swapped arguments would silently be wrong."""
    try:
        names = list(inspect.signature(loss).parameters)
    except (TypeError, ValueError):
        return loss
    return (lambda outputs, labels: ops.mean(loss(labels, outputs))) if names[:2] == ["y_true", "y_pred"] else loss


def scores_of(outputs: Any) -> Any:
    """The "logits" entry if `outputs` is a dict with one, as from Hugging Face models; otherwise `outputs`."""
    return outputs["logits"] if isinstance(outputs, dict) and "logits" in outputs else outputs


@dataclasses.dataclass(frozen=True)
class Marks:
    """What a batch's labels add to its loss.

    Attributes:
        hits: Whether each prediction that has a class for its label is right, or None if the labels are not classes.
        weight: How much each sample counts in the mean loss. It is 1 unless the loss ignores or weights labels.
    """

    hits: Array | None = None
    weight: float = 1.0


@dataclasses.dataclass
class Tally:
    """Sums over all samples so far."""

    loss: float = 0.0
    samples: int = 0
    hits: int = 0
    predictions: int = 0
    has_classes: bool = True
    uncounted: float = 0.0  # `samples` minus the sum of their weights

    def add(self, loss: float, samples: int, marks: Marks) -> None:
        self.loss += loss * samples * marks.weight if marks.weight else 0.0  # a mean over no labels may be NaN
        self.samples += samples
        self.uncounted += samples * (1 - marks.weight)
        if (hits := marks.hits) is None:
            self.has_classes = False
        else:
            self.hits += int(hits.sum())
            self.predictions += hits.size

    def merge(self, other: "Tally") -> None:
        self.loss, self.samples = self.loss + other.loss, self.samples + other.samples
        self.hits, self.predictions = self.hits + other.hits, self.predictions + other.predictions
        self.has_classes &= other.has_classes
        self.uncounted += other.uncounted

    def means(self) -> dict[str, float]:
        accuracy = {"accuracy": self.hits / self.predictions} if self.has_classes and self.predictions else {}
        counted = self.samples - self.uncounted
        return {"loss": self.loss / counted if counted else math.nan, **accuracy}
