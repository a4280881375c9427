"""Putting quantizers where an integer runtime has them."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any

from .._base import Error, InvalidValue
from ..backend_api import Function, is_float
from ..ir.graph import Node, Operand, QuantizerInfo, unique
from ..ir.model import Model
from ..ir.names import join, names_of
from ..ops.record import Scale
from ..quant import folding
from ..quant.formats import FORMATS
from ..quant.spec import Spec, scheme_of
from .blocks import positional, root_of, without_narrowing
from .conventions import FLOAT, Conventions, for_edge, for_scale
from .function_chains import graph_chains, outside_a_domain
from .mask_factors import mask_factors
from .product_inputs import is_float_format, with_8_bits
from .unseen_keys import zeroes_unseen
from .value_uses import ValueUses

_FROM_INPUTS = (Scale.KEEP, Scale.REROUND, Scale.JOIN)


@dataclasses.dataclass(frozen=True)
class Choice:
    """The config's settings for one node. Each quantizer is a Spec, or any source that `make_quantizer` takes."""

    weights: Any
    activations: Any
    delay: int
    overridden: bool  # whether an override set the activations


def place_quantizers(
    model: Model,
    choose: Callable[[Sequence[str]], Choice],
    carried: dict[str, str],
    make_quantizer: Function,
    conventions: Conventions,
    wide: Container[str] = (),
    offers: Collection[str] = (),
) -> Model:
    """Insert weight and activation quantizers into a float graph.

    Args:
        choose: Takes all the names of a node and of the nodes fused with it, and gives the config's choice.
        make_quantizer: Makes a custom quantizer's module from `(source, role, shape, label for errors)`.
        carried: For each input that is a recurrent state, the value that is fed back into it.
        wide: From `Conventions.wide_values`. The model has their `narrow` nodes.
        offers: From `product_inputs.with_offers`, if the config has a float format for any activations.
    """
    placed = _Placer(model, choose, carried, make_quantizer, conventions, wide, offers).run()
    unused = {node.name for node in placed.graph.nodes if node.name in offers and not node.output_quant}
    return without_narrowing(placed, unused) if unused else placed


def _identity(source: Any) -> Any:
    return source if isinstance(source, Spec) else id(source)


def _for_all_steps(source: Any) -> Any:
    """Replace the default ema observer with minmax, for a quantizer shared by time steps: ema would clip the widest."""
    if isinstance(source, Spec) and source.range is None and scheme_of(source, "activations").rule == "ema":
        return dataclasses.replace(source, range="minmax")
    return source


