"""Outputs of integers or booleans, such as the labels of an argmax or the mask of a threshold. They have no SQNR."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..backend_api import Array, is_float
from ..ir.graph import Graph, numbered

# Fewer differences may be close calls.
_FEWEST_CHANGED, _MOST_CHANGED = 3, 0.5


def with_scores(graph: Graph) -> Graph:
    """The graph with each such output replaced by the floats that decide it, if one tensor does."""
    nodes, activations = graph.by_name(), graph.activations()

    def scores(output: str) -> str:
        reached, floats = [output], []
        for name in reached:
            if name in activations and name in nodes:
                if is_float(nodes[name].dtype):
                    floats.append(name)
                else:
                    reached += [x for x in dict.fromkeys(nodes[name].inputs) if isinstance(x, str) and x not in reached]
        return floats[0] if len(floats) == 1 else output

    return dataclasses.replace(graph, outputs=tuple(map(scores, graph.outputs)))


class Decisions:
    """Counts the values that differ from the float model's. Zeros that stay do not count: they fill most masks."""

    def __init__(self) -> None:
        self._changed, self._counted = Counter[str](), Counter[str]()

    def add(self, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        for index, (wanted, found) in enumerate(zip(expected, actual, strict=True)):
            if not is_float(wanted.dtype.name):
                self._changed[numbered("output", index)] += int(np.count_nonzero(wanted != found))
                self._counted[numbered("output", index)] += int(np.count_nonzero((wanted != 0) | (found != 0)))

    @property
    def are_far_off(self) -> bool:
        return any(
            changed >= max(_FEWEST_CHANGED, _MOST_CHANGED * self._counted[name])
            for name, changed in self._changed.items()
        )

    def describe(self) -> str:
        """A sentence for messages, or "" if nothing was counted."""
        return " ".join(
            f"In {name!r}, {self._changed[name]:,} of {count:,} nonzero values differ from the float model's."
            for name, count in self._counted.items()
            if count
        )

    def warning(self) -> str:
        return (
            f"The quantized model is far from the float model. {self.describe()} To find the cause, return the scores "
            "that decide those values too, and calibrate again."
        )
