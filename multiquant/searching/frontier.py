"""The multiple-choice knapsack problem, solved exactly for every budget at once."""

from collections.abc import Sequence

import numpy as np

from ..backend_api import Array


class Frontier:
    """Every way to take one option of each item that no other way beats in both total size and total error.

    Attributes:
        sizes, errors: The totals of each such way. Sizes rise, and errors fall.
    """

    def __init__(self, sizes: Sequence[Sequence[int]], errors: Sequence[Sequence[float]]) -> None:
        self.sizes, self.errors = np.zeros(1, np.int64), np.zeros(1)
        self._steps: list[tuple[Array, int]] = []
        # A part of a best way is a best way for its own items, so the others can be dropped item by item.
        for own_sizes, own_errors in zip(sizes, errors, strict=True):
            all_sizes, all_errors = (
                np.add.outer(self.sizes, own_sizes).ravel(),
                np.add.outer(self.errors, own_errors).ravel(),
            )
            order = np.lexsort((all_errors, all_sizes))
            least_before = np.minimum.accumulate(all_errors[order])[:-1]
            kept = order[np.append(True, all_errors[order][1:] < least_before)]
            self.sizes, self.errors = all_sizes[kept], all_errors[kept]
            self._steps.append((kept.astype(np.int32), len(own_sizes)))

    def best_within(self, budget: int) -> int:
        """The index of the way with the least error in that size, or -1 if none fits."""
        return int(np.searchsorted(self.sizes, min(budget, self.sizes[-1]), "right")) - 1

    def options(self, index: int) -> list[int]:
        """The option of each item in the way of this index."""
        found = []
        for kept, count in reversed(self._steps):
            index, option = divmod(int(kept[index]), count)
            found.append(option)
        return found[::-1]

    def spread(self, count: int, last: int) -> list[int]:
        """Up to `count` indices from 0 to `last`, at even ratios of size."""
        budgets = np.geomspace(max(self.sizes[0], 1), max(self.sizes[last], 1), count).round()
        return sorted({0, last, *(max(self.best_within(int(budget)), 0) for budget in budgets[1:-1])})
