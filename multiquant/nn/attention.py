"""Attention with several heads, and its four dense layers."""

from typing import Any

from .. import ops
from .._base import InvalidValue, checks
from ..backend_api import Shape, Tensor, backend_of, record, static, traced
from ..ops import attending
from ..ops.arguments import show
from .layers import Dropout
from .module import Module
from .weighted import Linear


class MultiheadAttention(Module):
    """Projects (batch, length, embed_dim) to queries, keys and values, attends with each head, and projects back.

    The dense layers are `query`, `key`, `value` and `output`. `dropout` is the share of attention weights that
    training drops.
    """

    def __init__(self, embed_dim: int, num_heads: int, *, dropout: float = 0.0, bias: bool = True) -> None:
        super().__init__()
        self.embed_dim, self.num_heads = checks.whole(embed_dim, "embed_dim"), checks.whole(num_heads, "num_heads")
        if self.embed_dim % self.num_heads:
            raise InvalidValue(f"num_heads={self.num_heads} must divide embed_dim={self.embed_dim}.")
        self.query, self.key, self.value, self.output = (Linear(embed_dim, embed_dim, bias=bias) for _ in range(4))
        self.dropout = Dropout(dropout) if checks.real(dropout, "dropout", 0, 1) else None

    def forward(
        self, query: Tensor, key: Tensor = None, value: Tensor = None, *, mask: Tensor = None, causal: bool = False
    ) -> Tensor:
        """`key` is by default `query`, and `value` by default `key`. A query that sees no key gets the output's bias.

        Args:
            mask: True, or not 0, where a key may be seen. Its shape is (batch, keys), (batch, queries, keys) or
                (batch, heads, queries, keys), and any of those sizes may be 1.
            causal: Whether query i sees only the keys up to i.
        """
        key = query if key is None else key
        q, k = self._heads(self.query(query)), self._heads(self.key(key))
        v = self._heads(self.value(key if value is None else value))
        seen = attending.seen(mask, q)
        seen = seen if seen is None or seen.ndim == 4 else seen[_new_axes(seen.ndim)]
        if self.dropout is None:
            y = ops.attention(q, k, v, mask=seen, causal=causal)
        else:
            attrs = attending.settings((self.embed_dim // self.num_heads,), causal, None, self.dropout.p)
            if traced(q):
                y = record("attention", q, k, v, seen, None, self.dropout.draws, **attrs)
            else:
                y = attending.with_dropout((q, k, v, seen, None), attrs, _dropped, self.dropout)
        y = ops.transpose(y, (0, 2, 1, 3))
        return self.output(ops.reshape(y, (*_batch_and_length(y), self.embed_dim)))

    def _heads(self, x: Tensor) -> Tensor:
        _check_sequence(tuple(x.shape) if x.ndim != 3 else None)
        split = (*_batch_and_length(x), self.num_heads, self.embed_dim // self.num_heads)
        return ops.transpose(ops.reshape(x, split), (0, 2, 1, 3))


def _batch_and_length(x: Tensor) -> Shape:
    """In a graph, None keeps a size as it is."""
    return (None, None) if traced(x) else backend_of(x).shape(x)[:2]


def _dropped(dropout: Any, place: str, weights: Tensor) -> Tensor:
    return dropout(weights)


@static
def _check_sequence(wrong: Shape | None) -> None:
    if wrong is not None:
        raise InvalidValue(f"MultiheadAttention takes (batch, length, features), but got shape {show(wrong)}.")


@static
def _new_axes(ndim: int) -> tuple[Any, ...]:
    if ndim not in (2, 3):
        raise InvalidValue(f"MultiheadAttention got a mask of {ndim} axes. Give it 2 to 4, as in (batch, keys).")
    return (slice(None), *[None] * (4 - ndim))