class _Placer:
    def __init__(
        self,
        model: Model,
        choose: Callable[[Sequence[str]], Choice],
        carried: dict[str, str],
        make_quantizer: Function,
        conventions: Conventions,
        wide: Container[str],
        offers: Container[str],
    ) -> None:
        self.offers = offers
        self.deciders: dict[Operand, Node | None] = {}  # by value, the node whose choice goes to products that read it
        self.wide, self.tables = wide, positional(model.graph)
        self.make_quantizer, self.conventions = make_quantizer, conventions
        self.model, self.choose, self.graph = model, choose, model.graph
        self.nodes, self.users = self.graph.by_name(), self.graph.users()
        self.names, self.activations = names_of(self.graph), self.graph.activations()
        self.quantizers, self.custom = dict(self.graph.quantizers), dict(model.custom_quantizers)
        self.taken = {*self.quantizers, *self.graph.state, *(a for s in self.graph.state.values() for a in s.aliases)}
        self.shared_weights: dict[tuple[Any, ...], str] = {}
        self.placed: dict[str, Node] = {}  # by the name of their result
        self.choices: dict[str, Choice] = {}
        self.uses = ValueUses(model)
        products = {name for name in self.uses.mask_products if not choose(self.names[name]).overridden}
        self.mask_factors = mask_factors(self.graph, products)
        self.carried, self.repeated = carried, {node.repeats for node in self.graph.nodes}
        self.shared_outputs: dict[tuple[Any, ...], str] = {}
        for node in (node for node in self.graph.nodes if node.operation.narrows and node.name not in offers):
            root = root_of(self.nodes, node.inputs[0])  # an override on it sets what its layers read
            self.names[node.name] += self.names[root.name] if root else []
        for name, fed_back in carried.items():  # an override on a state's input or output applies to both
            while self.nodes[fed_back].passes_on and self.nodes[fed_back].inputs[0] in self.nodes:
                self.names[fed_back].append(name)
                fed_back = str(self.nodes[fed_back].inputs[0])
            self.names[fed_back].append(name)

    def run(self) -> Model:
        members: set[str] = set()
        for node in self.graph.nodes:
            if node.name not in members and node.name in self.activations:
                fused = self._with_weights(node)
                members.update(fused.fused)
                self.placed[fused.result] = fused
        inside = self._inside_chains()
        for result, node in self.placed.items():
            self.placed[result] = node if result in inside and not node.keeps_grid else self._with_output(node)
        for name, fed_back in self.carried.items():
            self._close_loop(name, self._grid_of(fed_back))
        on_grid: dict[str | None, list[str]] = defaultdict(list)
        for result, node in self.placed.items():
            on_grid[node.output_quant].append(result)
        for node in self.placed.values():
            if node.operation.scale is Scale.JOIN and node.rounding == "own":
                self._defer_to(node, on_grid)
        placed = {node.name: node for node in self.placed.values()}
        nodes = tuple(placed.get(node.name, node) for node in self.graph.nodes)
        used = {name for node in nodes for name in (node.weight_quant, node.output_quant, *node.inner_quant.values())}
        quantizers = {path: info for path, info in self.quantizers.items() if info.user_placed or path in used}
        graph = dataclasses.replace(self.graph, nodes=nodes, quantizers=quantizers)
        return Model(graph, self.model.values, {path: self.custom[path] for path in self.custom if path in quantizers})

    def _inside_chains(self) -> set[str]:
        """The results that need no quantizer, since a later node's table includes them."""
        uses, placed = self.uses, {node.name: node for node in self.placed.values()}
        unrounded = uses.indices | uses.masked | uses.requantized | self.mask_factors

        def can_end(node: Node) -> bool:
            source = self.choices[node.name].activations
            is_rounded = source != FLOAT and node.result not in unrounded
            is_rounded &= not is_float_format(source) and node.name not in self.offers
            return is_rounded and is_float(node.dtype) and not node.keeps_grid

        def can_join(end: Node, node: Node) -> bool:
            own, last = self.choices[node.name], self.choices[end.name]
            is_alike = last.overridden and _identity(own.activations) == _identity(last.activations)
            return (is_alike or not own.overridden) and not zeroes_unseen(node) and node.result not in bounded

        graph = dataclasses.replace(self.graph, nodes=tuple(placed.get(x.name, x) for x in self.graph.nodes))
        inside, bounded = set[str](), set[str]()
        while True:
            found = graph_chains(graph, can_end, can_join)
            if not (more := [x for chain in found for x in outside_a_domain(chain, graph, self.model.values)]):
                break
            bounded.update(more)
        for chain in found:
            nodes = [self.placed[name] for name in chain.members]
            if self.conventions.prefers_table(nodes, self.choices[nodes[-1].name].activations):
                inside.update(chain.members[:-1])
        return inside

    def _only_user(self, name: str) -> Node | None:
        return self.users[name][0] if len(self.users[name]) == 1 else None

    def _fuse(self, node: Node, with_norm: bool) -> Node:
        fused = []
        follower = self._only_user(node.name)
        if with_norm and follower and follower.operation.folds:
            fused.append(follower.name)
            follower = self._only_user(follower.name)
        computes = not (node.is_input or node.quantizer or node.operation.results)
        if computes and node.operation.scale not in _FROM_INPUTS and follower and follower.operation.clamp:
            fused.append(follower.name)
        return dataclasses.replace(node, fused=tuple(fused))

    def _names_with_fused(self, node: Node) -> list[str]:
        return [name for member in (node.name, *node.fused) for name in self.names[member]]

    def _choice(self, node: Node) -> Choice:
        choice = self.choose(self._names_with_fused(node))
        if choice.overridden:
            return choice
        if node.name in self.tables:
            return dataclasses.replace(choice, weights=FLOAT, activations=FLOAT)
        if node.operation.narrows and all(user and user.operation.is_dense for user in self.users[node.name]):
            return dataclasses.replace(choice, activations=self.conventions.narrowed(choice.activations))
        if node.result in self.wide:
            return dataclasses.replace(choice, activations=self.conventions.widened(choice.activations))
        return choice

    def _with_weights(self, original: Node) -> Node:
        op = original.operation
        is_layer = op.is_layer and original.inputs[1] not in self.activations
        node = self._fuse(original, with_norm=is_layer and op.has_bias)
        choice = self._choice(node)
        if is_layer and not self._can_fold(node, choice):
            node = self._fuse(original, with_norm=False)
            choice = dataclasses.replace(self._choice(node), weights=choice.weights)
        self.choices[node.name] = choice
        if op.results:
            return self._with_inner(node, choice)
        if not is_layer or node.weight_quant is not None or choice.weights == FLOAT:
            return node
        folded = bool(node.fused) and self.nodes[node.fused[0]].operation.folds
        return dataclasses.replace(node, weight_quant=self._for_weight(node, 1, "weight_quant", choice, folded))

    def _for_weight(self, node: Node, index: int, slot: str, choice: Choice, folded: bool) -> str:
        weight = str(node.inputs[index])
        shape = self.graph.state[weight].shape if weight in self.graph.state else self.nodes[weight].shape
        key = (weight, _identity(choice.weights), choice.delay, (node.repeats or node.name) if folded else "")
        if key not in self.shared_weights:
            self.shared_weights[key] = self._add(node, slot, choice.weights, "weights", shape, choice.delay)
        return self.shared_weights[key]

    def _with_inner(self, node: Node, choice: Choice) -> Node:
        """Place the quantizers of a recurrent op. All time steps share them."""
        op, inner, first = node.operation, {}, self.nodes.get(str(node.inputs[1]))
        if op.weights and choice.weights != FLOAT and not (first and first.quantizer):
            node = dataclasses.replace(node, weight_quant=self._for_weight(node, 1, "weight_quant", choice, False))
            for index, weight in enumerate(op.weights[1:], 2):
                inner[str(weight.place)] = self._for_weight(node, index, f"{weight.place}_quant", choice, False)
        spec = choice.activations
        places = {
            x.place: (self.conventions.spec_for(x.scale, spec), choice.delay, x.width)
            for x in op.inner
            if spec != FLOAT and not is_float_format(spec)
        }
        for index, result in enumerate(op.results):  # an override can name the node that picks one result
            items = [user.name for user in self.users[node.name] if user and user.result_index == index]
            own = self.choose([name for member in (node.name, *items) for name in self.names[member]])
            is_edge = self.uses.edges.intersection(items) and not own.overridden
            if is_float_format(own.activations):  # only the first result is multiplied with a weight
                places |= {} if index else {result.place: (own.activations, own.delay, 1)}
            elif own.activations != FLOAT:
                places[result.place] = for_edge(own.activations) if is_edge else own.activations, own.delay, 1
        for place, (source, delay, width) in places.items():
            shape = (width * (node.shape[-1] or 1),)
            inner[place] = self._for_output(node, f"{place}_quant", _for_all_steps(source), shape, delay)
        return dataclasses.replace(node, inner_quant=inner)

    def _for_output(self, node: Node, slot: str, source: Any, shape: tuple[Any, ...], delay: int) -> str:
        key = (node.repeats or node.name, slot, _identity(source), shape, delay)
        if key not in self.shared_outputs:
            self.shared_outputs[key] = self._add(node, slot, source, "activations", shape, delay)
        return self.shared_outputs[key]

    def _close_loop(self, name: str, path: str | None) -> None:
        """Give a recurrent state's input the quantizer of the output that is fed back into it."""
        replaced = self.placed[name].output_quant
        for result, node in self.placed.items():
            if result == name or (replaced is not None and node.output_quant == replaced):
                rounding = None if path is None else "stored" if result == name else node.rounding
                self.placed[result] = dataclasses.replace(node, output_quant=path, rounding=rounding)

    def _can_fold(self, node: Node, choice: Choice) -> bool:
        if node.weight_quant is not None:
            scheme = self.quantizers[node.weight_quant].scheme
            return scheme is not None and folding.can_fold(scheme, user_placed=True)
        if not isinstance(choice.weights, Spec):
            return False
        return choice.weights == FLOAT or folding.can_fold(scheme_of(choice.weights, "weights"), user_placed=False)

    def _add(self, node: Node, slot: str, source: Any, role: str, shape: tuple[Any, ...], delay: int) -> str:
        path = unique(join(node.name, slot), self.taken)
        self.taken.add(path)
        if not isinstance(source, Spec):
            if not shape or shape[-1] is None:
                shape = (1,)
            try:
                self.custom[path] = self.make_quantizer(source, role, shape, f"the config's {role}")
            except Error as error:
                raise type(error)(f"At {node.name!r}: {error}") from None
            self.quantizers[path] = QuantizerInfo(None, role, None, delay, user_placed=False)
            return path
        has_groups = role == "weights" and FORMATS[source.format].block_size > 0
        by_channel = has_groups or source.granularity in ("channel", "group")
        if by_channel and (not shape or None in shape):
            raise InvalidValue(
                f"'{source}' has a scale for each channel, but the last axis of {node.name!r} is not one of channels. "
                f'Add overrides={{"{node.name}": {{"{role}": "uint8"}}}}.'
            )
        self.quantizers[path] = QuantizerInfo(
            str(source), role, shape if by_channel else None, delay, user_placed=False
        )
        return path

    def _grid_of(self, operand: Operand) -> str | None:
        node = self.placed.get(str(operand))
        return None if node is None else node.result_quantizer

    def _with_output(self, node: Node) -> Node:
        choice, op, result = self.choices[node.name], node.operation, self.nodes[node.result]
        if not is_float(result.dtype) or node.quantizer or op.results or node.result in self.uses.indices:
            return node
        if node.result_index is not None:
            maker, self.deciders[node.result] = self.placed[str(node.inputs[0])], node
            inner = maker.inner_quant.get(maker.operation.results[node.result_index].place)
            return dataclasses.replace(node, output_quant=inner, rounding="kept" if inner else None)
        if node.name in self.offers:
            return self._at_product(node)
        source = self._spec_for(node, choice)
        if not choice.overridden and node.result in self.uses.masked:
            return node
        if (
            not choice.overridden
            and node.result in self.mask_factors
            and not node.keeps_grid
            and isinstance(source, Spec)
        ):
            return node
        if zeroes_unseen(node) and not node.fused and node.result not in self.uses.edges:
            # It only puts zeros among rounded values, so it needs no range of its own, and released state lacks none.
            path = self._grid_of(node.inputs[1])
            return dataclasses.replace(node, output_quant=path, rounding="stored" if path else None)
        incoming = self._grid_of(node.inputs[0]) if node.inputs else None
        info = self.quantizers.get(incoming or "")
        scheme = info.scheme if info else None
        if scheme and scheme.is_binary and op.makes_zeros:
            return node
        asks_for_another = (
            choice.overridden
            and source != FLOAT
            and not (info and info.spec in (str(source), str(_for_all_steps(source))) and info.delay == choice.delay)
        )
        if node.keeps_grid and not asks_for_another and node.inputs[0] in self.activations:
            self.deciders[node.result] = self.deciders.get(node.inputs[0])
            return dataclasses.replace(node, output_quant=incoming, rounding="kept" if incoming else None)
        self.deciders[node.result] = node
        if source == FLOAT or node.result in self.uses.requantized:
            return node
        if is_float_format(source) and not (op.narrows or (choice.overridden and node.result in self.uses.final)):
            return node
        if (
            op.scale is Scale.REROUND
            and not asks_for_another
            and scheme
            and scheme.is_static_per_tensor
            and scheme.is_affine
        ):
            return dataclasses.replace(node, output_quant=incoming, rounding="shared")
        if isinstance(source, Spec) and FORMATS[source.format].is_binary and result.operation.clamp:
            raise InvalidValue(
                f"'{source}' would make every output of {result.name!r} positive, since a ReLU gives nothing below 0. "
                "Remove the ReLU (the sign is the nonlinearity), or use 'dorefa1' for the two values 0 and 1."
            )
        only_in_eval = op.scale is Scale.PROBABILITY and node.result in self.uses.final
        only_in_eval |= node.result in self.wide and not choice.overridden  # training would not notice such fine steps
        if node.repeats or node.name in self.repeated:
            source = _for_all_steps(source)
        path = self._for_output(node, "output_quant", source, result.shape[-1:], choice.delay)
        return dataclasses.replace(node, output_quant=path, rounding="eval" if only_in_eval else "own")

    def _at_product(self, offer: Node) -> Node:
        """Round a product's input, if it is in a float format or an override names the `narrow` node."""
        decider = self.deciders.get(offer.inputs[0])
        if decider is None:
            return offer
        names = self._names_with_fused(decider)
        before, choice = self.choose(names), self.choose([*names, offer.name])
        source = choice.activations
        is_left = is_float_format(source) and self._grid_of(offer.inputs[0]) is None
        if is_float_format(source) and decider.result_index is not None and decider.result != offer.inputs[0]:
            # A recurrent layer has rounded its state along the features, which may no longer be the last axis.
            is_left |= scheme_of(source, "activations").granularity != "tensor"
        if source == FLOAT or not (is_left or source != before.activations):
            return offer
        source = with_8_bits(source) if decider.is_input and not choice.overridden else source
        path = self._for_output(offer, "output_quant", source, offer.shape[-1:], choice.delay)
        return dataclasses.replace(offer, output_quant=path, rounding="own")

    def _spec_for(self, node: Node, choice: Choice) -> Any:
        spec = choice.activations
        if choice.overridden or spec == FLOAT:
            return spec
        if node.attrs.get("holds_bytes"):
            return Spec("uint", 8, range="fixed", range_args=(0.0, 255.0))
        if is_float_format(spec):
            return spec
        if node.result in self.wide and node.operation.scale is Scale.PROBABILITY:
            return for_scale(Scale.SIGNED_UNIT, spec)  # without a zero point, so that TFLite can take it too
        if not node.fused and (fixed := self.conventions.fixed_spec(node, spec)) is not spec:
            return fixed
        return for_edge(spec) if node.result in self.uses.edges else spec

    def _defer_to(self, concat: Node, on_grid: dict[str | None, list[str]]) -> None:
        """Give the concat's quantizer to the branches that only it reads, so that joining need not requantize."""
        info = self.quantizers[str(concat.output_quant)]
        if info.scheme is None or not info.scheme.is_static_per_tensor or not info.scheme.is_affine:
            return
        for owner in [self._exclusive_quantizer(str(operand), concat) for operand in concat.inputs]:
            if not owner or self.quantizers[owner] != info:
                continue
            if sum(self.placed[result].rounding in ("own", "stored") for result in on_grid[owner]) == 1:
                moved = on_grid.pop(owner)
                on_grid[concat.output_quant] += moved
                for result in moved:
                    self.placed[result] = dataclasses.replace(
                        self.placed[result], output_quant=concat.output_quant, rounding="deferred"
                    )

    def _exclusive_quantizer(self, name: str, reader: Node) -> str | None:
        """The quantizer of the value `name`, if `reader` is the only node that uses that quantizer's output."""
        while name in self.placed and all(user is not None and user.name == reader.name for user in self.users[name]):
            reader = self.placed[name]
            if reader.rounding != "kept" or reader.operation.state:
                return reader.output_quant if reader.rounding == "own" else None
            name = str(reader.inputs[0])
        return None
