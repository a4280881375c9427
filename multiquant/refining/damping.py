"""Damping: what a layer's loss assumes about its inputs where the samples say too little."""

import functools

import numpy as np

from ..backend_api import Array
from .compensation import Loss, diagonal

# Each is a share of the inputs' energy. Still more can suit a layer's own outputs, but leaves errors that add up later.
DAMPINGS, USUAL = (0.003, 0.02, 0.15, 1.0), 2
# For a convolution, how much of the damping follows the inputs' correlations, and how much their energy alone.
_CORRELATED, _PLAIN = 2.0, 0.2
# The extra weight of an error that all taps of a kernel share. Later layers and pooling cannot average it away.
_SMOOTH = 0.5


class Losses:
    """A layer's losses, by the index of their damping. Each costs a factorization, so it is made when it is asked for.

    Args:
        gram, energy: With the inputs in their own order. The losses have them in `order`.
        taps: The size of a convolution's kernel, or 1.
    """

    def __init__(self, gram: Array, energy: Array, order: Array, taps: int) -> None:
        self._taps, self._made = taps, dict[tuple[int, bool], Loss]()
        if taps > 1:
            # Correlations between taps hardly depend on the channel, and the reverse, so few samples show both.
            channels = gram.shape[1] // taps
            blocks = gram.reshape(-1, taps, channels, taps, channels)
            by_channel, by_tap = np.einsum("gtitj->gij", blocks), np.einsum("gsiti->gst", blocks)
            self._by_tap = by_tap / np.maximum(diagonal(by_tap).sum(1), np.finfo(np.float32).tiny)[:, None, None]
            self._tap_of, self._by_channel = order // channels, _picked(by_channel, order % channels)
        self._gram, self._energy = _picked(gram, order), energy[:, order]

    def for_target(self, index: int) -> Loss:
        """Damped by energy alone, which holds back least what the samples show best."""
        return self._loss(index, False)

    def for_rounding(self, index: int) -> Loss:
        return self._loss(index, self._taps > 1)

    def _loss(self, index: int, is_correlated: bool) -> Loss:
        if (index, is_correlated) not in self._made:
            try:
                loss = Loss(functools.partial(self._matrix, DAMPINGS[index], is_correlated))
            except np.linalg.LinAlgError:  # too little damping for float32
                loss = self._loss(index + 1, is_correlated)
            self._made[index, is_correlated] = loss
        return self._made[index, is_correlated]

    def _matrix(self, damping: float, is_correlated: bool) -> Array:
        if is_correlated:
            matrix = _picked(_CORRELATED * damping * self._by_tap + _SMOOTH / self._taps, self._tap_of)
            matrix *= self._by_channel
            matrix += self._gram
        else:
            matrix = self._gram.copy()
        diagonal(matrix)[...] += damping * (_PLAIN if is_correlated else 1) * self._energy
        return matrix


def _picked(matrices: Array, indices: Array) -> Array:
    return matrices.take(indices, 2).take(indices, 1)
