"""Losses. Each returns the mean over the batch, as a float32 scalar."""

import math

import numpy as np

from .._base import InvalidValue
from ..backend_api import Array, Shape, Tensor, backend_of, static
from . import reductions
from .arguments import check_same_shape, differ, show
from .elementwise import clip

_LEAST_PROBABILITY = 1e-7
# What rounding may do to probabilities, as when they are stored in float16 or written with two decimals.
_SUM_TOLERANCE, _BELOW_ZERO = 0.05, -1e-6


def cross_entropy(logits: Tensor, labels: Tensor, *, weight: Tensor = None, from_logits: bool = True) -> Tensor:
    """The mean of -log p(label), with the classes along the last axis.

    Args:
        logits: Scores, or probabilities if `from_logits` is False.
        labels: Class indices (a last axis of size 1 is allowed), or probabilities in the shape of `logits`, which
            sum to 1 along the last axis. Other labels are an error, or in a compiled graph or on a GPU give NaN.
        weight: One weight for each class. As in torch, class indices then give a weighted mean.
    """
    b = backend_of(logits, labels, weight)
    logits = b.cast(b.asarray(logits), "float32")
    labels = b.asarray(labels, logits)
    soft = are_soft_labels(b.shape(logits), b.shape(labels))
    log_p = reductions.log_softmax(logits) if from_logits else b.unary("log", clip(logits, _LEAST_PROBABILITY))
    if weight is None and not soft and b.is_concrete(labels) and b.is_concrete(logits) and min(b.shape(logits)) > 0:
        return _mean_at_labels(log_p, labels)
    targets = _probabilities(labels) if soft else _one_hot(labels, logits)
    if weight is not None:
        weight = b.cast(b.asarray(weight, logits), "float32")
        check_same_shape(b.shape(weight), b.shape(logits)[-1:], "ops.cross_entropy, for weight and classes,")
        targets = targets * weight
    # A masked class has log_p = -inf, and 0 * -inf would be NaN.
    losses = -reductions.sum(targets * b.where(targets == 0.0, b.zeros_like(log_p), log_p), -1)
    if weight is None or soft:
        return reductions.mean(losses)
    return reductions.sum(losses) / reductions.sum(targets)


def _mean_at_labels(log_p: Tensor, labels: Tensor) -> Tensor:
    """A fast path of `cross_entropy`, for class indices whose values can be read on the host."""
    b = backend_of(log_p)
    shape, classes = b.shape(log_p), b.to_numpy(labels)
    check_classes(classes, shape[-1])
    is_plain = len(shape) == 2 and classes.ndim == 1 and classes.dtype == np.int64
    native = b.class_loss(log_p, labels) if is_plain else None
    if native is not None:
        return native
    picked = b.asarray(classes.reshape(shape[:-1] + (1,)) == np.arange(shape[-1]), log_p)
    total = b.reduce("sum", b.where(picked, log_p, b.asarray(0.0, log_p)), tuple(range(len(shape))), False)
    return total / -classes.size


def _one_hot(labels: Tensor, logits: Tensor) -> Tensor:
    b = backend_of(logits)
    shape = b.shape(logits)
    if b.is_concrete(labels):
        check_classes(b.to_numpy(labels), shape[-1])
    labels = b.reshape(b.cast(labels, "float32"), shape[:-1] + (1,))
    one_hot = b.cast(labels == b.cast(b.arange(shape[-1], logits), "float32"), "float32")
    # A compiled graph cannot raise, so an invalid label makes the loss NaN instead.
    return b.where(reductions.sum(one_hot, -1, keepdims=True) == 1.0, one_hot, b.asarray(math.nan, logits))


def _probabilities(labels: Tensor) -> Tensor:
    b = backend_of(labels)
    targets = b.cast(labels, "float32")
    if b.is_concrete(labels):
        check_probabilities(b.to_numpy(labels))
        return targets
    sums_to_one = b.unary("abs", reductions.sum(targets, -1, keepdims=True) - 1.0) <= _SUM_TOLERANCE
    return b.where(sums_to_one & (targets >= _BELOW_ZERO), targets, b.asarray(math.nan, targets))


@static
def are_soft_labels(scores: Shape, labels: Shape) -> bool:
    def matches(shape: Shape) -> bool:
        return len(labels) == len(shape) and not any([differ(a, b) for a, b in zip(labels, shape, strict=True)])

    if len(scores) == 0 or (isinstance(scores[-1], int) and scores[-1] < 2):
        raise InvalidValue(
            f"Cross-entropy needs two or more classes, but the scores have shape {show(scores)}. "
            "Give the model one output for each class. For yes or no use ops.binary_cross_entropy, and for "
            "regression use ops.mse."
        )
    if matches(scores[:-1]) or matches((*scores[:-1], 1)):
        return False
    if matches(scores):
        return True
    if len(scores) > 2 and matches((scores[0], *scores[2:])):
        raise InvalidValue(
            f"Labels of shape {show(labels)} do not fit scores of shape {show(scores)}, since this cross-entropy takes "
            "the classes along the last axis. If they are along axis 1, move that axis to the end, or use your "
            "framework's loss, as in loss=torch.nn.CrossEntropyLoss()."
        )
    raise InvalidValue(
        f"Labels of shape {show(labels)} do not fit scores of shape {show(scores)}. "
        f"Give class numbers of shape {show(scores[:-1])}, or probabilities in the scores' shape."
    )


