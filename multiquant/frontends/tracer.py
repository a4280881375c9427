"""The tracer for `mq.nn` models, which runs `forward` on symbols and records each operation as a node."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from .. import nn
from .._base import Error, InvalidValue, trees
from ..backend_api import Array, Shape, framework_of, numeric_array
from ..ir import signature
from ..ir.graph import REVISION, Graph, Node, Operand, QuantizerInfo, StateInfo
from ..ir.names import join
from ..ir.operations import OPERATIONS
from ..ir.shapes import placeholder, result_like
from ..nn.module import RUNTIME
from ..nn.quantizer_factory import WEIGHT_SLOTS
from ..passes.generalize import check_constants, merge
from ..simulate.graph_model import GraphModel
from .call_log import CallLog, locate_symbol
from .inventory import Inventory
from .naming import NewNames
from .size_watch import SizeWatch, unwatched
from .symbol import ModuleCall, Owner, Symbol


@dataclasses.dataclass(frozen=True)
class Trace:
    """What one run of a model has recorded."""

    graph: Graph
    values: dict[str, Array]
    constants: tuple[str, ...]
    counters: tuple[str, ...] = ()  # the names of dropout's random counters, which are not yet seeded
    read_sizes: bool = True  # whether the graph may depend on the input's sizes
    shapes: dict[str, Shape] = dataclasses.field(default_factory=dict)  # of the symbols, by their names in the run


def merged(traces: Sequence[Trace]) -> Graph:
    """One graph for all the traces. Raises `Mismatch` if there is none."""
    graph, first = merge([trace.graph for trace in traces]), traces[0]
    for trace in traces[1:]:
        check_constants(graph, {name: first.values[name] for name in first.constants}, trace.values)
    return graph


class Tracer(Owner):
    def __init__(self, inventory: Inventory, watch: SizeWatch | None = None) -> None:
        super().__init__(_call_of("", inventory.modules[""]))
        self.watch = watch
        self._constants: dict[str, Array] = {}
        self._inventory = inventory
        self._nodes: list[Node] = []
        self._log = CallLog(self._nodes, locate_symbol)
        self._quantizers: dict[str, QuantizerInfo] = {}
        self._names = NewNames(inventory.state, inventory.modules)
        self._constant_names: dict[int, tuple[str, Any]] = {}

    def run(self, model: Any, inputs: Sequence[Array]) -> Trace:
        symbols = [self._add(self._names.for_input(), "input", (), {}, x, True) for x in inputs]
        with self._installed(), np.errstate(all="ignore"):
            result = self._inventory.example.passed_to(lambda *args, **named: self.call(model, args, named), symbols)
        outputs = trees.leaves(result)
        if not outputs or not all(isinstance(output, Symbol) for output in outputs):
            self.refuse(f"it returns {result!r:.80}. Return tensors, alone or in a tuple, list or dict")
        constants = {name: StateInfo(x.shape, x.dtype.name, True) for name, x in self._constants.items()}
        graph = Graph(
            boundaries=self._log.boundaries(self._nodes, [self._operand(x).name for x in outputs], {}),
            nodes=tuple(self._nodes),
            outputs=tuple(self._operand(output).name for output in outputs),
            packing=packing_of(result, self.refuse),
            state=self._inventory.state | constants,
            quantizers=self._quantizers,
            revision=REVISION,
        )
        values, shapes = self._inventory.values | self._constants, {node.name: node.shape for node in self._nodes}
        return Trace(graph, values, tuple(constants), read_sizes=self.read_sizes, shapes=shapes)

    def shape_of(self, symbol: Symbol) -> tuple[int, ...]:
        return self.watched_shape(symbol, depth=3)

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        """Replace the model's variables with symbols for the block. Attributes that `forward` sets are restored too."""
        inventory = self._inventory
        symbols = {name: Symbol(self, name, value, False) for name, value in inventory.values.items()}
        with contextlib.ExitStack() as stack:
            for module in inventory.modules.values():
                own = RUNTIME.members(module)[0]
                stack.callback(restore, module, dict(vars(module)))
                vars(module).update(_tracer=self, _traced_variables=tuple(own))
                names = {key: inventory.names.get(id(variable)) for key, variable in own.items()}
                vars(module).update({key: symbols[name] for key, name in names.items() if name is not None})
            yield

    def call(self, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        path = self._inventory.paths[id(module)]
        self.stack.append(_call_of(path, module))
        try:
            if path in self._inventory.quantizers:
                return self._quantize(path, *args, *kwargs.values())
            with self.sites.call(path, not is_layer(module), symbol_names((args, kwargs))) as returned:
                is_graph = isinstance(module, GraphModel)
                with self._log.call(path, args, kwargs) as logged:
                    result = logged(
                        self._inline(path, module, module._ordered(args, kwargs))
                        if is_graph
                        else module.forward(*args, **kwargs)
                    )
                returned.update(symbol_names(result))
            return result
        except Exception as error:
            if isinstance(error, Error) and str(error).startswith("Cannot trace "):
                raise
            kind = type(error) if isinstance(error, Error) else InvalidValue
            hint = "" if isinstance(error, Error) else " A traced forward can use mq.nn layers and mq.ops only."
            raise kind(f"Cannot trace {self.place()}: {str(error).strip().rstrip('.')}.{hint}") from error
        finally:
            self.stack.pop()

    def _quantize(self, path: str, x: Any) -> Any:
        info = quantizer_info(path, self._inventory.quantizers[path])
        if info.spec == "float":
            return x
        self._quantizers[path] = info
        return self.record("quantize", (x,), {"quantizer": path}, name=path)

    def _inline(self, path: str, model: GraphModel, args: Sequence[Any]) -> Any:
        """Inline a nested graph model: record its float graph, with only the user-placed quantizers."""
        graph = model._graph
        values: dict[Any, Any] = {node.name: x for node, x in zip(graph.inputs, args, strict=True)}
        values |= {name: model._member(tuple(name.split("."))) for name in graph.state}
        if graph.fixed_size or graph.size_limits:
            signature.check_shapes([x.shape for x in args], *signature.accepted(graph))
        for node in graph.nodes[len(args) :]:
            operands: list[Any] = [values[name] if isinstance(name, str) else name for name in node.inputs]
            if node.weight_quant is not None and graph.quantizers[node.weight_quant].user_placed:
                operands[1] = self._quantize(join(path, node.weight_quant), operands[1])
            if node.result_index is not None:
                values[node.name] = operands[0][node.result_index]
            elif node.quantizer:
                values[node.name] = self._quantize(join(path, node.quantizer), operands[0])
            else:
                values[node.name] = self.record(node.op, tuple(operands), node.attrs, join(path, node.name))
                made = self._nodes[-1]
                repeats = values[node.repeats].name if isinstance(values.get(node.repeats), Symbol) else made.repeats
                module, former = join(path, node.module), tuple(join(path, name) for name in node.former_names)
                self._nodes[-1] = dataclasses.replace(made, module=module, repeats=repeats, former_names=former)
        return model._pack([values[name] for name in graph.outputs])

    def record(self, op: str, operands: tuple[Any, ...], attrs: dict[str, Any], name: str | None = None) -> Any:
        items = [self._operand(operand) for operand in operands]
        attrs = {key: plain(value) for key, value in attrs.items()}
        values = [item.value if isinstance(item, Symbol) else item for item in items]
        # Values mean nothing here: ones and zeros pass every check, and only shapes and dtypes are kept.
        from_input = any(item.from_input for item in items if isinstance(item, Symbol))
        result = result_like(op, values, attrs)
        if op == "matmul" and items[0].from_input and not items[1].from_input and items[1].ndim <= 2:
            if items[1].ndim == 1:
                return (items[0] @ items[1][:, None])[..., 0]
            op, items = "linear", [*items, None]
        inputs = tuple(item.name if isinstance(item, Symbol) else item for item in items)
        if not OPERATIONS[op].results:
            return self._add(self._name(op, name), op, inputs, attrs, np.asarray(result), from_input)
        whole = self._add(self._name(op, name), op, inputs, attrs, result[0], from_input).name
        names = [self._names.for_layer(f"{whole}.{item.label}") for item in OPERATIONS[op].results]
        return tuple(self._add(name, "item", (whole,), {"index": i}, result[i], True) for i, name in enumerate(names))

    def _add(
        self, name: str, op: str, inputs: tuple[Operand, ...], attrs: dict[str, Any], value: Array, from_input: bool
    ) -> Symbol:
        module = self.stack[-1].path
        repeats = self.sites.repeats(name, op, inputs)
        self._nodes.append(Node(name, op, inputs, attrs, module, value.shape, value.dtype.name, repeats))
        return Symbol(self, name, placeholder(value.shape, value.dtype), from_input)

    def _name(self, op: str, name: str | None) -> str:
        if name is not None:
            return self._names.for_layer(name)
        call = self.stack[-1]
        is_whole = call.is_layer and op != "slice"
        return self._names.for_layer(call.path) if is_whole else self._names.for_op(call.path, op)

    def _operand(self, value: Any) -> Any:
        """A symbol, a number or None. Arrays and tensors become constants of the graph."""
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Symbol) and value.overwritten:
            self.refuse(
                f"it uses {value.name!r} again after an operator such as += on it. That changes the tensor on "
                "torch but not on the other backends. Write a = a + b"
            )
        if value is None or isinstance(value, (Symbol, int, float)):
            return unwatched(value)
        if id(value) in self._inventory.names:
            name = self._inventory.names[id(value)]
            return Symbol(self, name, self._inventory.values[name], False)
        if framework_of(value) and RUNTIME.is_variable(value):
            self.refuse("it uses a variable that is not part of the model. Keep it in an attribute of a module")
        if id(value) not in self._constant_names:
            name = self._names.for_op(self.stack[-1].path, "constant")
            self._constants[name] = np.array(numeric_array(value, "An operand"))
            self._constant_names[id(value)] = name, value  # the reference keeps the id from being reused
        name = self._constant_names[id(value)][0]
        return Symbol(self, name, self._constants[name], False)


