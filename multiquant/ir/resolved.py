"""A graph as it is deployed: constants are computed, weights are codes, and each result has a scale and zero point.

The integer program and the exporters are all built from this graph, so they use the same scales.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from .._base import InvalidValue
from ..ops.record import Op, Scale
from ..quant.codes import Grid, Weights
from .graph import Graph
from .operations import OPERATIONS


class NotDeployable(InvalidValue):
    """A model has no integer form. `permanent` is true if its structure is the cause, so training cannot help."""

    def __init__(self, message: str, permanent: bool = True) -> None:
        super().__init__(message)
        self.permanent = permanent


class Refusal(Exception):
    """Why one node cannot be lowered or exported, and what to do. The text is empty if an earlier node is the cause."""

    def __init__(self, problem: str, permanent: bool) -> None:
        super().__init__(problem)
        self.permanent = permanent


def refuse(problem: str, permanent: bool = True) -> NoReturn:
    raise Refusal(problem, permanent)


@contextlib.contextmanager
def collecting(problems: dict[str, str], name: str) -> Iterator[None]:
    """Note a refusal under a node's name and go on, so that one error can list every such node."""
    try:
        yield
    except Refusal as problem:
        problems[name] = str(problem)


@dataclasses.dataclass(frozen=True)
class Unsupported:
    """A placeholder in a per-op table, for an op that has no rule. Calling it raises a `Refusal` with `reason`."""

    reason: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(self.reason)


@dataclasses.dataclass(frozen=True)
class FusedOp:
    """A ReLU or an unfolded BatchNorm that is fused into the preceding node. `operands` leaves out the input."""

    operation: Op
    operands: tuple[Any, ...]
    attrs: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ResolvedNode:
    """A node that depends on the model's inputs, together with the nodes fused into it."""

    name: str
    op: str
    operands: tuple[Any, ...]  # each is a value's name, an array, a number, Weights or None
    attrs: dict[str, Any]
    fused: tuple[FusedOp, ...]
    results: tuple[str, ...]
    grids: tuple[Grid | None, ...]  # for each result; None means that it is not rounded here
    shape: tuple[int | None, ...]  # of the first result
    dtype: str
    inner: dict[str, Grid]  # the grids of the activations inside the op, keyed as in `Node.inner_quant`
    origin: str = ""  # if this is one of several that stand for a node of the graph, that node's name

    @property
    def operation(self) -> Op:
        return OPERATIONS[self.op]

    @property
    def is_input(self) -> bool:
        return not self.operands

    @property
    def graph_name(self) -> str:
        """The name by which users know the node."""
        return self.origin or self.name

    @property
    def sources(self) -> list[str]:
        """The operands that other nodes compute."""
        return [operand for operand in self.operands if isinstance(operand, str)]

    @property
    def only_moves(self) -> bool:
        """Whether the node only selects or rearranges values, so that quantizing before or after it is equivalent."""
        return self.operation.is_identity or self.operation.scale in (Scale.KEEP, Scale.JOIN)

    def limits(self, grid: Grid) -> tuple[int, int]:
        """The lowest and highest output code on `grid`, after any fused ReLU."""
        clamp = next((x.operation.clamp for x in self.fused if x.operation.clamp), (-np.inf, np.inf))
        low, high = grid.codes(np.array(clamp, np.float32)).tolist()
        return low, high


@dataclasses.dataclass(frozen=True)
class ResolvedGraph:
    graph: Graph
    nodes: tuple[ResolvedNode, ...]

    @functools.cached_property
    def _by_name(self) -> dict[str, ResolvedNode]:
        return {node.name: node for node in self.nodes}

    def override_hint(self, name: str, role: str, spec: str) -> str:
        """Advice for an error message on how to give a node `spec`: an override, or editing a user-placed quantizer."""
        while name not in self._by_name:  # a part that the lowering made
            name = name.rpartition(":")[0]
        node = self._by_name[name]
        holders = node.grids if role == "activations" else node.operands
        for path in (x.path for x in holders if isinstance(x, (Grid, Weights))):
            if self.graph.quantizers[path].user_placed:
                return f'"{spec}" for the model\'s own quantizer {path!r}'
        return f'overrides={{"{node.graph_name}": {{"{role}": "{spec}"}}}}'

    def highest_indices(self) -> dict[str, int]:
        """For each value that feeds an embedding's indices, the highest index that all the tables it reaches have."""
        found: dict[str, int] = {}
        for node in reversed(self.nodes):
            highest, op = found.get(node.results[0]), node.operation
            if node.operation.takes_indices and not isinstance(node.operands[1], str):
                highest = len(getattr(node.operands[1], "codes", node.operands[1])) - 1
            if highest is not None and not (op.ranks or op.compares or op.counts_places):
                sources = node.sources[:1] if node.operation.picks_by_index else node.sources
                found |= {name: min(highest, found.get(name, highest)) for name in sources}
        return found
