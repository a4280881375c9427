"""Building a graph from recorded nodes: drops unused nodes, names the rest, and converts the weights' layout."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from ..._base import InvalidValue, quote_names, trees
from ...backend_api import Array
from ...ir.graph import REVISION, Graph, Node, StateInfo, needed_nodes, surrogates_of
from ...ir.layout import NativeLayout
from ...ir.names import scopes_of
from ..inventory import Inventory
from ..naming import NewNames
from ..symbol import ModuleCall, Symbol
from ..tracer import Trace, packing_of
from .recorder import MISSING, Recorder
from .session import Session

_REARRANGING = ("transpose", "reshape")


def assemble(session: Session, inventory: Inventory, result: Any) -> Trace:
    r = session.recorder
    trace, renamed = trace_of(r, inventory.values, inventory.state, inventory.modules, result, keeps_unused=True)
    quantizers = {node.quantizer for node in trace.graph.nodes if node.quantizer}
    scopes = {scope for name in (*trace.graph.state, *quantizers) for scope in scopes_of(name)}
    held = r.held | {path for path, module in inventory.modules.items() if getattr(module, "_held", False)}
    recorded = {new: old for old, new in renamed.items()}
    graph = dataclasses.replace(
        trace.graph,
        boundaries=session.log.boundaries(r.nodes.values(), [recorded.get(x, x) for x in trace.graph.outputs], renamed),
        quantizers={path: info for path, info in session.quantizers.items() if path in quantizers},
        frozen=inventory.frozen,
        held=tuple(sorted(held & {"", *scopes})),
    )
    return dataclasses.replace(trace, graph=graph)


def trace_of(
    r: Recorder,
    variables: dict[str, Array],
    infos: Mapping[str, StateInfo],
    modules: Container[str],
    result: Any,
    keeps_unused: bool,
) -> tuple[Trace, dict[Any, Any]]:
    """The trace, and the new name of each recorded value. `keeps_unused` keeps the parameters that no node reads."""
    leaves = trees.leaves(result)
    if wrong := [item for item in leaves if not isinstance(item, (Symbol, np.ndarray))]:
        r.refuse(
            f"it returns {wrong[0]!r:.60}, which is no tensor. Return tensors, alone or in a tuple, list, dict or "
            "dataclass (for a cache, set use_cache=False), or use mq.quantize_layers, which needs no graph"
        )
    outputs = [r.operand(item).name for item in leaves]
    nodes = needed_nodes(r.nodes.values(), outputs)
    refuse_missing(r, nodes)
    if not any(item.from_input for item in leaves if isinstance(item, Symbol)):
        r.refuse("no output depends on the input. Compute with the framework's own operations, and not with NumPy's")

    values = variables | r.constants | r.counters
    layouts = {name: NativeLayout(value.shape) for name, value in values.items()}
    nodes, renamed = _with_weights_rearranged(nodes, outputs, values, layouts), dict[Any, Any]()
    used = {*outputs, *(operand for node in nodes for operand in node.inputs)}
    state = {
        name: dataclasses.replace(info, shape=values[name].shape, native=layouts[name])
        for name, info in infos.items()
        if name in used or (keeps_unused and not info.buffer)
    }
    names = NewNames(infos, modules)
    for name in (*r.constants, *r.counters):
        if name in used:
            renamed[name] = names.for_op(r.calls[name].path, "draws" if name in r.counters else "constant")
            values[renamed[name]] = values[name]
            state[renamed[name]] = StateInfo(values[name].shape, values[name].dtype.name, buffer=True)
    named = _named(nodes, r.calls, names, renamed, surrogates_of(nodes, outputs))
    results = tuple(renamed.get(name, name) for name in outputs)
    graph = Graph(named, results, packing_of(result, r.refuse), state, {}, revision=REVISION)
    constants, counters = (tuple(renamed[name] for name in made if name in used) for made in (r.constants, r.counters))
    return Trace(graph, {name: values[name] for name in state}, constants, counters), renamed


def refuse_missing(r: Recorder, nodes: Iterable[Node]) -> None:
    places: dict[str, dict[str, None]] = defaultdict(dict)
    for node in nodes:
        if node.op == MISSING:
            label = r.calls[node.name].label
            places[node.attrs["what"]][f"{node.module} ({label.partition('.')[0]})" if node.module else label] = None
    if places:
        listed = "".join(f"\n  {what}, in {quote_names(paths)}" for what, paths in places.items())
        raise InvalidValue(
            f"Cannot trace {r.stack[0].label}: a graph has no operation for{listed}\n"
            "To reach a file, replace these with operations that docs/native.md lists, or move them out of the model, "
            "before or after it. mq.quantize_layers(model) takes the model as it is, but cannot export it."
        )


def _with_weights_rearranged(
    nodes: list[Node], outputs: list[str], values: dict[str, Array], layouts: dict[str, NativeLayout]
) -> list[Node]:
    """Fold transposes and reshapes of a variable into its value and layout, unless the variable has other uses too."""
    uses = Counter((*outputs, *(operand for node in nodes for operand in node.inputs)))
    kept, same_as = [], dict[Any, Any]()
    for node in nodes:
        source = same_as.get(node.inputs[0], node.inputs[0]) if node.op in _REARRANGING else None
        if source in values and uses[node.inputs[0]] == 1 and node.name not in outputs:
            if node.op == "transpose":
                layouts[source] = layouts[source].transposed(values[source].shape, node.attrs["axes"])
            values[source] = node.operation.run(values[source], **node.attrs)
            same_as[node.name] = source
        else:
            kept.append(dataclasses.replace(node, inputs=tuple(same_as.get(item, item) for item in node.inputs)))
    return kept


def _named(
    nodes: list[Node], calls: dict[str, ModuleCall], names: NewNames, renamed: dict[Any, Any], last: Container[str]
) -> tuple[Node, ...]:
    chief: dict[ModuleCall, Node] = {}
    # Transposes only convert layouts, so an override on a module must not give them a quantizer.
    nodes = [dataclasses.replace(node, module="") if node.op == "transpose" else node for node in nodes]
    for node in nodes:  # a layer's name goes to its last node with weights, or else to its last node
        call = calls[node.name]
        if call.is_layer and node.module and not node.is_input and node.result_index is None:
            chief[call] = max(node, chief.get(call, node), key=_rank)
    named, by_name = {}, {node.name: node for node in nodes}
    for node in sorted(nodes, key=lambda node: node.name in last):  # a surrogate shifts no other node's number
        former = tuple(names.for_op(node.module, op) for op in node.operation.decomposed_as)
        if node.is_input:
            name = names.for_input()
        elif node.quantizer:
            name = names.for_layer(node.quantizer)
        elif node.result_index is not None:
            label = by_name[str(node.inputs[0])].operation.results[node.result_index].label
            name = names.for_layer(f"{renamed[node.inputs[0]]}.{label}")
        elif chief.get(calls[node.name]) is node:
            name = names.for_layer(node.module)
        else:
            name = names.for_op(node.module, node.op)
        named[node.name], renamed[node.name] = dataclasses.replace(node, name=name, former_names=former), name
    return tuple(
        dataclasses.replace(
            named[node.name],
            inputs=tuple(renamed.get(item, item) if isinstance(item, str) else item for item in node.inputs),
            repeats=renamed.get(node.repeats),
        )
        for node in nodes
    )


def _rank(node: Node) -> int:
    if node.operation.has_parameters:
        return 2
    return node.op not in ("reshape", "flatten", "slice")
