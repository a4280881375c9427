"""Finding the stages of a model that add the most error, in a bounded number of runs."""

import functools
import itertools
from collections.abc import Callable

Span = tuple[int, int]


def bisect(count: int, runs: int, error: Callable[[int, int], float]) -> list[Span]:
    """Split `count` stages into consecutive spans, in which the worst stages stand alone.

    Each split costs one run of the model. The worst span is halved until a single stage is left, and then the next
    worst, until `runs` are used up.

    Args:
        error: Takes (start, stop), and gives the error that the stages of that span add.
    """
    if count <= runs:
        return list(itertools.pairwise(range(count + 1)))
    measured, spans = functools.cache(lambda span: error(*span)), {(0, count)}
    while len(spans) < runs:
        start, stop = max(sorted(span for span in spans if span[1] - span[0] > 1), key=measured)
        while stop - start > 1:
            halves = (start, (start + stop) // 2), ((start + stop) // 2, stop)
            spans = spans - {(start, stop)} | set(halves)
            start, stop = max(halves, key=measured)
    return sorted(spans)
