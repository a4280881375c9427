"""Running a model with the inputs of its nodes replaced, so that no node sees another's rounding errors.

A pin is a tensor that a node reads. A probe's `run(inputs, pins, replaces)` returns three tuples: the nodes' results,
the tensors at the pins, and the model's outputs. If `replaces` is true, `pins` take the place of those tensors.
Otherwise `pins` are factors to multiply them by, or are empty to leave them as they are.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._base import trees
from ...backend_api import Function, Tensor, backend_of, framework_of, is_float
from ...ir.graph import Graph, Node
from ...ir.names import scopes_of
from ...nn import state
from ...simulate.graph_model import GraphModel
from .graph_steps import run_steps


class Place(NamedTuple):
    node: str
    what: str  # as a message names it


class GraphProbe:
    """A graph model's nodes, as `summary` lists them."""

    compiles = True

    def __init__(self, model: GraphModel) -> None:
        graph, self._model = model._graph, model
        nodes, main = graph.by_name(), graph.main_nodes
        self._pinned = tuple(_float_operands(node, nodes) for node in main)
        self._shown = tuple(not node.operation.results for node in main)  # later nodes pick from several results
        self._owners = _owners(graph)
        self.order = [node.name for node in main]
        self.results = [Place(node.name, "its result") for node in main if not node.operation.results]
        self.pins = [
            Place(node.name, f"its input {node.inputs[index]!r}" if node.inputs else "its input")
            for node, pinned in zip(main, self._pinned, strict=True)
            for index in pinned
        ]
        self.outline = [
            Place(node.name, str((node.op, [x for x in node.inputs if isinstance(x, str)], node.shape)))
            for node in graph.nodes
        ]

    def node_of(self, variable: str) -> str:
        return next((self._owners[scope] for scope in (variable, *scopes_of(variable)) if scope in self._owners), "")

    def function(self, count: int, replaces: bool) -> Function:
        """`run` as a function of `count` inputs and then the pins, which the compilers can take."""
        model, pinned, shown = self._model, self._pinned, self._shown

        def run(*tensors: Tensor) -> Any:
            return run_steps(model, tensors[:count], tensors[count:], replaces, pinned, shown)

        return run


def _float_operands(node: Node, nodes: dict[str, Node]) -> tuple[int, ...]:
    sources = [node] if node.is_input else [nodes.get(x) if isinstance(x, str) else None for x in node.inputs]
    return tuple(i for i, x in enumerate(sources) if x and is_float(x.dtype) and not x.operation.results)


def _owners(graph: Graph) -> dict[Any, str]:
    """For each variable and quantizer, the first node that uses it."""
    nodes, owners = graph.by_name(), dict[Any, str]()
    for node in graph.main_nodes:
        variables = [x for name in (node.name, *node.fused) for x in nodes[name].inputs if x in graph.state]
        quantizer = None if node.rounding == "deferred" else node.result_quantizer
        for name in (*variables, node.weight_quant, quantizer, *node.inner_quant.values()):
            owners.setdefault(name, node.name)
    return owners


class ModuleProbe:
    """The modules of any other model, whose own `forward` runs. Its pins are what modules pass to each other.

    A node is the code of one module, without the modules that it calls. The places are those of the last run.
    """

    compiles = False  # mindspore.jit cannot collect tensors on the side

    def __init__(self, model: Any) -> None:
        self._model, self._modules = model, state.modules(model)
        self.results: list[Place] = []
        self.pins: list[Place] = []
        self.outline: list[Place] = []

    @property
    def order(self) -> list[str]:
        return []  # a module's code runs before and after its children's, so the order is that of the places

    def node_of(self, variable: str) -> str:
        return self._name(variable.rpartition(".")[0])

    def _name(self, path: str) -> str:
        return path or f"{type(self._model).__name__}.forward"

    def function(self, count: int, replaces: bool) -> Function:
        return lambda *tensors: self._run(tensors[:count], tensors[count:], replaces)

    def _run(self, inputs: Sequence[Tensor], pins: Sequence[Tensor], replaces: bool) -> Any:
        results: list[Tensor] = []
        running = [""]
        self.results, self.pins = [], []

        def passed(result: Place, pin: Place, x: Any) -> Any:
            if not (isinstance(x, np.ndarray) or framework_of(x)) or len(x.shape) == 0:
                return x
            b, index = backend_of(x), len(results)
            x = b.asarray(x)
            results.append(x * 1.0 if is_float(b.dtype(x)) else x)  # a copy, since `forward` may change x in place
            self.results.append(result)
            self.pins.append(pin)
            if index >= len(pins) or tuple(pins[index].shape) != tuple(x.shape):
                return x
            return pins[index] if replaces else x * pins[index] if is_float(b.dtype(x)) else x

        def call(path: str, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
            caller, name = self._name(running[-1]), self._name(path)
            inward = functools.partial(passed, Place(caller, f"what it passes to {name!r}"), Place(name, "its input"))
            outward = functools.partial(passed, Place(name, "its result"), Place(caller, f"what {name!r} returns"))
            args, kwargs = trees.map_leaves(inward, (args, kwargs))
            running.append(path)
            result = forward(*args, **kwargs)
            running.pop()
            return trees.map_leaves(outward, result)

        with self._intercepted(call):
            outputs = trees.leaves(self._model(*inputs))
        return tuple(results), tuple(results), tuple(outputs)

    @contextlib.contextmanager
    def _intercepted(self, call: Function) -> Iterator[None]:
        """Wrap each `forward`, so that what the framework does around a call stays as it is."""
        with contextlib.ExitStack() as stack:
            for path, module in self._modules.items():
                if "forward" not in vars(module):
                    vars(module)["forward"] = functools.partial(call, path, module.forward)
                    stack.callback(vars(module).pop, "forward")
            yield


Probe = GraphProbe | ModuleProbe


def probe_for(model: Any) -> Probe:
    return GraphProbe(model) if isinstance(model, GraphModel) else ModuleProbe(model)