def check_classes(labels: Array, classes: int) -> None:
    valid = (labels >= 0) & (labels < classes)
    if labels.dtype.kind == "f":
        valid &= labels == np.floor(labels)
    if not valid.all():
        index = int(np.argmin(valid))
        raise InvalidValue(
            f"Label {labels.flat[index]} (at index {index}) is not one of the model's {classes} classes. "
            f"Number the classes from 0 to {classes - 1}, or give the model more outputs."
        )


@np.errstate(all="ignore")
def check_probabilities(labels: Array) -> None:
    sums = labels.sum(-1, dtype=np.float64)
    sums_to_one = np.abs(sums - 1) <= _SUM_TOLERANCE
    if sums_to_one.all() and float(labels.min(initial=0)) >= _BELOW_ZERO:
        return
    least = labels.min(-1).astype(np.float64)
    row = np.unravel_index(np.argmin(sums_to_one & (least >= _BELOW_ZERO)), sums.shape)
    place = f" at index {', '.join(map(str, row))}" if row else ""
    problem = f"include {least[row]:g}" if least[row] < _BELOW_ZERO else f"sum to {sums[row]:g}"
    raise InvalidValue(
        f"Labels in the shape of the scores must be probabilities, from 0 to 1 and with a sum of 1, but those{place} "
        f"{problem}. Give class numbers (labels.argmax(-1)), or divide each row by its sum. If a sample can have "
        "several classes or none, use ops.binary_cross_entropy."
    )


def binary_cross_entropy(logits: Tensor, labels: Tensor, *, from_logits: bool = True) -> Tensor:
    """The mean of -(y log p + (1 - y) log(1 - p)) over all values, where p is the sigmoid of the logit.

    Args:
        logits: Scores, or probabilities if `from_logits` is False. Those are kept 1e-7 away from 0 and 1.
        labels: Numbers from 0 to 1, in the shape of `logits`, of which a last axis of size 1 may be left out. Other
            labels are an error, or in a compiled graph or on a GPU give NaN.
    """
    b = backend_of(logits, labels)
    x = b.cast(b.asarray(logits), "float32")
    y = b.cast(b.asarray(labels, x), "float32")
    y = y[..., None] if y.ndim == x.ndim - 1 else y
    check_same_shape(b.shape(x), b.shape(y), "ops.binary_cross_entropy, for scores and labels,")
    y = _within_unit(y, "label", "Use 0 and 1, and divide a mask of bytes by 255.")
    if from_logits:
        # Both sides are selected by `where`, so that the gradient at 0 is 1/2 - y. A zero weight hides an infinity.
        is_positive, zero = x > 0.0, b.zeros_like(x)
        size, wrong = b.where(is_positive, x, -x), b.where(is_positive, 1.0 - y, y)
        return reductions.mean(wrong * b.where(wrong == 0.0, zero, size) + b.unary("log", b.unary("exp", -size) + 1.0))
    p = _within_unit(x, "probability", "For scores, leave from_logits=True.")
    logs = b.unary("log", clip(p, _LEAST_PROBABILITY)), b.unary("log", clip(1.0 - p, _LEAST_PROBABILITY))
    return -reductions.mean(y * logs[0] + (1.0 - y) * logs[1])


def _within_unit(x: Tensor, what: str, fix: str) -> Tensor:
    b = backend_of(x)
    if b.is_concrete(x):
        _check_within_unit(b.to_numpy(x), what, fix)
        return x
    return b.where((x >= _BELOW_ZERO) & (x <= 1.0 - _BELOW_ZERO), x, b.asarray(math.nan, x))


def _check_within_unit(x: Array, what: str, fix: str) -> None:
    if (is_wrong := (x < _BELOW_ZERO) | (x > 1 - _BELOW_ZERO)).any():
        index = int(np.argmax(is_wrong))
        raise InvalidValue(
            f"ops.binary_cross_entropy got the {what} {x.flat[index]:g} (at index {index}), outside 0..1. {fix}"
        )


def mse(outputs: Tensor, targets: Tensor) -> Tensor:
    """The mean squared error. The shapes must be equal, since broadcasting would hide a mistake."""
    b = backend_of(outputs, targets)
    outputs = b.cast(b.asarray(outputs), "float32")
    targets = b.cast(b.asarray(targets, outputs), "float32")
    check_same_shape(b.shape(outputs), b.shape(targets), "ops.mse")
    difference = outputs - targets
    return reductions.mean(difference * difference)
