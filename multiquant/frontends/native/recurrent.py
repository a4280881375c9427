"""The frameworks' LSTM and GRU layers."""

from collections.abc import Sequence

import numpy as np

from ...backend_api import Tensor, record
from . import shapes
from .elementwise import dropout
from .layers import outputs_last


def one_direction(
    op: str, x: Tensor, weights: Sequence[Tensor], state: Sequence[Tensor], backwards: bool, **attrs: bool
) -> tuple[Tensor, ...]:
    """Returns every hidden state, in the order of processing, and for an LSTM the last cell state.

    Args:
        weights: The input's weight, the state's weight, and the op's one or two biases, which may be None.
    """
    biases = [np.zeros(weights[0].shape[1], np.float32) if bias is None else bias for bias in weights[2:]]
    if all(item is None or (isinstance(item, np.ndarray) and not item.any()) for item in state):
        state = [None] * len(state)
    return record(op, shapes.flip(x, 1) if backwards else x, *weights[:2], *biases, *state, **attrs)


def stacked(
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Sequence[Tensor]],
    directions: int,
    p: float,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """The multi-layer LSTM or GRU of torch and MindSpore. Returns the outputs, and each part of the last state.

    Args:
        state: (h, c) for an LSTM, or (h,) for a GRU.
        weights: For each layer and direction, two weights, and two biases or none.
    """
    x, last = x if batch_first else shapes.swap_axes(x, 0, 1), []
    for start in range(0, len(weights), directions):
        x, results = dropout(x, p) if start else x, []
        for index in range(start, start + directions):
            own, biases = list(map(outputs_last, weights[index][:2])), weights[index][2:]
            first = [None if item is None else item[index] for item in state]
            if len(state) == 2:
                found = one_direction(
                    "lstm", x, [*own, biases[0] + biases[1] if biases else None], first, index > start
                )
            else:
                found = one_direction(
                    "gru", x, [*own, *(biases or (None, None))], first, index > start, update_first=False
                )
            last.append((found[0][:, -1], *found[1:]))
            results.append(shapes.flip(found[0], 1) if index > start else found[0])
        x = shapes.concat(results, -1)
    return x if batch_first else shapes.swap_axes(x, 0, 1), *(
        shapes.stack(column) for column in zip(*last, strict=True)
    )
