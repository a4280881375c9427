"""A graph: one node for each call site, and flat tables of state and quantizers.

The fields of these classes are the keys in a checkpoint. To rename one, give `codec` its stored key.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any, Literal, TypeAlias

from ..ops.record import Op, Scale
from ..quant.scheme import Scheme
from ..quant.spec import Spec, scheme_of
from .operations import OPERATIONS

# The name of a node or of a variable; a number; or None for an operand that is left out.
Operand: TypeAlias = str | float | int | bool | None

# How a node's output comes to lie on the grid of its `output_quant`.
#   own       The quantizer runs at this node.
#   eval      The same, but training leaves the values unrounded, as for a final softmax.
#   stored    The input of a recurrent state. It is rounded, but does not move the range of the output that feeds it.
#   shared    The output is rounded to the grid of the node's input.
#   kept      The output is on the grid of the node's input already.
#   deferred  The quantizer runs later, at the concatenation that is this value's only user.
Rounding: TypeAlias = Literal["own", "eval", "stored", "shared", "kept", "deferred"]

COUNTER = "training_calls"


@dataclasses.dataclass(frozen=True)
class Node:
    """One operation. Quantizing sets only `fused` and the quantizer fields, so the float program stays whole."""

    name: str
    op: str
    inputs: tuple[Operand, ...]
    attrs: dict[str, Any]
    module: str  # the path of the module whose `forward` made the call
    shape: tuple[int | None, ...]  # of the example; None where it follows the batch size
    dtype: str
    repeats: str | None = None  # the node that did this at a recurrent cell's first step
    fused: tuple[str, ...] = ()  # the BatchNorm and ReLU that share this node's output quantizer
    weight_quant: str | None = None
    output_quant: str | None = None
    rounding: Rounding | None = None
    inner_quant: dict[str, str] = dataclasses.field(default_factory=dict)  # the quantizers inside the op, by place
    former_names: tuple[str, ...] = ()  # of the nodes that were merged into this one; overrides can still use them

    @property
    def operation(self) -> Op:
        return OPERATIONS[self.op]

    @property
    def is_input(self) -> bool:
        return self.op == "input"

    @property
    def quantizer(self) -> str | None:
        """The path of the quantizer, if this node is a call of one that the model's author placed."""
        return self.attrs.get("quantizer")

    @property
    def picks(self) -> int | None:
        """The index of a result, if this node picks one from an op that has several."""
        return self.attrs["index"] if self.op == "item" else None

    @property
    def keeps_grid(self) -> bool:
        """Whether all the node's values lie on the grid of its first input."""
        return self.operation.scale is Scale.KEEP and self.attrs.get("constant_values", 0) == 0

    @property
    def passes_on(self) -> bool:
        """Whether the node's values are values of its first input's only result."""
        return self.keeps_grid and self.picks is None

    @property
    def result_quantizer(self) -> str | None:
        """The quantizer whose grid the result lies on, whoever placed it."""
        return self.output_quant or self.quantizer

    @property
    def weight_quantizers(self) -> dict[int, str | None]:
        """For each operand that is a weight, by its index: its quantizer, or None."""
        places = [weight.place for weight in self.operation.weights]
        return {i: self.inner_quant.get(place) if place else self.weight_quant for i, place in enumerate(places, 1)}

    @property
    def result(self) -> str:
        """The name of the value that this node and those fused with it give."""
        return self.fused[-1] if self.fused else self.name


@dataclasses.dataclass(frozen=True)
class StateInfo:
    shape: tuple[int, ...]
    dtype: str
    buffer: bool
    aliases: tuple[str, ...] = ()  # the other names of a tied variable


@dataclasses.dataclass(frozen=True)
class QuantizerInfo:
    spec: str | None  # None for a custom quantizer, which is a user's own module
    role: str
    shape: tuple[int, ...] | None  # the weight's, or (channels,)
    delay: int
    user_placed: bool  # by the model's author, and not by a Config

    @property
    def scheme(self) -> Scheme | None:
        return None if self.spec is None else scheme_of(Spec.parse(self.spec), self.role)


@dataclasses.dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    # How `forward` packs the outputs: an index into them, None, ("tuple" or "list", items), or
    # ("dict", items, keys).
    packing: Any
    state: dict[str, StateInfo]  # without the quantizers' own, which follows from their specs
    quantizers: dict[str, QuantizerInfo]
    fixed_size: bool = False  # whether `forward` built the inputs' sizes in
    frozen: tuple[str, ...] = ()  # parameters that do not train
    held: tuple[str, ...] = ()  # modules whose ranges or statistics do not move
    freeze_bn_delay: int | None = None

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self.nodes if node.is_input]

    @property
    def main_nodes(self) -> list[Node]:
        """The nodes that are not fused into an earlier one."""
        members = {name for node in self.nodes for name in node.fused}
        return [node for node in self.nodes if node.name not in members]

    @property
    def counts_calls(self) -> bool:
        delayed = any(info.delay > 0 and not info.user_placed for info in self.quantizers.values())
        return delayed or self.freeze_bn_delay is not None

    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    def users(self) -> dict[str, list[Node | None]]:
        """For each value, the nodes that read it, with None for each time that it is an output."""
        found: dict[str, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for operand in node.inputs:
                if isinstance(operand, str):
                    found[operand].append(node)
        for name in self.outputs:
            found[name].append(None)
        return found

    def activations(self) -> set[str]:
        """The nodes whose values depend on the inputs."""
        found: set[str] = set()
        for node in self.nodes:
            if node.is_input or found.intersection(node.inputs):
                found.add(node.name)
        return found


def numbered(base: str, index: int) -> str:
    return f"{base}_{index}" if index else base


def unique(base: str, taken: Container[str], start: int = 0) -> str:
    index = start
    while numbered(base, index) in taken:
        index += 1
    return numbered(base, index)


def needed_nodes(nodes: Iterable[Node], outputs: Iterable[str]) -> list[Node]:
    """The inputs and the nodes that `outputs` depend on, in their order."""
    kept, needed = [], set(outputs)
    for node in reversed(list(nodes)):
        if node.name in needed or node.is_input:
            needed.update(operand for operand in node.inputs if isinstance(operand, str))
            kept.append(node)
    return kept[::-1]


def states_by_owner(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """A flat state as a dict for each module's path, which is empty for a module that has none."""
    states: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in values.items():
        owner, _, key = name.rpartition(".")
        states[owner][key] = value
    return states
