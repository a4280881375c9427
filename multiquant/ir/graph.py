"""A graph: one node for each call site, and flat tables of state and quantizers."""

import dataclasses
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any, Literal, TypeAlias

from ..quant.scheme import Scheme, scheme_of
from ..quant.spec import Spec

# The name of a node or of a variable; a number; or None for an operand that is left out.
Operand: TypeAlias = str | float | int | bool | None

# How a node's output comes to lie on the grid of its `output_quant`.
#   own: the quantizer runs here.  eval: likewise, but leaves values unrounded in training.
#   stored: a recurrent state's input, which is rounded to its output's grid as that is stored.
#   shared: it is rounded to its input's grid.  kept: it is on its input's grid already.
#   deferred: the quantizer runs at a concatenation that is its only user, which comes to the same.
Rounding: TypeAlias = Literal["own", "eval", "stored", "shared", "kept", "deferred"]

COUNTER = "training_calls"


@dataclasses.dataclass(frozen=True)
class Node:
    """One operation. The float program stays whole; quantization is `fused` and what follows."""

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
    inner_quant: dict[str, str] = dataclasses.field(default_factory=dict)  # an LSTM's quantizers, by place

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
    spec: str | None  # None for a user's own module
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
        return [node for node in self.nodes if node.op == "input"]

    @property
    def units(self) -> list[Node]:
        """The nodes that are not fused into another."""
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
            if node.op == "input" or found.intersection(node.inputs):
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
        if node.name in needed or node.op == "input":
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
