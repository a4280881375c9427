"""Attention, and the softmax under a mask that it is built on."""

import math
from typing import Any

import numpy as np

from .._base import InvalidValue, checks
from ..backend_api import Function, Shape, Tensor, backend_of, record, recorded, static, traced
from . import attributes
from .arguments import as_float, as_pair, check_broadcast, differ, one_axis, show
from .record import ALONG_AXIS, Attrs, Op, Scale

# What a row gets if its mask hides every key: no weights, even ones, or those that it has without the mask.
UNSEEN = ("zeros", "even", "unmasked")
# The place at which `run_rounded` asks for dropout.
DROPOUT = "dropout"
_HIDDEN = -1e30


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor = None, causal: bool = False, scale: float | None = None
) -> Tensor:
    """softmax(q @ k^T * scale) @ v, over the keys that each query may see. A query that sees none gives zeros.

    Args:
        q: Of shape (..., queries, features). `k` is (..., keys, features), and `v` is (..., keys, any size).
        mask: True, or not 0, where a key may be seen. It broadcasts to (..., queries, keys).
        causal: Whether query i sees only the keys up to i.
        scale: By default 1 / sqrt(features).
    """
    if recorded(q, k, v, mask):
        mask = seen(mask, q)
        return record("attention", q, k, v, mask, None, None, **settings(tuple(q.shape[-1:]), causal, scale, 0.0))
    q, k, v = _checked(q, k, v)
    return _attention(q, k, v, seen(mask, q), None, None, **settings(backend_of(q).shape(q)[-1:], causal, scale, 0.0))


@static
def settings(features: Shape, causal: bool, scale: float | None, p: float) -> dict[str, Any]:
    if not isinstance(causal, (bool, np.bool_)):
        raise InvalidValue(f"causal must be True or False, but got {causal!r:.80}. Give a mask as mask=.")
    usual = 1 / math.sqrt(max(math.prod(features), 1))
    factor = usual if scale is None else checks.real(scale, "The scale of ops.attention", -math.inf)
    return {"causal": bool(causal), "scale": float(factor), "unseen": "zeros", "p": float(p)}


def seen(mask: Tensor, like: Tensor) -> Tensor:
    """A user's mask, which may be None, as booleans on the device of `like`."""
    if mask is None:
        return None
    if traced(mask):
        return mask if mask.value.dtype == bool else mask != 0
    b = backend_of(mask) if traced(like) else backend_of(like)
    mask = b.asarray(mask) if traced(like) else b.asarray(mask, like)
    if b.dtype(mask) == "bool":
        return mask
    if not recorded(mask) and b.is_concrete(mask):
        _check_not_additive(b.to_numpy(mask))
    return mask != 0


def _check_not_additive(mask: Any) -> None:
    if (mask < 0).any():
        raise InvalidValue(
            f"The mask of attention has the value {mask.min():g}, so it seems meant to be added to the scores. "
            "Give one that is true where a key may be seen, such as mask == 0."
        )


def masked_softmax(x: Tensor, mask: Tensor, *, axis: int, unseen: str) -> Tensor:
    """A softmax over the values at which `mask` is true. The others get exactly 0."""
    x = as_float(x)
    b = backend_of(x)
    axis, mask = one_axis(axis, x.ndim, "A masked softmax"), b.cast(b.asarray(mask, x), "bool")
    check_mask(b.shape(mask), b.shape(x))
    mask = with_blind_rows(mask, x, axis, unseen == "unmasked")
    lowest = -6e4 if b.dtype(x) == "float16" else _HIDDEN
    weights = b.softmax(b.where(mask, x, b.asarray(lowest, x)), axis, False)
    return weights * b.cast(mask, b.dtype(weights)) if unseen == "zeros" else weights


def with_blind_rows(mask: Tensor, x: Tensor, axis: int, opens: bool) -> Tensor:
    """The mask of `x`. With `opens`, it is true in the rows where it hid everything."""
    if not opens:
        return mask
    b = backend_of(x)
    mask = b.reshape(mask, (1,) * (x.ndim - mask.ndim) + b.shape(mask))
    return mask | (b.reduce("max", b.cast(mask, "float32"), (axis % x.ndim,), True) == 0.0)


@static
def check_mask(mask: Shape, scores: Shape) -> None:
    pairs = zip(mask[::-1], scores[::-1], strict=False)
    if len(mask) > len(scores) or any([differ(size, 1) and differ(size, wanted) for size, wanted in pairs]):
        advice = "Give the mask one entry for each token."
        if len(mask) < len(scores):
            advice = "For a mask of shape (batch, keys), add the axes between, as in mask[:, None, None, :]."
        raise InvalidValue(
            f"A mask of shape {show(mask)} does not broadcast to scores of shape {show(scores)}, which end in "
            f"(queries, keys). {advice}"
        )


@static
def check_operands(q: Shape, k: Shape, v: Shape) -> None:
    if min(len(q), len(k), len(v)) < 2 or differ(q[-1], k[-1]) or differ(k[-2], v[-2]) or k[-2:-1] == (0,):
        raise InvalidValue(
            f"ops.attention got q {show(q)}, k {show(k)} and v {show(v)}. It takes (..., queries, features), "
            "(..., keys, features) and (..., keys, any size), with at least one key."
        )
    for first, second in ((q, k), (q, v), (k, v)):
        check_broadcast(first[:-2], second[:-2], "ops.attention, in its leading axes,")


