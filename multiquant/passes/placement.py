"""Putting quantizers where an integer runtime has them."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from .._base.errors import Error, InvalidValue
from ..backend_api.contract import Function
from ..backend_api.dispatch import is_float
from ..ir.graph import COUNTER, Node, Operand, QuantizerInfo, unique
from ..ir.model import Model
from ..ir.names import join, moves, names_of, passes_on, scopes_of
from ..ir.operations import OPERATIONS
from ..ops.recurrent import LSTM_RESULTS
from ..quant import folding
from ..quant.scheme import scheme_of
from ..quant.spec import Spec
from .value_uses import ValueUses

_FLOAT = Spec.parse("float")


@dataclasses.dataclass(frozen=True)
class Choice:
    """What a config asks for at one place. A quantizer is a Spec, or what `make_quantizer` takes."""

    weights: Any
    activations: Any
    delay: int
    named: bool  # whether an override set the activations


def remove_quantizers(parts: Model) -> Model:
    """The float graph, with only the quantizers that its author wrote."""
    graph = parts.graph
    kept = {path: info for path, info in graph.quantizers.items() if info.user_placed}
    nodes = tuple(
        dataclasses.replace(
            node,
            fused=(),
            weight_quant=node.weight_quant if node.weight_quant in kept else None,
            output_quant=None,
            rounding=None,
            inner_quant={},
        )
        for node in graph.nodes
    )
    dropped = graph.quantizers.keys() - kept

    def stays(name: str) -> bool:
        return dropped.isdisjoint(scopes_of(name))

    frozen, held = tuple(filter(stays, graph.frozen)), tuple(filter(stays, graph.held))
    return Model(
        dataclasses.replace(graph, nodes=nodes, quantizers=kept, frozen=frozen, held=held, freeze_bn_delay=None),
        {name: value for name, value in parts.values.items() if name != COUNTER and stays(name)},
        {path: module for path, module in parts.custom_quantizers.items() if path in kept},
    )


def place_quantizers(
    parts: Model, choose: Callable[[Sequence[str]], Choice], carried: dict[str, str], make_quantizer: Function
) -> Model:
    """Quantize a float graph.

    Args:
        choose: Gets all the names of a node and those fused with it.
        carried: For each input that is a recurrent state, the value that is fed back into it.
    """
    return _Placer(parts, choose, carried, make_quantizer).run()


def _identity(source: Any) -> Any:
    return source if isinstance(source, Spec) else id(source)


def _is_wide(source: Any) -> bool:
    return isinstance(source, Spec) and source.format in ("int", "uint") and source.bits >= 8


def _for_edge(source: Any) -> Any:
    return source if _is_wide(source) else Spec("uint", 8, range="ema", pow2=isinstance(source, Spec) and source.pow2)


def _for_probabilities(source: Any) -> Spec:
    bits = source.bits if _is_wide(source) else 8
    return Spec("uint", bits, range="fixed", range_args=(0.0, 1 - 2.0**-bits))


def _for_all_steps(source: Any) -> Any:
    """By default a range averages its calls, which over time steps would clip the widest of them."""
    if isinstance(source, Spec) and source.range is None and scheme_of(source, "activations").rule == "ema":
        return dataclasses.replace(source, range="minmax")
    return source


class _Placer:
    def __init__(
        self, parts: Model, choose: Callable[[Sequence[str]], Choice], carried: dict[str, str], make_quantizer: Function
    ) -> None:
        self.make_quantizer = make_quantizer
        self.parts, self.choose, self.graph = parts, choose, parts.graph
        self.nodes, self.users = self.graph.by_name(), self.graph.users()
        self.names, self.activations = names_of(self.graph), self.graph.activations()
        self.quantizers, self.custom = dict(self.graph.quantizers), dict(parts.custom_quantizers)
        self.taken = {*self.quantizers, *self.graph.state, *(a for s in self.graph.state.values() for a in s.aliases)}
        self.shared_weights: dict[tuple[Any, ...], str] = {}
        self.units: dict[str, Node] = {}  # by the name of their result
        self.choices: dict[str, Choice] = {}
        self.uses = ValueUses(self.graph, parts.values)
        self.carried, self.repeated = carried, {node.repeats for node in self.graph.nodes}
        self.shared_outputs: dict[tuple[Any, ...], str] = {}
        for name, fed_back in carried.items():  # an override on either end sets both
            while passes_on(self.nodes[fed_back]) and self.nodes[fed_back].inputs[0] in self.nodes:
                self.names[fed_back].append(name)
                fed_back = str(self.nodes[fed_back].inputs[0])
            self.names[fed_back].append(name)

    def run(self) -> Model:
        members: set[str] = set()
        for node in self.graph.nodes:
            if node.name not in members and node.name in self.activations:
                unit = self._with_weights(node)
                members.update(unit.fused)
                self.units[unit.result] = unit
        for result, unit in self.units.items():
            self.units[result] = self._with_output(unit)
        for name, fed_back in self.carried.items():
            self._close_loop(name, self._grid_of(fed_back))
        on_grid: dict[str | None, list[str]] = defaultdict(list)
        for result, unit in self.units.items():
            on_grid[unit.output_quant].append(result)
        for unit in self.units.values():
            if unit.op == "concat" and unit.rounding == "own":
                self._defer_to(unit, on_grid)
        placed = {unit.name: unit for unit in self.units.values()}
        nodes = tuple(placed.get(node.name, node) for node in self.graph.nodes)
        used = {name for node in nodes for name in (node.weight_quant, node.output_quant, *node.inner_quant.values())}
        quantizers = {path: info for path, info in self.quantizers.items() if info.user_placed or path in used}
        graph = dataclasses.replace(self.graph, nodes=nodes, quantizers=quantizers)
        return Model(graph, self.parts.values, {path: self.custom[path] for path in self.custom if path in quantizers})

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
        if node.op == "lstm":
            return self._with_inner(unit, choice)
        if not is_layer or unit.weight_quant is not None or choice.weights == _FLOAT:
            return unit
        folded = bool(unit.fused) and self.nodes[unit.fused[0]].op == "batch_norm"
        return dataclasses.replace(unit, weight_quant=self._for_weight(unit, 1, "weight_quant", choice, folded))

    def _for_weight(self, unit: Node, index: int, slot: str, choice: Choice, folded: bool) -> str:
        weight = str(unit.inputs[index])
        shape = self.graph.state[weight].shape if weight in self.graph.state else self.nodes[weight].shape
        key = (weight, _identity(choice.weights), choice.delay, (unit.repeats or unit.name) if folded else "")
        if key not in self.shared_weights:
            self.shared_weights[key] = self._add(unit, slot, choice.weights, "weights", shape, choice.delay)
        return self.shared_weights[key]

    def _with_inner(self, unit: Node, choice: Choice) -> Node:
        """An LSTM's quantizers. Each serves all time steps."""
        inner, weight = {}, self.nodes.get(str(unit.inputs[1]))
        if choice.weights != _FLOAT and not (weight and weight.op == "quantize"):
            unit = dataclasses.replace(unit, weight_quant=self._for_weight(unit, 1, "weight_quant", choice, False))
            inner["recurrent"] = self._for_weight(unit, 2, "recurrent_quant", choice, False)
        spec, size = choice.activations, unit.shape[-1] or 1
        bits = spec.bits if _is_wide(spec) else 8
        places = (
            {
                "gates": (spec, choice.delay),
                "sigmoid": (_for_probabilities(spec), choice.delay),
                "tanh": (
                    Spec("int", bits, range="fixed", range_args=(-1.0, 1 - 2.0 ** (1 - bits)), full=True),
                    choice.delay,
                ),
            }
            if spec != _FLOAT
            else {}
        )
        for index, place in enumerate(LSTM_RESULTS):  # each can be named by itself, as the node that picks it
            items = [user.name for user in self.users[unit.name] if user and user.attrs["index"] == index]
            own = self.choose([name for node in (unit.name, *items) for name in self.names[node]])
            is_edge = self.uses.edges.intersection(items) and not own.named
            if own.activations != _FLOAT:
                places[place] = _for_edge(own.activations) if is_edge else own.activations, own.delay
        for place, (source, delay) in places.items():
            shape = (4 * size if place == "gates" else size,)
            inner[place] = self._for_output(unit, f"{place}_quant", _for_all_steps(source), shape, delay)
        return dataclasses.replace(unit, inner_quant=inner)

    def _for_output(self, unit: Node, slot: str, source: Any, shape: tuple[Any, ...], delay: int) -> str:
        key = (unit.repeats or unit.name, slot, _identity(source), shape, delay)
        if key not in self.shared_outputs:
            self.shared_outputs[key] = self._add(unit, slot, source, "activations", shape, delay)
        return self.shared_outputs[key]

    def _close_loop(self, name: str, path: str | None) -> None:
        """Give a state's input the quantizer of the output that is fed back into it."""
        replaced = self.units[name].output_quant
        for result, unit in self.units.items():
            if result == name or (replaced is not None and unit.output_quant == replaced):
                rounding = None if path is None else "stored" if result == name else unit.rounding
                self.units[result] = dataclasses.replace(unit, output_quant=path, rounding=rounding)

    def _can_fold(self, unit: Node, choice: Choice) -> bool:
        if unit.weight_quant is not None:
            scheme = self.quantizers[unit.weight_quant].scheme
            return scheme is not None and folding.can_fold(scheme, user_placed=True)
        if not isinstance(choice.weights, Spec):
            return False
        return choice.weights == _FLOAT or folding.can_fold(scheme_of(choice.weights, "weights"), user_placed=False)

    def _add(self, unit: Node, slot: str, source: Any, role: str, shape: tuple[Any, ...], delay: int) -> str:
        path = unique(join(unit.name, slot), self.taken)
        self.taken.add(path)
        if not isinstance(source, Spec):
            if not shape or shape[-1] is None:
                shape = (1,)
            try:
                self.custom[path] = self.make_quantizer(source, role, shape, f"the config's {role}")
            except Error as error:
                raise type(error)(f"At {unit.name!r}: {error}") from None
            self.quantizers[path] = QuantizerInfo(None, role, None, delay, user_placed=False)
            return path
        by_channel = source.granularity in ("channel", "group")
        if by_channel and (not shape or None in shape):
            raise InvalidValue(
                f"'{source}' has a scale for each channel, but the last axis of {unit.name!r} is not one of channels. "
                f'Add overrides={{"{unit.name}": {{"{role}": "uint8"}}}}.'
            )
        self.quantizers[path] = QuantizerInfo(
            str(source), role, shape if by_channel else None, delay, user_placed=False
        )
        return path

    def _grid_of(self, operand: Operand) -> str | None:
        unit = self.units.get(str(operand))
        return None if unit is None else unit.attrs["quantizer"] if unit.op == "quantize" else unit.output_quant

    def _with_output(self, unit: Node) -> Node:
        choice, result = self.choices[unit.name], self.nodes[unit.result]
        if not is_float(result.dtype) or unit.op in ("quantize", "lstm") or unit.result in self.uses.indices:
            return unit
        if unit.op == "item":
            inner = self.units[str(unit.inputs[0])].inner_quant.get(LSTM_RESULTS[unit.attrs["index"]])
            return dataclasses.replace(unit, output_quant=inner, rounding="kept" if inner else None)
        source = self._spec_for(unit, choice)
        if not choice.named and unit.result in self.uses.masked:
            return unit
        incoming = self._grid_of(unit.inputs[0]) if unit.inputs else None
        info = self.quantizers.get(incoming or "")
        if info and info.spec and info.spec.startswith("binary") and unit.op in ("pad", "relu", "zeros_like"):
            return unit  # they make zeros, which that grid lacks
        asks_for_another = (
            choice.named
            and source != _FLOAT
            and not (info and info.spec in (str(source), str(_for_all_steps(source))) and info.delay == choice.delay)
        )
        if moves(unit) and not asks_for_another:
            return dataclasses.replace(unit, output_quant=incoming, rounding="kept" if incoming else None)
        if source == _FLOAT or unit.result in self.uses.requantized:
            return unit
        scheme = info.scheme if info else None
        if (
            unit.op == "avg_pool2d"
            and not asks_for_another
            and scheme
            and scheme.is_static_per_tensor
            and scheme.is_affine
        ):
            return dataclasses.replace(unit, output_quant=incoming, rounding="shared")
        if isinstance(source, Spec) and source.format == "binary" and result.op in ("relu", "relu6"):
            raise InvalidValue(
                f"'{source}' would make every output of {result.name!r} positive, since a ReLU gives nothing below 0. "
                "Remove the ReLU (the sign is the nonlinearity), or use 'dorefa1' for the two values 0 and 1."
            )
        is_final = unit.op == "softmax" and unit.result in self.uses.final
        if unit.repeats or unit.name in self.repeated:
            source = _for_all_steps(source)
        path = self._for_output(unit, "output_quant", source, result.shape[-1:], choice.delay)
        return dataclasses.replace(unit, output_quant=path, rounding="eval" if is_final else "own")

    def _spec_for(self, unit: Node, choice: Choice) -> Any:
        spec = choice.activations
        if choice.named or spec == _FLOAT:
            return spec
        if unit.op == "softmax" and not unit.fused:
            return _for_probabilities(spec)
        return _for_edge(spec) if unit.result in self.uses.edges else spec

    def _defer_to(self, concat: Node, on_grid: dict[str | None, list[str]]) -> None:
        """Put the branches that only `concat` reads on its grid, so that joining them changes no code."""
        info = self.quantizers[str(concat.output_quant)]
        if info.scheme is None or not info.scheme.is_static_per_tensor or not info.scheme.is_affine:
            return
        for owner in [self._private_owner(str(operand), concat) for operand in concat.inputs]:
            if not owner or self.quantizers[owner] != info:
                continue
            if sum(self.units[result].rounding in ("own", "stored") for result in on_grid[owner]) == 1:
                moved = on_grid.pop(owner)
                on_grid[concat.output_quant] += moved
                for result in moved:
                    self.units[result] = dataclasses.replace(
                        self.units[result], output_quant=concat.output_quant, rounding="deferred"
                    )

    def _private_owner(self, name: str, reader: Node) -> str | None:
        """The quantizer of the value `name`, if no node but `reader` sees what that quantizer gives."""
        while name in self.units and all(user is not None and user.name == reader.name for user in self.users[name]):
            reader = self.units[name]
            if reader.rounding != "kept" or reader.op == "dropout":
                return reader.output_quant if reader.rounding == "own" else None
            name = str(reader.inputs[0])
        return None