def _call_of(path: str, module: Any) -> ModuleCall:
    return ModuleCall(path, f"{type(module).__name__}.forward", path != "" and is_layer(module))


def packing_of(result: Any, refuse: Callable[[str], NoReturn]) -> Any:
    """A graph's `packing`, for outputs in the order of `trees.leaves(result)`."""
    indices = itertools.count()

    def pack(tree: Any) -> Any:
        if isinstance(tree, dict):
            if not all(isinstance(key, (str, int)) for key in tree):
                refuse("it returns a dict whose keys are not strings")
            return "dict", tuple(map(pack, tree.values())), tuple(tree)
        if isinstance(tree, (tuple, list)):
            return "list" if isinstance(tree, list) else "tuple", tuple(map(pack, tree))
        return None if tree is None else next(indices)

    return pack(result)


def quantizer_info(path: str, module: Any) -> QuantizerInfo:
    """Describe a quantizer module that the model's author placed."""
    if type(module) is nn.Quantizer:  # a subclass may override forward, so it counts as custom
        return QuantizerInfo(str(module.spec), module.role, module._sizes, module.delay, user_placed=True)
    role = "weights" if path.endswith(WEIGHT_SLOTS) else "activations"
    return QuantizerInfo(None, role, None, 0, user_placed=True)


def is_layer(module: Any) -> bool:
    """Whether the module's `forward` is that of a built-in layer, which is traced as one node."""
    return not isinstance(module, (nn.Sequential, nn.MultiheadAttention)) and type(
        module
    ).forward.__module__.startswith("multiquant.nn.")


def symbol_names(tree: Any) -> set[str]:
    return {leaf.name for leaf in trees.leaves(tree) if isinstance(leaf, Symbol)}


def restore(module: Any, attributes: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)


def plain(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, np.generic) else unwatched(value)