def with_causal(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """`mask`, which may be None, without the keys that come after their query."""
    b = backend_of(q)
    earlier = b.arange(b.shape(k)[-2], q)[None, :] <= b.arange(b.shape(q)[-2], q)[:, None]
    return earlier if mask is None else b.cast(b.asarray(mask, q), "bool") & earlier


def swapped(x: Tensor) -> Tensor:
    return backend_of(x).transpose(x, tuple(range(x.ndim - 2)) + (x.ndim - 1, x.ndim - 2))


def _checked(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k = as_pair(as_float(q), k)
    q, v = as_pair(q, v)
    b = backend_of(q)
    check_operands(b.shape(q), b.shape(k), b.shape(v))
    return q, k, v


def weights_of(q: Tensor, k: Tensor, mask: Tensor, bias: Tensor, causal: bool, scale: float, unseen: str) -> Tensor:
    b = backend_of(q)
    scores = b.matmul(q * scale, swapped(k))
    scores = scores if bias is None else scores + b.cast(b.asarray(bias, q), b.dtype(scores))
    if mask is None and not causal:
        return b.softmax(scores, scores.ndim - 1, False)
    if mask is not None:
        check_mask(b.shape(b.asarray(mask, q)), b.shape(scores))
    hides_rows = "even" if mask is None else unseen  # every query of a causal mask sees the first key
    return masked_softmax(scores, with_causal(mask, q, k) if causal else mask, axis=-1, unseen=hides_rows)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    bias: Tensor,
    draws: Tensor,
    *,
    causal: bool,
    scale: float,
    unseen: str,
    p: float,
) -> Tensor:
    q, k, v = _checked(q, k, v)
    b = backend_of(q)
    native = None
    if bias is None and (mask is None or unseen == "zeros"):
        if mask is not None:
            check_mask(b.shape(b.asarray(mask, q)), _scores_shape(b.shape(q), b.shape(k)))
            mask, causal = with_causal(mask, q, k) if causal else b.asarray(mask, q), False
        native = b.attention(q, k, v, mask, causal, scale)
    return b.matmul(weights_of(q, k, mask, bias, causal, scale, unseen), v) if native is None else native


@static
def _scores_shape(q: Shape, k: Shape) -> Shape:
    rank = max(len(q), len(k))
    pairs = zip((1,) * (rank - len(q)) + q[:-2], (1,) * (rank - len(k)) + k[:-2], strict=True)
    return (*[first if isinstance(second, int) and second == 1 else second for first, second in pairs], q[-2], k[-2])


def with_dropout(operands: tuple[Any, ...], attrs: Attrs, drop: Function, context: Any) -> Tensor:
    q, k, v = _checked(operands[0], operands[1], operands[2])
    weights = weights_of(q, k, operands[3], operands[4], attrs["causal"], attrs["scale"], attrs["unseen"])
    return backend_of(q).matmul(drop(context, DROPOUT, weights), v)


def _attended_like(q: Any, k: Any, v: Any, mask: Any, bias: Any, draws: Any, **attrs: Any) -> tuple[Shape, Any]:
    check_operands(q.shape, k.shape, v.shape)
    scores = _scores_shape(q.shape, k.shape)
    for other in (mask, bias):
        check_mask(np.shape(other), scores)
    if mask is not None and np.asarray(mask).dtype != bool:
        raise InvalidValue("The mask of attention must hold booleans.")
    return (*np.broadcast_shapes(scores[:-2], v.shape[:-2]), q.shape[-2], v.shape[-1]), np.float32


def _inner_shapes(shapes: Any, attrs: Attrs) -> dict[str, Shape]:
    scores = _scores_shape(shapes[0], shapes[1])
    seen = np.broadcast_shapes(shapes[3], scores[-2:])
    return {"scores": scores, "causal": scores[-2:], "seen": seen}


def _masked_like(x: Any, mask: Any, *, axis: int, unseen: str) -> tuple[Shape, Any]:
    check_mask(np.shape(mask), x.shape)
    if np.asarray(mask).dtype != bool:
        raise InvalidValue("The mask of a softmax must hold booleans.")
    one_axis(axis, x.ndim, "A masked softmax")
    return x.shape, np.float32


_UNSEEN = {"unseen": attributes.one_of(*UNSEEN)}
RECORDS = (
    Op(
        "attention",
        _attention,
        attrs=_UNSEEN | {"causal": attributes.flag, "scale": attributes.finite(), "p": attributes.finite(0, 1)},
        attends=True,
        run_rounded=with_dropout,
        infer=_attended_like,
        inner_shapes=_inner_shapes,
    ),
    Op(
        "masked_softmax",
        masked_softmax,
        Scale.PROBABILITY,
        ALONG_AXIS,
        _UNSEEN | {"axis": attributes.axis},
        is_masked=True,
        infer=_masked_like,
    ),
)
