"""Putting quantizers where an integer runtime has them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ..dispatch import is_float
from ..errors import Error, InvalidValue
from ..ir.graph import COUNTER, Graph, Node, Operand, QuantizerInfo, numbered, unique
from ..ir.operations import OPERATIONS
from ..nn.quantizer import Quantizer
from ..nn.slots import make_quantizer
from ..nn.state import join
from ..quant import folding
from ..quant.scheme import scheme_of
from ..quant.spec import Spec
from .model import Parts

_FLOAT = Spec.parse("float")


@dataclasses.dataclass(frozen=True)
class Choice:
    """What a config asks for at one place. A quantizer is a Spec, or what `make_quantizer` takes."""

    weights: Any
    activations: Any
    delay: int
    named: bool  # whether an override set the activations


def names_of(graph: Graph) -> dict[str, list[str]]:
    """For each node, all the names that address it: its own, its modules', and its outputs'."""
    found = {}
    for node in graph.nodes:
        scopes = node.module.split(".") if node.module else []
        found[node.name] = [node.name, *(".".join(scopes[: depth + 1]) for depth in range(len(scopes)))]
    nodes, users = graph.by_name(), graph.users()
    for index, name in enumerate(graph.outputs):
        while name in nodes:  # back to the node whose values these are
            found[name].append(numbered("output", index))
            source = str(nodes[name].inputs[0]) if _moves(nodes[name]) else ""
            name = source if len(users[source]) == 1 else ""
    return found


def without_config(parts: Parts) -> Parts:
    """The float graph, with only the quantizers that its author wrote."""
    graph = parts.graph
    kept = {path: info for path, info in graph.quantizers.items() if info.written}
    nodes = tuple(
        dataclasses.replace(
            node,
            fused=(),
            weight_quant=node.weight_quant if node.weight_quant in kept else None,
            output_quant=None,
            rounding=None,
        )
        for node in graph.nodes
    )
    dropped = tuple(path + "." for path in graph.quantizers if path not in kept)
    frozen = tuple(name for name in graph.frozen if not name.startswith(dropped))
    return Parts(
        dataclasses.replace(graph, nodes=nodes, quantizers=kept, frozen=frozen, freeze_bn_delay=None),
        {name: value for name, value in parts.values.items() if name != COUNTER and not name.startswith(dropped)},
        {path: module for path, module in parts.own_quantizers.items() if path in kept},
    )


def place(parts: Parts, choose: Callable[[Sequence[str]], Choice]) -> Parts:
    """Quantize a float graph. `choose` gets all the names of a node and those fused with it."""
    return _Placer(parts, choose).run()


def _moves(node: Node) -> bool:
    return OPERATIONS[node.op].kind == "moves" and node.attrs.get("constant_values", 0) == 0


class _Placer:
    def __init__(self, parts: Parts, choose: Callable[[Sequence[str]], Choice]) -> None:
        self.parts, self.choose, self.graph = parts, choose, parts.graph
        self.nodes, self.users = self.graph.by_name(), self.graph.users()
        self.names, self.activations = names_of(self.graph), self.graph.activations()
        self.quantizers, self.own = dict(self.graph.quantizers), dict(parts.own_quantizers)
        self.taken = {*self.quantizers, *self.graph.state, *(a for s in self.graph.state.values() for a in s.aliases)}
        self.shared_weights: dict[tuple[Any, ...], str] = {}
        self.units: dict[str, Node] = {}  # by the name of their result
        self.choices: dict[str, Choice] = {}
        self.edges = self._edges()

    def run(self) -> Parts:
        members: set[str] = set()
        for node in self.graph.nodes:
            if node.name not in members and node.name in self.activations:
                unit = self._with_weights(node)
                members.update(unit.fused)
                self.units[unit.result] = unit
        for result, unit in self.units.items():
            self.units[result] = self._with_output(unit)
        for unit in self.units.values():
            if unit.op == "concat" and unit.rounding == "own":
                self._defer_to(unit)
        placed = {unit.name: unit for unit in self.units.values()}
        nodes = tuple(placed.get(node.name, node) for node in self.graph.nodes)
        used = {name for node in nodes for name in (node.weight_quant, node.output_quant)}
        quantizers = {path: info for path, info in self.quantizers.items() if info.written or path in used}
        graph = dataclasses.replace(self.graph, nodes=nodes, quantizers=quantizers)
        return Parts(graph, self.parts.values, {path: self.own[path] for path in self.own if path in quantizers})

    def _edges(self) -> set[str]:
        """The values that come into the model, or leave it unchanged."""
        found = {node.name for node in self.graph.inputs}
        for name in self.graph.outputs:
            while name in self.nodes:
                found.add(name)
                passes = _moves(self.nodes[name]) or self.nodes[name].op == "avg_pool2d"
                name = str(self.nodes[name].inputs[0]) if passes else ""
        return found

    def _only_user(self, name: str) -> Node | None:
        return self.users[name][0] if len(self.users[name]) == 1 else None

    def _fuse(self, node: Node, with_norm: bool) -> Node:
        fused = []
        follower = self._only_user(node.name)
        if with_norm and follower and follower.op == "batch_norm":
            fused.append(follower.name)
            follower = self._only_user(follower.name)
        makes_values = OPERATIONS[node.op].kind in ("layer", "computes") and node.op not in ("input", "quantize")
        if makes_values and follower and follower.op in ("relu", "relu6"):
            fused.append(follower.name)
        return dataclasses.replace(node, fused=tuple(fused))

    def _choice(self, unit: Node) -> Choice:
        return self.choose([name for member in (unit.name, *unit.fused) for name in self.names[member]])

    def _with_weights(self, node: Node) -> Node:
        is_layer = OPERATIONS[node.op].kind == "layer" and node.inputs[1] not in self.activations
        unit = self._fuse(node, with_norm=is_layer and node.op != "embedding")
        choice = self._choice(unit)
        if is_layer and not self._can_fold(unit, choice):
            unit = self._fuse(node, with_norm=False)
            choice = dataclasses.replace(self._choice(unit), weights=choice.weights)
        self.choices[unit.name] = choice
        if not is_layer or unit.weight_quant is not None or choice.weights == _FLOAT:
            return unit
        weight = str(node.inputs[1])
        shape = self.graph.state[weight].shape if weight in self.graph.state else self.nodes[weight].shape
        folded = unit.fused and self.nodes[unit.fused[0]].op == "batch_norm"
        source = choice.weights if isinstance(choice.weights, Spec) else id(choice.weights)
        key = (weight, source, choice.delay, unit.name if folded else "")
        if key not in self.shared_weights:
            self.shared_weights[key] = self._add(unit, "weight_quant", choice.weights, "weights", shape, choice.delay)
        return dataclasses.replace(unit, weight_quant=self.shared_weights[key])

    def _can_fold(self, unit: Node, choice: Choice) -> bool:
        if unit.weight_quant is not None:
            scheme = self.quantizers[unit.weight_quant].scheme
            return scheme is not None and folding.can_fold(scheme, written=True)
        if not isinstance(choice.weights, Spec):
            return False
        return choice.weights == _FLOAT or folding.can_fold(scheme_of(choice.weights, "weights"), written=False)

    def _add(self, unit: Node, slot: str, source: Any, role: str, shape: tuple[Any, ...], delay: int) -> str:
        path = unique(join(unit.name, slot), self.taken)
        self.taken.add(path)
        if not isinstance(source, Spec):
            if not shape or shape[-1] is None:
                shape = (1,)
            try:
                self.own[path] = make_quantizer(source, role, shape, f"the config's {role}")
            except Error as error:
                raise type(error)(f"At {unit.name!r}: {error}") from None
            if type(self.own[path]) is not Quantizer:
                self.quantizers[path] = QuantizerInfo(None, role, None, delay, written=False)
                return path
            source = self.own.pop(path).spec
        by_channel = source.granularity in ("channel", "group")
        if by_channel and (not shape or None in shape):
            raise InvalidValue(
                f"'{source}' has a scale for each channel, but the last axis of {unit.name!r} is not one of channels. "
                f'Add overrides={{"{unit.name}": {{"{role}": "uint8"}}}}.'
            )
        self.quantizers[path] = QuantizerInfo(str(source), role, shape if by_channel else None, delay, written=False)
        return path

    def _grid_of(self, operand: Operand) -> str | None:
        unit = self.units.get(str(operand))
        return None if unit is None else unit.attrs["quantizer"] if unit.op == "quantize" else unit.output_quant

    def _with_output(self, unit: Node) -> Node:
        choice, result = self.choices[unit.name], self.nodes[unit.result]
        if not is_float(result.dtype) or unit.op == "quantize":
            return unit
        source = self._spec_for(unit, choice)
        incoming = self._grid_of(unit.inputs[0]) if unit.inputs else None
        info = self.quantizers.get(incoming or "")
        asks_for_another = choice.named and source != _FLOAT and not (info and info.spec == str(source))
        if _moves(unit) and not asks_for_another:
            return dataclasses.replace(unit, output_quant=incoming, rounding="kept" if incoming else None)
        if source == _FLOAT or self._feeds_written_quantizer(unit.result):
            return unit
        scheme = info.scheme if info else None
        if unit.op == "avg_pool2d" and not asks_for_another and scheme and scheme.has_one_grid and scheme.is_affine:
            return dataclasses.replace(unit, output_quant=incoming, rounding="shared")
        if isinstance(source, Spec) and source.format == "binary" and result.op in ("relu", "relu6"):
            raise InvalidValue(
                f"'{source}' would make every output of {result.name!r} positive, since a ReLU gives nothing below 0. "
                "Remove the ReLU (the sign is the nonlinearity), or use 'dorefa1' for the two values 0 and 1."
            )
        is_final = unit.op == "softmax" and all(user is None for user in self.users[unit.result])
        path = self._add(unit, "output_quant", source, "activations", result.shape[-1:], choice.delay)
        return dataclasses.replace(unit, output_quant=path, rounding="eval" if is_final else "own")

    def _spec_for(self, unit: Node, choice: Choice) -> Any:
        spec = choice.activations
        if choice.named or spec == _FLOAT:
            return spec
        is_wide = isinstance(spec, Spec) and spec.format in ("int", "uint") and spec.bits >= 8
        if unit.op == "softmax" and not unit.fused:
            return Spec("uint", bits := spec.bits if is_wide else 8, range="fixed", range_args=(0.0, 1 - 2.0**-bits))
        if unit.result in self.edges and not is_wide:
            return Spec("uint", 8, range="ema", pow2=isinstance(spec, Spec) and spec.pow2)
        return spec

    def _feeds_written_quantizer(self, name: str) -> bool:
        users = self.users[name]
        return bool(users) and all(
            user is not None and (user.op == "quantize" or (_moves(user) and self._feeds_written_quantizer(user.name)))
            for user in users
        )

    def _defer_to(self, concat: Node) -> None:
        """Put the branches that only `concat` reads on its grid, so that joining them changes no code."""
        info = self.quantizers[str(concat.output_quant)]
        if info.scheme is None or not info.scheme.has_one_grid or not info.scheme.is_affine:
            return
        owners = [self._private_owner(str(operand), concat) for operand in concat.inputs]
        replaced = {owner for owner in owners if owner is not None and self.quantizers[owner] == info}
        for result, unit in self.units.items():
            if unit.output_quant in replaced:
                self.units[result] = dataclasses.replace(unit, output_quant=concat.output_quant, rounding="deferred")

    def _private_owner(self, name: str, reader: Node) -> str | None:
        """The quantizer of the value `name`, if no node but `reader` sees what that quantizer gives."""
        while name in self.units and all(user is not None and user.name == reader.name for user in self.users[name]):
            reader = self.units[name]
            if reader.rounding != "kept" or reader.op == "dropout":
                return reader.output_quant if reader.rounding == "own" else None
            name = str(reader.inputs[0])
        return None
