"""Error-compensating rounding: finding codes for which a layer's outputs, and not its weights, change least.

For a weight w and its rounded form q, the loss of an output is (q - w)' H (q - w), where H is the Gram matrix of the
layer's inputs. Arrays are (groups, inputs, outputs), and each output is a problem of its own.

Papers: Frantar et al. 2022 (GPTQ), arXiv:2210.17323; Chee et al. 2023 (its form without an inverse), arXiv:2307.13304;
Zhang et al. 2024 (coordinate descent), arXiv:2403.07134; Zhang et al. 2025 (aiming at the float model's outputs),
arXiv:2505.11695.
"""

import functools
from collections.abc import Callable

import numpy as np
import scipy.linalg

from ..backend_api import Array
from .levels import Levels

# Errors are spread within a block input by input, and between blocks by one matrix product.
_BLOCK = 64


class Loss:
    """The loss with the matrix that `make_gram` returns, anew at each call. Raises LinAlgError if that is singular.

    Inputs have to come in the order of rising energy.
    """

    def __init__(self, make_gram: Callable[[], Array]) -> None:
        self._make_gram, self._factor = make_gram, make_gram()
        for matrix in self._factor:  # H = R'R, with R upper triangular
            matrix[...] = scipy.linalg.cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False).T

    @functools.cached_property
    def _gram(self) -> Array:
        return self._make_gram()

    def solve(self, x: Array) -> Array:
        pairs = zip(self._factor, x, strict=True)
        return np.stack([scipy.linalg.cho_solve((r.T, True), b, check_finite=False) for r, b in pairs])

    def times(self, x: Array, rows: slice = slice(None)) -> Array:
        return self._gram[:, rows] @ x

    def round(self, target: Array, levels: Levels, pruned: Array | None = None) -> tuple[Array, Array]:
        """Round the inputs from last to first, each after taking up the errors so far. Returns codes and losses.

        The codes are 0 where `pruned` is true.
        """
        codes, errors, pivots = np.empty_like(target), np.empty_like(target), diagonal(self._factor)[..., None]
        scale, (low, high) = levels.scale, levels.limits()
        losses = np.zeros_like(target[:, :1], np.float64)
        for stop in range(target.shape[1], 0, -_BLOCK):
            start = max(stop - _BLOCK, 0)
            spread = self._factor[:, start:stop, start:] / pivots[:, start:stop]
            aims = target[:, start:stop] + spread[:, :, stop - start :] @ errors[:, stop:]
            for i in range(stop - 1, start - 1, -1):
                row, at = i - start, levels.block_of[i]
                aim = aims[:, row]
                aim += (spread[:, row : row + 1, row + 1 : stop - start] @ errors[:, i + 1 : stop])[:, 0]
                codes[:, i] = levels.round(aim / scale[:, at], low[:, at], high[:, at])
                if pruned is not None:
                    codes[:, i][pruned[:, i]] = 0
                errors[:, i] = target[:, i] - codes[:, i] * scale[:, at]
            # What is left of each aim is that input's share of the loss.
            aims -= codes[:, start:stop] * scale[:, levels.block_of[start:stop]]
            losses += np.square(aims * pivots[:, start:stop], dtype=np.float64).sum(1, keepdims=True)
        return codes, losses

    def descend(self, target: Array, levels: Levels, codes: Array, pruned: Array | None = None) -> Array:
        """One sweep of coordinate descent: give each input its best code while the others stay."""
        codes, errors = codes.copy(), target - levels.values(codes)
        scale, (low, high) = levels.scale, levels.limits()
        curvature = diagonal(self._gram)[..., None]
        for start in range(0, target.shape[1], _BLOCK):
            rows = slice(start, start + _BLOCK)
            moves, spread = (
                self.times(errors, rows) / curvature[:, rows],
                self._gram[:, rows, rows] / curvature[:, rows],
            )
            changes = np.zeros_like(moves)
            for row, at in enumerate(levels.block_of[rows]):
                move = moves[:, row] - (spread[:, row : row + 1, :row] @ changes[:, :row])[:, 0]
                old = codes[:, start + row]
                new = levels.round(old + move / scale[:, at], low[:, at], high[:, at])
                if pruned is not None:
                    new[pruned[:, start + row]] = 0
                changes[:, row] = (new - old) * scale[:, at]
                old[...] = new
            errors[:, rows] -= changes
        return codes


def diagonal(matrices: Array) -> Array:
    """A writable view of the diagonals."""
    return np.einsum("gii->gi", matrices)
