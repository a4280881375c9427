"""Which weight each quantizer of a graph rounds, and in what form it sees that weight."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..backend_api import Array
from ..ops.layers import norm_factor
from ..quant import folding
from ..quant.scheme import scale_shape
from .graph import Graph, Node, Operand


@dataclasses.dataclass(frozen=True)
class WeightUse:
    """Operand number `index` of `node` is the weight `source`, which is a variable or is computed from variables."""

    node: Node
    index: int
    source: str
    norm: Node | None  # a BatchNorm that is folded into the weight

    @property
    def takes_bias_offset(self) -> bool:
        """Whether the node has a bias, its own or a BatchNorm's, that is quantized together with this weight."""
        op = self.node.operation
        if self.index != 1 or self.node.weight_quant is None or not op.has_bias:
            return False
        return self.norm is not None or self.node.inputs[len(op.weights) + 1] is not None


@dataclasses.dataclass(frozen=True)
class SeenWeight:
    """`values` is the weight times `inner`. It times `outer` is the weight with its BatchNorm folded in, up to sign."""

    values: Array
    inner: Array
    outer: Array


class GraphWeights:
    """The weights of a graph's layers.

    Attributes:
        uses: By the path of a built-in weight quantizer, in the order of the graph, all its uses. A quantizer that
            rounds several tensors, or one that has been quantized before, is left out.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes, activations = graph, graph.by_name(), graph.activations() - graph.surrogates()
        uses, inputs = defaultdict[str, list[WeightUse]](list), defaultdict[str | None, set[Any]](set)
        for node in graph.main_nodes:
            inputs[node.quantizer].add((node.inputs[:1], None))
            for index, path in node.weight_quantizers.items():
                source, norm = str(node.inputs[index]), None
                if path is None and source in self._nodes and self._nodes[source].quantizer:
                    source, path = str(self._nodes[source].inputs[0]), self._nodes[source].quantizer
                elif index == 1 and node.fused and self._nodes[node.fused[0]].operation.folds:
                    norm = self._nodes[node.fused[0]]
                inputs[path].add(((source,), norm and norm.inputs[1:]))
                if path is not None and node.name in activations and self._is_plain(source):
                    uses[path].append(WeightUse(node, index, source, norm))
        self.uses = {
            path: found
            for path, found in uses.items()
            if len(inputs[path]) == 1 and (scheme := graph.quantizers[path].scheme) and scheme.for_weights
            if all(map(self._is_plain, found[0].norm.inputs[1:] if found[0].norm else ()))
        }

    def _is_plain(self, name: Operand) -> bool:
        """Whether a value follows from the variables alone, without any quantizer."""
        node = self._nodes.get(str(name))
        if node is None:
            return True
        is_opaque = node.is_input or node.quantizer or node.weight_quant or node.operation.is_random
        return not is_opaque and all(map(self._is_plain, node.inputs))

    def value(self, name: Operand, read: Callable[[str], Array]) -> Any:
        """A variable, or a value that is computed from variables. `read` gives a variable by its name."""
        if not isinstance(name, str):
            return name
        if name in self._graph.state:
            x = read(name)
            return x.astype(np.float32, copy=False) if x.dtype.kind == "f" else x
        node = self._nodes[name]
        operands = [self.value(x, read) for x in node.inputs]
        return node.operation.run(*operands, **node.attrs)

    def factor(self, norm: Node | None, read: Callable[[str], Array]) -> Array | None:
        if norm is None:
            return None
        return norm_factor(self.value(norm.inputs[1], read), self.value(norm.inputs[4], read), norm.attrs["eps"])

    def split(self, path: str, read: Callable[[str], Array]) -> tuple[Array, Array]:
        """`SeenWeight.inner` and `outer` for a quantizer."""
        info, one = self._graph.quantizers[path], np.ones((), np.float32)
        scheme, factor = info.scheme, self.factor(self.uses[path][0].norm, read)
        if scheme is None or factor is None:
            return one, one
        inner, outer, dead = folding.split_factor(scheme, factor, folding.sees_plain_weights(scheme, info.user_placed))
        return one if inner is None else inner, np.where(dead, 0, outer)

    def seen(self, path: str, read: Callable[[str], Array]) -> SeenWeight:
        inner, outer = self.split(path, read)
        return SeenWeight(self.value(self.uses[path][0].source, read) * inner, inner, outer)

    def packable(self) -> dict[str, list[str]]:
        """The variables that codes can replace, each with the paths of the quantizers that round it."""
        found, users = defaultdict[str, list[str]](list), self._graph.users()
        for path, uses in self.uses.items():
            name = uses[0].source
            while name in self._nodes and self._nodes[name].passes_on:  # as for a head that is tied to an embedding
                name = str(self._nodes[name].inputs[0])
            found[name].append(path)

        def keeps_grid(path: str) -> bool:
            info = self._graph.quantizers[path]
            return info.scheme is not None and scale_shape(info.scheme, info.shape) is not None

        return {
            name: paths
            for name, paths in found.items()
            if name in self._graph.state and any(self.uses[path][0].source == name for path in paths)
            if all(map(keeps_grid, paths)) and self._only_rounded(name, users)
        }

    def _only_rounded(self, name: str, users: Mapping[str, list[Node | None]]) -> bool:
        """Whether nothing but the quantizers of `uses` reads a value, directly or after computing with it."""

        def rounds(user: Node | None) -> bool:
            if user is None:
                return False
            if user.quantizer:
                return user.quantizer in self.uses
            paths = [user.weight_quantizers.get(index) for index, x in enumerate(user.inputs) if x == name]
            return all(path in self.uses for path in paths) or (
                user.passes_on and len(user.inputs) == 1 and self._only_rounded(user.name, users)
            )

        return all(map(rounds, users[name]))
