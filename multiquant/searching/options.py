"""What `search` chooses among: the layers, the widths that they can have, and the config for a choice."""

import dataclasses
import glob
from collections.abc import Iterable, Sequence
from typing import Any

from .._base import InvalidValue
from ..config.config import Config, defaults_of, overrides_for, rules_of
from ..ir.model import Model
from ..ir.names import names_of
from ..ir.weights import GraphWeights
from ..quant.formats import FORMATS
from ..quant.scheme import Scheme
from ..quant.spec import Spec, scheme_of
from ..reports.rows import graph_rows
from ..targets.c.flash import most_other_bytes
from ..targets.programs import own_target
from ..targets.storage import Storage

_NARROWEST, _USUAL = 2, 8


@dataclasses.dataclass
class Layer:
    """The nodes that share a weight, and the paths of their weight quantizers. They all get one width."""

    nodes: list[str]
    paths: list[str]


def specs_for(config: Config) -> list[Spec]:
    """The config's spec for weights at each width. Below 8 bits, every code counts, so the lowest is used too."""
    spec = defaults_of(config)["weights"]
    if not isinstance(spec, Spec) or not FORMATS[spec.format].is_integer:
        raise InvalidValue(
            f"search varies the bits of an intN or uintN spec, but the config's weights are {config.weights!r:.80}. "
            "Use one such as 'int8/channel', and keep other formats for overrides."
        )
    is_signed = FORMATS[spec.format].switch == "full"
    return [
        dataclasses.replace(spec, bits=bits, full=spec.full or (is_signed and bits < _USUAL))
        for bits in sorted({*range(_NARROWEST, _USUAL + 1), spec.bits})
    ]


def _is_for_c(model: Model) -> bool:
    return (target := own_target(model.graph)) is not None and target.format == "c"


def stored_bytes(model: Model) -> int:
    """The size of the weights and their scales, as `summary` counts them, and of the biases, unless the target is C."""
    weights = sum(row["bytes"] for row in graph_rows(model, quantized=True))
    if _is_for_c(model):
        return weights
    storage = Storage(model.graph, target := own_target(model.graph))
    nodes, activations, biases = (
        model.graph.by_name(),
        model.graph.activations() - model.graph.surrogates(),
        dict[Any, int](),
    )
    for node in model.graph.main_nodes:
        op = node.operation
        if op.has_bias and node.name in activations and node.inputs[1] not in activations:
            norm = next((nodes[name] for name in node.fused if nodes[name].operation.folds), None)
            bias, weight = node.inputs[len(op.weights) + 1], str(node.inputs[1])
            outputs = (model.graph.state.get(weight) or nodes[weight]).shape[-1] or 1
            if target is not None:  # a file has a bias for each layer, and TFLite's have 64 bits above 8-bit codes
                biases[node.name, None] = 4 * outputs * (storage.code_bytes(node) if target.format == "tflite" else 1)
            elif norm is not None or bias is not None:
                biases[bias, norm and norm.inputs[1:]] = 4 * outputs
    return weights + sum(biases.values())


class Options:
    """`model` has the quantizers of `config`. A layer whose weights an override sets is left as it is.

    Attributes:
        sizes: For each of `layers`, the bytes of its weights with each of `specs`.
        fixed_bytes: The size of all else.
        other_bytes: The part of that which `stored_bytes` leaves out.
    """

    def __init__(self, model: Model, config: Config, paths: Iterable[str]) -> None:
        graph, self._config, self.specs = model.graph, config, specs_for(config)
        nodes, uses, rules = graph.by_name(), GraphWeights(graph).uses, rules_of(config)
        self._names = {
            node.name: [name for member in (node.name, *node.fused) for name in names[member]]
            for names in [names_of(graph)]
            for node in graph.main_nodes
        }
        self.layers: list[Layer] = []
        owners, shapes = dict[str, Layer](), dict[str, tuple[int, ...]]()
        for path in paths:
            names, source = [use.node.name for use in uses[path]], uses[path][0].source
            if graph.quantizers[path].user_placed or any(
                "weights" in overrides_for(self._names[x], rules) for x in names
            ):
                continue
            layer = next((owners[key] for key in (*names, source) if key in owners), None)
            if layer is None:
                self.layers.append(layer := Layer([], []))
            layer.nodes += [name for name in names if name not in layer.nodes]
            layer.paths.append(path)
            owners |= dict.fromkeys((*names, source), layer)
            shapes[path] = tuple(size or 1 for size in (graph.state.get(source) or nodes[source]).shape)
        if not self.layers:
            raise InvalidValue(
                "search found no layer whose bits it may choose. It needs a float model that mq.quantize can trace, "
                "with layers whose weights no override sets. For a model from mq.quantize_layers, call mq.refine."
            )

        storage = Storage(graph, own_target(graph))

        def size(layer: Layer, scheme: Scheme) -> int:
            return sum(storage.bytes(uses[path][0].node, shapes[path], scheme) for path in layer.paths)

        self.schemes = [scheme_of(spec, "weights") for spec in self.specs]
        self.sizes = [[size(layer, scheme) for scheme in self.schemes] for layer in self.layers]
        given = scheme_of(defaults_of(config)["weights"], "weights")
        self.other_bytes = most_other_bytes(model) if _is_for_c(model) else 0
        self.fixed_bytes = stored_bytes(model) + self.other_bytes - sum(size(layer, given) for layer in self.layers)

    def bytes(self, choice: Sequence[int]) -> int:
        """A choice has an index into `specs` for each layer."""
        return self.fixed_bytes + sum(sizes[option] for sizes, option in zip(self.sizes, choice, strict=True))

    def bits(self, choice: Sequence[int]) -> dict[str, int]:
        return {layer.nodes[0]: self.specs[option].bits for layer, option in zip(self.layers, choice, strict=True)}

    def uniform(self, budget: int) -> list[int] | None:
        """The usual choice by hand: the greatest single width that fits, if possible with 8 bits at both ends."""
        count, usual = len(self.layers), [spec.bits for spec in self.specs].index(_USUAL)
        for option in reversed(range(len(self.specs))):
            ends = max(option, usual)
            for choice in ([ends, *[option] * (count - 2), ends][:count], [option] * count):
                if self.bytes(choice) <= budget:
                    return choice
        return None

    def config(self, choice: Sequence[int]) -> Config:
        specs = {name: self.specs[at] for layer, at in zip(self.layers, choice, strict=True) for name in layer.nodes}
        # A node's name may also select other nodes, whose own overrides then have to come later.
        order = sorted(specs, key=lambda name: len(specs.keys() & self._names[name]))
        ours = {glob.escape(name): {"weights": str(specs[name])} for name in order}
        given = {
            pattern: ours.pop(pattern) | dict(settings) if pattern in ours else settings
            for pattern, settings in (self._config.overrides or {}).items()
        }
        return dataclasses.replace(self._config, overrides=ours | given)
