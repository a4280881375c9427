"""A graph: one node for each call site, and flat tables of state and quantizers.

The fields of these classes are the keys in a checkpoint. To rename a field, add its old key to `codec._KEYS`.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from ..ops.record import Op, Scale
from ..quant.scheme import Scheme
from ..quant.spec import Spec, scheme_of
from .boundaries import Boundary
from .layout import NativeLayout
from .operations import OPERATIONS
from .size_limits import Limits

# The name of a node or of a variable; a number; or None for an operand that is left out.
Operand: TypeAlias = str | float | int | bool | None

# How a node's output is quantized by its `output_quant`.
#   own       The quantizer runs at this node.
#   eval      Like "own", but only in eval mode, as for a final softmax or the 16 bits of a residual stream.
#   stored    The output is rounded with the stored range, and does not update it, as for a recurrent state input.
#   shared    The output is rounded with the scale and zero point of the node's input.
#   kept      The output already has the input's scale and zero point, so no rounding is needed.
#   deferred  The quantizer runs later, at the concatenation that is this value's only user.
Rounding: TypeAlias = Literal["own", "eval", "stored", "shared", "kept", "deferred"]

COUNTER = "training_calls"
# Raise this whenever tracing or placement gives a model other nodes or quantizers than the last release did.
REVISION = 2


@dataclasses.dataclass(frozen=True)
class Node:
    """One call of an op. Quantizing sets only `fused` and the quantizer fields, so the float graph stays intact."""

    name: str
    op: str
    inputs: tuple[Operand, ...]
    attrs: dict[str, Any]
    module: str  # the path of the module whose `forward` made the call
    shape: tuple[int | None, ...]  # of the example; None where it follows the batch size
    dtype: str
    repeats: str | None = None  # in an unrolled recurrent cell, the matching node of the first time step
    fused: tuple[str, ...] = ()  # the BatchNorm and ReLU that share this node's output quantizer
    weight_quant: str | None = None
    output_quant: str | None = None
    rounding: Rounding | None = None
    inner_quant: dict[str, str] = dataclasses.field(default_factory=dict)  # quantizers inside the op, such as "gates"
    former_names: tuple[str, ...] = ()  # of the nodes that were merged into this one, with the final one last

    @property
    def operation(self) -> Op:
        return OPERATIONS[self.op]

    @property
    def is_input(self) -> bool:
        return self.op == "input"

    @property
    def keyword(self) -> str | None:
        """For an input of a model that takes a dict, its key."""
        return self.attrs.get("keyword")

    @property
    def quantizer(self) -> str | None:
        """The path of the quantizer, if this node is a call of one that the model's author placed."""
        return self.attrs.get("quantizer")

    @property
    def result_index(self) -> int | None:
        """The index of a result, if this node picks one from an op that has several."""
        return self.attrs["index"] if self.op == "item" else None

    @property
    def keeps_grid(self) -> bool:
        """Whether all the node's values lie on the grid of its first input."""
        return self.operation.scale is Scale.KEEP and self.attrs.get("constant_values", 0) == 0

    @property
    def passes_on(self) -> bool:
        """Whether the node only selects or rearranges values of its first input, which must be a single tensor."""
        return self.keeps_grid and self.result_index is None

    @property
    def result_quantizer(self) -> str | None:
        """The path of the quantizer of this node's result, whether a config or the model's author placed it."""
        return self.output_quant or self.quantizer

    @property
    def weight_quantizers(self) -> dict[int, str | None]:
        """Maps the index of each weight operand to the path of its quantizer, or to None."""
        places = [weight.place for weight in self.operation.weights]
        return {i: self.inner_quant.get(place) if place else self.weight_quant for i, place in enumerate(places, 1)}

    @property
    def result(self) -> str:
        """The name of this node's value after any fused nodes."""
        return self.fused[-1] if self.fused else self.name


@dataclasses.dataclass(frozen=True)
class StateInfo:
    shape: tuple[int, ...]
    dtype: str
    buffer: bool
    aliases: tuple[str, ...] = ()  # the other names of a tied variable
    native: NativeLayout | None = None  # in the native model that the graph was traced from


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
    state: dict[str, StateInfo]  # excludes the quantizers' variables, which follow from their specs
    quantizers: dict[str, QuantizerInfo]
    # Not compared, since it has no effect on what the graph computes.
    boundaries: tuple[Boundary, ...] = dataclasses.field(default=(), compare=False, kw_only=True)
    fixed_size: bool = False  # whether `forward` hard-codes the input sizes
    frozen: tuple[str, ...] = ()  # parameters that do not train
    held: tuple[str, ...] = ()  # modules whose ranges or BatchNorm statistics are frozen
    freeze_bn_delay: int | None = None
    size_limits: Limits = ()  # the sizes at which the graph is right, unless those are all or only the example's
    target: str | None = None  # the runtime whose arithmetic eval mode has
    # The fields below are None in a graph from an earlier release.
    carried: dict[str, int] | None = None  # for each input that is a recurrent state, the output that is fed back
    fixed_by: str | None = None  # with `fixed_size`, the module that computes differently at other sizes
    revision: int | None = None  # of the tracing that made the graph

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

    def moved_quantizers(self) -> dict[str, str | None]:
        """For the output quantizer of each node from before a merge: its path now, or None if it is gone."""
        moved: dict[str, str | None] = {}
        for node in (node for node in self.nodes if node.former_names):
            moved |= dict.fromkeys(f"{name}.output_quant" for name in node.former_names)
            for slot in ("output_quant", "weight_quant")[: 1 + bool(node.weight_quant)]:
                moved[f"{node.former_names[-1]}.{slot}"] = f"{node.name}.{slot}"
        return moved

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

    def surrogates(self) -> set[str]:
        return surrogates_of(self.nodes, self.outputs)

    def activations(self) -> set[str]:
        return activations_of(self.nodes)


def activations_of(nodes: Iterable[Node]) -> set[str]:
    """The nodes whose values depend on the inputs."""
    found: set[str] = set()
    for node in nodes:
        if node.is_input or found.intersection(node.inputs):
            found.add(node.name)
    return found


def surrogates_of(nodes: Sequence[Node], outputs: Sequence[str]) -> set[str]:
    """The nodes that give only the gradient of a straight-through estimator. Files leave them out."""
    if not any(node.operation.is_estimator for node in nodes):
        return set()
    computed = activations_of(nodes)

    def for_value(node: Node) -> Node:
        # An activation stays one, even if only its surrogate depends on the inputs.
        is_cut = node.operation.is_identity and (node.inputs[0] in computed or node.name not in computed)
        return dataclasses.replace(node, inputs=node.inputs[:1]) if is_cut else node

    return {x.name for x in needed_nodes(nodes, outputs)} - {
        x.name for x in needed_nodes(map(for_value, nodes), outputs)
    }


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
    """Group a flat state dict by module path. Looking up a module without state gives an empty dict."""
    states: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in values.items():
        owner, _, key = name.rpartition(".")
        states[owner][key] = value
    return states
